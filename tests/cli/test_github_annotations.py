"""What `run` tells GitHub Actions. `test_github_workflow.py` has `merge`."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec import structs
from services.actions import commands_in

from testyard.cli import github_actions
from testyard.cli.context import CommandContext
from testyard.core.model.request import Request
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity, Verdict
from testyard.core.report.annotations import annotations_of
from testyard.core.report.step_summary import step_summary
from testyard.core.report.workflow_commands import TextOnly

NASTY = "a,b::c %0A|` <img src=x> ##[group]\n::stop-commands::z\n```\n# @someone"


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


@pytest.fixture
def plan(project):
    return CommandContext().plan(Request(), None)


def test_failures_are_annotated_at_their_lines_and_their_text_stays_text(
    project, summary, monkeypatch
):
    project.write("lib/testyard.toml", '[tests]\nroot = "t,1"')
    tests = f"""
        import os, pytest
        @pytest.mark.parametrize("text", [{NASTY!r}])
        def test_text(text):
            print(text, "\\n  ::error::mine") or check(text)
        def check(text): assert not text, text + "\\nStack (most recent call first):"
        def test_crash():
            os.abort()
    """
    project.write("lib/t,1/test_a.py", tests)
    project.commit()
    monkeypatch.chdir("lib")
    summary.write_text("earlier")
    answer = project("run", "-s", "-v")
    assert commands_in(answer.stderr) == []
    verdict, text, crash = commands_in(answer.stdout)
    assert verdict[2].startswith("FAILED 2 tests: 1 failed, 1 crashed")
    places = [(one[0], one[1]["file"], one[1]["line"]) for one in (text, crash)]
    assert places == [("error", "lib/t,1/test_a.py", "5"), ("error", "lib/t,1/test_a.py", "7")]
    assert text[1]["title"].startswith("failed: test_a.py::test_text[a,b::c %0A|`")
    html = MarkdownIt().enable("table").render(summary.read_text())
    assert html.startswith("<p>earlier</p>\n<h2>❌ testyard: failed")
    assert ("&lt;img" in html, "<img" in html, "<h1" in html) == (True, False, False)
    assert commands_in(project("logs").stdout) == []

    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary / "no folder"))
    answer = project.run("-k", "text")
    assert (answer.status, commands_in(answer.stdout)) == (1, [])
    assert "##[group]" in answer.json["tests"][0]["id"]
    assert [one[0] for one in commands_in(answer.stderr)] == ["error", "error", "warning"]
    assert "cannot write the step's summary" in answer.stderr


def test_a_pass_that_has_lost_a_test_warns(project, summary):
    project.tests("def test_a(): pass\ndef test_b(): noted('gone') and pytest.skip('no driver')")
    assert commands_in(project("run").stdout) == []
    (project.trace / "gone").write_text("\n")
    answer = project("run")
    ((level, _, message),) = commands_in(answer.stdout)
    assert (answer.status, level, "lost 1 test" in message) == (0, "warning", True)
    headings = [line for line in summary.read_text().split("\n") if line.startswith("## ")]
    assert headings == ["## ✅ testyard: passed", "## ⚠️ testyard: passed"]


@pytest.mark.parametrize("variable", ["TESTYARD_ATTEMPT", "PYTEST_CURRENT_TEST"])
def test_a_run_inside_a_test_keeps_quiet(project, plan, summary, monkeypatch, capsys, variable):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    monkeypatch.setenv(variable, "outer")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(real := summary.with_name("step_summary_1")))
    github_actions.publish(plan, Report(verdict=Verdict.FAILED), project.root, False)
    assert (capsys.readouterr().out, real.exists()) == ("", False)


def test_a_huge_report_stays_within_the_limits_and_shows_each_kind(project, plan):
    project.write("run.sh", "")
    project.write("test_a.py", "")
    long = "😀" * 9000
    failed = Result("run.sh::test_a.py::t", "tests", Outcome.FAILED, reason=long, detail=long)
    tests = (*[failed] * 500, *[structs.replace(failed, outcome=Outcome.NOT_RUN)] * 500)
    remarks = (Remark(Severity.INCOMPLETE, "a shard is missing", detail=long),) * 500
    report = Report(verdict=Verdict.FAILED, tests=tests, remarks=remarks)
    found = annotations_of(plan, report, project.root, project.root)
    commands = commands_in("\n".join(map(str, found)))
    titles = [properties["title"] for _, properties, _ in commands]
    assert (len(titles), titles[1], titles.count("testyard")) == (10, "500 tests did not run", 4)
    assert commands[-1][1]["file"] == "test_a.py"
    assert max(len(message.encode("utf-16-le")) for *_, message in commands) <= 2 * 4096
    text = step_summary(plan, report, project.root, 100_000)
    assert len(text) <= 100_000
    assert MarkdownIt().render(text.decode()).endswith("See the step's log.</p>\n")


@given(st.lists(st.text(":#[] \n\r\u2003a", max_size=4), max_size=12))
def test_any_text_in_any_pieces_is_no_command(pieces):
    stream = TextOnly(written := io.StringIO(newline=""))
    for piece in pieces:
        stream.write(piece)
    text = written.getvalue()
    assert text.replace("\\", "") == "".join(pieces)
    assert "##[" not in text
    assert not any(line.lstrip().startswith("::") for line in text.splitlines())
