"""100,000 trivial tests beside plain pytest: time, and the memory of testyard's own processes."""

import json
import re
import subprocess
import time
from collections import Counter
from functools import partial
from pathlib import Path

from measuring import (
    PYTEST,
    TESTYARD,
    environment,
    fresh_folder,
    medians,
    parser,
    seconds,
    show_ratio,
)

PER_FILE = 500
FILE = f"import pytest\n\n@pytest.mark.parametrize('n', range({PER_FILE}))\ndef test_n(n): pass\n"


def peak_mb(pid: int) -> float:
    """Of that process alone, whereas `wait4` would count pytest in."""
    try:
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(found[1]) * 1024 / 1e6 if found else 0


def run(folder: Path, tests: int, peaks: Counter[str]) -> float:
    earlier = set(folder.glob(".testyard/runs/*/*/claim"))
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([TESTYARD, "run"], cwd=folder, env=environment(), **pipes) as process:
        pids = {"controller": process.pid}
        while process.poll() is None:
            if "supervisor" not in pids:
                for claim in set(folder.glob(".testyard/runs/*/*/claim")) - earlier:
                    pids["supervisor"] = json.loads(claim.read_text())["pid"]
            peaks |= Counter({name: peak_mb(pid) for name, pid in pids.items()})
            time.sleep(0.02)
        said = process.stdout.read()
    assert process.returncode == 0 and f"{tests:,} passed" in said, said
    return time.perf_counter() - began


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("--files", type=int, default=200, help=f"of {PER_FILE} tests each")
    chosen = options.parse_args()
    folder = fresh_folder("many", {f"test_{n:03}.py": FILE for n in range(chosen.files)})
    peaks: Counter[str] = Counter()
    ours = partial(run, folder, chosen.files * PER_FILE, peaks)
    print(f"the first run, with no bytecode and no history, took {ours():.2f} s")
    contenders = {"pytest": partial(seconds, folder, PYTEST), "testyard run": ours}
    took = medians(contenders, chosen.rounds)
    show_ratio("testyard to pytest", took["testyard run"] / took["pytest"], 1.15)
    show_ratio("the controller's peak, MB", peaks["controller"], 300)
    show_ratio("the supervisor's peak, MB", peaks["supervisor"], 50)


if __name__ == "__main__":
    main()
