import pytest

TWO = "def test_one(): pass\ndef test_two(): pass\n"
RULE = "runs-nowhere"


def test_a_file_that_no_list_names_is_reported_once(project, listed, check):
    project.write("tests/test_old.py", TWO)
    project.write("tests/test_new.py", TWO)
    project.write("tests/test_helpers.py", "def help(): pass")
    listed("tests/test_old.py")
    (finding,) = check()
    assert (finding["rule"], finding["path"]) == (RULE, "tests/test_new.py")
    assert finding["message"] == "no stage lists tests/test_new.py, which has 2 tests"


def test_a_partly_listed_file_is_reported_by_class_and_function(project, listed, check):
    project.write("test_a.py", TWO + "class TestB:\n def test_c(s): pass\n def test_d(s): pass")
    project.write("ci/qa.txt", "test_a.py::test_two")
    listed("test_a.py::test_one")
    assert check().said(RULE).splitlines() == [
        "no stage lists test_a.py::test_two; ci/qa.txt:1 names it, but no stage takes that line",
        "no stage lists test_a.py::TestB, which has 2 tests",
    ]


def test_a_test_waived_on_every_stage_runs_nowhere(project, listed, check):
    project.write("test_a.py", TWO)
    waivers = ["test_a.py::test_one SKIP", "full:A10/test_a.py::test_two SKIP"]
    listed("test_a.py", waivers=waivers, more='    [[stage]]\n    name = "Everything"')
    found = check()
    assert found.at(RULE) == [("warning", "waives.txt:1")]
    assert "test_a.py::test_one" in found.said(RULE)


def test_options_and_commands_may_run_a_test(project, listed, check):
    for name in ("chosen", "ignored", "commanded"):
        project.write(f"{name}/test_{name}.py", TWO)
    more = '    [[stage]]\n    name = "C"\n    command = "pytest commanded"'
    listed("chosen ignored -k one --ignore=ignored/test_ignored.py", more=more)
    found = check()
    assert found.at(RULE) == [("warning", "ignored/test_ignored.py:1")]
    assert "chosen/test_chosen.py, commanded/test_commanded.py" in found.said("cannot-tell")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\n{}"),
        ("setup.cfg", "[tool:pytest]\n{}"),
        ("pyproject.toml", "[tool.pytest.ini_options]\n{}"),
    ],
)
def test_pytest_settings_say_what_a_test_is(project, listed, check, name, text):
    settings = {
        "testpaths": "qa",
        "norecursedirs": "old",
        "python_files": "check_*.py",
        "python_functions": "*_holds",
        "python_classes": "Check",
    }
    quote = '"' * name.endswith(".toml")
    lines = (f"{key} = {quote}{value}{quote}" for key, value in settings.items())
    project.write(name, text.format("\n".join(lines)))
    for file in ("qa/check_a", "qa/check_b", "qa/old/check_c", "check_d", "qa/test_e"):
        project.write(f"{file}.py", "class CheckIt:\n def it_holds(self): pass\n" + TWO)
    listed("qa/check_a.py::CheckIt::it_holds")
    assert [one["message"] for one in check()] == ["no stage lists qa/check_b.py, which has 1 test"]


def test_what_pytest_or_git_ignores_is_not_missed(project, listed, check):
    for folder in (".", "env", "out", "build", "manual"):
        project.write(f"{folder}/test_a.py", TWO)
    project.write("env/pyvenv.cfg", "")
    project.write(".gitignore", "out/\n")
    project.write("conftest.py", 'collect_ignore = [\n    "manual",\n]')
    listed("test_a.py")
    project.commit()
    assert check() == []


def test_ids_start_at_their_roots(project, listed, check):
    for file in ("it/defs/test_a", "it/unittest/test_b", "it/unittest/test_c", "other/test_d"):
        project.write(f"{file}.py", TWO)
    more = '    root = "it/defs"\n    roots = { "unittest/" = "it" }'
    listed("test_a.py", "unittest/test_b.py", waivers=["unittest/test_b.py SKIP"], more=more)
    expected = [("warning", "it/unittest/test_c.py:1"), ("warning", "waives.txt:1")]
    found = check()
    assert found.at(RULE) == expected
    assert len(found) == 2


def test_scripts_that_are_unlisted_waived_or_unfit(project, check):
    project.config("""
        [[stage]]
        name = "L0"
        gpus = 2
        scripts = ["ci/L0_*.sh"]
        waivers = "waives.txt"
    """)
    project.write("ci/L0_a.sh", "source ci/L9_common.sh")
    project.write("ci/L0_big.sh", "# GPU_COUNT=8")
    for name in ("L0_waived", "L1_forgotten", "L9_common", "setup"):
        project.write(f"ci/{name}.sh", "")
    project.write("waives.txt", "ci/L0_waived.sh SKIP\nci/L0_gone.sh SKIP")
    found = check()
    assert found.at(RULE) == [
        ("warning", "ci/L1_forgotten.sh:0"),
        ("warning", "waives.txt:1"),
    ]
    assert found.at("unfit") == [("error", "ci/L0_big.sh:0")]
    assert found.at("stale-waiver") == [("error", "waives.txt:2")]


@pytest.mark.parametrize("pool", ["", 'pool = "p"\n[pool.p]\ngpu = "H100"'])
def test_a_bad_script_header_is_a_finding(project, check, pool):
    project.config(f'[[stage]]\nname = "L0"\nscripts = ["*.sh"]\n{pool}')
    project.write("a.sh", "#!/bin/sh\n# CI_TIMEOUT=soon")
    assert check().at("unreadable-file") == [("error", "a.sh:2")]
