"""Terminals, folders and checkouts that are not the usual ones."""

import os
import re
import shlex
import subprocess
import sys

import pytest


def test_a_terminal_that_is_not_utf_8_gets_the_report(project):
    project.tests("def test_a(): assert 'a' == '日本'")
    env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = subprocess.run([sys.executable, "-m", "testyard", "run"], env=env, capture_output=True)
    assert (done.returncode, b"\\u65e5" in done.stdout) == (1, True), done


def test_a_target_may_be_named_through_a_link(project, tmp_path):
    project.tests("def test_a(): pass")
    project.commit()
    (tmp_path / "link").symlink_to(project.root)
    assert project.run(tmp_path / "link/test_a.py").outcomes == {"test_a": "passed"}


def test_the_command_that_reproduces_a_failure_takes_a_folder_that_starts_with_a_dash(project):
    project.tests("def test_a(): assert 0", "-odd/test_a.py")
    command = re.search(r"testyard run .*", project("run").stdout)[0]
    assert project(*shlex.split(command)[1:], "--json").outcomes == {"test_a": "failed"}


@pytest.mark.skipif(os.geteuid(), reason="only root can give a folder away")
def test_a_checkout_of_another_user_is_named_as_the_cause(project):
    project.tests("def test_a(): pass")
    project.commit()
    os.chown(project.root, 65534, -1)
    answer = project("run", "--commit", "HEAD")
    assert (answer.status, "safe.directory" in answer.stderr) == (2, True), answer


def test_only_imports_have_a_relaxed_garbage_collector(project):
    project.write("conftest.py", "import gc, builtins\nbuiltins.AT_IMPORT = gc.get_threshold()")
    project.tests(
        """
        import gc
        def test_usual(): assert AT_IMPORT[0] == 50 * gc.get_threshold()[0]
        """
    )
    assert list(project.run().outcomes.values()) == ["passed"]
