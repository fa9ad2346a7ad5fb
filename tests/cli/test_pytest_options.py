"""pytest's and xdist's options, as someone who comes from pytest types them."""

import re
import shlex

import pytest

from testyard.cli.context import CommandContext

THREE = """
    def test_a(): note("ran", "a")
    def test_b(): note("ran", "b"); assert False
    @pytest.mark.slow
    def test_c(): note("ran", "c")
"""


def test_k_and_m_choose_tests_and_make_the_run_partial(project):
    project.tests(THREE)
    run = project.run("-k", "test_a and not test_b", "-m", "not slow")
    assert (run.outcomes, run.json["partial"]) == ({"test_a": "passed"}, True)


@pytest.mark.parametrize("source", ["flag", "after the dashes", "variable", "addopts"])
def test_x_stops_at_the_first_failure(project, monkeypatch, source):
    project.tests(THREE)
    if source == "variable":
        monkeypatch.setenv("PYTEST_ADDOPTS", "-x")
    if source == "addopts":
        project.write("pyproject.toml", '[tool.pytest.ini_options]\naddopts = ["--maxfail=1"]')
    run = project.run(*{"flag": ["-x"], "after the dashes": ["--", "-xq"]}.get(source, []))
    assert (run.status, project.notes("ran"), run.json["partial"]) == (1, ["a", "b"], False)
    assert run.tests["test_a.py::test_c"]["reason"] == "1 test failed first (-x)"
    shown = project("show").stdout
    assert "stopped early" in shown and "test_c" not in shown and "turned off" not in shown


def test_x_interrupts_the_other_stages_but_lets_its_own_tear_down(project):
    project.config("""
        [[stage]]
        name = "A"
        tests = ["test_a.py"]
        shards = 1
        [[stage]]
        name = "B"
        tests = ["test_b.py"]
        shards = 1
    """)
    project.tests("""
        @pytest.fixture(scope="session")
        def server():
            yield
            while not noted("interrupted"): time.sleep(0.02)
            note("torn down")
        def test_fails(server):
            while not noted("b"): time.sleep(0.02)
            assert False
        def test_later(server): pass
    """)
    held = "def test_held():\n    try: hold('b')\n    finally: note('interrupted')"
    project.tests(held, "test_b.py")
    run = project.run("-x", "-j", "2", "--disable-fail-fast")
    assert run.outcomes == {"test_fails": "failed", "test_later": "not_run", "test_held": "not_run"}
    assert (run.status, project.notes("torn down")) == (1, [""])


def test_maxfail_counts_crashes_and_collection_errors_but_no_flaky_test(project):
    project.tests("""
        def test_flaky(): note("n"); assert noted("n") > 1
        def test_b(): pass
    """)
    run = project.run("-x", "--retries", "1")
    assert (run.status, run.outcomes) == (0, {"test_flaky": "flaky", "test_b": "passed"})
    project.tests("def test_crash(): os._exit(1)\ndef test_b(): pass")
    project.tests("import nothing", "test_broken.py")
    run = project.run("--maxfail", "2")
    expected = {"test_broken.py": "failed", "test_crash": "crashed", "test_b": "not_run"}
    assert (run.status, run.outcomes) == (1, expected)
    assert project.run("-x").outcomes == expected | {"test_crash": "not_run"}


def test_a_saved_plan_leaves_the_projects_x_off_and_says_so(project, tmp_path):
    project.tests(THREE)
    project.write("pytest.ini", "[pytest]\naddopts = -p xdist.plugin -x -n 2")
    project("plan", "--output", tmp_path / "plan")
    run = project("run-shard", tmp_path / "plan", "tests-1", "--output", tmp_path / "out", "--json")
    assert (run.status, project.notes("ran")) == (1, ["a", "b", "c"])
    assert "-x and --maxfail are turned off" in run.remarks and "-n is turned off" in run.remarks


def test_lf_keeps_each_kind_of_failure_until_it_passes(project):
    project.tests(THREE + "    def test_d(): os._exit(1)")
    project.tests("import nothing", "test_broken.py")
    first = project.run("--lf")
    assert len(first.tests) == 5 and "--lf runs all" in first.remarks
    project.run("-k", "test_c", "test_a.py")
    project.tests("def test_e(): pass", "test_broken.py")
    run = project.run("--lf")
    assert run.outcomes == {"test_b": "failed", "test_d": "crashed", "test_e": "passed"}
    assert set(project.run("--", "--last-failed").outcomes) == {"test_b", "test_d"}
    project.tests(THREE.replace("assert False", "pass") + "    def test_d(): pass")
    run = project.run("--lf")
    assert (run.status, len(run.tests), run.json["partial"]) == (0, 2, True)
    assert len(project.run("--lf").tests) == 5


def test_lf_runs_all_when_the_failed_test_is_renamed(project):
    project.tests(THREE)
    project.run()
    project.tests(THREE.replace("test_b", "test_new"))
    assert set(project.run("--lf").outcomes) == {"test_a", "test_new", "test_c"}


def test_lf_lifts_no_failure_that_needs_its_company(project):
    project.config(
        '[[stage]]\nname = "A"\ntests = ["test_a.py"]\n[[stage]]\nname = "B"\ncommand = "true"'
    )
    project.tests("""
        def test_spoils(): os.environ["SPOILT"] = "1"
        def test_victim(): assert "SPOILT" not in os.environ
    """)
    project.commit()
    assert project.run("--disable-fail-fast").status == 1
    for _ in range(2):
        run = project.run("--lf")
        assert run.outcomes == {"test_victim": "passed"} and "the failure stands" in run.remarks
    assert project.run("--reuse-test").outcomes["test_victim"] == "failed"


@pytest.mark.parametrize(
    ("addopts", "args", "slots"),
    [
        ("", ["-n", "3"], 3),
        ("", ["--", "-vn3"], 3),
        ("-n auto --maxprocesses 3", [], 3),
        ("-n 3", ["-j", "2"], 2),
        ("-n 3", ["-n0"], 1),
    ],
)
def test_n_means_j(project, monkeypatch, addopts, args, slots):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "8")
    project.write("setup.cfg", f"[tool:pytest]\naddopts = -p xdist.plugin {addopts}")
    project.tests("@pytest.mark.parametrize('n', range(6))\ndef test_a(n): pass")
    run = project.run(*args)
    assert (run.status, run.json["partial"], "-n is" in run.remarks) == (0, False, False)
    assert CommandContext().stored_run(None).plan.request.slots == slots


def test_an_option_that_cannot_work_is_refused_or_gets_a_note(project):
    project.tests("def test_a(): pass")
    for args in (["--pdb"], ["--", "--trace"], ["--", "-f"], ["-j2", "-n3"], ["--maxfail", "x"]):
        assert project("run", *args).status == 2
    assert "go after a lone --" in project("run", "--tb=short").stderr
    addopts = "-p xdist.plugin -p xdist.looponfail --sw --pdb --tx popen --dist each -f"
    project.write("pytest.ini", f"[pytest]\naddopts = {addopts}")
    run = project.run()
    assert run.status == 0
    for flag in ("--sw", "--pdb", "--tx", "--dist each", "--looponfail"):
        assert re.search(f"{flag} (is turned off|has no effect)", run.remarks)


def test_display_options_show_the_whole_run_and_leave_it_whole(project):
    project.config('[[stage]]\nname = "A"\nshards = 2')
    project.tests("""
        def test_slow(): print("from the test"); time.sleep(0.2)
        def test_skip(): pytest.skip("not today")
    """)
    run = project("run", "-sv", "--durations", "1", "--", "-rs", "--tb=short")
    assert "\nfrom the test\n" in run.stdout and "partial" not in run.stdout
    assert "\ntest_a.py::test_skip SKIPPED (not today)\n" in run.stdout
    assert re.search(r"Slowest tests \(1\)\n +\d\.\d\ds  test_a.py::test_slow\n", run.stdout)
    assert "Skipped (1)\n  test_a.py::test_skip: not today" in run.stdout
    assert project.run("-sv").json["partial"] is False


def test_warnings_are_summed_up_once_and_masked(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    project.config('[[stage]]\nname = "A"\nshards = 2\nsecrets = ["TOKEN"]')
    project.tests("""
        import warnings
        warnings.warn("at import")
        @pytest.mark.parametrize("n", range(4))
        def test_a(n): warnings.warn("old " + os.environ["TOKEN"])
    """)
    shown = project("run").stdout
    assert "note: 5 warnings" in shown and "4 times, as in test_a.py::test_a" in shown
    assert shown.count("UserWarning: old ***") == shown.count("UserWarning: at import") == 1
    assert "warning" not in project("run", "--", "-p", "no:warnings").stdout
    run = project.run("--", "--disable-warnings", "--max-warnings=4")
    assert (run.status, "UserWarning" in run.remarks) == (1, False)
    assert "5 warnings in all" in run.remarks


def test_reproduce_repeats_the_seeds_after_an_edit(project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    # The real plugins would shuffle every project of this suite. These are their options.
    project.write(
        "conftest.py",
        """
        import os
        def pytest_addoption(parser):
            parser.addoption("--randomly-seed", default="default")
            parser.addoption("--random-order", dest="random_order_enabled", default=True)
            parser.addoption("--random-order-bucket", default="default:module")
            parser.addoption("--random-order-seed", default=f"default:{os.getpid()}")
        """,
    )
    project.tests("""
        def test_a(pytestconfig):
            option = pytestconfig.option
            note("seeds", (hash("a"), option.randomly_seed, option.random_order_seed))
            assert False
    """)
    project.commit()
    shown = project("run").stdout
    words = shlex.split(re.search("Reproduce: testyard (.*)", shown)[1])
    seed = words[words.index("--seed") + 1]
    assert f"pytest-randomly's seed is {seed}" in shown and f"order's seed is {seed}" in shown
    project.write("edit.py", "")
    project.commit()
    project(*words)
    project("run")
    first, again, other = project.notes("seeds")
    assert first == again != other


def test_an_empty_run_names_who_deselected_the_tests(project):
    project.tests("def test_a(): pass")
    assert "deselected by -k." in project.run("-k", "nothing").remarks
    project.write("pytest.ini", "[pytest]\naddopts = -p picker")
    project.write(
        "picker.py",
        """
        def pytest_collection_modifyitems(config, items):
            config.hook.pytest_deselected(items=items[:])
            items.clear()
        """,
    )
    run = project.run()
    assert run.status == 2 and "by the plugin picker" in run.remarks and "-k" not in run.remarks
