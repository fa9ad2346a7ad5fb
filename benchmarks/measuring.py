"""What the benchmarks share: a clean environment, interleaved rounds, and ratios of medians."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

WORK = Path(__file__).parent.absolute() / ".work"
BIN = Path(sys.executable).parent
TESTYARD = str(BIN / "testyard")
# Each tool loads its own plugin and no other's. The quietest report is the quickest.
PYTEST = [str(BIN / "pytest"), "-q"]
XDIST = [*PYTEST, "-p", "xdist.plugin"]
SPLIT = [*PYTEST, "-p", "pytest_split.plugin"]

Command = Sequence[str]


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--rounds", type=int, default=rounds, help=f"default: {rounds}")
    return made


def fresh_folder(name: str, files: Mapping[str, str]) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    for path, text in {"pytest.ini": "", **files}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def environment(**more: str) -> dict[str, str]:
    """That of a user who has activated this one, keeps bytecode and has no GPU."""
    ours = ("PYTHON", "PYTEST_", "TESTYARD_", "GIT_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "VIRTUAL_ENV": sys.prefix,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GIT_CEILING_DIRECTORIES": str(WORK),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        **more,
    }


def output(folder: Path, command: Command, status: int = 0, **env: str) -> str:
    done = subprocess.run(
        command, cwd=folder, env=environment(**env), capture_output=True, text=True
    )
    if done.returncode != status:
        said = (done.stdout + done.stderr)[-3000:]
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{said}")
    return done.stdout


def seconds(folder: Path, command: Command, status: int = 0, **env: str) -> float:
    began = time.perf_counter()
    output(folder, command, status, **env)
    return time.perf_counter() - began


def split_groups(count: int, algorithm: str) -> list[Command]:
    options = [*SPLIT, "--splits", str(count), "--splitting-algorithm", algorithm]
    return [[*options, "--group", str(group + 1)] for group in range(count)]


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Takes turns, and turns back each round, so that a machine's drift favours nobody."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(contenders[name]())
            print(f"  round {number + 1}: {name}: {times[name][-1]:.2f} s", file=sys.stderr)
    return {name: show_median(name, found) for name, found in times.items()}


def show_median(name: str, found: Sequence[float]) -> float:
    median = statistics.median(found)
    print(f"{name:52} {median:8.2f} s  ({min(found):.2f} to {max(found):.2f})", flush=True)
    return median


def show_ratio(name: str, ratio: float, at_most: float) -> None:
    verdict = "met" if ratio <= at_most else "MISSED"
    print(f"{name:52} {ratio:8.3f}    (at most {at_most:g}: {verdict})", flush=True)
