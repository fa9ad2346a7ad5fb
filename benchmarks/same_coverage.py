"""Run in any project: are the covered lines plain pytest's, at -j 2 and after a retry?

One test fails once, before its body runs. Also compares processor time with pytest-xdist's.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from coverage import CoverageData

STUMBLE = """
import os, pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    if "STUMBLE" in os.environ:
        try:
            os.mkdir(os.environ["STUMBLE"])
        except FileExistsError:
            return
        pytest.fail("this test fails once")
"""


def covered(command: list[str], work: Path, name: str, **env: str) -> set[tuple[str, int]]:
    env |= {"COVERAGE_FILE": str(work / name), "TESTYARD_HOME": str(work / f"{name}-state")}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        command, env=os.environ | env | {"PYTHONPATH": str(work)}, capture_output=True, text=True
    )
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    data = CoverageData(work / name)
    data.read()
    lines = {(file, line) for file in data.measured_files() for line in data.lines(file) or ()}
    ending = done.stdout.strip().rpartition("\n")[2].strip("= ")
    print(f"{name}: {len(lines):,} lines, {seconds:.1f} processor seconds; {ending}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    parser.add_argument("--cov", required=True, help="the package to measure")
    parser.add_argument("--time", action="store_true", help="compare with xdist, and fail no test")
    parser.add_argument("targets", nargs="*")
    options = parser.parse_args()
    args = ["-p", "stumble", "-p", "no:randomly", f"--cov={options.cov}"]
    pytest = [options.python, "-m", "pytest", *options.targets, *args]
    testyard = [sys.executable, "-m", "testyard", "run", "--python", options.python, "-j", "2"]
    testyard += options.targets
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "stumble.py").write_text(STUMBLE)
        if options.time:
            expected = covered([*pytest, "-n", "2"], work, "xdist")
            found = covered([*testyard, "--", *args], work, "testyard")
        else:
            expected = covered(pytest, work, "pytest")
            command = [*testyard, "--retries", "1", "--", *args]
            found = covered(command, work, "testyard", STUMBLE=str(work / "stumbled"))
    for word, lines in (("missing", expected - found), ("extra", found - expected)):
        print(f"{len(lines)} {word}", *(f"{file}:{line}" for file, line in sorted(lines)[:10]))
    return 0 if expected and found == expected else 1


if __name__ == "__main__":
    sys.exit(main())
