"""`wrapper`: words that go before pytest."""

import os
import signal
import subprocess
import sys

import pytest

from testyard.worker import processes


def wrap(project, script, keys=""):
    project.config(f'[tests]\nroot = "tests"\nwrapper = ["ci/wrap.sh"]\n{keys}')
    project.write("ci/wrap.sh", f"#!/bin/bash\n{script}\n").chmod(0o755)


@pytest.mark.parametrize("script", ['WRAPPED=1 "$@"; exit $?', 'WRAPPED=1 "$@" || true'])
def test_results_are_pytests_own_whatever_status_it_hands_on(project, script):
    wrap(project, script, "retries = 1")
    tests = """
    def test_wrapped(): assert os.environ["WRAPPED"]
    def test_fails(): assert False
    def test_flaky(): note("tried"); assert noted("tried") > 1
    def test_crashes(): os.abort()
    """
    project.tests(tests, "tests/test_a.py")
    run = project.run()
    assert (run.status, run.remarks) == (1, "")
    assert list(run.outcomes.values()) == ["passed", "failed", "flaky", "crashed"]


@pytest.mark.parametrize(
    ("script", "told"),
    [
        (
            "echo no licence",
            "wrap.sh exited with status 0 without having started pytest no licence",
        ),
        ("sleep 600", "wrap.sh was ended without having started pytest"),
        ('"$@"; echo 3 bad reads; exit 9', "exited with status 9 after the last test"),
        ('"$@"; sleep 600', "did not exit after the last test"),
        ('"$@" & until [ -e "$TRACE/ran" ]; do sleep 0.1; done', ""),
    ],
)
def test_one_that_fails_or_leaves_pytest_out_is_no_pass(project, script, told):
    wrap(project, script, 'import_timeout = "8s"')
    project.tests("def test_a(): note('ran'); time.sleep(2)", "tests/test_a.py")
    run = project.run()
    assert (run.status, told in run.remarks) == (1, True), run
    assert not project.processes()


def test_a_second_pytest_cannot_lift_the_failure_of_the_first(project):
    wrap(project, '"$@"; "$@"')
    project.tests('def test_a(): note("tried"); assert noted("tried") > 1', "tests/test_a.py")
    run = project.run()
    assert (run.json["verdict"], run.outcomes) == ("failed", {"test_a": "failed"})
    assert "the wrapper starts pytest more than once" in run.remarks


def test_one_that_is_missing_is_wrong_use(project):
    project.config('[tests]\nwrapper = ["no-such-wrapper"]')
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, "cannot start no-such-wrapper" in run.remarks) == (2, True)


def test_signals_reach_pytest_through_a_shell(project):
    wrap(project, '"$@"; exit $?')
    tests = """
    @pytest.fixture
    def server():
        yield
        note("torn down")
    def stuck(): time.sleep(600)
    @pytest.mark.timeout(1)
    def test_hangs(): stuck()
    def test_held(server): hold("held")
    """
    project.tests(tests, "tests/test_a.py")
    command = project.spawn("run", "--json")
    project.held("held")
    command.send_signal(signal.SIGINT)
    run = project.finish(command)
    assert run.outcomes == {"test_hangs": "timed_out", "test_held": "not_run"}
    assert "in stuck" in run.tests["test_a.py::test_hangs"]["detail"]
    assert project.notes("torn down") and not project.processes()


# As compute-sanitizer does, it tells of what it saw in its own process, and only at the end.
SANITIZER = """
rm -f "$TRACE/bad read"; "$@"; status=$?
if [ -e "$TRACE/bad read" ]; then echo 1 error; exit {}; fi; exit $status
"""
READS_BADLY = "def test_a(): note('bad read')\n"


@pytest.mark.parametrize(
    ("status", "fault"), [(1, "assert False"), (77, "os._exit(3)"), (1, "time.sleep(600)")]
)
def test_its_error_is_not_lifted_with_a_flaky_test_in_the_same_process(project, status, fault):
    wrap(project, SANITIZER.format(status), "retries = 1")
    flaky = f"def test_b():\n    note('b')\n    if noted('b') == 1: {fault}"
    project.tests(f"{READS_BADLY}@pytest.mark.timeout(1)\n{flaky}", "tests/test_a.py")
    project.commit()
    for run in (project.run(), project.run("--reuse-test")):
        assert (run.status, f"status {status} after the last test" in run.remarks) == (1, True), run


def test_only_the_passes_of_a_process_that_crashed_run_again_and_once(project):
    wrap(project, '"$@"')
    tests = """
    def test_a(): note("ran", "a")
    def test_b(): os.abort()
    def test_c(): note("ran", "c")
    def test_d(): os.abort()
    def test_e(): note("ran", "e")
    def test_f(): assert False
    """
    project.tests(tests, "tests/test_a.py")
    outcomes = list(project.run().outcomes.values())
    assert outcomes == ["passed", "crashed", "passed", "crashed", "passed", "failed"]
    assert "".join(project.notes("ran")) == "aceac"


@pytest.mark.parametrize(
    ("is_lost", "then"), [(False, ["resume"]), (False, ["run", "--reuse-test"]), (True, ["resume"])]
)
def test_a_pass_that_it_could_not_judge_is_neither_kept_nor_reused(project, is_lost, then):
    wrap(project, SANITIZER.format(77))
    project.tests(READS_BADLY + "def test_b(): hold('b')", "tests/test_a.py")
    project.write(".gitignore", "__pycache__")
    project.commit()
    command = project.spawn("run", "--json")
    project.held("b")
    if is_lost:
        os.killpg(command.pid, signal.SIGKILL)
        for process in sorted(project.processes(), key=lambda one: one.born):
            processes.send(process.pid, signal.SIGKILL)
    else:
        command.send_signal(signal.SIGINT)
        reason = project.finish(command).tests["test_a.py::test_a"]["reason"]
        assert reason == "passed, but its wrapper has not ended cleanly"
    project.release("b")
    run = project(*then, "--json")
    assert (run.status, "status 77 after the last test" in run.remarks) == (1, True), run


@pytest.mark.parametrize(
    ("conftest", "status"),
    [
        ("import atexit; atexit.register(os.kill, os.getpid(), signal.SIGSEGV)", 1),
        ("import ctypes; c = ctypes.CDLL(None); c['__cxa_atexit'](c.abort, None, None)", 1),
        ("import atexit; atexit.register(os._exit, 3)", 1),
        ("def pytest_unconfigure(): raise RuntimeError", 1),
        ("def pytest_terminal_summary(): raise RuntimeError", 1),
        ("def pytest_unconfigure(): os._exit(0)", 0),
        ("def pytest_unconfigure(): sys.exit()", 0),
    ],
)
def test_pytests_own_ending_counts_though_the_wrapper_hides_it(project, conftest, status):
    wrap(project, '"$@" 2>&1 | cat')
    project.tests(conftest, "tests/conftest.py")
    project.tests("def test_a(): pass", "tests/test_a.py")
    run = project.run()
    assert (run.status, "pytest ended badly" in run.remarks) == (status, bool(status)), run


def test_one_that_adds_options_is_told_where_they_belong(project):
    wrap(project, '"$@" -k a')
    project.tests("def test_a(): pass", "tests/test_a.py")
    run = project.run()
    told = "the wrapper adds -k a to the command that it is given Give pytest's options in args."
    assert (run.status, run.remarks) == (2, told)


def test_wrong_use_that_shows_after_a_test_has_run_is_told_once(project):
    wrap(project, '"$@"; "$@"; true')
    project.tests("def test_a(): pass", "tests/test_a.py")
    command = [sys.executable, "-m", "testyard", "run"]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (run.returncode, run.stdout.count("starts pytest more than once")) == (2, 1), run
