"""What is true of a commit, and what is true only of one run of it."""

import re

from harness import wait_for
from pytest import approx
from services.bench import ONE, Bench

from testyard.core.store.runs import Runs

CONFIG = """
[tests]
waivers = "waives.txt"
[[stage]]
name = "unit"
"""


def start(project, serve, tests, waivers=""):
    project.config(CONFIG)
    project.write(".gitignore", "__pycache__")
    project.write("waives.txt", waivers)
    project.tests(tests)
    project.commit()
    return serve()


def states(web, **params):
    return [one["state"] for one in web.get("/api/waivers", **params).json()["waivers"]]


def test_an_xfail_whose_subtest_or_teardown_fails_is_still_needed(project, serve):
    tests = """
        @pytest.fixture
        def leaky():
            yield
            assert False
        def test_teardown(leaky): pass
        def test_subtest(subtests):
            for width in (1, 2):
                with subtests.test(width=width):
                    assert width == 1
        def test_mended(): pass
    """
    names = ("mended", "teardown", "subtest")
    web = start(project, serve, tests, "".join(f"test_a.py::test_{n} XFAIL\n" for n in names))
    outcomes = project.run("-v").outcomes
    assert [outcomes[f"test_{name}"] for name in names] == ["passed", "xfailed", "xfailed"]
    assert states(web) == ["passes_again", "fails", "fails"]


def test_a_pass_with_edits_counts_for_a_waiver_while_they_last_and_on_its_branch(project, serve):
    web = start(project, serve, "def test_red(): assert False", "test_a.py::test_red SKIP")
    project.tests("def test_red(): pass")
    assert project.run("--waived").status == 0 and states(web) == ["passes_again"]
    project.git("stash")
    assert states(web) == ["not_tried"]
    assert web.get("/api/test", id="test_a.py::test_red").json()["latest"][0]["edited"]
    project.git("switch", "-c", "fix")
    project.git("stash", "pop")
    project.commit()
    assert project.run("--waived").status == 0
    project.git("switch", "main")
    assert (states(web), states(web, branch="fix")) == (["not_tried"], ["passes_again"])
    assert "No commit of nosuch is known" in web.text("/waivers", branch="nosuch")


def test_an_untracked_file_is_an_edit_only_if_the_tests_use_it(project, serve):
    web = start(project, serve, "def test_helped(): import helper")
    project.write("helper.py", "")
    assert project.run().status == 0
    assert project.run("--commit", "HEAD").status == 1
    project.git("add", "helper.py")
    project.git("commit", "-m", "the helper")
    project.write("scratch.py", "")
    assert project.run().status == 0
    runs = web.get("/api/runs").json()["runs"]
    assert [one["provenance"]["edited"] for one in runs] == [False, False, True]
    cells = re.findall('title="unit: ([^,"]*)', web.get("/commits").text)
    assert cells == ["passed", "passed", "failed"]


def test_other_options_or_company_make_no_flake_and_no_red_commit(project, serve):
    tests = """
        import warnings
        def test_warns(): warnings.warn("old")
    """
    web = start(project, serve, tests)
    assert (project.run().status, project.run("--", "-W", "error").status) == (0, 1)
    assert 'title="unit: passed whole, and failed in a partial run' in web.get("/commits").text
    assert "has failed" not in web.text("/commits")
    project.tests("seen = []\ndef test_first(): seen.append(1)\ndef test_next(): assert not seen")
    project.commit()
    assert project.run().status == 1
    assert project.run("test_a.py::test_next").outcomes == {"test_next": "passed"}
    assert project("costs", "--json").json["flaky"] == []


def test_a_file_that_cannot_be_imported_fails_its_tests_and_a_renamed_stage_is_not_red(
    project, serve
):
    web, test = start(project, serve, "def test_one(): pass"), "test_a.py::test_one"
    project.run()
    project.tests("import nope\ndef test_one(): pass")
    project.commit()
    project.run()
    (latest,) = web.get("/api/test", id=test).json()["latest"]
    assert (latest["run"], latest["outcome"]) == (2, "failed")
    assert "collection error" in web.text("/test", id=test)
    assert "unit has failed since" in web.text("/commits")
    project.config(CONFIG.replace("unit", "quick"))
    project.tests("def test_one(): pass")
    project.commit()
    project.run()
    assert "has failed" not in web.text("/commits")


def test_each_shard_of_benchmarks_holds_and_is_charged_its_own_gpus(project, serve, monkeypatch):
    bench, case = Bench(project), ONE.replace("gpus_per_node: 2", "gpus_per_node: 4")
    for name, size in (("one", 1), ("four", 4)):
        project.write(f"{name}.yaml", case.replace("size: 2", f"size: {size}"))
    bench.config('[[stage]]\nname = "Perf"\nbenchmarks = ["one.yaml", "four.yaml"]\nshards = 2')
    monkeypatch.setenv(
        "FIRST", "while not os.path.exists(os.environ['TRACE'] + '/go'): os.system('sleep .1')"
    )
    run, web = project.spawn("run"), serve()

    def listed():
        return sorted(re.findall(r"Perf-\d 1 (\d)", web.text("/pools")))

    assert wait_for(lambda: len(listed()) == 2 and listed()) == ["1", "4"]
    (project.trace / "go").touch()
    assert project.finish(run).status == 0
    costs = project("costs", "--json").json
    gpus = {one["name"]: one["gpu_hours"] * 3600 / one["seconds"] for one in costs["tests"]}
    assert gpus == approx({"one.yaml::tp2": 1, "four.yaml::tp2": 4}, rel=0.05)
    shards = [(one.shard, one.ended - one.began) for one in Runs(web.database).attempts(1)]
    held = sum(web.sources.places(1)[name]["local"] * seconds for name, seconds in shards)
    (stage,) = project("show", "--json").json["stages"]
    assert [stage["gpu_seconds"], costs["total"]["gpu_hours"] * 3600] == approx(
        [held] * 2, abs=0.01
    )


def test_a_run_shows_its_lost_tests_and_what_reuse_saved(project, serve):
    tests = """
        def test_steady(): time.sleep(0.02)
        def test_vanishing():
            if noted("gone"): pytest.skip("no driver")
    """
    web = start(project, serve, tests)
    project.run()
    project.run("--reuse-test")
    assert re.search(r"2 reused reuse saved \d", web.text("/runs/2"))
    (project.trace / "gone").write_text("\n")
    project.run()
    assert re.search("Lost tests .* no driver", web.text("/runs/3"))
