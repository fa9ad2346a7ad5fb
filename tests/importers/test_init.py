"""What `init` makes of a project's files."""

import re
import tomllib

import pytest

from testyard.core.workspace.project import Project
from testyard.importers.init.dependencies import dependencies_of
from testyard.importers.init.survey import Survey

PIP = "python -m pip install"


def test_the_config_runs_all_that_pytest_does_and_its_offers_load(project):
    project.write(
        "pytest.ini", "[pytest]\naddopts = --doctest-modules\nmarkers =\n  gpu: needs one"
    )
    project.write("lib.py", "'''\n>>> 1\n1\n'''")
    project.tests("def test_a(): 'x.cuda()'", "tests/unit/test_a.py")
    project.write("tests/.test_durations", '{"tests/unit/test_a.py::test_a": 60}')
    project.write('ci/a "[1]".sh', "torchrun -m pytest")
    project.write("requirements-dev.txt", "")
    project.write("ci/install.sh", "pip install pytest")
    assert project("init").status == 0
    assert project.plan().json["stages"][0]["measured"]
    assert list(project.run().tests) == ["lib.py::lib", "tests/unit/test_a.py::test_a"]

    text = (project.root / "testyard.toml").read_text()
    project.config(text := re.sub(r"(?m)^# (\[|\w+ = )", r"\1", text))
    assert project.plan().shards["scripts-1"] == ['ci/a "[1]".sh']
    _, versions, _, gpu = tomllib.loads(text)["stage"]
    assert versions["packages"] == ["-r requirements-dev.txt", "pytest"]
    assert gpu["args"] == ["-m", "gpu"]


def test_ctest_runs_where_there_is_no_pytest_and_is_offered_beside_it(project):
    project.write("cpp/CMakeLists.txt", "add_subdirectory(tests)")
    project.write("cpp/tests/CMakeLists.txt", "include(CTest)")
    project("init")
    assert project.plan().stages == ["build", "ctest"]
    (project.root / "testyard.toml").unlink()
    project.write("test_a.py", "")
    project("init")
    assert project.plan().stages == ["tests"]
    assert '# command = "cmake -S cpp -B build' in (project.root / "testyard.toml").read_text()


@pytest.mark.parametrize(
    ("files", "python", "commands"),
    [
        ({"setup.cfg": "="}, "3.12", [f"{PIP} pytest"]),
        (
            {"setup.py": "1 / 0\nx.setup(python_requires='<3.11', extras_require={'dev': []})"},
            "3.10",
            [f"{PIP} -e '.[dev]' pytest"],
        ),
        (
            {"setup.py": "extras['dev'] = extras['testing'] = []", ".python-version": "3.9.1"},
            "3.9",
            [f"{PIP} -e '.[testing]' pytest"],
        ),
        (
            {
                "requirements/test.txt": "",
                "docs/requirements.txt": "",
                "tox.ini": "[pytest]\naddopts=-n2",
            },
            "3.12",
            [f"{PIP} -r requirements/test.txt", f"{PIP} pytest pytest-xdist"],
        ),
        (
            {"pyproject.toml": "project.requires-python = '>=3.13'\ndependency-groups.test = []"},
            "3.13",
            [f"{PIP} 'pip>=25.1'", f"{PIP} -e . --group test pytest"],
        ),
        (
            {"pyproject.toml": "project.optional-dependencies.test = []", "uv.lock": ""},
            "3.12",
            ["uv sync --locked --active --extra test", "uv pip install pytest"],
        ),
        (
            {"pyproject.toml": "tool.poetry.group.dev = {}", "poetry.lock": ""},
            "3.12",
            ["poetry install --with dev", f"{PIP} pytest"],
        ),
    ],
)
def test_the_tests_packages_are_installed_as_the_project_suggests(project, files, python, commands):
    for name, text in files.items():
        project.write(name, text)
    found = dependencies_of(Survey(Project(project.root)))
    assert (found.pythons[0], found.commands()) == (python, commands)
