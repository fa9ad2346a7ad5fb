"""Run in any project: are ids and outcomes plain pytest's, and does each test run exactly once?

Tries -j 1, 2 and 4, each cold and with history. A plugin of its own watches both sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

WITNESS = """
import json, os

def note(*fields):
    with open(os.environ["WITNESS"], "a") as file:
        file.write(json.dumps(fields) + "\\n")

def pytest_collectreport(report):
    if not report.passed:
        note(report.nodeid, report.outcome)

def pytest_runtest_logstart(nodeid):
    note(nodeid, "started")

def pytest_runtest_logreport(report):
    decides = not hasattr(report, "context") and (report.skipped or report.when == "call")
    if report.failed or decides:
        expected = report.skipped and hasattr(report, "wasxfail")
        note(report.nodeid, "xfailed" if expected else report.outcome)
"""


def witnessed(
    command: list[str], work: Path, home: str
) -> tuple[str, Counter[str], dict[str, str]]:
    """What the command printed, how often each test started, and how it ended."""
    notes = work / "notes"
    notes.write_text("")
    env = os.environ | {"WITNESS": str(notes), "TESTYARD_HOME": str(work / home)}
    env |= {"PYTHONPATH": str(work), "PYTEST_PLUGINS": "witness"}
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    starts: Counter[str] = Counter()
    outcomes: dict[str, str] = {}
    for test, what in map(json.loads, notes.read_text().splitlines()):
        if what == "started":
            starts[test] += 1
        elif outcomes.get(test) != "failed":
            outcomes[test] = what
    return output, starts, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    parser.add_argument("targets", nargs="*")
    options = parser.parse_args()
    differing = 0
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "witness.py").write_text(WITNESS)
        _, once, expected = witnessed([options.python, "-m", "pytest", *options.targets], work, "")
        print(f"pytest: {dict(Counter(expected.values()))}")
        testyard = [sys.executable, "-m", "testyard", "run", "--json", "--python", options.python]
        for jobs in "124":
            for state in ("cold", "with history"):
                output, starts, _ = witnessed([*testyard, "-j", jobs, *options.targets], work, jobs)
                found = {test["id"]: test["outcome"] for test in json.loads(output)["tests"]}
                wrong = {*(found.items() ^ expected.items()), *(starts.items() ^ once.items())}
                differing += len(wrong)
                print(f"-j {jobs}, {state}: {sorted(map(str, wrong))[:5] or 'the same, each once'}")
    return 1 if differing or not expected else 0


if __name__ == "__main__":
    sys.exit(main())
