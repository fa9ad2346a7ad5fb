"""`import junit`.

The files in `junit/` were written by CTest 3.25, GoogleTest 1.12 and Surefire 2.22 (less its system
properties and stack frames).
"""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testyard.cli.context import CommandContext
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Stage
from testyard.importers.junit import reader
from testyard.importers.junit.naming import Namer
from testyard.importers.junit.node_ids import ModuleFiles, NodeIds
from testyard.importers.junit.reader import JunitCase, read_junit
from testyard.importers.junit.results import results_of

SAMPLES = Path(__file__).parent / "junit"
CLUSTER = """
    [pool.h100]
    executor = "slurm"
    gpu = "H100"
    [[stage]]
    name = "wide"
    pool = "h100"
    gpus = 4
    budget = "10m"
    [[stage]]
    name = "lint"
    command = "true"
"""


def suite(*cases, days_ago=None, attributes=""):
    if days_ago is not None:
        attributes += f' timestamp="{(datetime.now(UTC) - timedelta(days_ago)).isoformat()}"'
    return f'<testsuite name="pytest" {attributes}>\n{"".join(cases)}</testsuite>'


def case(name, time=1, inside="", classname="test_a"):
    return f'<testcase classname="{classname}" name="{name}" time="{time}">{inside}</testcase>\n'


def results(tmp_path, content):
    path = tmp_path / "report.xml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    nodes = NodeIds(ModuleFiles(["test_a.py"], "."), Stage(name="s"))
    return results_of(Namer().sessions({path: read_junit(path)}, nodes), "s")


def load(project, *args):
    answer = project("import", "junit", "--json", *args)
    assert answer.status == 0, answer
    return answer.json


def samples(hardware, test):
    return CommandContext().history(hardware).tests[test].samples


def test_pytests_reports_give_the_ids_outcomes_and_metrics_of_a_run(project):
    project.config("""
        [tests]
        root = "checks"
        args = ["-p", "pytest_rerunfailures"]
    """)
    project.write("pytest.ini", "[pytest]")
    project.write(".gitignore", "__pycache__\n*.xml")
    project.write("checks/test_broken.py", "import absent")
    project.write("checks/base.py", "class Base:\n    def test_inherited(self): pass")
    project.tests(
        """
        tries = []
        def test_rate(record_property):
            record_property("rate (tokens/s)", 12.5)
            record_property("model", "small")
        @pytest.mark.flaky(reruns=2)
        def test_flaky():
            tries.append(1)
            assert len(tries) == 3
        @pytest.mark.flaky(reruns=1)
        def test_hopeless(): assert False
        @pytest.fixture
        def dirty():
            yield
            raise OSError
        def test_twice_wrong(dirty): assert False
        @pytest.mark.xfail
        def test_known(): assert False
        def test_skip(): pytest.skip("no GPU")
        class TestOuter:
            class TestInner:
                @pytest.mark.parametrize("x", ["a.b::c@d", "é <&>"])
                def test_case(self, x): pass
        """,
        "checks/v1.2 ops/test_a.py",
    )
    project.write("checks/test_b.py", "from base import Base\nclass TestChild(Base): pass")
    project.commit()

    def essence(answer):
        return {id: (t["outcome"], t["attempts"], t["metrics"]) for id, t in answer.tests.items()}

    native = essence(project.run("--junit", "own.xml"))
    assert native["v1.2 ops/test_a.py::test_flaky"][:2] == ("flaky", 3)
    assert native["v1.2 ops/test_a.py::test_rate"][2][0]["unit"] == "tokens/s"
    for family, more in (("xunit1", "--junit-prefix=linux"), ("xunit2", "-q")):
        options = ["-p", "pytest_rerunfailures", "--continue-on-collection-errors", more]
        options += ["-o", f"junit_family={family}", f"--junitxml={family}.xml"]
        subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True)
        assert load(project, f"{family}.xml")["notes"] == []
        assert essence(project("show", "--json")) == native
    load(project, "own.xml")
    own = essence(project("show", "--json"))
    assert {id: own[id][:2] for id in own} == {id: native[id][:2] for id in native}


def test_an_import_is_never_reused_and_never_a_full_pass(project):
    project.tests("def test_a(): assert False")
    project.write(".gitignore", "__pycache__\n*.xml")
    head = project.commit()
    project.write("r.xml", suite(case("test_a", 7), days_ago=1))
    (run,) = load(project, "r.xml")["runs"]
    assert (run["commit"], run["branch"], run["hardware"]) == (head, "main", {"tests": "cpu"})
    shown = project("show", "--json").json
    assert (shown["verdict"], shown["partial"]) == ("passed", True)
    assert "imported from r.xml" in project("show").stdout
    assert project("show", "--list").stdout.endswith("imported\n")
    assert project.plan().json["stages"][0]["shards"][0]["seconds"] == 7
    assert project.run("--reuse-from", 1).outcomes == {"test_a": "failed"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "ctest",
            {
                "gemm.square": ("passed", 1),
                "wrong": ("failed", 1),
                "slow": ("failed", 1),
                "old": ("skipped", 1),
                "fp8": ("skipped", 1),
                "absent": ("not_run", 0),
            },
        ),
        (
            "gtest",
            {
                "Gemm.Square": ("passed", 1),
                "Gemm.Wrong": ("failed", 1),
                "Gemm.DISABLED_Old": ("skipped", 1),
                "Gemm.Fp8": ("skipped", 1),
                "Small/Sizes.Fits/0": ("passed", 1),
            },
        ),
        (
            "surefire",
            {
                "org.example.GemmTest.broken": ("failed", 2),
                "org.example.GemmTest.square": ("passed", 1),
                "org.example.GemmTest.old": ("skipped", 1),
                "org.example.GemmTest.flaky": ("flaky", 2),
                "org.example.GemmTest.wrong": ("failed", 2),
            },
        ),
    ],
)
def test_the_reports_of_other_runners(project, name, expected):
    assert load(project, SAMPLES / f"{name}.xml")["notes"] == []
    tests = project("show", "--json").tests
    assert {id: (one["outcome"], one["attempts"]) for id, one in tests.items()} == expected
    metrics = [(m["name"], m["value"]) for one in tests.values() for m in one["metrics"]]
    assert metrics == [("gflops", 412)] * (name == "gtest")
    shown = project("show")
    assert (shown.status, "Reproduce" in shown.stdout) == (1, False)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_many_builds_at_once_feed_estimates_and_costs_and_are_not_doubled(
    project, database, request, monkeypatch
):
    if database == "postgres":
        monkeypatch.setenv("TESTYARD_DATABASE", request.getfixturevalue("postgres"))
    project.config(CLUSTER)
    project.write("test_a.py", "")
    project.write("test_b.py", "")
    commits = [project.commit() for _ in range(6)]
    for at, commit in enumerate(commits):
        folder, age = f"../old builds/{commit[:8]}", 10 - at
        project.write(f"{folder}/wide-1/r.xml", suite(case("test_x", 400 + at), days_ago=age))
        project.write(
            f"{folder}/wide-2/r.xml", suite(case("test_y", 500, "", "test_b"), days_ago=age)
        )
        project.write(f"{folder}/wide-2/coverage.xml", "<coverage/>")
    pattern = "../old builds/{commit}/{stage}"
    assert [run["run"] for run in load(project, pattern, "--dry-run")["runs"]] == [None] * 6
    runs = load(project, pattern)["runs"]
    assert [(run["run"], run["commit"]) for run in runs] == list(enumerate(commits, 1))
    assert {(run["files"], run["hardware"]["wide"]) for run in runs} == {(2, "4x H100")}
    assert samples("4x H100", "test_a.py::test_x") == (401, 402, 403, 404, 405)
    shards = project.plan("--stage-list", "wide").json["stages"][0]["shards"]
    assert sorted(shard["seconds"] for shard in shards) == [403, 500]

    again = load(project, pattern)
    assert (again["runs"], again["known_files"]) == ([], 12)
    costs = project("costs", "--json").json
    assert costs["total"]["gpu_hours"] == pytest.approx(4 * (6 * 900 + 15) / 3600)
    assert [(one["name"], one["runs"]) for one in costs["purposes"]] == [("imported", 6)]

    # An older build fills no estimate that is full, and a newer one does.
    for name, seconds, age in (("older", 1, 20), ("newer", 9, 0)):
        project.write(f"../{name}.xml", suite(case("test_x", seconds), days_ago=age))
        load(project, f"../{name}.xml", "--stage", "wide")
    assert samples("4x H100", "test_a.py::test_x") == (402, 403, 404, 405, 9)

    assert len(load(project, pattern, "--replace", "--hardware", "2x A100")["runs"]) == 6
    pools = project("costs", "--json").json["pools"]
    assert [(one["name"], one["seconds"]) for one in pools] == [("2x A100", 5415), ("h100", 10)]


def test_a_test_that_fails_and_passes_on_one_commit_is_flaky(project):
    project.write("test_a.py", "")
    commit = project.commit()
    red = case("test_x", 1, '<failure message="wrong"/>')
    project.write(
        f"../b/1-{commit}/first.xml", suite(red, case("test_y", 5, "<error/>"), days_ago=3)
    )
    project.write(f"../b/1-{commit}/again.xml", suite(case("test_y", 2), days_ago=2.9))
    project.write(f"../b/2-{commit}/r.xml", suite(case("test_x"), days_ago=2))
    first, second = load(project, "../b/{build}-{commit}/*.xml")["runs"]
    assert (first["counts"], second["counts"]) == ({"failed": 1, "flaky": 1}, {"passed": 1})
    flaky = project("costs", "--json").json["flaky"]
    assert [(one["name"][-1], one["flake_rate"], one["retry_seconds"]) for one in flaky] == [
        ("y", 1, 5),
        ("x", 0.5, 0),
    ]
    project.write("../other.xml", suite(case("test_x", 3), days_ago=2))
    load(project, "../other.xml", "--commit", "f" * 40)
    flaky = project("costs", "--json").json["flaky"]
    load(project, "../b/{build}-{commit}/*.xml", "--replace")
    assert project("costs", "--json").json["flaky"] == flaky


def test_stage_and_hardware_are_those_of_the_config_or_it_is_said(project):
    project.config(CLUSTER)
    project.write("r.xml", suite(case("test_x", 3), case("test_y", 4)))

    def place(*args):
        answer = load(project, "r.xml", "--dry-run", *args)
        return answer["runs"][0]["hardware"], "\n".join(answer["notes"])

    assert place("--hardware", "h100")[0] == place("--stage", "wide-3")[0] == {"wide": "4x H100"}
    hardware, notes = place("--stage", "wide", "--hardware", "8x B200")
    assert (hardware, "wide runs on '4x H100' here" in notes) == ({"wide": "8x B200"}, True)
    assert "git has no single match for 1 test file, such as test_a.py" in notes
    for args, told in [
        ((), "Choose from: lint, wide"),
        (("--stage", "wyde"), "Did you mean 'wide'"),
        (("--stage", "wide", "--commit", "abc123"), "'abc123' is no commit here"),
        (("--time", "01/02/2024"), "2026-03-01"),
        (("{comit}/r.xml",), "Did you mean 'commit'"),
        (("absent",), "there is no XML file at 'absent'"),
    ]:
        answer = project("import", "junit", "r.xml", *args)
        assert (answer.status, told in answer.stderr) == (2, True), answer
    load(project, "r.xml", "--stage", "lint", "--time", "2020-01-02T00:00Z")
    assert samples("cpu", "lint") == (7,)
    assert project("show", "--list", "--json").json["runs"][0]["created"] == 1577923200


def test_suites_that_are_named_after_stages_are_filed_under_them(project):
    project.config(CLUSTER.replace('name = "lint"', 'name = "lint"\nkind = "build"'))
    suites = (suite(case("test_x")).replace("pytest", name) for name in ("lint", "wide"))
    project.write("r.xml", f"<testsuites>{''.join(suites)}</testsuites>")
    assert load(project, "r.xml")["runs"][0]["hardware"] == {"lint": "cpu", "wide": "4x H100"}


def test_ids_come_from_the_files_of_the_tested_commit(project):
    project.write("lib/tests/test_a.py", "")
    old = project.commit()
    project.git("mv", "lib", "moved")
    project.commit()
    project.write("../r.xml", suite(case("test_x[1]@gpu", classname="tests.test_a.TestA")))
    (run,) = load(project, "../r.xml", "--commit", old)["runs"]
    assert run["example"] == "lib/tests/test_a.py::TestA::test_x[1]"


def test_an_id_is_relative_to_the_root_that_the_stage_gives_it():
    stage = Stage(name="s", list="l0", root="tests/defs", roots={"unittest/": "tests"})
    files = ModuleFiles(
        ["sub/tests/defs/test_a.py", "sub/tests/unittest/test_a.py", "test_a.py"], "sub"
    )
    namer = NodeIds(files, stage)
    ids = [
        namer.node_id(JunitCase(name, "t", 0, "")) for name in ("test_a", "tests.unittest.test_a")
    ]
    assert ids == ["test_a.py::t", "unittest/test_a.py::t"]


def test_one_broken_file_stores_nothing_unless_it_is_to_be_skipped(project):
    project.write("all/good.xml", suite(case("test_x")))
    project.write("all/killed.xml", suite(case("test_y"))[:-20])
    answer = project("import", "junit", "all")
    assert "all/killed.xml:2: the file is cut short" in answer.stderr
    assert "there is no run yet" in project("show").stderr
    project.write("all/good2.xml", suite(case("test_x")))
    answer = load(project, "all", "--skip-broken")
    assert (answer["runs"][0]["files"], answer["runs"][0]["counts"]) == (1, {"passed": 1})
    assert "left out all/good2.xml, which is a copy of all/good.xml" in answer["notes"]


def test_only_a_pass_lifts_a_failure(tmp_path):
    red, skip = "<failure/>", "<skipped/>"
    first = suite(case("a", 1, red), case("b"), case("c", 1, red, "J"), case("c", 1, "", "J"))
    content = f"<testsuites>{first}{suite(case('a', 1, skip), case('b', 1, red))}</testsuites>"
    assert [one.outcome for one in results(tmp_path, content)] == ["failed"] * 3 + ["passed"]


def test_files_as_people_save_them_read_alike(tmp_path):
    clean = suite(case("test_é[ü]", 1234.5, "<failure>one\ntwo</failure>"))
    declared = '<?xml version="1.0" encoding="{}"?>\n' + clean
    expected = results(tmp_path, clean)
    assert (expected[0].id, expected[0].seconds) == ("test_a.py::test_é[ü]", 1234.5)
    for variant in (
        clean.encode("utf-8-sig"),
        clean.replace("\n", "\r\n") + "\r\n\r\n",
        declared.format("UTF-16").encode("utf-16"),
        declared.format("ISO-8859-1").encode("latin-1"),
        f'<!DOCTYPE testsuite SYSTEM "junit.dtd">{clean}',
        f"<testsuites><testsuite>{clean}</testsuite></testsuites>",
        clean.replace("1234.5", "1,234.5"),
        clean.replace("1234.5", " 1234,5 "),
    ):
        assert results(tmp_path, variant) == expected
    surefire = suite(case("a", "1,234"), attributes='xsi:noNamespaceSchemaLocation="surefire.xsd"')
    assert results(tmp_path, surefire)[0].seconds == 1234


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (suite(case("a", "1,234")), ":2: the comma of the time '1,234' could mean two things"),
        (suite(case("a", "nan")), ":2: the time 'nan' is no number"),
        (suite(case("é")).encode("latin-1"), "Save it as UTF-8"),
        ('<?xml version="1.0" encoding="klingon"?><testsuite/>', "unknown encoding"),
        ("", "the file is empty"),
        ("<html/>", "not a JUnit report"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite>&b;</testsuite>', "declares XML entities"),
        ("<testsuite>" * 100, "nested more than 64 deep"),
        (suite(case("a" * 20_000)), "longer than 16,384 characters"),
        (suite("<a/>" * 1000), "more than 1,000 elements"),
        (suite(case("a", inside=f'<error message="{"a" * (3 << 20)}"/>')), "larger than 1 MiB"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, monkeypatch, content, told):
    monkeypatch.setattr(reader, "MAX_ELEMENTS", 1000)
    monkeypatch.setattr(reader, "MAX_TAG", 1 << 20)
    with pytest.raises(UsageError) as error:
        results(tmp_path, content)
    assert told in str(error.value)


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "big.xml").open("wb") as file:
        file.truncate(reader.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 256 MiB"):
        read_junit(tmp_path / "big.xml")


TAGS = ["testsuite", "testcase", "failure", "skipped", "flakyError", "rerun", "property", "x"]
ELEMENTS = st.recursive(
    st.just(""),
    lambda inner: st.builds(
        lambda tag, name, children: f'<{tag} name="{name}">{"".join(children)}</{tag}>',
        st.sampled_from(TAGS),
        st.sampled_from(["", "a", "test_a", "..", "id"]),
        st.lists(inner, max_size=4),
    ),
)


@settings(max_examples=60)
@given(ELEMENTS)
def test_a_failure_survives_whatever_stands_around_it(tmp_path_factory, noise):
    red = case("test_red", inside=f"{noise}<failure/>{noise}")
    found = results(tmp_path_factory.getbasetemp(), suite(noise, red, noise))
    assert {one.id: one.outcome for one in found}["test_a.py::test_red"] == "failed"
