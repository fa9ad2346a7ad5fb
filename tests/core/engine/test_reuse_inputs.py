"""Reuse sees what is installed, and what the tests import from beyond the tree."""

import json
import shutil
from pathlib import Path

import pytest
from services.slurm import POOLS

from testyard.core.workspace import tree

USES = """
    def test_a():
        import kernels
        assert kernels.OK
"""


def assert_change_is_seen(project, change):
    project.commit()
    assert project.run().status == 0
    assert set(project.run("--reuse-test").outcomes.values()) == {"reused"}
    change()
    run = project.run("--reuse-test")
    assert "reused" not in run.outcomes.values()
    return run


@pytest.mark.parametrize("name", ["direct_url.json", "RECORD"])
def test_another_commit_or_build_of_a_package_under_the_same_version(project, packages, name):
    project.config('[[stage]]\nname = "s"\ncommand = "true"')
    (info := packages / "kernels-1.0.dist-info").mkdir()

    def install(commit):
        origin = {"url": "https://git.example.org/k", "vcs_info": {"commit_id": commit}}
        (info / name).write_text(json.dumps(origin) if "json" in name else f"k.py,{commit},1")

    install("aaa")
    assert_change_is_seen(project, lambda: install("bbb"))


@pytest.mark.parametrize("way", ["editable", "PYTHONPATH", "link", "sys.path", "site-packages"])
def test_an_edit_of_a_module_outside_the_tree(project, packages, tmp_path, monkeypatch, way):
    folder = packages if way == "site-packages" else tmp_path / "outside"
    (folder / "kernels").mkdir(parents=True)
    (module := folder / "kernels/__init__.py").write_text("OK = True")
    project.tests(USES)
    if way == "editable":
        (packages / "kernels.pth").write_text(str(folder))
    elif way == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(folder))
    elif way == "link":
        (project.root / "kernels").symlink_to(folder / "kernels")
    elif way == "sys.path":
        project.write("conftest.py", f"import sys; sys.path.append({str(folder)!r})")
    assert assert_change_is_seen(project, lambda: module.write_text("OK = False")).status == 1


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_is_told_to_overlook(project, flag):
    project.tests(USES)
    project.write("kernels.py", "OK = True")
    project.commit()
    project.git("update-index", flag, "kernels.py")
    run = assert_change_is_seen(project, lambda: project.write("kernels.py", "OK = False"))
    assert run.status == 1


def test_another_driver_on_this_machine(project, machine):
    machine.has({})
    project.tests("def test_a(): pass")
    assert_change_is_seen(project, lambda: machine.has({"driver_version": "590.44.01"}))


def test_another_driver_on_a_cluster(project, machine, slurm):
    machine.has({}, {}, {}, {})
    project.config(POOLS.replace("simulated = true", "") + '[tests]\npool = "h100"\nshards = 2')
    project.tests("def test_a(): pass\ndef test_b(): pass")
    run = assert_change_is_seen(project, lambda: machine.has(*[{"driver_version": "590.1"}] * 4))
    assert "the driver is 590.1, not 580.65.06" in run.remarks


def test_what_cannot_be_seen_forbids_reuse_and_the_run_says_why(project, tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MAX_FILES", 2000)
    (tmp_path / "vast").mkdir()
    for number in range(2001):
        (tmp_path / "vast" / str(number)).touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "vast"))
    project.tests("def test_a(): pass")
    project.commit()
    project.run()
    run = project.run("--reuse-test")
    assert run.outcomes == {"test_a": "passed"}
    assert f"nothing is reused, since Python imports from {tmp_path}/vast" in run.remarks


def test_an_edit_of_a_module_that_leaves_no_trace_in_sys_modules(project, tmp_path):
    (module := tmp_path / "kernels.py").write_text("OK = True")
    project.tests(f"""
        from unittest import mock
        def test_a(monkeypatch):
            monkeypatch.syspath_prepend({str(tmp_path)!r})
            with mock.patch.dict(sys.modules):
                import kernels
                assert kernels.OK
    """)
    assert assert_change_is_seen(project, lambda: module.write_text("OK = False")).status == 1


def test_an_edit_in_a_folder_that_setup_puts_on_the_path(project, tmp_path):
    module = project.write("../outside/kernels.py", "")
    project.config(f"""
        [[stage]]
        name = "s"
        setup = "export PYTHONPATH={tmp_path}/outside"
        command = "python -c 'import kernels'"
    """)
    assert assert_change_is_seen(project, lambda: module.write_text("1 / 0")).status == 1
    module.write_text(f"open({str(module)!r}, 'w').write('1 / 0')")
    assert [project.run(*flags).status for flags in ([], ["--reuse-test"])] == [0, 1]


def test_a_new_test_or_library_in_an_ignored_folder(project):
    project.write(".gitignore", "generated/\nbuild/")
    (library := project.root / "build/libk.so").parent.mkdir()
    loaded = Path("/proc/self/maps").read_text().split()
    shutil.copy(next(path for path in loaded if "/libm." in path), library)
    project.tests("import ctypes\ndef test_a(): ctypes.CDLL('build/libk.so')")
    assert_change_is_seen(project, library.touch)
    project.tests("def test_b(): assert 0", "generated/test_b.py")
    assert project.run("--reuse-test").status == 1
