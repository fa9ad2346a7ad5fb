import subprocess
import sys

import pytest

SUITE = """
    import unittest
    import pytest as pt
    from pytest import mark
    from helpers import Base, slow

    SIZES = [1, -2, 0.5]

    @mark.parametrize("size", SIZES)
    @pt.mark.parametrize("a, b", [("x::y", None), pt.param(1, 2, id="c #1"), ([], True)])
    def test_stacked(size, a, b, tmp_path, plain): pass

    @slow
    @mark.parametrize(["n"], [(1,), (2,)], ids=["one", None])
    def test_named(n): pass

    @mark.parametrize("outer", range(2))
    class TestOuter(Base):
        pytestmark = mark.parametrize("inner", ["m[0]"])
        @mark.parametrize(argnames="own", argvalues=("p", "q"))
        def test_own(self, own, outer, inner): pass

    class Legacy(unittest.TestCase):
        def test_old(self): pass

    class TestNest:
        class TestInner:
            def test_deep(self): pass

    class TestBuilt:
        def __init__(self): pass
        def test_never(self): pass

    @pt.fixture
    def test_data(): pass

    def helper(): pass
"""
HELPERS = """
    import pytest
    slow = pytest.mark.skipif(False, reason="")
    class Base:
        def test_inherited(self, outer, inner): pass
"""


@pytest.fixture
def suite(project):
    project.write("test_a.py", SUITE)
    project.write("helpers.py", HELPERS)
    project.write("conftest.py", "import pytest\n@pytest.fixture\ndef plain(monkeypatch): pass")


def test_source_gives_exactly_the_ids_that_pytest_collects(suite, listed, check):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--disable-warnings"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ids = [line for line in output.splitlines() if "::" in line]
    assert len(ids) == 19
    listed(*ids)
    assert check() == []
    for at in range(len(ids)):
        listed(*ids[:at], *ids[at + 1 :])
        assert [one["rule"] for one in check()] == ["runs-nowhere"], ids[at]


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ("test_b.py", "did you mean test_a.py?"),
        ("old/test_a.py::test_named", "did you mean test_a.py?"),
        ("test_a.py::test_namde", "did you mean test_named?"),
        ("test_a.py::test_old", "did you mean Legacy::test_old?"),
        ("test_a.py::TestOutr", "did you mean TestOuter?"),
        ("test_a.py::TestOuter::test_inherit", "did you mean TestOuter::test_inherited?"),
        ("test_a.py::test_named[on]", "did you mean [one]?"),
        ("test_a.py::TestNest::TestInner::test_deep[1]", "is not parametrised"),
        ("test_a.py::TestBuilt::test_never", "__init__"),
        ("test_a.py::test_data", "is a fixture"),
        ("test_a.py::helper", "python_functions"),
        ("helpers.py", "defines none"),
        ("gone/ -k fast", "there is no gone"),
    ],
)
def test_a_stale_entry_is_an_error_that_says_why(suite, listed, check, entry, why):
    listed(entry)
    found = check()
    assert found.at("stale-entry") == [("error", "ci/unit.txt:1")]
    assert why in found.said("stale-entry")


CASES = "import pytest\n@pytest.mark.parametrize('a', [1])\ndef test_x(a): pass\n"
VARIED = "import pytest\n@pytest.fixture(params=[2], autouse=True)\ndef vary(): pass\n"


@pytest.mark.parametrize(
    ("name", "source", "conftest"),
    [
        ("test_x", "from elsewhere import *", ""),
        ("test_x", "from elsewhere import test_x", ""),
        ("test_x", "globals()['test_' + 'x'] = print", ""),
        ("test_x", "def add(): globals().update(test_x=print)\n_ = add()", ""),
        ("test_x", "from elsewhere import add\nadd(__name__)", ""),
        ("test_x", "def test_x(:", ""),
        ("test_x", "", "def pytest_pycollect_makeitem(): pass"),
        ("test_x_0", "from elsewhere import expand\n@expand([1])\ndef test_x(): pass", ""),
        ("TestA::test_x", "from elsewhere import B\nclass TestA(B): pass", ""),
        ("TestA::test_x", "class TestA: pass\nTestA.test_x = print", ""),
        ("TestA::test_x", "class TestA(metaclass=M): pass", ""),
        ("TestA::test_x", "@ddt\nclass TestA: pass", ""),
        ("TestA::test_x", "class TestA(TestB): pass\nclass TestB(TestA, C): pass", ""),
        ("test_x[2]", CASES.replace("[1]", "make()"), ""),
        ("test_x[2]", "A = [1]\nA.append(2)\n" + CASES.replace("[1]", "A"), ""),
        ("test_x[2]", CASES.replace("[1]", "[1], ids=name"), ""),
        ("test_x[1_0]", CASES.replace("[1]", "[1, 1]"), ""),
        ("test_x[2-1]", CASES.replace("(a)", "(a, from_a_plugin)"), ""),
        ("test_x[2-1]", CASES.replace("def", "@pytest.mark.repeat(2)\ndef"), ""),
        ("test_x[2-1]", CASES, VARIED),
        ("test_x[2-1]", CASES, "from fixtures import vary"),
        ("test_x[2]", CASES, "def pytest_generate_tests(metafunc): pass"),
    ],
)
def test_what_only_an_import_shows_is_a_note(project, listed, check, name, source, conftest):
    project.write("test_a.py", source)
    project.write("conftest.py", conftest)
    listed(f"test_a.py::{name}")
    found = check()
    assert not found.of("stale-entry")
    assert ("note", "ci/unit.txt:1") in found.at("cannot-tell")


@pytest.mark.parametrize(
    "line",
    [
        "open('ran', 'w')",
        "open('ran', 'w').close()",
        "from pathlib import Path\n(Path(__file__).parent / 'ran').touch()",
    ],
)
def test_work_on_files_at_import_hides_no_stale_entry(project, listed, check, line):
    project.write("test_a.py", f"{line}\ndef test_x(): pass\n")
    listed("test_a.py::test_x", "test_a.py::test_gone")
    assert check().at("stale-entry") == [("error", "ci/unit.txt:2")]
    assert not (project.root / "ran").exists()


def test_notes_are_grouped_by_file_and_reason(project, listed, check):
    project.write("cases.yaml", "")
    listed(*(f"cases.yaml::case_{number}" for number in range(50)))
    (note,) = check()
    assert "50 lines" in note["message"]


def test_files_that_a_build_or_a_submodule_brings_are_no_error(project, listed, check):
    project.write(".gitignore", "generated/\n")
    project.write(".gitmodules", '[submodule "lib"]\n\tpath = lib\n')
    listed("generated/test_a.py", "lib/test_a.py")
    project.commit()
    assert [one["severity"] for one in check()] == ["note"]


def test_a_conftest_that_reads_the_list_may_fill_an_empty_file(project, listed, check):
    project.write("test_perf.py", "def run(): pass")
    listed("test_perf.py::test_perf[a]", more='    args = ["--test-list={list_file}"]')
    assert [one["severity"] for one in check()] == ["note"]


def test_history_answers_where_source_cannot_but_only_warns(project, listed, check):
    project.write("test_a.py", CASES.replace("[1]", "sorted({10, 20})"))
    waivers = ["test_a.py::test_x[10] XFAIL", "test_a.py::test_x[21] XFAIL"]
    listed("test_a.py", waivers=waivers)
    assert check().at("cannot-tell") == [("note", "waives.txt:1")]
    assert project.run().status == 0
    (finding,) = check()
    assert (finding["rule"], finding["severity"], finding["line"]) == ("stale-waiver", "warning", 2)
    assert "did you mean test_a.py::test_x[20]?" in finding["message"]

    project.write("test_a.py", "def test_y(): pass")
    assert [severity for severity, _ in check().at("stale-waiver")] == ["error", "error"]


def test_code_within_strings_hides_no_test_and_adds_none(project, listed, check):
    source = "class TestA:\n"
    for name in ("one", "two"):
        source += (
            f'    def test_{name}(self):\n        run("""\ndef test_in():\n    pass\n    """)\n'
        )
    source += "def test_last():\n    x = [\n1]\n"
    (project.root / "test_a.py").write_text(source)
    listed("test_a.py::TestA::test_two", "test_a.py::test_in")
    found = check()
    assert found.at("stale-entry") == [("error", "ci/unit.txt:2")]
    assert found.at("runs-nowhere") == [("warning", "test_a.py:2"), ("warning", "test_a.py:12")]
