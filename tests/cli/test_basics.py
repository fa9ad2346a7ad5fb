import os
import shlex
import sys
from xml.etree import ElementTree

import pytest

EVERY_OUTCOME = """
    import unittest
    def test_pass(): pass
    def test_fail():
        print("the model said <no> \\x1b[31m\\x07")
        assert 1 == 2
    @pytest.mark.skip(reason="not today")
    def test_skip(): pass
    @pytest.mark.xfail(reason="known")
    def test_xfail(): assert False
    @pytest.mark.xfail
    def test_xpass(): pass
    @pytest.mark.xfail(strict=True)
    def test_strict_xpass(): pass
    @pytest.fixture
    def broken_setup(): raise OSError("no disk")
    def test_setup(broken_setup): pass
    @pytest.fixture
    def broken_teardown():
        yield
        raise OSError("no goodbye")
    def test_teardown(broken_teardown): pass
    def test_call_and_teardown(broken_teardown): assert False
    class Subtests(unittest.TestCase):
        def test_one_fails(self):
            for number in range(3):
                with self.subTest(number=number):
                    self.assertNotEqual(number, 1)
        def test_one_skips(self):
            with self.subTest():
                self.skipTest("only this part")
"""


def test_each_test_has_one_result_in_json_terminal_and_junit(project):
    project.tests(EVERY_OUTCOME)
    run = project.run("--junit", "out/junit.xml")
    assert (run.status, run.json["verdict"], run.json["partial"]) == (1, "failed", False)
    assert run.outcomes == {
        "test_pass": "passed",
        "test_fail": "failed",
        "test_skip": "skipped",
        "test_xfail": "xfailed",
        "test_xpass": "passed",
        "test_strict_xpass": "failed",
        "test_setup": "failed",
        "test_teardown": "failed",
        "test_call_and_teardown": "failed",
        "Subtests::test_one_fails": "failed",
        "Subtests::test_one_skips": "passed",
    }
    assert run.tests["test_a.py::test_setup"]["reason"] == "error in setup: OSError: no disk"
    assert run.tests["test_a.py::test_skip"]["reason"] == "not today"

    assert project("show", "--json").json == run.json
    shown = project("show")
    assert shown.status == 1
    assert "assert 1 == 2" in shown.stdout
    assert "the model said <no> \\x07" in shown.stdout
    assert "FAILED 11 tests: 3 passed, 6 failed, 1 skipped, 1 xfailed" in shown.stdout

    suite = ElementTree.parse("out/junit.xml").getroot().find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("11", "6", "2")
    cases = {(case.get("classname"), case.get("name")): case for case in suite.iter("testcase")}
    assert len(cases) == 11
    assert len(cases["test_a", "test_call_and_teardown"].findall("failure")) == 1
    assert cases["test_a.Subtests", "test_one_fails"].find("failure") is not None

    assert "the model said" in project("logs", "test_fail").stdout
    assert "the model said" not in project("logs", "test_pass").stdout
    assert "the model said" in project("logs", "1", "tests-1").stdout
    assert project("logs", "test_fial").status == 2


def test_awkward_ids_survive_sharding_and_their_commands_reproduce_them(project):
    project.tests("""
        @pytest.mark.parametrize("value", ["a b", "x::y", "m[0]", "c#1", "é", "$(id) 'q'", "*"])
        def test_odd(value):
            note("ran", value)
            assert value not in ("x::y", "$(id) 'q'")
    """)
    first = project("run", "-j", "3")
    assert len(project.notes("ran")) == len(set(project.notes("ran"))) == 7
    commands = [line for line in first.stdout.splitlines() if "Reproduce:" in line]
    assert len(commands) == 2
    for line in commands:
        _, _, _, *arguments = shlex.split(line)
        again = project.run(*arguments)
        assert list(again.outcomes.values()) == ["failed"]
        assert again.json["partial"]


def test_two_tests_with_one_id_both_run(project):
    project.write(
        "conftest.py",
        """
        import pytest
        class Case(pytest.Item):
            def runtest(self):
                assert self.line == "good"
        class Cases(pytest.File):
            def collect(self):
                for line in self.path.read_text().split():
                    case = Case.from_parent(self, name="same")
                    case.line = line
                    yield case
        def pytest_collect_file(parent, file_path):
            if file_path.suffix == ".cases":
                return Cases.from_parent(parent, path=file_path)
    """,
    )
    project.write("a.cases", "good bad")
    assert project.run().outcomes == {"same": "passed", "same[#2]": "failed"}


def test_a_subfolder_runs_as_under_pytest_and_state_stays_at_the_top(project):
    project.write("pyproject.toml", "")
    project.tests("def test_here(): assert os.path.exists('test_a.py')", "one/test_a.py")
    project.tests("def test_elsewhere(): assert False", "two/test_b.py")
    project.write(".gitignore", "__pycache__\n")
    project.commit()
    os.chdir("one")
    assert list(project.run().tests) == ["one/test_a.py::test_here"]
    assert (project.root / ".testyard" / "testyard.db").exists()
    assert project.git("status", "--porcelain") == ""


def test_state_moves_with_testyard_home_and_plan_creates_none(project, monkeypatch, tmp_path):
    project.tests("def test_a(): pass")
    assert project.plan().shards == {"tests-1": ["."]}
    monkeypatch.setenv("TESTYARD_HOME", str(tmp_path / "state"))
    assert project.run().status == 0
    assert project.plan().shards == {"tests-1": ["test_a.py::test_a"]}
    assert not (project.root / ".testyard").exists()


def test_pytest_arguments_narrow_the_run(project):
    project.tests("def test_a(): pass\ndef test_b(): assert False")
    run = project.run("--", "-k", "not test_b")
    assert (run.status, run.json["partial"], run.outcomes) == (0, True, {"test_a": "passed"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "-k", "nothing"], "no tests found"),
        (["test_a.py::test_gone"], "no tests found"),
        (["test_a.py", "test_a.py::test_gone"], "no tests found in test_a.py::test_gone"),
        (["test_gone.py"], "no file or folder 'test_gone.py'"),
        (["--", "--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--python", "/no/python"], "no Python at '/no/python'"),
        (["--timeout", "5"], "give it a unit"),
        (["-j", "0"], "a number from 1"),
        (["--stage-list", "test"], "Did you mean 'tests'"),
    ],
)
def test_wrong_use_exits_with_2(project, arguments, message):
    project.tests("def test_a(): pass")
    answer = project("run", *arguments)
    assert answer.status == 2, answer
    assert message in answer.stderr


def test_a_folder_without_tests_is_wrong_use(project):
    answer = project("run", "-j", "2")
    assert (answer.status, answer.stdout) == (2, "")
    assert "no tests found" in answer.stderr


def test_an_interpreter_without_pytest_is_named_with_the_fix(project, monkeypatch):
    import venv

    venv.create(project.root / ".venv", symlinks=True)
    monkeypatch.delenv("VIRTUAL_ENV")
    project.tests("def test_a(): pass")
    answer = project("run")
    assert answer.status == 2
    assert ".venv/bin/python has no pytest" in answer.stderr
    assert "pip install" in answer.stderr
    assert project.run("--python", sys.executable).status == 0


def test_init_writes_a_config_that_plans_and_never_overwrites(project):
    assert project("init").status == 0
    assert project.plan().stages == ["tests"]
    project.config("# mine")
    assert project("init").status == 2
    assert (project.root / "testyard.toml").read_text() == "# mine"


@pytest.mark.parametrize("command", ["show", "logs", "resume", "cancel"])
def test_commands_on_stored_runs_say_when_there_is_none(project, command):
    answer = project(command)
    assert (answer.status, "there is no run yet" in answer.stderr) == (2, True)


def test_the_shell_completes_commands_and_stage_names(project):
    project.config('[[stage]]\nname = "H100-unit"')
    assert "_TESTYARD_COMPLETE" in project("completion", "bash").stdout

    def complete(*words):
        from click.shell_completion import BashComplete

        from testyard.cli import main

        found = BashComplete(main, {}, "testyard", "_").get_completions(list(words[:-1]), words[-1])
        return [item.value for item in found]

    assert complete("res") == ["resume"]
    assert complete("run", "--stage-list", "H") == ["H100-unit"]
