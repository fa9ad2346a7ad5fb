"""`import junit` passes no failed build, and gives each test an id of its own."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import update

from testyard.cli.context import CommandContext
from testyard.core.model.stage import Stage
from testyard.core.store import schema
from testyard.importers.junit.naming import Namer
from testyard.importers.junit.node_ids import ModuleFiles, NodeIds
from testyard.importers.junit.reader import read_junit
from testyard.importers.junit.results import results_of

RED = '<failure message="wrong"/>'


def suite(name, *inside, minute=None, more=""):
    if minute is not None:
        more += f' timestamp="2024-05-01T10:{minute:02}:00Z"'
    return f'<testsuite name="{name}" {more}>{"".join(inside)}</testsuite>'


def case(name, inside="", classname="", more=""):
    return f'<testcase classname="{classname}" name="{name}" {more}>{inside}</testcase>'


def merged(*inside):
    return f"<testsuites>{''.join(inside)}</testsuites>"


def python(name, inside=""):
    return case(name, inside, "test_a")


def outcomes(folder: Path, *contents):
    """Of one build, with a report in a folder of its own for each content."""
    reports = {}
    for name, content in zip("abcd", contents, strict=False):
        (folder / name).mkdir(exist_ok=True)
        (path := folder / name / "r.xml").write_text(content)
        reports[path] = read_junit(path)
    nodes = NodeIds(ModuleFiles(["test_a.py", "Util.py"], "."), Stage(name="s"))
    return {one.id: one.outcome for one in results_of(Namer().sessions(reports, nodes), "s")}


def load(project, *args):
    answer = project("import", "junit", "--json", *args)
    assert answer.status == 0, answer
    return answer.json


OK = case("ok")
OWN = "".join(
    f'<property name="{name}" value="{value}"/>'
    for name, value in (("id", "t"), ("outcome", "passed"), ("attempts", 1))
)


@pytest.mark.parametrize(
    ("content", "failed"),
    [
        (suite("s", OK, "<error/>"), "s.<init>"),
        (suite("s", RED, OK, "<error/>"), "s.<init>"),
        (suite("s", OK, suite("inner", "<error/>", more='package="p"')), "p.inner.<init>"),
        (merged(suite("s", OK), suite("test_a", "<error/>")), "test_a.<init>"),
        (merged("<error/>", suite("s", OK)), "<init>"),
        (suite("s", OK, case("", RED)), "<unnamed>"),
        (suite("s", OK, case("t", f"<skipped/>{RED}")), "t"),
        (suite("s", OK, case("t", RED, more='status="disabled"')), "t"),
        (suite("s", OK, case("t", f"{RED}<flakyFailure/>")), "t"),
        (suite("s", OK, case("t", more='status="FAILED"')), "t"),
        (suite("s", OK, case("t", more='status="run" result="error"')), "t"),
        (suite("s", OK, case("t", f"<properties>{OWN}</properties>{RED}")), "t"),
        (f"<testrun><x/>{suite('s', OK, case('t', RED))}</testrun>", "t"),
        (suite("s", OK, case("t", '<j:failure xmlns:j="urn:j"/>')), "t"),
    ],
)
def test_every_way_to_write_a_failure_is_one(tmp_path, content, failed):
    assert outcomes(tmp_path, content) == {"ok": "passed", failed: "failed"}


def test_what_only_looks_like_a_failure_is_none(tmp_path):
    flaky, skip = case("f", "<flakyError/>"), case("s", more='status="run" result="skipped"')
    content = suite("s", OK, flaky, skip, "<system-out><error/></system-out>", more='errors="1"')
    assert outcomes(tmp_path, content) == {"ok": "passed", "f": "flaky", "s": "skipped"}


def test_a_suite_that_counts_a_failure_and_shows_none_is_no_pass(tmp_path):
    content = suite("outer", suite("s", OK, more='failures="1"'), more='failures="1"')
    assert outcomes(tmp_path, content) == {"ok": "passed", "s.<init>": "not_run"}


def test_a_suites_error_fails_the_build_with_its_message(project):
    project.write("all/good.xml", suite("s", OK))
    project.write("all/load.xml", suite("ops", '<error message="no library">at dlopen</error>'))
    assert load(project, "all")["runs"][0]["verdict"] == "failed"
    told = project("show", "--json").tests["ops.<init>"]
    assert (told["reason"], told["detail"]) == ("no library", "at dlopen")


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        ("", "failed"),
        ("<testsuite><testcase", "failed"),
        ("Killed", "failed"),
        (suite("s", case("t", more='time="soon"')), "incomplete"),
        ("<coverage><error/><cut", "passed"),
    ],
)
def test_a_build_does_not_pass_by_skipping_a_broken_report(project, content, verdict):
    for build in (1, 2):
        project.write(f"{build}/good.xml", suite("s", OK, minute=build))
    project.write("1/bad.xml", content)
    runs = load(project, "{build}/*.xml", "--skip-broken")["runs"]
    assert [run["verdict"] for run in runs] == [verdict, "passed"]
    assert ("left out 1/bad.xml" in project("show", 1).stdout) == (verdict != "passed")


BAD, GOOD = case("t", RED), case("t")


@pytest.mark.parametrize(
    ("contents", "failed", "passed"),
    [
        ([suite("ops", suite("conv", BAD), suite("pool", GOOD))], "t (in conv)", "t (in pool)"),
        (
            [suite("conv", BAD, minute=1), suite("pool", GOOD, minute=2)],
            "t (in conv)",
            "t (in pool)",
        ),
        ([merged(suite("s", BAD, minute=1), suite("s", GOOD, minute=2))], "t", "t #2"),
        ([suite("s", BAD, GOOD)], "t", "t #2"),
        ([merged(suite("s", BAD), GOOD)], "t (in s)", "t"),
        (
            [merged(suite("x", suite("s", BAD)), suite("y", suite("s", GOOD)))],
            "t (in x > s)",
            "t (in y > s)",
        ),
        (
            [suite("s", case("t", RED, more='file="x.js"'), case("t", more='file="y.js"'))],
            "t (in x.js > s)",
            "t (in y.js > s)",
        ),
        (
            [suite("s", BAD, case("x"), minute=1), suite("s", GOOD, case("y"), minute=2)],
            "t (in a/r.xml > s)",
            "t (in b/r.xml > s)",
        ),
        ([suite("s", case("c", RED, "a.b"), case("b.c", "", "a"))], "a.b.c", "a.b.c #2"),
        ([suite("s", GOOD, BAD, case("t #2"))], "t #3", "t #2"),
        ([suite("s", case("t", RED, "x.Util"), case("t", "", "y.Util"))], "x.Util.t", "y.Util.t"),
        (
            [suite("s", case("to a@x", RED, "Util"), case("to a@y", "", "Util"))],
            "Util.py::to a@x",
            "Util.py::to a@y",
        ),
        (
            [suite("x", case("t", RED, "test_gone")), suite("y", case("t", "", "test_gone"))],
            "test_gone.py::t (in x)",
            "test_gone.py::t (in y)",
        ),
    ],
)
def test_namesakes_keep_their_own_results(tmp_path, contents, failed, passed):
    found = outcomes(tmp_path, *contents)
    assert (found.pop(failed), found.pop(passed)) == ("failed", "passed")
    assert set(found.values()) <= {"passed"}


CASES = st.builds(
    case,
    st.sampled_from(["t", "t #2", "t (in x)", "b.t", "test_a"]),
    st.sampled_from(["", RED]),
    st.sampled_from(["", "b", "t"]),
)
TREES = st.recursive(
    CASES,
    lambda inner: st.builds(
        lambda name, inside: suite(name, *inside), st.sampled_from(["", "x", "y"]), st.lists(inner)
    ),
)


@settings(max_examples=100)
@given(st.lists(TREES, max_size=5))
def test_each_case_of_a_report_is_one_result(tmp_path_factory, trees):
    content = merged(*trees)
    found = list(outcomes(tmp_path_factory.getbasetemp(), content).values())
    assert (len(found), found.count("failed")) == (content.count("<testcase"), content.count(RED))


@pytest.mark.parametrize("make", [python, case])
def test_only_a_later_session_of_failed_tests_is_a_retry(tmp_path, make):
    def first(minute=10):
        return suite("s", make("t", RED), make("u"), minute=minute, more='time="300"')

    def outcome(*contents):
        return next(iter(outcomes(tmp_path, *contents).values()))

    again = suite("s", make("t"), minute=20)
    assert outcome(first(), again) == outcome(again, first()) == "flaky"
    assert outcome(first(), suite("s", make("t", RED), minute=16), again) == "flaky"
    assert outcome(first(), suite("s", make("t"), make("u"), minute=20)) == "failed"
    assert outcome(first(), suite("s", make("t"), minute=12)) == "failed"
    assert outcome(first(), suite("s", make("t"))) == "failed"
    assert outcome(first(None), again) == "failed"
    assert outcome(first(), suite("other", make("t"), minute=20)) == "failed"
    assert outcome(first(), first(11), again) == "failed"


def test_a_python_test_keeps_its_id_in_every_suite(tmp_path):
    twice = suite("all", suite("s", python("t")), suite("s", python("t")))
    assert outcomes(tmp_path, twice) == {"test_a.py::t": "passed"}
    matrix = merged(
        suite("py39", python("t", RED), minute=1), suite("py310", python("t"), minute=2)
    )
    assert outcomes(tmp_path, matrix) == {"test_a.py::t": "failed"}


def test_an_id_stays_in_builds_that_lack_its_namesake(project):
    conv, pool = suite("conv", GOOD, case("alone")), suite("pool", GOOD)
    for build, inside in enumerate(([conv], [pool, conv], [conv]), 1):
        project.write(f"{'ab'[build > 2]}/{build}/r.xml", suite("ops", *inside, minute=build))
    load(project, "a/{build}")
    load(project, "b/{build}")
    ids = [set(project("show", run, "--json").tests) for run in (1, 2, 3)]
    both = {"t (in conv)", "alone"}
    assert ids == [both, both | {"t (in pool)"}, both]


def test_a_file_that_an_earlier_version_imported_is_known_and_can_be_replaced(project):
    project.write("r.xml", merged(suite("s", OK, minute=0), suite("ops", "<error/>")))
    load(project, "r.xml")
    former = (
        b'[[{"name":"s","seconds":0.0,"began":1714557600.0,"cases":[{"classname":"","name":"ok",'
        b'"seconds":0.0,"status":"","marks":[],"properties":{}}]}],null]'
    )
    digest = hashlib.sha256(former).hexdigest()
    with CommandContext().database.write() as connection:
        connection.execute(update(schema.imported_files).values(digest=digest))
    assert load(project, "r.xml")["known_files"] == 1
    load(project, "r.xml", "--replace")
    assert [run["verdict"] for run in project("show", "--list", "--json").json["runs"]] == [
        "failed"
    ]


@pytest.mark.parametrize("stop", ["raise KeyboardInterrupt", "pytest.exit('no GPU', 3)"])
def test_a_pytest_that_was_stopped_is_no_pass(project, stop):
    project.write("test_a.py", f"import pytest\ndef test_ok(): pass\ndef test_stop(): {stop}")
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=r.xml"], capture_output=True)
    assert load(project, "r.xml")["runs"][0]["verdict"] == "incomplete"
    tests = project("show", "--json").tests
    assert {id: one["outcome"] for id, one in tests.items()} == {
        "test_a.py::test_ok": "passed",
        "<unnamed>": "not_run",
    }


@pytest.mark.parametrize(
    ("counted", "second", "expected"),
    [
        (4, "", ["passed", "passed"]),
        (4, "<skipped/>", ["passed", "passed"]),
        (4, RED, ["passed", "failed"]),
        (2, "", ["flaky", "flaky"]),
    ],
)
def test_a_test_on_each_worker_is_no_rerun(tmp_path, counted, second, expected):
    cases = python("a"), python("b"), python("a"), python("b", second)
    content = suite("pytest", *cases, more=f'tests="{counted}"')
    assert list(outcomes(tmp_path, content).values()) == expected


def test_a_failure_that_node_expects_is_none(tmp_path):
    content = suite("s", OK, case("t", f'<skipped type="todo"/>{RED}'), more='failures="1"')
    assert outcomes(tmp_path, content) == {"ok": "passed", "t": "xfailed"}
