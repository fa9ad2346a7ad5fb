"""What each release has stored opens, whole, in this one."""

import json
import os
import socket
import sqlite3
import sys

import pytest
from upgrades.record import RELEASES, make_repository

from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.core.store.schema import REVISION


@pytest.fixture(params=sorted(RELEASES.glob("*.json")), ids=lambda path: path.stem)
def release(request, project):
    text = request.param.read_text().replace("<ROOT>", str(project.root))
    release = json.loads(text.replace("<PREFIX>", sys.prefix))
    make_repository(project.root, release["project"])
    for name, content in release["files"].items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name).write_text(content)
    project.write(".testyard/.gitignore", "*")
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.executescript("\n".join(release["database"]))
    return release


def with_keys_of(old, new):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return {key: with_keys_of(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_its_runs_history_saved_plan_and_attempts_open(release, project):
    for shown in release["shown"]:
        assert with_keys_of(shown, project("show", shown["run"], "--json").json) == shown
    assert "what it printed" in project("logs", 1, "test_fails").stdout
    assert project("show", 1, "--artifacts", "dist/kept").status == 1
    assert (project.root / "dist/kept/Build-1/dist/built").read_text() == "kernels\n"
    assert all(stage["measured"] for stage in project.plan().json["stages"])
    costs = project("costs", "--json", "--since", "36500d").json
    assert {one["name"] for one in costs["stages"]} == {"Build", "Unit"}

    outcomes = {"test_fails": "failed", "test_waived": "waived", "test_holds": "passed"}
    outcomes |= {"test_passes[a b]": "passed", r"test_passes[caf\xe9]": "passed"}
    assert project("resume", 2, "--json").outcomes == outcomes | {"Build": "passed"}
    project("run-shard", "plan.json", "Unit-2", "--output", "out/Unit-2")
    assert project("merge", "plan.json", "out", "--json").outcomes == outcomes


@pytest.mark.parametrize(("command", "verdict"), [("resume", "failed"), ("cancel", "cancelled")])
def test_a_run_that_it_left_unfinished_can_be_ended(release, project, command, verdict):
    """Its owner and its jobs were killed, as by the restart before an upgrade."""
    dead = f"{socket.gethostname()} {os.getpid()} 1"
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.execute("UPDATE runs SET verdict = NULL, cancel_requested = 0 WHERE id = 2")
        launched = "UPDATE attempts SET state = 'launched', handle = ? WHERE state = 'cancelled'"
        assert database.execute(launched, [dead]).rowcount
    for marker in project.root.glob(".testyard/runs/2-*/*/cancel"):
        marker.unlink()
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "born": 1}
        marker.with_name("claim").write_text(json.dumps(claim))
    answer = project(command, 2, "--json")
    assert answer.json.get("verdict") == verdict, answer
    outcomes = project("show", 2, "--json").outcomes
    assert outcomes["test_holds"] == ("passed" if command == "resume" else "not_run")


def test_an_attempt_that_reached_its_time_limit_is_still_known_for_it(release, project):
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        has_field = "timed_out" in [
            row[1] for row in database.execute("PRAGMA table_info(attempts)")
        ]
        change = "timed_out = 1" if has_field else "reason = 'its job reached the time limit on n1'"
        database.execute(f"UPDATE attempts SET {change} WHERE shard = 'Unit-1'")
    attempts = Runs(Database(project.root / ".testyard", None)).attempts(1)
    assert [one.shard for one in attempts if one.timed_out] == ["Unit-1"]


def test_a_stage_in_which_nothing_ran_is_known_for_it(release, project):
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        if "is_idle" in [row[1] for row in database.execute("PRAGMA table_info(stage_results)")]:
            database.execute("UPDATE stage_results SET is_idle = 1 WHERE stage = 'Build'")
        of_build = "SELECT id FROM tests WHERE stage = 'Build'"
        database.execute(f"UPDATE results SET outcome = 'waived' WHERE test IN ({of_build})")
    stages = project("show", 1, "--json").json["stages"]
    assert [one["state"] for one in stages] == ["nothing_ran", "failed"]


def test_this_schema_is_recorded():
    assert (RELEASES / f"{REVISION}.json").exists(), "see tests/upgrades/record.py"
