"""Makes the histories for `dashboard.py`: the project and its plans are real, the results made up.

Each has 30 runs a day of 1,000 tests on ten stages, half of them of pull requests. It ends with two
runs of 100,000 tests: one has ended and has a log of 1 GB, and the other is nine tenths through.
"""

import contextlib
import json
import subprocess
import time
from pathlib import Path

from msgspec import structs

from testyard.cli.context import CommandContext
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.results import LogSpan, Outcome, Report, Result, StageResult, Verdict
from testyard.core.model.run import Attempt, AttemptState, Provenance, Purpose
from testyard.core.store import schema
from testyard.core.store.cost_totals import count_if_empty
from testyard.core.store.database import Database
from testyard.core.store.results import save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.slowdowns import store
from testyard.slowdowns.model import (
    Answer,
    Bisection,
    Cause,
    Question,
    Sample,
    SeriesChange,
    Slowdown,
    SlowdownState,
    Subject,
)
from testyard.worker import events

REPOSITORY, HARDWARE = "project", "simulated 1x H100"
TESTS, STAGES, HUGE, COMMITS, WAIVERS = 100, 10, 100_000, 5000, 500
BETWEEN_RUNS = 86400 / 30
TRACEBACK = "    some_call(of, the, test)\n" * 40 + "E   assert 1 == 2"

# `n` counts back from the latest run, so that both histories end alike.
FILL = """
INSERT INTO runs (id, repository, "commit", branch, purpose, trusted, change, root, python, seed,
    created, cancel_requested, verdict, seconds, remarks)
SELECT id, 'project', hash, 'main', iif(n % 2, 'pull_request', 'branch'), 1 - n % 2,
    iif(n % 2, 'pull ' || (n / 6 + 1), NULL), '', '', 1, at, 0, iif(n % 7, 'passed', 'failed'),
    900, '[]'
FROM past;

INSERT INTO plans SELECT id, (SELECT plan FROM model) FROM past;

INSERT INTO pipelines (repository, pull, head, purpose, "order", phase, created, run, is_full)
SELECT 'project', n / 6 + 1, hash, 'pull_request',
    json_object('purpose', 'pull_request', 'head', hash, 'git_ref', '', 'branch', 'main',
        'pull', n / 6 + 1),
    'ended', at, id, 1
FROM past WHERE n % 2;

INSERT INTO audit (at, repository, pull, sha, branch, state, ground, who, run, text)
SELECT at, 'project', n / 6 + 1, hash, 'main', 'success', iif(n % 3, 'run', 'override'), 'writer',
    id, 'a reason'
FROM past WHERE n % 2;

INSERT INTO stage_results (run, stage, pool, hardware, gpus, shards, verdict, tests, failed,
    seconds, longest, queued, lost, retried, reused, is_whole)
SELECT id, stage, 'H100', 'simulated 1x H100', 1, 1,
    iif(n % 7 OR stage != 'unit-0', 'passed', 'failed'), 100, 5 * (n % 7 = 0 AND stage = 'unit-0'),
    800, 800, 60, 0, 0, 0, 1
FROM past, stages;

INSERT INTO attempts (run, shard, number, stage, folder, state, handle, reason, hardware, node,
    stored, began, ended)
SELECT id, stage || '-1', 1, stage, 'gone', 'finished', '', '', 'simulated 1x H100', 'node', at,
    at + 60, at + 860
FROM past, stages;

INSERT INTO results (run, test, position, outcome, seconds, attempts, shard, details)
SELECT past.id, tests.id, tests.id, iif(n % 7 = 0 AND tests.id <= 5, 'failed', 'passed'),
    tests.id % 15 + (n * 37 % 100) / 100.0, 1, stage || '-1',
    iif(n % 7 = 0 AND tests.id <= 5, (SELECT details FROM model), NULL)
FROM past CROSS JOIN tests;

INSERT INTO metrics (run, test, name, value, unit, better)
SELECT past.id, tests.id, 'rate ' || value, 1000 + n * 37 % 50, 'tokens/s', 'higher'
FROM past CROSS JOIN tests CROSS JOIN json_each('[1, 2, 3]') WHERE tests.id % 100 = 1;
"""


def test_id(number: int) -> str:
    return f"tests/test_{number // 50}.py::test_case[{number}]"


def make_project(folder: Path) -> None:
    """Every tenth commit adds a waiver."""
    config = '[tests]\nlists = ["lists/*.txt"]\nwaivers = "waives.txt"\n'
    config += '[pool.H100]\ngpu = "H100"\ngpus_per_node = 8\nsimulated = true\n'
    stage = '[[stage]]\nname = "{}"\npool = "H100"\ngpus = 1\nlist = "{}"\n'
    config += "".join(stage.format(f"unit-{number}", "unit") for number in range(STAGES))
    config += stage.format("huge", "huge") + "on_request = true\nshards = 8\n"
    (folder / "lists").mkdir(parents=True)
    (folder / "testyard.toml").write_text(config)
    for name, size in (("unit", TESTS), ("huge", HUGE)):
        (folder / f"lists/{name}.txt").write_text("\n".join(map(test_id, range(size))))
    stream, waivers = [], ""
    for number in range(COMMITS):
        at = int(time.time() - (COMMITS - number) * 2 * BETWEEN_RUNS)
        stream.append(f"commit refs/heads/main\ncommitter a <a@example.org> {at} +0000\n")
        stream.append(f"data <<END\nChange {number}\nEND\n")
        if number % (COMMITS // WAIVERS) == 0:
            waivers += f"tests/test_old.py::test_{number} SKIP (a reason)\n"
            stream.append(f"M 644 inline waives.txt\ndata <<END\n{waivers}END\n")
    for words in (["init", "-b", "main"], ["fast-import"], ["checkout", "HEAD", "."]):
        given = "".join(stream).encode() if words == ["fast-import"] else b""
        subprocess.run(["git", *words], cwd=folder, input=given, check=True, capture_output=True)


def make_history(project: Path, home: Path, results: int) -> None:
    with contextlib.chdir(project):
        context = CommandContext()
        usual = context.plan(Request(), None)
        huge = context.plan(Request(selection=Selection(stage_list=("huge",))), None)
    listed = subprocess.check_output(["git", "rev-list", "main"], cwd=project, text=True).split()
    home.mkdir()
    database, count = Database(home), results // (TESTS * STAGES)
    _fill(database, usual, listed, count)
    _findings(database, listed, count)
    with database.write() as connection:
        count_if_empty(connection)
    origin = Provenance(
        repository=REPOSITORY, commit=listed[0], branch="main", purpose=Purpose.BRANCH
    )
    _ended_run(database, huge, origin)
    _running_run(database, huge, origin)
    database.close()


def _fill(database: Database, plan: Plan, commits: list[str], count: int) -> None:
    Runs(database).create(plan, Provenance(repository=REPOSITORY), Path(), "", 1)
    past = [
        (count - n, n, commits[n // 2], time.time() - (n + 1) * BETWEEN_RUNS)
        for n in reversed(range(count))
    ]
    names = [(f"unit-{stage}", test_id(test)) for stage in range(STAGES) for test in range(TESTS)]
    details = json.dumps({"reason": "assert 1 == 2", "detail": TRACEBACK})
    with database.write() as connection:
        execute = connection.exec_driver_sql
        execute("CREATE TEMP TABLE model AS SELECT plan, ? AS details FROM plans", (details,))
        execute("DELETE FROM plans")
        execute("DELETE FROM runs")
        execute("CREATE TEMP TABLE past (id INTEGER PRIMARY KEY, n, hash, at)")
        execute("INSERT INTO past VALUES (?, ?, ?, ?)", past)
        execute("INSERT INTO tests (repository, stage, name) VALUES ('project', ?, ?)", names)
        execute("CREATE TEMP TABLE stages AS SELECT DISTINCT stage FROM tests")
        for index in schema.results.indexes:
            index.drop(connection)
        for statement in FILL.split(";")[:-1]:
            execute(statement)
        for index in schema.results.indexes:
            index.create(connection)


def _findings(database: Database, commits: list[str], count: int) -> None:
    """One for every twenty runs, each with its bisection. The latest five are open."""
    with database.write() as connection:
        for age in reversed(range(count // 20)):
            bad, good = commits[age * 10 + 4 : age * 10 + 6]
            place = {"stage": "unit-0", "hardware": HARDWARE}
            subjects = (Subject(kind="test", name=test_id(n + age % 90), **place) for n in range(5))
            changes = (
                SeriesChange(subject=s, good=good, bad=bad, before=1, after=5) for s in subjects
            )
            found = Slowdown(
                repository=REPOSITORY,
                branch="main",
                good=good,
                bad=bad,
                suspects=1,
                changes=tuple(changes),
                state=SlowdownState.OPEN if age < 5 else SlowdownState.RECOVERED,
            )
            search = Bisection(
                repository=REPOSITORY,
                question=Question(test=test_id(age % 90), good=good, bad=bad, **place),
                commits=(good, bad),
                samples=(Sample(commit=bad, role="check", value=5),) * 20,
                answer=Answer(conclusion=Cause.CULPRIT, reason="", commit=bad),
                slowdown=store.save_slowdown(connection, found).id,
            )
            store.save_bisection(connection, search)


def _launch(database: Database, plan: Plan, origin: Provenance) -> list[Attempt]:
    run = Runs(database).create(plan, origin, Path(), "", 1)
    attempts = []
    for shard in plan.stages[0].shards:
        folder = database.home / "runs" / str(run.id) / shard.name
        folder.mkdir(parents=True)
        where = {"run": run.id, "stage": "huge", "shard": shard.name, "folder": folder}
        attempts.append(Attempt(**where, number=1, stored=run.created))
    return attempts


def _ended_run(database: Database, plan: Plan, origin: Provenance) -> None:
    attempts = _launch(database, plan, origin)
    for one in attempts:
        times = {"began": time.time(), "ended": time.time() + 900}
        Runs(database).add_attempt(structs.replace(one, state=AttemptState.FINISHED, **times))
    log, lines = attempts[0].folder / "output.log", (b"a line of <output> " * 5 + b"\n") * 11_000
    with log.open("wb") as file:
        while file.tell() < 10**9:
            file.write(lines)
    failure = {"detail": TRACEBACK, "output": (LogSpan(str(log), 5 * 10**8, 10**6),)}
    results = [
        Result(test_id(n), "huge", Outcome.PASSED, n % 97 / 10, 1, shard=attempts[0].shard)
        for n in range(HUGE)
    ]
    for n in range(0, HUGE, 100):
        cause = f"assert {n // 100 % 10} == 11"
        results[n] = structs.replace(results[n], outcome=Outcome.FAILED, reason=cause, **failure)
    place = {"stage": "huge", "pool": "H100", "hardware": HARDWARE, "gpus": 1, "shards": 8}
    stage = StageResult(**place, verdict=Verdict.FAILED, tests=HUGE, failed=HUGE // 100, seconds=1)
    run = Runs(database).get(attempts[0].run)
    with database.write() as connection:
        save_stage_result(connection, run.id, stage)
        report = Report(verdict=Verdict.FAILED, tests=tuple(results))
        save_report(connection, database.home, run, report)


def _running_run(database: Database, plan: Plan, origin: Provenance) -> None:
    attempts, stage = _launch(database, plan, origin), plan.stages[0]
    for attempt, shard in zip(attempts, stage.shards, strict=True):
        Runs(database).add_attempt(structs.replace(attempt, state=AttemptState.LAUNCHED))
        own = [share.id for share in shard.entries]
        stream = [events.Began(1, "node", time.time())]
        stream.append(events.Collected(stage.steps[0].name, "", HUGE, 1, own))
        for at, test in enumerate(own[: len(own) * 9 // 10]):
            ending = ("passed", 1) if at % 100 else ("failed", 1, "assert 1 == 2", TRACEBACK)
            stream += (events.Started(test, 60), events.Finished(test, *ending))
        (attempt.folder / "events.jsonl").write_bytes(b"".join(map(events.encode, stream)))
    Runs(database).lease(attempts[0].run, "elsewhere 1 1", 10**9, lambda _: False)
