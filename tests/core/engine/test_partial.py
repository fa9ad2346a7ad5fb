"""Whatever narrows or overrides a run makes it partial."""

import sys

import pytest


@pytest.fixture(autouse=True)
def suite(project):
    project.tests("def test_a(): pass\ndef test_b(): pass", "tests/test_a.py")


@pytest.mark.parametrize(
    ("name", "value", "is_partial"),
    [
        ("PYTEST_ADDOPTS", '-k "not test_b"', True),
        ("PYTEST_ADDOPTS", "-v --deselect tests/test_a.py::test_b", True),
        ("PYTEST_ADDOPTS", "-vv --color=yes --tb short", False),
        ("PYTEST_PLUGINS", "pytester", True),
    ],
)
def test_pytests_variables(project, monkeypatch, name, value, is_partial):
    monkeypatch.setenv(name, value)
    run = project.run()
    assert (run.status, run.json["partial"], name in run.remarks) == (0, is_partial, is_partial)
    assert project("show", "--json").json["partial"] == is_partial


def test_a_variable_that_the_stage_sets_is_part_of_it(project):
    project.config('[tests]\nenv = { PYTEST_ADDOPTS = "-k test_b" }')
    run = project.run()
    assert (run.outcomes, run.json["partial"]) == ({"test_b": "passed"}, False)


def test_a_variable_that_only_one_shard_of_a_saved_plan_meets(project, monkeypatch):
    project("plan", "--output", "plan.json")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k test_b")
    project("run-shard", "plan.json", "tests-1", "--output", "out")
    monkeypatch.delenv("PYTEST_ADDOPTS")
    assert project("merge", "plan.json", "out", "--json").json["partial"]


@pytest.mark.parametrize(
    ("key", "flags"),
    [
        ('python = "python3.9"', ["--python", sys.executable]),
        ('timeout = "1m"', ["--timeout", "1h"]),
        ("retries = 0", ["--retries", "2"]),
    ],
)
def test_a_flag_that_overrides_a_key(project, key, flags):
    assert not project.plan(*flags).json["partial"]
    project.config(f"[tests]\n{key}")
    plan = project.plan(*flags)
    assert (plan.json["partial"], f"{flags[0]} overrides" in plan.remarks) == (True, True)


def test_a_start_in_a_folder_that_pytest_then_keeps_to(project, monkeypatch):
    project.write("pytest.ini", "")
    project.commit()
    monkeypatch.chdir(project.root / "tests")
    assert project.run().json["partial"]
