"""The working tree changes while a run tests it."""

import os

import pytest
from harness import wait_for

from testyard.core.engine.working_tree import WriteWatch, _touched_at

TESTS = """
    def test_1(): hold("before")
    def test_2():
        import lib
        assert lib.OK
    def test_3(): hold("after")
"""


def run_amid(project, before, after=lambda: None):
    command = project.spawn("run", "--json")
    for name, act in {"before": before, "after": after}.items():
        project.held(name)
        act()
        project.release(name)
    return project.finish(command)


@pytest.fixture
def broken(project):
    project.tests(TESTS)
    project.write("notes.md", "")
    project.write("lib.py", "OK = True")
    project.commit()
    project.git("checkout", "-b", "broken")
    project.write("lib.py", "OK = False")
    project.commit()


@pytest.mark.parametrize("back", ["main", "broken"])
def test_a_checkout_gives_no_pass_even_there_and_back(project, broken, back):
    run = run_amid(
        project, lambda: project.git("checkout", "main"), lambda: project.git("checkout", back)
    )
    assert (run.status, "HEAD moved" in run.remarks) == (3, True)
    project.git("checkout", "broken")
    assert project.run("--reuse-test").outcomes["test_2"] == "failed"


def test_nor_does_an_edit_that_is_taken_back(project, broken):
    run = run_amid(
        project,
        lambda: project.write("lib.py", "OK = True"),
        lambda: project.write("lib.py", "OK = False"),
    )
    assert (run.status, "were written during the run lib.py" in run.remarks) == (3, True)
    assert project.run("--reuse-test").outcomes["test_2"] == "failed"


def test_a_source_that_only_a_child_or_a_command_loads_counts_too(project):
    project.write("tool.py", "raise SystemExit(1)")
    project.tests("""
        def test_a():
            open("tool.py", "w").close()
            subprocess.check_call([sys.executable, "tool.py"])
    """)
    project.commit()
    assert project.run().status == 3
    project.config('[[stage]]\nname = "s"\ncommand = "echo > tool.py; python tool.py"')
    assert project.run().status == 3


def test_files_that_are_left_behind_or_never_loaded_do_no_harm(project, broken):
    project.git("checkout", "main")

    def work():
        project.write("notes.md", "edited")
        project.write("results/out.py", "")

    run = run_amid(project, work)
    assert (run.status, [one["severity"] for one in run.json["remarks"]]) == (0, ["note"])


@pytest.mark.parametrize(
    "load", ["runpy.run_path('lib.py')", "machinery.SourceFileLoader('x', 'lib.py').get_code('x')"]
)
def test_a_source_that_is_loaded_by_its_path_counts_too(project, load):
    project.write("lib.py", "")
    project.tests(f"""
        import runpy
        from importlib import machinery
        def test_a(): {load}
        def test_b(): open("lib.py", "w").write("1 / 0")
    """)
    project.commit()
    assert project.run().status == 3


def test_a_test_file_that_is_away_while_pytest_collects_gives_no_pass(project):
    project.tests("def test_a(): os.rename('../away', 'test_b.py')")
    project.tests("def test_b(): assert 0", "test_b.py")
    project.tests("os.rename('test_b.py', '../away')", "conftest.py")
    project.commit()
    assert project.run().status == 3


def test_a_mode_or_a_link_is_no_write_but_a_copy_that_keeps_its_time_is(project):
    project.write("lib.py", "")
    project.write("run.sh", "true")
    project.write("../old.sh", "true # other")
    project.tests(
        "import lib\ndef test_a(): os.link('lib.py', '../link'); os.system('chmod +x run.sh')"
    )
    project.commit()
    assert project.run().status == 0
    project.config('[[stage]]\nname = "s"\ncommand = "cp -p ../old.sh run.sh; sh run.sh"')
    assert project.run().status == 3


@pytest.mark.parametrize(
    ("swap", "back", "status"),
    [
        ("cp -p lib/run.sh ../own; cp -p ../lib/run.sh lib", "cp -p ../own lib/run.sh", 3),
        ("sed -i.bak s/false/true/ lib/run.sh", "mv lib/run.sh.bak lib/run.sh", 3),
        ("mv lib ../own; mv ../lib lib", "mv lib ../lib; mv ../own lib", 3),
        ("chmod -R a+r lib; ln lib/run.sh ../link; touch lib/out", "rm ../link; true", 0),
    ],
)
def test_a_commands_source_that_is_put_back_with_its_time(project, swap, back, status):
    project.write("lib/run.sh", "false" if status else "true")
    project.write("../lib/run.sh", "true")
    project.write("lib/deleted.py", "")
    project.config(f'[[stage]]\nname = "s"\ncommand = "{swap}; sh lib/run.sh && ({back})"')
    project.commit()
    (project.root / "lib/deleted.py").unlink()
    run = project.run()
    assert (run.status, run.outcomes) == (status, {"s": "passed"})
    assert project.git("diff", "lib/run.sh") == ""


def test_what_was_touched_before_the_watch_began_counts_as_written(project):
    project.write("a.py", "")
    project.write("b.py", "")
    project.commit()
    since = (project.root / "b.py").stat().st_ctime_ns
    wait_for(
        lambda: (
            os.chmod(project.root / "a.py", 0o644) or _touched_at(f"{project.root}/a.py") > since
        )
    )
    watch = WriteWatch(project.root)
    os.chmod(project.root / "b.py", 0o644)
    assert list(watch.end(since)) == [f"{project.root}/a.py"]


def test_a_run_whose_state_is_cleaned_away_says_so(project):
    project.tests("def test_a(): os.system('git clean -qfdx')")
    project.commit()
    run = project("run")
    assert (run.status, "Its folder is gone" in run.stderr) == (2, True)


def test_an_imported_source_that_is_swapped_and_restored_with_its_time_counts(project):
    project.write("lib.py", "1 / 0")
    project.write("../other.py", "")
    project.tests("""
        from unittest import mock
        def test_a():
            os.system("cp -p lib.py ../own.py; cp -p ../other.py lib.py")
            with mock.patch("os.path.abspath") as mocked:
                import lib
            os.system("cp -p ../own.py lib.py")
            mocked.assert_not_called()
    """)
    project.commit()
    assert project.run().status == 3
