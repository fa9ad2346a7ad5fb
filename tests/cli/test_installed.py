"""testyard as users install it, on tests whose own environment holds nothing but pytest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import REPOSITORY, missing

UV = Path(sys.executable).with_name("uv")


def uv(*args):
    return subprocess.run([UV, "-q", "--no-config", *args], capture_output=True, text=True)


def environment(path, python, *requirements):
    assert uv("venv", "--python", python, path).returncode == 0
    done = uv("pip", "install", "--python", path, *requirements)
    if "Failed to fetch" in done.stderr:
        missing("a package index")
    assert done.returncode == 0, done.stderr
    return path / "bin"


def oldest_python():
    candidates = [*Path.home().glob(".pyenv/versions/3.9*/bin/python"), shutil.which("python3.9")]
    works = (one for one in candidates if one and not subprocess.run([one, "-V"]).returncode)
    return next(works, sys.executable)


@pytest.mark.parametrize(("source", "pytest_pin"), [("wheel", "pytest==7.0.1"), ("git", "pytest")])
def test_it_runs_a_suite_from_a_clean_install(project, tmp_path, source, pytest_pin):
    copy = tmp_path / "testyard"
    shutil.copytree(REPOSITORY / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    python = oldest_python() if source == "wheel" else sys.executable
    tests = environment(tmp_path / "tests", python, pytest_pin)
    if source == "wheel":
        assert uv("build", "--wheel", copy).returncode == 0
        (requirement,) = copy.glob("dist/*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
            project.git(*command, cwd=copy)
        requirement = f"git+file://{copy}"
    tool = environment(tmp_path / "tool", sys.executable, requirement)
    shutil.rmtree(copy)

    project.write("pkg/__init__.py", "")
    project.tests("os._exit(1)", "pkg/test_crash.py")
    project.tests("import no_such_module", "pkg/test_error.py")
    project.tests(
        """
        import importlib.util
        @pytest.fixture(scope="module", params=[1, 2])
        def model(request): yield request.param
        def test_alone(model): assert not importlib.util.find_spec("testyard")
        def test_crash(): os._exit(0)
        def test_leak(): subprocess.Popen(["sleep", "600"])
        def test_skip(): pytest.skip()
        def test_fail(): assert False
        """,
        "pkg/test_a.py",
    )
    command = [tool / "testyard", "run", "-j", "2", "--json", "--python", tests / "python"]
    done = subprocess.run([*command, "--junit", "junit.xml"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert report["counts"] == {"passed": 3, "crashed": 2, "failed": 2, "skipped": 1}, done.stderr
    assert (done.returncode, report["remarks"]) == (1, [])
