"""How long testyard takes to decide what a change affects among 100,000 tests, and what it stores.

The project is made up: 2,000 files of 50 tests, and 3,000 modules of 20 functions. Each file
imports 600 modules and enters 1,500 functions, as a file of networkx or torchmetrics does. No test
runs. The first run's events are written here, and `resume` then ends that run as it would any.
"""

import json
import os
import random
import sqlite3
import subprocess
import time
from pathlib import Path

from measuring import TESTYARD, environment, fresh_folder, output, parser, show_ratio

from testyard.worker import events as ev
from testyard.worker.ids import digest_of
from testyard.worker.job import FORMAT

FILES, TESTS, MODULES, FUNCTIONS = 2000, 50, 3000, 20
COMMON, IMPORTED, ENTERED = 500, 600, 1500
MODULE = "".join(f"def function_{n}(x):\n    return x + {n}\n" for n in range(FUNCTIONS))
CONFIG = "[tests]\nreuse = 'affected'\n"


def module(number: int) -> str:
    return f"package/part_{number % 30}/module_{number}.py"


def events_of(step: dict, chance: random.Random) -> list[ev.Event]:
    name, files = step["name"], step["suite"]["only"]
    tests = [f"{file}::test_case[{n}]" for file in files for n in range(TESTS)]
    imported = [*range(COMMON), *chance.sample(range(COMMON, MODULES), IMPORTED - COMMON)]
    code: dict[str, list[str]] = {path: [] for path in (*map(module, imported), *files)}
    for at in sorted(chance.sample(range(IMPORTED * FUNCTIONS), ENTERED)):
        code[module(imported[at // FUNCTIONS])].append(f"function_{at % FUNCTIONS}")
    sought = [path.removesuffix(".py") for path in code]
    return [
        ev.Collected(name, digest_of(tests), len(tests), 0.5, tests),
        *(ev.Finished(test, "passed", 0.1) for test in tests),
        ev.Footprint(name, time.time_ns(), code=code, sought=sought),
    ]


def measured(folder: Path, *args: str) -> tuple[str, float, float]:
    """With its processor time, and its peak memory in MB."""
    with (folder.parent / "deciding.json").open("w+") as said:
        child = subprocess.Popen([TESTYARD, *args], cwd=folder, env=environment(), stdout=said)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"testyard {' '.join(args)} failed")
        said.seek(0)
        return said.read(), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def record(folder: Path) -> None:
    """Starts a run whose pytest only waits, kills it, and replaces what its job has reported."""
    run = subprocess.Popen([TESTYARD, "run"], cwd=folder, env=environment())
    while not (claims := list(folder.glob(".testyard/runs/*/*/task-1"))):
        time.sleep(0.1)
    attempt = claims[0].parent
    run.kill()
    run.wait()
    (attempt / "cancel").touch()
    while claims[0].exists() or (attempt / "task-2").exists():
        time.sleep(0.1)
    time.sleep(1)
    (attempt / "cancel").unlink()
    chance = random.Random(21)
    with (attempt / "events.jsonl").open("wb") as file:
        file.write(ev.encode(ev.Began(FORMAT, "", time.time())))
        for step in json.loads((attempt / "job.json").read_text())["steps"]:
            file.writelines(map(ev.encode, events_of(step, chance)))
        file.write(ev.encode(ev.Ended(time.time())))
    _, seconds, megabytes = measured(folder, "resume")
    print(f"reading and storing the records: {seconds:.1f} s, {megabytes:.0f} MB")


def main() -> None:
    parser(__doc__, rounds=1).parse_args()
    files = {module(n): f"NUMBER = {n}\n{MODULE}" for n in range(MODULES)}
    files |= {
        f"tests/area_{n % 40}/test_{n}.py": "import time\ntime.sleep(600)\n" for n in range(FILES)
    }
    folder = fresh_folder("deciding", {**files, "testyard.toml": CONFIG, ".gitignore": "*.pyc"})
    name = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org")
    for words in (["init", "-q"], ["add", "-A"], [*name, "commit", "-qm", "all"]):
        output(folder, ["git", *words])
    record(folder)
    with sqlite3.connect(next(folder.glob(".testyard/*.db"))) as database:
        (stored,) = database.execute(
            "SELECT sum(length(record) + length(summary)) + (SELECT sum(length(files)) FROM trees)"
            " FROM unit_records"
        ).fetchone()
    show_ratio("stored for each test, in kB", stored / 1e3 / (FILES * TESTS), 2)
    for number in range(COMMON, COMMON + 20):
        (folder / module(number)).write_text(files[module(number)].replace("x + 7", "x - 7"))
    text, seconds, megabytes = measured(folder, "plan", "--affected", "--json")
    (account,) = json.loads(text)["affected"]
    if not 0 < account["reused_files"] < FILES:
        raise SystemExit(f"the edits should affect some files: {account['cause']}")
    print(f"{FILES - account['reused_files']} of {FILES} files are affected")
    show_ratio("plan --affected after 20 edits, in seconds", seconds, 10)
    show_ratio("its peak memory, in MB", megabytes, 500)


if __name__ == "__main__":
    main()
