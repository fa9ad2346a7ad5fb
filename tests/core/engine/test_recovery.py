"""Signals, cancelling, resuming, and runs side by side."""

import os
import signal
import sqlite3
import subprocess
import sys

import pytest
from harness import is_running, wait_for

from testyard.cli.context import CommandContext
from testyard.core.engine.owner import drive
from testyard.core.engine.reconciler import Reconciler
from testyard.core.model.request import Request
from testyard.core.store.database import Unreachable
from testyard.worker import processes
from testyard.worker.folder import AttemptFolder

HELD_IN_THE_MIDDLE = """
    @pytest.fixture
    def server():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        yield
        note("torn down")
        if noted("middle.released"):
            child.kill()
            child.wait()
    def test_first(): note("ran", "first")
    def test_middle(server): hold("middle")
    def test_last(): note("ran", "last")
"""
CUT_SHORT = {"test_first": "passed", "test_middle": "not_run", "test_last": "not_run"}


def family_of(pid):
    """pytest, its keeper and its supervisor."""
    keeper = processes.look_up(pid).parent
    return {"pytest": pid, "keeper": keeper, "supervisor": processes.look_up(keeper).parent}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_keeps_results_and_leaves_nothing(project, number):
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run", "--json")
    project.held("middle")
    os.killpg(command.pid, number)
    run = project.finish(command)
    assert (run.status, run.json["verdict"], run.outcomes) == (130, "cancelled", CUT_SHORT)
    assert project.notes("torn down")
    assert not project.processes()


def test_cancel_stops_a_run_from_outside_and_resume_takes_it_up_again(project):
    project.tests(HELD_IN_THE_MIDDLE)
    project.commit()
    command = project.spawn("run", "--json")
    project.held("middle")
    unfinished = project("show", "--json")
    assert (unfinished.status, unfinished.json["finished"]) == (3, False)
    assert project("cancel").stdout == "Run 1 is cancelled.\n"
    assert project.finish(command).outcomes == CUT_SHORT
    assert not project.processes()

    project.write("helper.py", "")
    assert "working tree has changed" in project("resume").stderr
    (project.root / "helper.py").unlink()
    project.release("middle")
    assert project("resume", "--json").status == 0
    assert project.notes("ran") == ["first", "last"]


def test_cancel_ends_a_test_that_ignores_signals_after_its_command_was_killed(project):
    project.tests("""
        def test_stubborn():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            hold("stubborn")
    """)
    command = project.spawn("run")
    project.held("stubborn")
    command.kill()
    assert project("cancel").status == 0
    assert not project.processes()
    assert project("show", "--json").outcomes == {"test_stubborn": "not_run"}


@pytest.mark.parametrize("victims", [[], ["supervisor"], ["supervisor", "keeper", "pytest"]])
def test_after_kill_9_resume_repeats_tests_only_if_their_process_was_lost(project, victims):
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run")
    family = family_of(project.held("middle"))
    os.killpg(command.pid, signal.SIGKILL)
    for victim in victims:
        processes.send(family[victim], signal.SIGKILL)
    if victims:
        wait_for(lambda: not is_running(family["pytest"]))
    project.release("middle")
    run = project("resume", "--json")
    assert (run.status, set(run.outcomes.values())) == (0, {"passed"})
    assert project.notes("ran") == ["first"] * (1 + bool(victims)) + ["last"]
    assert len(project.notes("middle")) == 1 + bool(victims)
    assert not project.processes()
    assert project("resume", "--json").json == run.json


def test_an_attempt_launched_twice_runs_once(project):
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run")
    project.held("middle")
    command.kill()
    command.wait()
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.execute("UPDATE attempts SET state = 'stored', handle = ''")
    folder = AttemptFolder(next(project.root.glob(".testyard/runs/*/*")))
    subprocess.run([sys.executable, "-I", folder.worker, "supervise", folder.path], check=True)
    project.release("middle")
    assert project("resume").status == 0
    assert (project.notes("ran"), len(project.notes("middle"))) == (["first", "last"], 1)


def test_a_test_that_kills_its_parent_twice_has_crashed(project):
    project.tests("""
        def test_first(): note("ran")
        def test_kills_the_keeper(): os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)
        def test_last(): pass
    """)
    run = project.run()
    assert (run.status, list(run.outcomes.values())) == (1, ["passed", "crashed", "passed"])
    assert run.remarks.count("during test_a.py::test_kills_the_keeper") == 2
    assert len(project.notes("ran")) == 2


def test_a_failure_whose_teardown_was_cut_short_still_counts(project):
    project.tests("""
        @pytest.fixture
        def slow():
            yield
            hold("teardown")
        def test_a(slow): assert noted("teardown")
    """)
    command = project.spawn("run")
    project.held("teardown")
    command.kill()
    project("cancel")
    project.release("teardown")
    assert project("resume", "--json").outcomes == {"test_a": "flaky"}


def test_resume_does_not_mix_two_trees_unless_forced(project):
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run")
    project.held("middle")
    command.kill()
    project.write("library.py", "edited = True")
    project.release("middle")
    assert "working tree has changed" in project("resume", "--json").json["error"]
    assert "working tree changed" in project("resume", "--json", "--force").remarks


def test_two_runs_start_at_once_in_a_new_repository(project):
    project.tests("""
        def test_meet():
            note("here", os.environ["TMPDIR"] + os.environ["TESTYARD_PORT"])
            while noted("here") < 2:
                time.sleep(0.02)
    """)
    commands = [project.spawn("run", "--json", "--timeout", "60s") for _ in range(2)]
    runs = [project.finish(command) for command in commands]
    assert [run.status for run in runs] == [0, 0], runs
    assert {run.json["run"] for run in runs} == {1, 2}
    assert len(set(project.notes("here"))) == 2


def test_resume_of_a_run_that_has_an_owner_only_follows_it(project):
    project.tests(HELD_IN_THE_MIDDLE)
    owner = project.spawn("run", "--json")
    project.held("middle")
    follower = project.spawn("resume", "--json")
    assert f"process {owner.pid}" in follower.stderr.readline()
    project.release("middle")
    assert project.finish(owner).json == project.finish(follower).json
    assert project.notes("ran") == ["first", "last"]


def test_a_test_that_writes_its_attempts_cancel_file_is_not_launched_for_ever(project):
    project.tests("""
        def test_a():
            note("ran")
            open(os.environ["TESTYARD_ATTEMPT"] + "/cancel", "w").write("cancelled")
            time.sleep(600)
    """)
    assert (project.run().status, len(project.notes("ran"))) == (3, 3)


def test_a_run_outlasts_a_restart_of_postgresql(project, postgres, postgres_server, monkeypatch):
    monkeypatch.setenv("TESTYARD_DATABASE", postgres)
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run", "--json")
    project.held("middle")
    postgres_server.stop()
    try:
        project.release("middle")
        assert any("waiting for the database" in line for line in command.stderr)
    finally:
        postgres_server.start()
    assert (project.finish(command).status, project.notes("ran")) == (0, ["first", "last"])


def test_a_run_ends_though_nobody_reads_its_output(project):
    project.tests(HELD_IN_THE_MIDDLE)
    command = project.spawn("run", "--detailed-log")
    project.held("middle")
    command.stdout.close()
    command.stderr.close()
    project.release("middle")
    assert command.wait(60) == 0
    assert project("show").status == 0


def test_a_terminal_gets_live_progress(project):
    project.tests(HELD_IN_THE_MIDDLE)
    screen, terminal = os.openpty()
    import subprocess
    import sys

    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, "-m", "testyard", "run"], stderr=terminal, env=env):
        os.close(terminal)
        seen = b""
        while b"test_a.py::test_middle" not in seen or b" left" not in seen:
            seen += os.read(screen, 4096)
        project.release("middle")
    os.close(screen)
    assert b"1/3" in seen


def test_a_test_that_hung_until_its_attempt_was_lost_does_not_pass_alone(project):
    project.tests("""
        state = []
        def test_pollutes(): state.append(1)
        def test_victim():
            if state:  # as a time limit would end it
                stat = open(f"/proc/{os.getppid()}/stat").read()
                os.kill(int(stat.rpartition(")")[2].split()[1]), signal.SIGTERM)
                time.sleep(600)
    """)
    project.commit()
    for args in ((), ("--reuse-test",)):
        run = project.run(*args)
        assert (run.status, run.outcomes["test_victim"]) == (3, "not_run"), run


def test_a_keeper_that_is_lost_at_each_exit_leaves_no_pass(project):
    project.tests("""
        import atexit
        def test_a(): atexit.register(os.kill, os.getppid(), signal.SIGKILL)
        def test_b(): pass
    """)
    assert project.run().status == 3


def test_an_outage_just_after_the_verdict_does_not_finish_the_run_again(project, monkeypatch):
    project.tests("def test_a(): pass")
    context, finish, reports, outages = CommandContext(), Reconciler.finish, [], []
    run = context.start(context.plan(Request(), None))

    def noting_finish(*args):
        reports.append(finish(*args))
        return reports[-1]

    def show(_):
        if reports and not outages:
            outages.append(Unreachable("the database is restarting"))
            raise outages[0]

    monkeypatch.setattr(Reconciler, "finish", noting_finish)
    assert drive(context.database, run, show, lambda: False).verdict == "passed"
    assert outages and len(reports) == 1
