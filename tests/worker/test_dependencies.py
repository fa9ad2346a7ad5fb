"""Tests that say which others they need."""

import pytest

CHAIN = """
    @pytest.mark.dependency()
    def test_build(): note("built"); {build}
    def test_between(): {between}
    @pytest.mark.dependency(depends=["test_build"])
    def test_use(): assert 0
"""


@pytest.fixture
def chain(project):
    project.write("pytest.ini", "[pytest]\naddopts = -p pytest_dependency -p pytest_order.plugin")
    return lambda build="", between="pass": project.tests(CHAIN.format(**locals()))


@pytest.mark.parametrize("key", ["shards = 3", 'isolate = "test"', "restart_after_leak = true"])
def test_neither_a_shard_nor_a_process_of_its_own_parts_them(project, chain, key):
    chain(between="subprocess.Popen(['sleep', '600'])")
    project.config(f"[tests]\n{key}")
    run = project.run()
    assert (run.status, run.outcomes["test_use"], len(project.notes("built"))) == (1, "failed", 1)


def test_links_across_files_by_name_by_order_and_at_run_time_hold_too(project, chain):
    project.write("state.py", "done = set()")
    for name, text in {
        "a": "@pytest.mark.dependency(name='engine')\ndef test_a(): pass",
        "b": "@pytest.mark.dependency(depends=['engine'], scope='session')\ndef test_b(): assert 0",
        "c": "@pytest.mark.order(after='test_d.py::test_d')\ndef test_c(): assert 'd' in done",
        "d": "def test_d(): done.add('d')",
        "e": "from pytest_dependency import depends\n"
        "@pytest.mark.dependency()\ndef test_e1(): pass\n"
        "def test_e2(request): depends(request, ['test_e1']); assert 0",
    }.items():
        project.tests(f"from state import done\n{text}", f"test_{name}.py")
    run = project.run("-j", "6", "--disable-fail-fast")
    assert {test for test, outcome in run.outcomes.items() if outcome != "passed"} == {
        "test_b",
        "test_e2",
    }
    assert run.json["counts"] == {"passed": 4, "failed": 2}


def test_after_a_crash_the_prerequisite_runs_again(project, chain):
    chain(between="os.abort()")
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "crashed", "failed"]
    assert len(project.notes("built")) == 2


def test_a_test_whose_prerequisite_crashed_or_is_waived_has_not_run(project, chain):
    chain(build="os.abort()")
    assert list(project.run().outcomes.values()) == ["crashed", "passed", "not_run"]
    project.config('[tests]\nwaivers = "waives.txt"')
    project.write("waives.txt", "test_a.py::test_build SKIP (it crashes)")
    run = project.run()
    assert (run.status, run.outcomes["test_use"]) == (3, "not_run")
    assert "depends on test_a.py::test_build" in run.tests["test_a.py::test_use"]["reason"]


def test_a_retry_that_lifts_the_prerequisite_runs_what_waited_for_it(project, chain):
    chain(build="assert noted('built') > 1")
    run = project.run("--retries", "1")
    assert (run.status, list(run.outcomes.values())) == (1, ["flaky", "passed", "failed"])


def test_a_reused_prerequisite_runs_again(project, chain):
    chain()
    project.commit()
    assert project.run().status == 1
    assert project.run("--reuse-test").outcomes["test_use"] == "failed"


@pytest.mark.parametrize(
    ("build", "outcome"), [("assert 0", "failed"), ("pytest.skip()", "skipped")]
)
def test_a_skip_that_pytest_would_give_too_stays_one(project, chain, build, outcome):
    chain(build=build)
    outcomes = project.run("-j", "2").outcomes
    assert (outcomes["test_build"], outcomes["test_use"]) == (outcome, "skipped")


def test_a_call_that_names_a_test_in_another_file_keeps_the_two_together(project, chain):
    project.tests("@pytest.mark.dependency()\ndef test_a(): os.environ['BUILT'] = '1'")
    project.tests(
        """
        from pytest_dependency import depends
        def test_b(request):
            depends(request, ["test_a.py::test_a"], scope="session")
            assert "BUILT" not in os.environ
        """,
        "test_b.py",
    )
    project.commit()
    for flags in (["-j", 2, "--", "--ignore-unknown-dependency"], ["-j", 2], ["--reuse-test"]):
        assert project.run(*flags).outcomes["test_b"] == "failed"
