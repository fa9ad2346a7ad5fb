"""Artifacts, installing, setup, and a run of a commit."""

import importlib.util
import shutil
import subprocess
import sysconfig
import venv

import pytest
from harness import missing
from packaged import BACKEND, BUILD, write_package

UNIT = '[[stage]]\nname = "unit"\nneeds = ["Build"]\n[tests]\ninstall = "wheel"\n'


@pytest.fixture
def package(project):
    write_package(project)
    project.tests(
        "def test_a():\n import kernels\n note('origin', kernels.ORIGIN)", "tests/test_a.py"
    )
    return project


def test_the_one_fresh_compatible_wheel_is_tested_and_the_environment_stays(package):
    subprocess.run(["python3", "backend.py", "kernels-0.9-py3-none-any.whl"], check=True)
    wheels = "kernels-1.0-py3-none-any.whl kernels-1.0-cp27-cp27m-win32.whl"
    package.config(BUILD.replace("backend.py", f"backend.py {wheels}") + UNIT)
    package.write("conftest.py", "")  # with which pytest puts the source on sys.path
    assert package.run().status == 0
    assert package.run("--install-mode", "source").status == 0
    assert package.notes("origin") == ["wheel", "source"]
    assert importlib.util.find_spec("kernels") is None


@pytest.mark.parametrize(
    ("wheels", "told"),
    [
        ("a-1-py3-none-any.whl b-1-py2.py3-none-any.whl", "dist/a-1-py3-none-any.whl, dist/b-1-"),
        ("a-1-cp27-cp27m-win32.whl", "no wheel for this Python and platform among: dist/a-1-"),
    ],
)
def test_none_or_several_wheels_are_listed_and_nothing_falls_back(package, wheels, told):
    package.config(BUILD.replace("backend.py", f"backend.py {wheels}") + UNIT)
    run = package.run()
    assert (run.status, told in run.remarks, package.notes("origin")) == (1, True, [])


@pytest.fixture
def users_environment(package, tmp_path, monkeypatch):
    """It has pytest and pip, a console script, and the project as an editable install."""
    venv.create(folder := tmp_path / "env", symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "tools.pth").write_text(sysconfig.get_path("purelib"))
    (site / "pip").symlink_to(sysconfig.get_path("purelib") + "/pip")
    (site / "kernels.pth").write_text(str(package.root))
    (info := site / "kernels-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: kernels\nVersion: 1.0\n")
    (info / "RECORD").write_text("kernels.pth,,\n")
    script = folder / "bin" / "origin"
    script.write_text(f"#!{folder}/bin/python\nimport kernels\nprint(kernels.ORIGIN)")
    script.chmod(0o755)
    monkeypatch.setenv("VIRTUAL_ENV", str(folder))


def test_scripts_and_subprocesses_get_the_wheel_and_never_the_source(package, users_environment):
    check = """'(origin; python -c "import kernels; print(kernels.ORIGIN)") >> "$TRACE/origin"'"""
    package.config(BUILD + UNIT.replace("[tests]", f"command = {check}\n[tests]"))
    assert package.run().status == 0
    assert package.notes("origin") == ["wheel", "wheel"]
    package.write("backend.py", BACKEND.replace('"kernels.py"', '"other.py"'))
    assert package.run().status == 1
    assert "the wheel under test has no module 'kernels'" in package("show").stdout


def test_a_build_that_leaves_no_artifact_fails(package):
    package.config(BUILD.replace("python backend.py", "true") + UNIT)
    run = package.run()
    assert (run.status, "no file matches the artifact dist/*.whl" in run.remarks) == (1, True)


def test_setup_runs_once_and_its_exports_are_kept(project):
    project.write(
        "env.sh", 'export MODE="$MODE, then $# arguments"; unset GONE; echo >> "$TRACE/setup"'
    )
    project.config("""
        [tests]
        setup = "source env.sh"
        env = { MODE = "first", GONE = "1" }
        isolate = "test"
    """)
    project.tests("""
        def test_1(): assert os.environ["MODE"] == "first, then 0 arguments"
        def test_2(): assert "GONE" not in os.environ
    """)
    assert (project.run().status, len(project.notes("setup"))) == (0, 1)
    project.write("env.sh", "echo no such module; false; echo too late")
    run = project.run()
    assert (run.status, run.remarks) == (1, "setup exited with status 1 no such module")


def test_the_artifacts_of_all_shards_can_be_gathered_and_exported(project):
    project.config("""
        [[stage]]
        name = "unit"
        tests = ["test_a.py::test_1", "test_a.py::test_2"]
        shards = 2
        artifacts = ["cover"]
        [[stage]]
        name = "report"
        after = ["unit"]
        command = 'cat "$TESTYARD_ARTIFACTS"/*/cover/data > "$TRACE/gathered"'
    """)
    project.tests("""
        def cover(text):
            os.mkdir("cover")
            open("cover/data", "w").write(text)
        def test_1(): cover("one\\n")
        def test_2(): cover("two\\n")
    """)
    project.commit()
    assert project.run("--commit", "HEAD").status == 0
    assert project.notes("gathered") == ["one", "two"]
    project("show", "--artifacts", "out")
    assert (project.root / "out/unit-2/cover/data").read_text() == "two\n"


def test_a_commit_is_tested_with_submodules_and_lfs_and_without_the_working_tree(
    project, tmp_path, monkeypatch
):
    if not shutil.which("git-lfs"):
        missing("Git LFS")
    settings = tmp_path / "gitconfig"
    settings.write_text('[protocol "file"]\nallow = always\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    library = tmp_path / "library"
    library.mkdir()
    (library / "header.h").write_text("pinned")
    for command in (["init"], ["add", "."], ["commit", "-m", "one"]):
        project.git(*command, cwd=library)
    project.commit()
    project.git("lfs", "install", "--local")
    project.git("lfs", "track", "*.bin")
    project.git("submodule", "add", str(library), "third party")
    project.write("weights.bin", "large")
    project.config("[checkout]\nlfs = true")
    project.tests("""
        def test_files():
            assert open("third party/header.h").read() == "pinned"
            assert open("weights.bin").read() == "large"
            open("litter", "w")
    """)
    project.commit()
    project.config("broken")
    project.write("third party/header.h", "edited")
    status = project.git("status", "--porcelain")
    run = project.run("--commit", "HEAD")
    assert run.status == 0, run
    assert project.git("status", "--porcelain") == status
    assert not list(project.root.glob(".testyard/snapshots/*"))


def test_debug_keeps_a_failed_shard_to_attach_to_and_detailed_log_streams(project):
    project.config('[tests]\nsetup = "export MODE=kept"\ndebug_hold = "2m"')
    project.tests("def test_a(): print('as it happens'); assert False")
    command = project.spawn("run", "--debug", "--detailed-log", "--json")
    told = []
    while "Attach with: " not in (line := command.stderr.readline()):
        assert line
        told.append(line)
    assert "as it happens\n" in told
    attach = line.partition(": ")[2]
    shell = subprocess.run(
        attach, shell=True, input="echo $MODE $PWD", text=True, capture_output=True
    )
    assert shell.stdout == f"kept {project.root}\n"
    command.terminate()
    run = project.finish(command)
    assert (run.status, run.json["partial"], project.processes()) == (1, True, [])

    project.config('[tests]\ndebug_hold = "1s"')
    assert project.run("--debug").status == 1
    project.config('[[stage]]\nname = "a"\n[[stage]]\nname = "b"')
    assert "exactly one shard" in project("run", "--debug").stderr
