"""`matrix`: a stage for each cell, and how the rest of testyard names the cells."""

import os
import sys
from datetime import date

import pytest
import uv
from services.pythons import THIS, other_version

from testyard.bot.drops import coverage_of, drops
from testyard.bot.grammar import parse_comment
from testyard.core.model.stage import hardware_of
from testyard.features import read_config

CONFIG = """
[tests]
python = ".venv/bin/python"
lists = ["list.yml"]
waivers = "waives.txt"
[pool.a]
[pool.b]
[template.torch]
env = { TORCH = "{matrix.torch}" }
matrix = { other = [1], exclude = [{ other = 1, other2 = 1 }], other2 = [1, 2] }

[[stage]]
name = "wheel"
command = "make {matrix.python}"
matrix = { python = ["3.11", "3.12"] }

[[stage]]
name = "unit"
extends = "torch"
list = "unit"
needs = ["wheel"]
[stage.matrix]
python = ["3.11", "3.12"]
torch = ["2.8.0", "2.9.0"]
exclude = [{ python = "3.11", torch = "2.9.0" }]

[[stage]]
name = "sized"
command = "true"
pool = "{matrix.on}"
retries = "{matrix.n}"
timeout = "{matrix.n}m"
allow_failure = "{matrix.may_fail}"
image = "python:{matrix.n}"
needs = ["wheel"]
after = ["unit"]
matrix = { on = ["a", "b"], n = [2], may_fail = [true] }
"""
LIST = """
unit:
- tests: [test_a.py::test_a, test_a.py::test_b]
- condition: {terms: {torch: 2.9.0}}
  tests: [test_a.py::test_new]
"""
UNITS = ["unit-3.11-2.8.0", "unit-3.12-2.8.0", "unit-3.12-2.9.0"]
WHEELS = ["wheel-3.11", "wheel-3.12"]


@pytest.fixture
def cells(project):
    project.config(CONFIG)
    project.write("list.yml", LIST)
    project.write("waives.txt", "full:python=3.11/test_a.py::test_b SKIP (old)\n")
    return project


def test_each_cell_is_a_stage_with_its_values_needs_and_history(cells):
    config = read_config(cells.root)
    stages = {stage.name: stage for stage in config.stages}
    assert list(stages) == [*WHEELS, *UNITS, "sized-a-2-true", "sized-b-2-true"]
    unit, sized = stages["unit-3.12-2.9.0"], stages["sized-b-2-true"]
    assert (unit.env, unit.needs, unit.python) == ({"TORCH": "2.9.0"}, ("wheel-3.12",), None)
    assert (sized.pool, sized.retries, sized.timeout, sized.allow_failure) == ("b", 2, 120, True)
    assert (sized.image, sized.needs) == ("python:2", tuple(WHEELS))
    assert len({hardware_of(stages[name], config.pool(unit)) for name in UNITS}) == 3

    plan = cells.plan()
    assert [len(plan.shards[f"{name}-1"]) for name in UNITS] == [1, 2, 3]
    assert plan.json["stages"][-1]["after"] == UNITS
    assert plan.json["stages"][2]["matrix"] == {"python": "3.11", "torch": "2.8.0"}
    row = cells("plan", "--matrix").json["include"][2]
    assert (row["stage"], row["python"], row["torch"]) == (UNITS[0], "3.11", "2.8.0")


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("--stage-list unit", WHEELS + UNITS),
        ("--axis python=3.11", ["wheel-3.11", UNITS[0]]),
        ("--axis python=3.11,python=3.12 --axis torch=2.9.*", ["wheel-3.12", UNITS[2]]),
        ("--stage-list wheel --axis python=3.12", ["wheel-3.12"]),
    ],
)
def test_selectors_know_the_axes(cells, flags, stages):
    plan = cells.plan(*flags.split())
    assert (plan.stages, plan.json["partial"]) == (stages, True)
    assert parse_comment(f"/bot run {flags}").selection.can_narrow


def test_a_value_that_no_cell_has_and_a_range_of_versions_are_refused(cells):
    assert "Choose from: may_fail=true" in cells.plan("--axis", "python=3.1").stderr
    cells.write("list.yml", LIST.replace("terms: {torch: 2.9.0}", "ranges: {python: {gte: 3.9}}"))
    assert "list.yml:3: ranges compare numbers" in cells.plan().stderr


def test_the_bot_tells_of_a_dropped_cell(cells):
    base = coverage_of(read_config(cells.root), date.today())
    cells.config(CONFIG.replace('{ python = "3.11", torch = "2.9.0" }', '{ python = "3.11" }'))
    tested = coverage_of(read_config(cells.root), date.today())
    assert drops(base, tested) == ("drops the stage: unit-3.11-2.8.0",)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("matrix = { python = [3.10] }", 'in quotes, as in "3.10"'),
        ('matrix = { python = ["latest"] }', "is no version of Python"),
        ('matrix = { a = [1, "1"] }', "has '1' twice"),
        ("matrix = { a = [] }", "one value or more"),
        ('matrix = { a = "x" }', "one value or more"),
        ("matrix = { a = [{ b = 1 }] }", "cannot be part of a name"),
        ("matrix = { a = [1], include = [{ a = 2 }] }", "has no include"),
        ("matrix = { a = [1], exclude = [{ a = 2 }] }", "matches nothing"),
        ("matrix = { a = [1], exclude = [{ b = 1 }] }", "names no axis 'b'"),
        ("matrix = { a = [1], exclude = [{ a = 1 }] }", "leaves no cell"),
        ("matrix = { a = [1], exclude = { a = 1 } }", "a list of tables"),
        (f"matrix = {{ a = {[*range(40)]}, b = {[*range(40)]} }}", "1,600 cells"),
        ('args = ["{matrix.torhc}"]\nmatrix = { torch = [1] }', "Did you mean 'torch'"),
        ('matrix = { python-version = ["3.11"] }', "Name it python"),
        ('matrix = { torch = ["2.8", "2.9"] }\nargs = ["{torch}"]', "torch changes nothing"),
        ('args = ["{matrix.a}"]', "has no such axis"),
        ('args = ["${{ matrix.a }}"]\nmatrix = { a = [1] }', "Write {matrix.a}"),
        ('gpus = "{matrix.a}"\nmatrix = { a = ["x"] }', "gpus must be a whole number"),
        ('python = "python3"\nmatrix = { python = ["3.11"] }', "names one interpreter"),
        ('matrix = { a = ["x-y", "x"], b = ["z", "y-z"] }', "'s-x-y-z' is already used"),
        ('matrix = { a = [1] }\n[[stage]]\nname = "s"', "'s' is already used"),
    ],
)
def test_a_faulty_matrix_is_refused_with_its_line(project, keys, error):
    project.config(f'[[stage]]\nname = "s"\n{keys}\n')
    answer = project.plan()
    assert (answer.status, error in answer.stderr) == (2, True), answer
    assert f"toml:{2 if 'already' in error else 3}:" in answer.stderr


def test_the_axis_python_never_runs_a_cell_on_another_interpreter(project, monkeypatch):
    other = other_version()
    project.config(f"""
        [[stage]]
        name = "s"
        command = '(python -V; uv run --offline python -V) | grep -c " {{matrix.python}}" | grep 2'
        matrix = {{ python = ["{THIS}", "{other}", "3.99"] }}
        [[stage]]
        name = "astray"
        command = '{sys.executable} -m pytest'
        matrix = {{ python = ["{other}"] }}
    """)
    project.tests("def test_a(): pass")
    project.write("pyproject.toml", '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3"')
    project.write(".python-version", THIS)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(uv.find_uv_bin())}")
    answer = project.run("--disable-fail-fast")
    cells = ["passed", "passed", "not_run"]
    assert list(answer.by_stage.values()) == [*cells, "passed", "failed"], answer
    assert f"but the axis python is {other}" in answer.stdout
    assert not (project.root / ".venv").exists()
    assert (answer.status, "has no Python 3.99" in answer.remarks) == (1, True)
    answer = project.run("--stage-list", f"s-{other}", "--python", sys.executable)
    assert (answer.status, f"the axis python is {other}, but" in answer.remarks) == (1, True)
