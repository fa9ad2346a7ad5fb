"""Lists and waivers, from the files to pytest."""

import pytest

CONFIG = """
    [tests]
    root = "tests/defs"
    roots = { "unittest/" = "tests" }
    lists = ["ci/*.txt"]
    waivers = "ci/waives.txt"
    [[stage]]
    name = "H100-unit"
    list = "core"
"""
MODELS = """
    @pytest.fixture(autouse=True)
    def trace(request): note("ran", f"{request.node.name} {os.getpid()}")
    def test_fp8(): assert False
    def test_fp8_kv(): pass
    @pytest.mark.parametrize("size", ["1b", "8b", "c#1 x"])
    def test_size(size): assert size != "8b"
    def test_mended(): pass
    def test_slow(): time.sleep(600)
"""


@pytest.fixture
def listed(project):
    project.config(CONFIG)
    project.write("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '--strict-markers'")
    project.tests(MODELS, "tests/defs/test_m.py")

    def write(entries, waivers=""):
        project.write("ci/core.txt", entries)
        project.write("ci/waives.txt", waivers)

    return write


def test_markers_order_and_isolation(project, listed):
    listed("""
        test_m.py::test_size[c#1 x] ISOLATION  # a comment
        test_m.py::test_slow TIMEOUT (0.02)
        test_m.py::test_mended UNSTABLE (sometimes)
        test_m.py::test_fp8_kv
        test_m.py::test_fp8 XFAIL (known)
        test_m.py::test_size[8b] SKIP (too big)
    """)
    run = project.run()
    assert run.outcomes == {
        "test_size[8b]": "waived",
        "test_size[c#1 x]": "passed",
        "test_slow": "timed_out",
        "test_mended": "passed",
        "test_fp8_kv": "passed",
        "test_fp8": "xfailed",
    }
    names, pids = zip(*(line.rsplit(" ", 1) for line in project.notes("ran")), strict=True)
    assert names == ("test_slow", "test_mended", "test_fp8_kv", "test_fp8", "test_size[c#1 x]")
    assert pids[1] == pids[3] != pids[4]


def test_waivers_inside_a_broad_entry_match_at_boundaries_and_can_be_rechecked(project, listed):
    listed(
        "test_m.py",
        """
        test_m.py::test_fp8 SKIP (https://bugs.example.org/1#c2)
        full:H100/test_m.py::test_size[8b] SKIP
        full:A10/test_m.py::test_size SKIP (another platform)
        test_m.py::test_mended SKIP (until 2999-01-01)
        test_m.py::test_size[1b] SKIP (until 2001-01-01)
        test_m.py::test_gone SKIP
        test_m.py::test_slow XFAIL
        """,
    )
    project.tests(MODELS.replace("time.sleep(600)", "assert False"), "tests/defs/test_m.py")
    run = project.run("-j", "2")
    assert run.status == 0
    assert run.outcomes == {
        "test_fp8": "waived",
        "test_fp8_kv": "passed",
        "test_size[1b]": "passed",
        "test_size[8b]": "waived",
        "test_size[c#1 x]": "passed",
        "test_mended": "waived",
        "test_slow": "xfailed",
    }
    assert run.tests["test_m.py::test_fp8"]["reason"].endswith("1#c2 (ci/waives.txt:1)")

    recheck = project.run("--waived")
    assert recheck.json["partial"]
    assert recheck.outcomes == {
        "test_fp8": "failed",
        "test_size[8b]": "failed",
        "test_mended": "passed",
    }
    assert "Waived, and passing now (1)\n  test_m.py::test_mended" in project("show").stdout


def test_a_listed_test_that_is_not_collected_is_no_pass_and_stops_no_other(project, listed):
    listed(
        "test_m.py::test_gone\ntest_gone.py::test_a\ntest_m.py::test_fp8_kv\ntest_m.py::test_size[2b]"
    )
    run = project.run("-j", "2")
    assert run.status == 3
    assert run.outcomes == {
        **dict.fromkeys(["test_gone", "test_a", "test_size[2b]"], "not_run"),
        "test_fp8_kv": "passed",
    }
    listed("test_gone.py")
    assert project.run().outcomes == {"test_gone.py": "not_run"}


def test_only_the_command_line_may_deselect_a_listed_test(project, listed):
    listed("test_m.py::test_fp8\ntest_m.py::test_mended")
    assert project.run("--", "-k", "mended").status == 0
    project.config(CONFIG + 'args = ["-k", "mended"]')
    assert project.run().outcomes == {"test_fp8": "not_run", "test_mended": "passed"}


def test_entries_with_options_report_their_inner_tests_under_their_own_root(project, listed):
    project.write("tests/unittest/pytest.ini", "[pytest]\nmarkers = gpu2")
    project.tests(
        """
        @pytest.mark.gpu2
        def test_two(): note("two")
        @pytest.mark.gpu2
        def test_two_waived(): assert False
        def test_llama(): pass
        def test_neither(): assert False
        """,
        "tests/unittest/torch/test_u.py",
    )
    listed(
        """
        test_m.py::test_mended
        unittest/torch -m "gpu2" TIMEOUT (5)
        unittest/torch -k "llama or two"
        unittest/torch -k neither
        """,
        """
        unittest/torch -k neither SKIP
        unittest/torch SKIP (a folder is no prefix)
        unittest/torch/test_u.py::test_two_waived SKIP
        """,
    )
    run = project.run()
    assert run.status == 0
    assert {id: test["outcome"] for id, test in run.tests.items()} == {
        "test_m.py::test_mended": "passed",
        "unittest/torch -k neither": "waived",
        "unittest/torch/test_u.py::test_two": "passed",
        "unittest/torch/test_u.py::test_two_waived": "waived",
        "unittest/torch/test_u.py::test_llama": "passed",
    }
    assert project.notes("two") == [""]
    one = project.run("tests/unittest/torch/test_u.py::test_llama")
    assert one.outcomes == {"test_llama": "passed", "unittest/torch -k neither": "waived"}

    listed("test_m.py::test_mended\nunittest/torch -k nothing\nunittest/gone -k x")
    run = project.run()
    assert run.status != 0
    assert (
        run.outcomes["unittest/torch -k nothing"] == run.outcomes["unittest/gone -k x"] == "not_run"
    )


def test_every_shard_and_its_conftest_read_the_same_list(project, listed):
    project.config(CONFIG + 'shards = 2\nargs = ["--test-list={list_file}"]')
    project.write(
        "tests/defs/conftest.py",
        """
        def pytest_addoption(parser): parser.addoption("--test-list")
        def pytest_generate_tests(metafunc):
            lines = open(metafunc.config.option.test_list).read().split()
            metafunc.parametrize("case", [line.split("[")[1][:-1] for line in lines])
    """,
    )
    project.tests(
        "def test_perf(case): note(os.environ['TESTYARD_SHARD'], case)", "tests/defs/test_p.py"
    )
    listed("test_p.py::test_perf[a] TIMEOUT (1)\ntest_p.py::test_perf[b]")
    planned = project.plan().shards
    assert project.run().status == 0
    for shard, entries in planned.items():
        assert [f"test_p.py::test_perf[{case}]" for case in project.notes(shard)] == entries


def test_a_run_of_nothing_but_waivers_is_no_pass(project, listed):
    listed("test_m.py::test_fp8", "test_m.py SKIP")
    answer = project("run")
    assert (answer.status, "nothing ran" in answer.stderr) == (2, True)


def test_a_test_that_is_listed_with_other_options_runs_with_each(project, listed):
    project.write(
        "tests/defs/conftest.py", "def pytest_addoption(parser): parser.addoption('--dtype')"
    )
    project.tests(
        "def test_d(request): assert request.config.option.dtype != 'fp8'", "tests/defs/test_d.py"
    )
    listed("test_d.py\ntest_d.py --dtype fp16\ntest_d.py -k test_d --dtype=fp8")
    expected = {
        "test_d": "passed",
        "test_d (with --dtype fp16)": "passed",
        "test_d (with --dtype=fp8)": "failed",
    }
    assert project.run().outcomes == expected
    assert project.run("-j", "2", "test_d.py::test_d").outcomes == expected


def test_neither_a_waiver_nor_a_harmless_option_hides_an_empty_stage(project, listed):
    project.config(CONFIG + 'args = ["-k", "nothing"]\n[[stage]]\nname = "other"\ncommand = "true"')
    listed("test_m.py\ntest_other.py", "test_other.py SKIP")
    run = project.run("--", "-v")
    assert (run.status, "no tests found" in run.remarks) == (2, True)
