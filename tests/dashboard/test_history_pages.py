"""The pages that look across runs, on a history that is stored without running it."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from services.dashboard import words

from testyard.core.model.metrics import Metric
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request
from testyard.core.model.results import Outcome, Report, Result, StageResult, Verdict
from testyard.core.model.run import Provenance
from testyard.core.store.cost_totals import counting
from testyard.core.store.results import save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.dashboard.app import VIEWS, health_route
from testyard.dashboard.page import age, duration
from testyard.slowdowns.model import Answer, Bisection, Cause, Question, Sample
from testyard.slowdowns.store import save_bisection

TEST = "test_a.py::test_model"


@pytest.fixture(params=["sqlite", "postgres"])
def web(request, serve, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("TESTYARD_DATABASE", request.getfixturevalue("postgres"))
    return serve()


def store(web, project, results, targets=(), hardware="1x H100", **origin):
    origin = {"repository": project.root.name, "branch": "main"} | origin
    plan = Plan(request=Request(targets=targets), stages=())
    run = Runs(web.database).create(plan, Provenance(**origin), project.root, "python", 1)
    failed = sum(one.outcome.is_failure for one in results)
    verdict, seconds = Verdict.FAILED if failed else Verdict.PASSED, results[0].seconds
    place = {"stage": "unit", "pool": "h100", "hardware": hardware, "gpus": 1, "shards": 1}
    stage = StageResult(
        **place, verdict=verdict, tests=len(results), failed=failed, seconds=seconds
    )
    with web.database.write() as connection, counting(connection, run.id):
        save_stage_result(connection, run.id, stage)
        report = Report(verdict=verdict, tests=tuple(results))
        save_report(connection, web.database.home, run, report)
    return run.id


def result(outcome="passed", seconds=1, id=TEST, **more):
    return Result(id, "unit", Outcome(outcome), seconds, attempts=1, **more)


def test_an_empty_history_says_what_to_do_and_a_wrong_address_what_is_wrong(web):
    for path in (one for one in VIEWS if "{" not in one and not one.endswith("/test")):
        assert web.get(path).status_code == 200, path
    assert "Start one with testyard run" in web.text("/")
    for path in ("/runs/1", "/slowdowns/1", "/bisections/1", "/test", "/nowhere/at/all"):
        answer = web.get(path)
        assert answer.status_code == 404 and "There is no" in answer.text
    for path in ("/runs/x", f"/runs/{2**70}", "/?verdict=red", "/?pull=-1", "/tests?q=%00"):
        assert web.get(path).status_code == 400, path
    assert web.get("/api/runs/7").json() == {"format": 1, "error": "There is no run 7."}


def test_the_grid_shows_where_a_breakage_starts_and_no_pass_hides_it(web, project):
    commits = [str(digit) * 40 for digit in range(5)]

    def cells():
        return re.findall('title="unit: ([^,"]*)', web.get("/commits").text)

    for commit, outcome in zip(commits, ("passed", "passed", "failed", "failed"), strict=False):
        store(web, project, [result(outcome)], commit=commit)
    store(web, project, [result()], commit=commits[3], targets=("test_b.py",))
    store(web, project, [result()], commit=commits[3], purpose="bisect")
    store(web, project, [result()], commit=commits[4], purpose="pull_request", change="pull 5")
    store(web, project, [result()], commit=commits[4], targets=("test_b.py",))
    started = "started to fail here or earlier"  # Git knows none of these commits.
    assert cells() == ["passed in a partial run", "failed", started, "passed", "passed"]
    assert "failed at least since 22222222 . The last pass was at 11111111" in web.text("/commits")
    assert "new since run 2" in web.text("/runs/3")
    assert "failed before (run 3)" in web.text("/runs/4")

    def listed(**filters):
        return [one["run"] for one in web.get("/api/runs", **filters).json()["runs"]]

    assert listed() == [8, 7, 5, 4, 3, 2, 1] and listed(purpose="bisect") == [6]
    assert listed(verdict="failed") == [4, 3] and listed(pull=5) == [7]
    assert listed(before=3) == [2, 1] and listed(branch="other") == []

    store(web, project, [result()], commit=commits[3])
    assert cells()[1] == "failed" and "has failed" not in web.text("/commits")
    assert 'title="unit: failed, then passed' in web.get("/commits").text


def test_the_grid_follows_the_branch_and_shows_what_is_untested(web, project):
    commits = [project.commit() for _ in range(7)]
    short, both = [one[:8] for one in commits], [result("failed"), result("failed", id="t.py::b")]
    store(web, project, [result("failed")], commit=commits[6])
    store(web, project, both, commit=commits[4])
    store(web, project, both[:1], commit=commits[4], targets=(TEST,))
    store(web, project, [result()], commit=commits[1], branch=None)  # as by `run --commit`
    store(web, project, [result("failed")], commit=commits[1], branch="topic", edited=True)
    project.git("reset", "--hard", commits[5])
    grid = web.text("/commits")
    assert f"at least since {short[4]} (change). The last pass was at {short[1]}" in grid
    assert "no whole result for the 2 commits between them" in grid
    rows = f"1 commit not tested {short[4]} .* 2 commits not tested {short[1]} change just now"
    assert re.search(rows, grid) and short[6] not in grid and "with edits" not in grid
    assert 'runs/2" title="unit: started to fail here or earlier, 2 f' in web.get("/commits").text

    store(web, project, [result()], commit=commits[3], branch=None)
    assert f"unit has failed since {short[4]}" in web.text("/commits")
    latest = store(web, project, [result("failed")], commit=commits[5])
    assert "failed before (run 3)" in web.text(f"/runs/{latest}")
    project.git("reset", "--hard", commits[3])
    assert "has failed" not in web.text("/commits")


def test_every_cause_is_shown_however_many_failures_come_before_it(project, serve):
    web, detail = serve(), "t.py:1: Error"
    common = [
        result("failed", id=f"t.py::a{n}", reason="common", detail=detail) for n in range(400)
    ]
    store(web, project, [*common, result("failed", reason="the rare one", detail=detail)])
    summary = web.text("/runs/1")
    assert "401 failures with 2 causes common 400 tests" in summary
    assert "and 351 more" in summary and f"the rare one failed {TEST}" in summary


def test_filters_take_what_pages_print_and_the_api_refuses_what_it_does_not_know(web, project):
    store(web, project, [result()], commit="ab12" * 10)
    store(web, project, [result()], commit="ab13" * 10)
    for text, runs in (("ab12ab12", [1]), (" AB13 ", [2]), ("ab1", [2, 1]), ("b12", [])):
        assert [one["run"] for one in web.get("/api/runs", commit=text).json()["runs"]] == runs
    assert TEST in web.text("/tests", q="test_model ")
    for path in (one.replace("{number}", "1") for one in VIEWS if one.startswith("/api/")):
        answer = web.get(path, verdikt="failed")
        assert answer.status_code == 400 and "no parameter 'verdikt'" in answer.text, path
    for query in ("since=soon", "since=7d&days=7", "stage=unitt", "days=1&days=2", "branch=main"):
        assert web.get(f"/api/costs?{query}").status_code == 400, query
    week = web.get("/api/costs", since="7d").json()
    assert week == project("costs", "--json", "--since", "7d").json != web.get("/api/costs").json()
    assert "No entry matches" in web.text("/audit", pull=3, show="all")


def test_a_bisection_that_nobody_carries_on_is_stopped(web, project):
    question = Question(test=TEST, stage="unit", hardware="1x H100", good="a", bad="b")
    for created, by_server in ((time.time(), False), (1, False), (1, True)):
        search = Bisection(
            repository=project.root.name,
            question=question,
            commits=("a", "b"),
            created=created,
            by_server=by_server,
        )
        with web.database.write() as connection:
            save_bisection(connection, search)
    states = [web.get(f"/api/bisections/{number}").json()["state"] for number in (1, 2, 3)]
    assert states == ["running", "stopped", "waiting"]
    assert "stopped Bisection 2" in web.text("/bisections/2")
    assert re.search("waiting 3 .* stopped 2 .* running 1", web.text("/slowdowns"))


def test_ages_and_small_durations_can_be_told_apart():
    assert [age(days * 86400) for days in (370, 720, 900)] == ["370 days", "720 days", "2.5 years"]
    seconds = (1e-7, 2.5e-5, 0.0012, 0.25, 0)
    assert list(map(duration, seconds)) == ["100ns", "25µs", "1.2ms", "250ms", "0.0s"]


def test_a_simulated_pass_ends_no_breakage_and_a_failures_metric_is_no_pass(web, project):
    speed = Metric("decode", 3, "tokens/s", "higher")
    store(web, project, [result("failed", metrics=(speed,))], commit="1" * 40)
    store(web, project, [result()], commit="2" * 40, hardware="simulated 1x H100")
    assert "unit has failed at least since 11111111" in web.text("/commits")
    assert 'title="simulated unit: passed"' in web.get("/commits").text
    assert web.text("/").count("simulated GPUs") == 1
    assert "Run 1 · 11111111 · its test failed · 3 tokens/s" in web.text("/test", id=TEST)
    assert re.search("The test failed in run 1 .* better 3 tokens/s", web.text("/benchmarks"))


def test_a_broken_database_is_unhealthy(project, serve):
    web = serve()
    (web.database.home / "testyard.db").write_text("not a database" * 100)
    assert web.get("/").status_code == web.get("/metrics").status_code == 503
    assert health_route(web.database).endpoint(None).status_code == 503


def test_readers_cannot_crowd_out_the_bot(project, serve, monkeypatch):
    inside, crowds = [], []

    def slow(visit):
        inside.append(visit)
        crowds.append(len(inside))
        time.sleep(0.1)
        inside.remove(visit)
        return VIEWS["/static/icon.svg"](visit)

    monkeypatch.setitem(VIEWS, "/", slow)
    with ThreadPoolExecutor(12) as readers:
        list(readers.map(serve().get, ["/"] * 12))
    assert len(crowds) == 12 and max(crowds) <= 4


def test_the_largest_numbers_are_charted(project, serve):
    web, huge = serve(), tuple(Metric(unit, 1.7e308, unit, None) for unit in "sB")
    store(web, project, [result(metrics=huge)])
    assert "s 1x H100 1.7e+308 s" in web.text("/benchmarks")


def test_a_large_run_is_paged_with_its_failures_first(web, project):
    results = [result(id=f"t.py::test_{n:03}", seconds=n) for n in range(249)]
    store(web, project, [*results, result("crashed", 0.5, "t.py::test_100%")])

    def listed(**params):
        return re.findall(r"t\.py::test_(\S+)", web.text("/runs/1/tests", **params))

    pages = [listed(page=page) for page in (1, 2, 3)]
    assert list(map(len, pages)) == [100, 100, 50]
    assert [one for page in pages for one in page] == ["100%", *(f"{n:03}" for n in range(249))]
    assert listed(sort="slowest")[:2] == ["248", "247"]
    assert listed(q="0%") == ["100%"] and listed(q="TEST_007", stage="unit") == ["007"]
    assert listed(stage="other") == listed(page=9) == []


def test_a_step_is_marked_with_its_culprit(web, project):
    commits = [project.commit() for _ in range(12)]
    for at, commit in enumerate(commits):
        seconds, outcome = (100 if at < 6 else 500) + at % 3, "flaky" if at == 2 else "passed"
        speed = Metric("decode", 6000 / seconds, "tokens/s", "higher")
        ended = result(outcome, seconds, gpu_memory=3 << 30, metrics=(speed,))
        store(web, project, [ended], commit=commit)
    (found,) = project("slowdowns", "--json").json["slowdowns"]
    assert web.get("/api/slowdowns").json()["slowdowns"] == [found]
    assert "testyard bisect --slowdown 1" in web.text("/slowdowns/1")
    good, bad = commits[5:7]
    samples = [Sample(commit=good, role="check", value=100), Sample(commit=bad, role="check")]
    samples += (
        Sample(commit=bad, role=role, suspect=bad, is_reverted=role == "without", value=value)
        for role, value in (("with", 500), ("without", 101))
    )
    search = Bisection(
        repository=project.root.name,
        question=Question(test=TEST, stage="unit", hardware="1x H100", good=good, bad=bad),
        commits=(good, bad),
        samples=tuple(samples),
        answer=Answer(conclusion=Cause.CULPRIT, reason="a revert confirms it", commit=bad),
        slowdown=found["id"],
    )
    with web.database.write() as connection:
        save_bisection(connection, search)

    history = web.get("/test", id=TEST).text
    assert re.search("Flake rate 8.3% .* unit 1x H100 8m21s 12 0 3 GiB", words(history))
    assert '<rect class="step" x="45.83%" width="8.34%"' in history
    assert f"5.0x, by {bad[:8]}" in history and "Peak GPU memory" in history
    assert f"culprit {bad[:8]}" in web.text("/slowdowns")
    solved = web.text("/slowdowns/1")
    assert f"Culprit {bad[:8]}" in solved and "First bad" not in solved
    assert f"with {bad[:8]} 8m20s 8m20s without {bad[:8]} 1m41s" in web.text("/bisections/1")
    assert web.get("/api/bisections/1").json()["commit"] == bad
    assert "decode 1x H100 · higher is better slowdown 1 11.95 tokens/s" in web.text("/benchmarks")
    assert len(web.crawl()) > 20

    project.git("reset", "--hard", commits[4])
    assert web.get("/api/slowdowns").json()["slowdowns"] == []
    assert project("slowdowns", "--json").json["slowdowns"] == []
    assert "No slowdown is open" in web.text("/slowdowns")
    assert "went from" not in web.text("/test", id=TEST)
    assert "no longer on main" in web.text("/slowdowns/1")
