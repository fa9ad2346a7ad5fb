"""`prune`: what goes, what stays, and what is said of a run afterwards."""

import os
import time
from pathlib import Path

import pytest
from sqlalchemy import insert, update

from testyard.bot.pipeline import Phase, PipelineSpec
from testyard.bot.store import pipelines
from testyard.cli.context import CommandContext
from testyard.core.engine import pruning
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request
from testyard.core.model.results import Outcome, Report, Result, Verdict
from testyard.core.model.run import (
    Attempt,
    AttemptState,
    Provenance,
    Purpose,
    Snapshot,
    run_folder_name,
)
from testyard.core.store.artifacts import Artifacts
from testyard.core.store.results import save_report
from testyard.core.store.runs import Runs
from testyard.core.store.schema import bisections, runs

DAY = 86400
BUILD_AND_TEST = """
    [pool.local]
    workdir = "../work dir"
    [[stage]]
    name = "build"
    kind = "build"
    command = 'echo >> "$TRACE/built"; cp source.txt out.bin'
    artifacts = ["out.bin"]
    [[stage]]
    name = "unit"
    needs = ["build"]
    command = 'echo the log; echo >> "$TRACE/tested"; test ! -e "$TRACE/broken"'
"""


def prune(project, *args):
    answer = project("prune", "--json", *args)
    assert answer.status == 0, answer
    return answer.json


def stored(days_ago, verdict=Verdict.PASSED, size=0, folder=None, purpose="local", change=None):
    """A run with a log and a snapshot. Returns its folder."""
    bench = CommandContext()
    database, created = bench.database, time.time() - days_ago * DAY
    archive = database.home / "snapshots" / f"{os.urandom(16).hex()}.tar"
    origin = Provenance(repository=bench.project.repository, purpose=purpose, change=change)
    plan, snapshot = Plan(request=Request(), stages=()), Snapshot(str(archive), ".")
    run = Runs(database).create(plan, origin, bench.project.root, "python", 1, snapshot)
    folder = folder or database.home / "runs" / run_folder_name(run.id, created)
    for file in (archive, folder / "s-1.1" / "output.log"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(size // 2))
    state = AttemptState.FINISHED
    attempt = Attempt(run=run.id, stage="s", shard="s-1", number=1, folder=file.parent, state=state)
    Runs(database).add_attempt(attempt)
    with database.write() as connection:
        connection.execute(update(runs).filter_by(id=run.id).values(created=created))
        if verdict:
            outcome = Outcome.PASSED if verdict is Verdict.PASSED else Outcome.FAILED
            report = Report(verdict=verdict, tests=(Result("t", "s", outcome),))
            save_report(connection, database.home, run, report)
    database.close()
    return folder


def test_files_go_while_history_stays_and_reuse_lifts_no_failure(project):
    project.config(BUILD_AND_TEST)
    project.write(".gitignore", "out.bin")
    project.write("source.txt", "one")
    project.commit()
    home, work = project.root / ".testyard", project.root.parent / "work dir"
    assert project.run().status == 0
    (project.trace / "broken").touch()
    assert project.run().status == 1
    costs, plan = project("costs", "--json").json, project.plan().json

    # The later run goes first, as when the earlier one was still active at the time.
    with CommandContext().database.write() as connection:
        assert pruning.mark_pruned(connection, 2, pruning.Gone.FILES)
    assert prune(project)["runs"] == [2]
    assert (len(list(work.glob("runs/*"))), len(list(home.glob("artifacts/*")))) == (1, 1)
    assert (project("costs", "--json").json, project.plan().json) == (costs, plan)
    shown = project("show")
    assert (shown.status, "logs and artifacts have been pruned" in shown.stdout) == (1, True)
    assert "run 2 has no logs, since it was pruned" in project("logs").stderr
    assert "have been pruned" in project("show", "--artifacts", "../out").stderr
    assert "the log" in project("logs", 1).stdout
    assert project.run("--reuse-test").outcomes == {"build": "passed", "unit": "failed"}

    before = sorted(project.root.parent.rglob("*"))
    listed = prune(project, "--keep", 0, "--dry-run")
    assert sorted(project.root.parent.rglob("*")) == before
    assert "the log" in project("logs", 1).stdout
    assert prune(project, "--keep", 0) == listed | {"dry_run": False}
    assert (listed["runs"], [*work.glob("runs/*"), *home.glob("artifacts/*")]) == ([3, 1], [])
    assert project("prune", "--keep", 0).stdout == "Removed nothing.\n"


def test_a_stage_does_not_run_without_an_artifact_that_vanished(project, monkeypatch):
    project.config(BUILD_AND_TEST)
    project.write("source.txt", "one")
    take = Artifacts.take

    def take_and_lose(self, source, digest):
        return take(self, source, digest) and not self.path(digest).unlink()

    monkeypatch.setattr(Artifacts, "take", take_and_lose)
    run = project.run()
    assert (run.json["verdict"], project.notes("tested")) == ("incomplete", [])
    assert "the artifact out.bin of build-1 is gone" in run.remarks


@pytest.mark.parametrize(
    ("args", "gone"),
    [
        ((), [2]),
        (("--older-than", "5d"), [3, 2]),
        (("--keep", 1), [4, 3, 2]),
        (("--keep", 9), []),
        (("--max-size", "2.5MiB"), [4, 3, 2]),  # the active run counts, and no older run slips in
        (("--keep", 3, "--older-than", "5d"), [3, 2]),
    ],
)
def test_age_count_and_size_each_bound_the_ended_runs(project, args, gone):
    megabyte = 1 << 20
    folders = [stored(90, None, megabyte), stored(40), stored(10), stored(2, size=megabyte)]
    folders.append(stored(1, size=megabyte))
    pruned = prune(project, *args)
    assert (pruned["runs"], pruned["active"]) == (gone, [1])
    assert [at for at, one in enumerate(folders, 1) if not one.exists()] == sorted(gone)
    assert len(list(project.root.glob(".testyard/snapshots/*"))) == 5 - len(gone)


def test_only_what_testyard_made_is_removed(project):
    precious = project.write("../precious/data.txt", "mine")
    merged = stored(50, folder=project.root / "runs" / "downloaded", purpose="merge")
    folder = stored(50)
    (folder / "link").symlink_to(precious.parent)
    project.write(folder / "locked/inner/file", "").parent.chmod(0o500)
    moved = stored(50)
    moved.rename(precious.parent / "moved")
    moved.symlink_to(precious.parent / "moved")
    old = [f"artifacts/{'a' * 64}", f"snapshots/{'b' * 32}.tar"]
    foreign = ["artifacts/notes.txt", "snapshots/mine.tar", "runs/7-abc/file"]
    for name in (*old, *foreign):
        os.utime(project.write(f".testyard/{name}", ""), (0, 0))
    stored(0, None)  # while it is active, what has just been written may be its own
    fresh = [f"artifacts/{'c' * 64}", f"snapshots/{'d' * 32}.tar"]
    for name in fresh:
        project.write(f".testyard/{name}", "")
    prune(project)
    left = [name for name in (*old, *foreign, *fresh) if Path(".testyard", name).exists()]
    assert (left, folder.exists()) == ([*foreign, *fresh], False)
    assert precious.exists()
    assert all((one / "s-1.1/output.log").exists() for one in (merged, moved))


def test_a_cancelled_run_is_either_resumed_or_pruned(project):
    stored(50, Verdict.CANCELLED)
    stored(50, Verdict.CANCELLED)
    database = CommandContext().database
    Runs(database).reopen(1)
    with database.write() as connection:
        assert not pruning.mark_pruned(connection, 1, pruning.Gone.FILES)
    assert prune(project)["runs"] == [2]
    answer = project("resume", 2)
    assert (answer.status, "the files of run 2 have been pruned" in answer.stderr) == (2, True)


def test_a_servers_run_stays_until_the_bot_has_reported_it(project, monkeypatch):
    config = """
        state = "state"
        prune = { keep = 0 }
        pool.local.trusted = true
        repository = [{ forge = "github", name = "acme/kernels", token_env = "TOKEN" }]
    """
    path = project.write("server.toml", config)
    monkeypatch.setenv("TESTYARD_HOME", "state")
    stored(0, purpose="branch")
    database = CommandContext().database
    monkeypatch.delenv("TESTYARD_HOME")
    with database.write() as connection:
        order = PipelineSpec(purpose=Purpose.BRANCH, head="a" * 40, git_ref="main", branch="main")
        pipelines.add(connection, "acme/kernels", order, is_full=True)
    for phase, gone in ((Phase.RUNNING, []), (Phase.ENDED, [1])):
        with database.write() as connection:
            pipelines.change(connection, 1, run=1, phase=phase)
        assert prune(project, "--config", path)["runs"] == gone


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_old_results_go_but_for_the_latest_of_a_branch(project, monkeypatch, request, database):
    if database == "postgres":
        monkeypatch.setenv("TESTYARD_DATABASE", request.getfixturevalue("postgres"))
    monkeypatch.setattr(pruning, "RUNS_READ", 1)
    stored(500, Verdict.FAILED, purpose="branch")
    stored(400, purpose="branch")
    stored(400, purpose="pull_request")
    stored(100, purpose="pull_request")
    assert prune(project)["results"] == [3, 1]
    assert prune(project, "--history", "50d")["results"] == [4]
    assert project("show", 2, "--json").outcomes == {"t": "passed"}
    shown = project("show", 1, "--json", "--junit", "old.xml")
    assert (shown.status, shown.tests, "results, logs" in shown.remarks) == (1, {}, True)
    assert "<error" in (project.root / "old.xml").read_text()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_bisection_under_way_keeps_its_builds(project, monkeypatch, request, database):
    if database == "postgres":
        monkeypatch.setenv("TESTYARD_DATABASE", request.getfixturevalue("postgres"))
    for days_ago, number in ((3, 1), (0.1, 1), (0.1, 2), (3, 3)):  # the third was abandoned
        stored(days_ago, purpose="bisect", change=f"bisection {number}")
    stored(4)
    with CommandContext().database.write() as connection:
        rows = [{"repository": "r", "has_ended": one, "body": ""} for one in (False, True, False)]
        connection.execute(insert(bisections), rows)
    pruned = prune(project, "--keep", 0)
    assert (pruned["active"], pruned["runs"]) == ([2, 1], [3, 4, 5])


def test_an_image_stays_if_another_state_or_a_new_run_has_taken_it_up(project, monkeypatch):
    stored(50)
    archives = [project.write(f"../images/{name}.tar", "") for name in ("idle", "new", "theirs")]
    for path in archives[:2]:
        os.utime(path, (0, 0))
    files_of = pruning._files_of

    def with_images(database, run):
        files = files_of(database, run)
        if run.id == 1:
            stored(0, None)  # begins while the others are decided
        files.images = {"sha256:a"}
        files.archives = set(archives if run.id == 1 else archives[1:2])
        return files

    monkeypatch.setattr(pruning, "_files_of", with_images)
    prune(project)
    assert [path.exists() for path in archives] == [False, True, True]


def test_a_database_without_runs_claims_no_file(project):
    """As in a server's folder, when TESTYARD_DATABASE was forgotten."""
    CommandContext().database.close()
    artifact = project.write(f".testyard/artifacts/{'a' * 64}", "")
    os.utime(artifact, (0, 0))
    assert (prune(project)["paths"], artifact.exists()) == ([], True)


def test_without_a_state_none_is_made(project):
    assert project("prune").stdout == "Removed nothing.\n"
    assert not (project.root / ".testyard").exists()
