"""A private copy is a git repository of its own."""

import pytest
from services.slurm import POOLS


def stage(project, command, keys=""):
    project.config(f"[[stage]]\nname = 's'\ncommand = '''{command}'''\n{keys}")


def test_git_lists_the_copys_files_and_finds_its_top(project):
    stage(project, 'cd "$(git rev-parse --show-toplevel)"; git ls-files -z | xargs -0 grep bad')
    project.write("code.py", "bad")
    project.commit()
    project.write("code.py", "mended")
    assert project.run("--commit", "HEAD").status == 0
    assert "code.py:bad" in project("logs").stdout


@pytest.mark.parametrize("is_in_a_hook", [False, True])
def test_git_touches_nothing_of_the_users(project, monkeypatch, is_in_a_hook):
    harm = "git reset -q --hard; git clean -qfdx; git commit -qm x --allow-empty; git tag x"
    stage(project, f"{harm}; rm -rf .git; git reset -q --hard || true")
    project.write("notes.txt", "old")
    head = project.commit()
    project.write("notes.txt", "unsaved work")
    project.write("new.txt", "untracked work")
    if is_in_a_hook:
        monkeypatch.setenv("GIT_DIR", str(project.root / ".git"))
        monkeypatch.setenv("GIT_WORK_TREE", str(project.root))
    assert project.run("--commit", "HEAD").status == 0
    assert project.git("status", "--short").split() == ["M", "notes.txt", "??", "new.txt"]
    assert (project.git("rev-parse", "HEAD"), project.git("tag")) == (head, "")


def test_it_has_the_commit_its_tag_and_submodules_and_no_remote_or_credential(
    project, tmp_path, monkeypatch
):
    (tmp_path / "gitconfig").write_text('[protocol "file"]\nallow = always')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    checks = [
        'test -z "$(git status --porcelain)$(git remote)$(git -C lib remote)"',
        'test "$(git rev-parse HEAD)" = "$TESTYARD_COMMIT"',
        'test "$(git describe --tags)" = v1.0',
        'test "$(git -C lib ls-files)" = kernel.cu',
        "git fsck --no-dangling",
        'test -z "$(grep -rl hunter"2" .)"',
    ]
    stage(project, "\n".join(checks))
    library = tmp_path / "library"
    library.mkdir()
    (library / "kernel.cu").write_text("")
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        project.git(*command, cwd=library)
    project.commit()
    project.git("submodule", "add", str(library), "lib")
    project.git("remote", "add", "origin", "https://me:hunter2@git.example.org/a/b.git")
    project.commit()
    project.git("tag", "-a", "-m", "release", "v1.0")
    run = project("run", "--commit", "HEAD")
    assert run.status == 0, run


def test_a_copy_of_the_working_tree_shows_its_edits(project, slurm):
    stage(project, 'git status --short > "$TRACE/status"', 'pool = "h100"\n' + POOLS)
    for name in ("edited", "staged", "deleted"):
        project.write(name, name)
    project.commit()
    for name in ("edited", "staged", "untracked"):
        project.write(name, "new")
    project.git("add", "staged")
    (project.root / "deleted").unlink()
    assert project.run().status == 0
    assert project.notes("status") == [" D deleted", " M edited", "M  staged", "?? untracked"]


def test_a_submodule_comes_from_the_working_tree_and_git_knows_it(project):
    stage(project, "git ls-files --recurse-submodules | grep lib/kernel.cu")
    project.write("lib/kernel.cu", "")
    project.write(".gitmodules", '[submodule "lib"]\npath = lib\nurl = ../never-pushed')
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        project.git(*command, cwd=project.root / "lib")
    project.commit()
    assert project.run("--commit", "HEAD").status == 0


@pytest.mark.parametrize("own", ["README", "pyproject.toml", "setup.py"])
def test_pytest_takes_no_configuration_from_the_working_tree(project, own):
    project.write(own, "")
    project.tests("""
        def test_root(request): assert request.node.nodeid == "test_a.py::test_root"
        def test_fails(): assert 0
    """)
    project.commit()
    project.write("pytest.ini", "[pytest]\naddopts = -k root")
    project.write("conftest.py", "1 / 0")
    run = project.run("--commit", "HEAD")
    assert run.outcomes == {"test_root": "passed", "test_fails": "failed"}


def test_an_editable_install_does_not_lend_it_the_working_trees_files(project, packages):
    renamed = {"kernels": str(project.root / "python/impl")}
    (packages / "__editable___finder.py").write_text(f"MAPPING = {renamed}")
    (packages / "own.pth").write_text(f"{project.root / 'src'}\nimport __editable___finder")
    project.write("src/lib.py", "import forgotten")
    project.write("python/impl/__init__.py", "OK = False")
    project.tests("def test_lib(): import lib")
    project.tests("def test_renamed(): import kernels; assert kernels.OK, 'own'", "test_b.py")
    project.commit()
    project.write("src/forgotten.py", "")
    project.write("python/impl/__init__.py", "OK = True")
    run = project.run("--commit", "HEAD", "test_a.py")
    assert (run.status, "src/forgotten.py" in run.remarks) == (3, True)
    run = project.run("--commit", "HEAD", "test_b.py")
    assert run.tests["test_b.py::test_renamed"]["reason"] == "AssertionError: own"


def test_a_configuration_that_the_stage_names_holds(project):
    project.config('[tests]\nenv = {PYTEST_ADDOPTS = "-c strict.ini"}')
    project.write("pyproject.toml", "")
    project.write("strict.ini", "[pytest]\nfilterwarnings = error")
    project.tests("import warnings\ndef test_a(): warnings.warn('old')")
    project.commit()
    assert project.run("--commit", "HEAD").outcomes == {"test_a": "failed"}
