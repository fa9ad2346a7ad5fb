"""testyard beside plain pytest and pytest-xdist on networkx: interleaved rounds, medians."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

WORK = Path(__file__).parent / ".work" / "networkx"
BIN = Path(sys.executable).parent
PACKAGES = ["networkx==3.6.1", "numpy", "scipy", "pytest", "pytest-xdist"]
PARTS = ["classes", "generators", "linalg", "algorithms/flow", "algorithms/shortest_paths"]


def set_up() -> None:
    if (WORK / "suite" / "pytest.ini").exists():
        return
    subprocess.run([BIN / "uv", "-q", "venv", "--clear", WORK / "env"], check=True)
    subprocess.run([BIN / "uv", "-q", "pip", "install", "-p", WORK / "env", *PACKAGES], check=True)
    (installed,) = WORK.glob("env/lib/*/site-packages/networkx")
    shutil.copytree(installed, WORK / "suite" / "networkx", dirs_exist_ok=True)
    (WORK / "suite" / "pytest.ini").touch()


def seconds(command: list[str | Path]) -> float:
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"TESTYARD_HOME": str(WORK / "state"), "VIRTUAL_ENV": str(WORK / "env")}
    env |= {"CUDA_VISIBLE_DEVICES": "", "GIT_CEILING_DIRECTORIES": str(WORK)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    targets = [f"networkx/{part}" for part in PARTS]
    began = time.perf_counter()
    subprocess.run(
        [*command, *targets], cwd=WORK / "suite", env=env, check=True, capture_output=True
    )
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    set_up()
    pytest, testyard = WORK / "env/bin/pytest", BIN / "testyard"
    commands: dict[str, list[str | Path]] = {
        "pytest": [pytest, "-q"],
        "testyard -j 1": [testyard, "run", "-j", "1"],
        "pytest -n 2": [pytest, "-q", "-n", "2"],
        "testyard -j 2": [testyard, "run", "-j", "2"],
    }
    seconds(commands["testyard -j 2"])  # warms the bytecode caches, and gives history
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(seconds(command))
    median = {name: statistics.median(found) for name, found in times.items()}
    for name, found in times.items():
        print(f"{name:14} {median[name]:6.1f} s  ({min(found):.1f} to {max(found):.1f})")
    alone = (median["testyard -j 1"] - 0.5) / median["pytest"]
    print(f"-j 1, less 0.5 s, against pytest: {alone:.3f} (target 1.05)")
    shared = median["testyard -j 2"] / median["pytest -n 2"]
    print(f"-j 2 against pytest -n 2: {shared:.3f} (target 1.00)")


if __name__ == "__main__":
    main()
