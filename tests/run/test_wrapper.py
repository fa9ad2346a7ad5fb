"""`wrapper`: words that go before pytest."""

import signal

import pytest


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
    wrap(project, '"$@" || "$@"')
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
