"""Sharding changes neither which tests run nor how they end."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from testyard.cli.context import CommandContext
from testyard.core.model.history import job_key
from testyard.core.store.runs import Runs

TRACED = """
    import os, pytest
    @pytest.fixture(autouse=True)
    def trace(request):
        with open(os.path.join(os.environ["TRACE"], "ran"), "a") as file:
            file.write(f"{request.node.nodeid} {os.environ['TESTYARD_SHARD']}\\n")
"""


def ran(project):
    """Each test's shard since the last call. No test may have run twice."""
    lines = [line.rsplit(" ", 1) for line in project.notes("ran")]
    (project.trace / "ran").unlink()
    assert len(dict(lines)) == len(lines)
    return dict(lines)


def many(count):
    return f"@pytest.mark.parametrize('n', range({count}))\ndef test_n(n): time.sleep(0.05)\n"


def test_tests_that_come_and_go_between_runs_each_run_once(project):
    project.config("[tests]\nshards = 3")
    project.write("conftest.py", TRACED)
    for name in "abc":
        project.tests(many(4), f"test_{name}.py")
    assert project.run("-j", "3").status == 0
    assert len(set(ran(project).values())) == 3

    (project.root / "test_a.py").unlink()
    project.tests(many(6), "test_b.py")
    project.tests(many(2), "test_new.py")
    run = project.run("-j", "3")
    shard_of = ran(project)
    assert (run.status, run.remarks) == (0, "")
    assert set(run.tests) == set(shard_of)
    assert len(shard_of) == 12
    assert shard_of["test_b.py::test_n[5]"] == shard_of["test_b.py::test_n[0]"]
    assert not any(
        "test_a.py" in id for ids in project.plan("-j", "3").shards.values() for id in ids
    )


def test_each_shard_collects_everything_as_plain_pytest_would(project):
    project.config("[tests]\nshards = 2")
    project.write("registry.py", "NAMES = []")
    project.write(
        "conftest.py",
        TRACED
        + """
    def pytest_collection_modifyitems(items):
        assert len(items) == 3
    """,
    )
    project.tests("import registry; registry.NAMES += ['x', 'y']\ndef test_fill(): pass")
    project.tests(
        "import registry\n@pytest.mark.parametrize('n', registry.NAMES)\ndef test_use(n): pass",
        "test_b.py",
    )
    assert project.run("-j", "2").status == 0
    assert Counter(ran(project).values()) == {"tests-1": 2, "tests-2": 1}


def test_explicit_targets_and_hostile_addopts_lose_and_double_nothing(project):
    project.config("[tests]\nshards = 2")
    project.write("pytest.ini", "[pytest]\naddopts = -x -p xdist.plugin -n 2 --basetemp=scratch")
    project.write("conftest.py", TRACED)
    project.tests("def test_1(tmp_path): assert False\ndef test_2(tmp_path): pass")
    project.tests("def test_3(tmp_path): pass\ndef test_not_asked(): pass", "test_b.py")
    project.tests("import no_such_module", "test_c.py")
    targets = "test_a.py", "test_a.py::test_2", "test_b.py::test_3", "test_c.py"
    run = project.run("-j", "2", "--maxfail", "0", *targets)
    assert run.outcomes == {
        "test_c.py": "failed",
        "test_1": "failed",
        "test_2": "passed",
        "test_3": "passed",
    }
    assert len(ran(project)) == 3
    assert len(list((project.root / "scratch").glob("tests-*"))) == 2


def test_parameters_from_a_set_reach_one_shard_each(project):
    project.tests("""
        @pytest.mark.parametrize("box", [[letter] for letter in set("abcdefgh")])
        def test_box(box): note("letters", box[0])
    """)
    assert project.run("-j", "4").status == 0
    assert sorted(project.notes("letters")) == list("abcdefgh")


def test_shards_that_collect_different_tests_are_no_pass(project):
    project.tests("""
        import uuid
        @pytest.mark.parametrize("value", [uuid.uuid4().hex for _ in range(4)])
        def test_random(value): pass
    """)
    run = project.run("-j", "2")
    assert (run.status, run.json["verdict"]) == (3, "incomplete")
    assert "collected different sets" in run.remarks


def test_no_more_shards_are_launched_than_history_knows_tests(project):
    project.tests("def test_only(): pass")
    assert project.run().status == project.run("-j", "4").status == 0
    assert len(list(project.root.glob(".testyard/runs/2-*/*"))) == 1


def test_fixed_shards_without_history_divide_what_they_collect(project):
    project.config("""
        [[stage]]
        name = "build"
        command = "true"
        [[stage]]
        name = "unit"
        needs = ["build"]
        shards = 3
    """)
    project.write("conftest.py", TRACED)
    project.tests(many(7))
    project.tests(many(2), "test_b.py")
    assert project.run("-j", "2").status == 0
    assert Counter(ran(project).values()) == {"unit-1": 3, "unit-2": 3, "unit-3": 3}


def test_shared_setup_is_timed_apart_and_paid_once(project):
    for name in "abcd":
        project.tests(
            """
            @pytest.fixture(scope="module")
            def model():
                note("loads")
                time.sleep(0.4)
                yield
                time.sleep(0.2)
            @pytest.mark.parametrize("n", range(8))
            def test_n(model, n): time.sleep(0.01)
            """,
            f"test_{name}.py",
        )
    cold = project.run("-j", "4")
    assert len(project.notes("loads")) == 4
    assert max(test["seconds"] for test in cold.tests.values()) < 0.2
    plan = project.plan("-j", "4")
    assert [len({id.split("::")[0] for id in ids}) for ids in plan.shards.values()] == [1] * 4
    for shard in plan.json["stages"][0]["shards"]:
        assert shard["seconds"] - sum(entry["seconds"] for entry in shard["entries"]) >= 0.6


def test_nested_parametrised_and_class_fixtures_and_the_job_have_their_own_prices(project):
    project.config('[tests]\nsetup = "sleep 0.3"')
    project.tests("""
        import unittest
        @pytest.fixture(scope="session", params=["small", "large"])
        def weights(request): time.sleep(0.1 if request.param == "small" else 0.5)
        @pytest.fixture(scope="module")
        def engine(request): request.getfixturevalue("cache")
        @pytest.fixture(scope="module")
        def cache(): time.sleep(0.5)
        def test_weights(weights): pass
        def test_first_user(engine): pass
        def test_cached_user(engine): pass
        class Suite(unittest.TestCase):
            @classmethod
            def setUpClass(cls): time.sleep(0.3)
            def test_method(self): pass
    """)
    assert project.run().status == 0
    history = CommandContext().history("cpu")
    price = {key: timing.seconds for key, timing in history.fixtures.items()}
    assert 0.1 <= price["weights@session[weights=small]"] < 0.5
    assert price["weights@session[weights=large]"] >= 0.5
    assert price["cache@test_a.py"] >= 0.5 > price.get("engine@test_a.py", 0)
    (key,) = history.tests["test_a.py::Suite::test_method"].fixtures
    assert price[key] >= 0.3
    assert history.startups[job_key("tests")].seconds >= 0.3


@pytest.mark.parametrize("body", ["pytest.skip()", "os._exit(1)", "assert False"])
def test_a_test_that_ends_early_keeps_its_estimate(project, body):
    def estimate():
        return project.plan().json["stages"][0]["shards"][0]["entries"][0]

    project.tests("def test_slow(): time.sleep(0.3)\ndef test_other(): pass")
    project.run()
    before = estimate()
    assert before["seconds"] >= 0.3
    project.tests(f"def test_slow(): {body}\ndef test_other(): pass")
    run = project.run()
    assert estimate() == before
    assert ("passed before" in run.remarks) == ("skip" in body)


def test_a_cancelled_test_keeps_its_estimate(project):
    project.tests("def test_slow(): hold('slow')\ndef test_other(): pass")
    project.release("slow")
    assert project.run().status == 0
    before = CommandContext().history("cpu")
    for name in ("slow", "slow.released"):
        (project.trace / name).unlink()
    with ThreadPoolExecutor() as pool:
        pool.submit(
            lambda: (project.held("slow"), Runs(CommandContext().database).request_cancel(2))
        )
        assert project.run().json["verdict"] == "cancelled"
    after = CommandContext().history("cpu")
    assert len(before.tests) == 2 and after.tests == before.tests
    assert after.startups[job_key("tests")] == before.startups[job_key("tests")]


def test_a_stage_whose_tests_all_skip_fails_but_a_shard_of_skips_does_not(project):
    project.tests("@pytest.mark.skipif(True, reason='no cuda')\ndef test_gpu(): pass")
    project.tests("@pytest.mark.xfail(run=False)\ndef test_known(): pass", "test_x.py")
    run = project.run("--junit", "junit.xml")
    assert (run.status, run.outcomes) == (1, {"test_gpu": "skipped", "test_known": "xfailed"})
    assert "no cuda" in run.remarks
    assert "<error" in (project.root / "junit.xml").read_text()
    project.config("[tests]\nshards = 2")
    project.tests("def test_cpu(): pass", "test_b.py")
    run = project.run(".")
    assert (run.status, len({test["shard"] for test in run.tests.values()})) == (0, 2)


def test_an_outage_of_a_model_hub_gives_no_estimate(project):
    project.tests("def test_download(): raise OSError('429 Client Error: Too Many Requests')")
    assert project.run().status == 1
    assert not project.plan().json["stages"][0]["measured"]


def test_numbered_shards_pass_over_a_name_that_another_stage_has_given(project):
    project.config('[[stage]]\nname = "A"\n[[stage]]\nname = "B"\nshard_names = ["A-2"]')
    project.tests("def test_1(): pass\ndef test_2(): pass")
    assert list(project.plan("-j", "2").shards) == ["A-1", "A-3", "A-2"]
    assert project.run("-j", "2").status == 0
