"""What `costs` ranks, from real runs and from runs that are stored as they would end."""

import csv
import io
import random
import re
import sqlite3
import time
from collections import Counter
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from pytest import approx
from sqlalchemy import create_engine, delete, update

from testyard.cli.context import CommandContext
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request
from testyard.core.model.results import FixtureResult, Outcome, Report, Result, StageResult, Verdict
from testyard.core.model.run import Attempt, Provenance
from testyard.core.store.cost_totals import DAY, count_if_empty, counting
from testyard.core.store.results import save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.core.store.schema import cost_totals, runs
from testyard.costs.ranking import costs_since

HOUR = 3600


class Past:
    """Stores runs of one stage each."""

    def __init__(self):
        self.bench = CommandContext()
        self.database, self.repository = self.bench.database, self.bench.project.repository

    def run(self, *tests, days_ago=0, purpose="branch", code=None, again=None, **stage):
        """A test is its id, its seconds, and perhaps its outcome and its reason."""
        origin = Provenance(repository=self.repository, purpose=purpose, commit=code)
        plan, root = Plan(request=Request(), stages=()), self.bench.project.root
        run = again or Runs(self.database).create(plan, origin, root, "python", 1)
        fixtures, seconds = stage.pop("fixtures", ()), sum(test[1] for test in tests)
        fields = {"stage": "unit", "pool": "h100", "gpus": 1, "seconds": seconds, **stage}
        fields["failed"] = sum("failed" in test for test in tests)
        summary = StageResult(hardware="H100", shards=1, verdict=Verdict.PASSED, tests=0, **fields)
        results = [self._result(summary.stage, *test) for test in tests]
        with self.database.write() as connection:
            created = time.time() - days_ago * DAY
            connection.execute(update(runs).filter_by(id=run.id).values(created=created))
            with counting(connection, run.id):
                save_stage_result(connection, run.id, summary, fixtures)
                report = Report(verdict=Verdict.PASSED, tests=tuple(results))
                save_report(connection, self.database.home, run, report)
        return run

    def _result(self, stage, name, seconds, outcome="passed", reason=""):
        return Result(name, stage, Outcome(outcome), seconds, 1, reason, shard=name)

    def costs(self, days=30):
        with self.database.read() as connection:
            return costs_since(connection, self.repository, time.time() - days * DAY)


@pytest.fixture(params=["sqlite", "postgres"])
def either_database(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("TESTYARD_DATABASE", request.getfixturevalue("postgres"))


@pytest.fixture
def past(project):
    past = Past()
    yield past
    past.database.close()


def column(ranking, *fields):
    return [tuple(one[field] for field in ("name", *fields)) for one in ranking]


def test_real_runs_are_charged_for_their_gpus_retries_fixtures_and_reuse(project):
    project.config("""
        [pool.local]
        gpu = "H100"
        gpus_per_node = 2
        simulated = true
        [[stage]]
        name = "pair"
        gpus = 2
        retries = 1
        budget = "10s"
        shards = 1
    """)
    project.tests("""
        @pytest.fixture(scope="module")
        def model(): time.sleep(0.1)
        def test_steady(model): time.sleep(0.05)
        def test_wobbly():
            note("tries")
            if noted("tries") == 1:
                time.sleep(0.3)
                assert False
    """)
    project.write(".gitignore", "__pycache__")
    project.commit()
    assert project.run().outcomes == {"test_steady": "passed", "test_wobbly": "flaky"}
    assert project.run("--reuse-test").outcomes["test_steady"] == "reused"
    costs = project("costs", "--json").json
    tests = {one["name"].partition("::")[2]: one for one in costs["tests"]}
    steady, wobbly, (stage,) = tests["test_steady"], tests["test_wobbly"], costs["stages"]
    assert (costs["ranked_by"], costs["simulated"], costs["total"]["runs"]) == (
        "gpu_hours",
        True,
        2,
    )
    assert (steady["runs"], wobbly["runs"], wobbly["flake_rate"]) == (1, 2, 0.5)
    assert 0.3 <= wobbly["retry_seconds"] == approx(stage["retry_seconds"], abs=1e-4)
    assert wobbly["retry_seconds"] < wobbly["seconds"] < stage["seconds"]
    assert stage["gpu_hours"] == approx(2 * stage["seconds"] / HOUR, abs=1e-6)
    assert stage["reuse_seconds"] == approx(steady["seconds"], abs=1e-4)
    assert stage["queue_seconds"] > 0
    assert column(costs["fixtures"], "runs", "budget_seconds") == [("model@test_a.py", 1, 10)]
    assert costs["flaky"] == [wobbly]

    # A database from before there were totals has them made when it is opened.
    path = project.root / ".testyard/testyard.db"
    with sqlite3.connect(path) as database:
        database.execute("ATTACH ? AS old", (str(first_schema(project.trace)),))
        for table in ("runs", "plans", "environments", "attempts", "tests", "results"):
            names = ", ".join(
                f'"{c[1]}"' for c in database.execute(f"PRAGMA old.table_info({table})")
            )
            database.execute(f"INSERT INTO old.{table} SELECT {names} FROM main.{table}")
    (project.trace / "old.db").replace(path)
    migrated = project("costs", "--json").json
    assert migrated["tests"] == costs["tests"]
    assert migrated["total"]["gpu_hours"] == costs["total"]["gpu_hours"]


def first_schema(folder):

    config = Config()
    config.set_main_option("script_location", "testyard.core.store:migrations")
    with create_engine(f"sqlite:///{folder}/old.db").begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
    return folder / "old.db"


def test_a_stages_mean_is_of_imports_only_until_it_has_run_here(project, past):
    for purpose, seconds in (("imported", 90), ("local", 150)):
        past.run(("t", 90), seconds=seconds, longest=seconds, is_whole=True, purpose=purpose)
        assert project("costs", "--json").json["stages"][0]["mean_seconds"] == seconds


def test_the_ranking_is_by_gpu_hours_with_shares_of_the_total_and_the_budget(
    project, either_database, past
):
    wide = {"stage": "wide", "pool": "dgx", "gpus": 8, "budget": 1800}
    load = [FixtureResult("load", 450, 3)]
    past.run(("big", 450), seconds=900, longest=900, is_whole=True, fixtures=load, **wide)
    past.run(("big", 450), longest=450, queued=60, lost=90, retried=135, reused=45, **wide)
    past.run(("long", HOUR), longest=HOUR)
    past.run(("compile", 5 * HOUR), stage="build", pool="cpu", gpus=0)
    costs = project("costs", "--json").json
    assert column(costs["tests"], "gpu_hours", "share", "budget_share") == [
        ("big", 2, 0.5, 0.25),
        ("long", 1, 0.25, None),
        ("compile", 0, 0, None),
    ]
    assert column(costs["fixtures"], "gpu_hours", "mean_seconds") == [("load", 1, 150)]
    assert column(costs["stages"], "runs", "budget_share")[0] == ("wide", 2, 0.5)
    waste = ("gpu_hours", "retry_gpu_hours", "queue_seconds", "reuse_gpu_hours")
    assert column(costs["pools"], *waste)[:2] == [("dgx", 3, 0.5, 60, 0.1), ("h100", 1, 0, 0, 0)]
    assert column(project("costs", "--json", "--top", 1).json["tests"]) == [("big",)]
    only = project("costs", "--json", "--stage", "unit").json
    assert (column(only["tests"], "share"), only["total"]["runs"]) == ([("long", 1)], 1)
    assert "Did you mean 'wide'" in project("costs", "--stage", "wider").stderr
    text = project("costs").stdout
    assert "2.00   15m    50%     2  7m30s        25%  big (wide)" in text
    assert "took 6h22m (4.00 GPU hours)" in text


def test_without_gpus_the_ranking_is_by_time(project, past):
    past.run(("quick", 10), ("slow", 30), gpus=0)
    costs = project("costs", "--json").json
    assert costs["ranked_by"] == "seconds"
    assert column(costs["tests"], "share") == [("slow", 0.75), ("quick", 0.25)]
    assert "GPU" not in project("costs").stdout


def test_a_resumed_run_counts_once(past):
    past.run(("a", 1))
    fixtures = [FixtureResult("load", 5, 1)]
    run = past.run(("a", 10), ("b", 20, "flaky"), fixtures=fixtures)
    past.run(("a", 10), ("b", 20, "flaky"), ("c", 40), fixtures=fixtures, again=run)
    costs = past.costs()
    assert {one.name: one.seconds for one in costs.tests} == {"a": 11, "b": 20, "c": 40}
    assert (costs.total.runs, costs.total.seconds, costs.stages[0].runs) == (2, 71, 2)
    assert (costs.fixtures[0].seconds, costs.flaky[0].flakes) == (5, 1)


def test_a_flake_is_a_failure_on_code_that_passes_and_not_in_a_bisection(past):
    outage = "Temporary failure in name resolution"
    red = [("retried", 1, "flaky"), ("rerun", 1, "failed"), ("offline", 1, "failed", outage)]
    green = [("retried", 1), ("rerun", 1), ("offline", 1)]
    past.run(*red, ("mended", 1, "failed"), code="first tree")
    past.run(*green, code="first tree")
    past.run(*green, ("mended", 1), code="second tree")
    past.run(*red, code="second tree", purpose="bisect")
    past.run(*green, code="second tree")
    costs = past.costs()
    flaky = {one.name: (one.flakes, one.flake_rate) for one in costs.flaky}
    assert flaky == {"retried": (1, 0.25), "rerun": (1, 0.25)}
    purposes = [(one.name, one.runs, one.seconds) for one in costs.purposes]
    assert purposes == [("branch", 4, 14), ("bisect", 1, 3)]


@pytest.mark.parametrize("seed", range(3))
def test_flakes_count_on_their_own_days_in_whatever_order_runs_are_stored(past, seed):
    """One pass, and then a breakage from outside. Only the ten failures near the pass count."""
    ages = list(range(15))
    random.Random(seed).shuffle(ages)
    for age in ages:
        past.run(("t", 1, "passed" if age == 14 else "failed"), days_ago=age, code="one")
    past.run(("t", 1, "failed"), code="one", stage="other")
    past.run(("t", 1, "failed"), code="two")

    def flakes(days):
        return [(one.flakes, one.runs) for one in past.costs(days).flaky]

    assert (flakes(30), flakes(5), flakes(3)) == ([(10, 17)], [(2, 8)], [])
    before = past.costs()
    with past.database.write() as connection:
        connection.execute(delete(cost_totals))
        count_if_empty(connection)
    assert past.costs() == before


def test_a_failure_that_other_packages_mend_is_no_flake(past):
    for outcome, version in (("failed", "1"), ("passed", "2")):
        run = past.run(code="one")
        attempt = Attempt(run=run.id, stage="unit", shard="t", number=1, folder=Path())
        Runs(past.database).add_attempt(attempt, {"torch": version})
        past.run(("t", 1, outcome), again=run)
    assert past.costs().flaky == []


def test_tests_are_ranked_whole_with_their_stages_beneath(project, either_database, past):
    for stage, seconds in (("a", 40), ("b", 30), ("c", 20)):
        past.run(("spread", seconds), (f"only on {stage}", 50 + seconds / 10), stage=stage)
    top = project("costs", "--json", "--top", 2).json["tests"]
    assert column(top, "stage", "seconds", "runs") == [
        ("spread", None, 90, 3),
        ("only on a", "a", 54, 1),
    ]
    assert [(one["stage"], one["seconds"]) for one in top[0]["stages"]] == [
        ("a", 40),
        ("b", 30),
        ("c", 20),
    ]
    assert re.search(r"1m30s .* spread \(3 stages\)\n.* 40s .*   on a\n", project("costs").stdout)
    rows = csv.DictReader(io.StringIO(project("costs", "--csv").stdout))
    spread = [(row["kind"], row["seconds"]) for row in rows if row["name"] == "spread"]
    assert spread == [("test", "90.0"), *(("test_stage", f"{n}.0") for n in (40, 30, 20))]


def test_each_shard_is_charged_for_the_gpus_that_it_held(past):
    sizes = {"small": (1, HOUR), "large": (4, HOUR)}
    past.run(("small", HOUR), ("large", HOUR), gpus=2, other_sizes=sizes)
    costs = past.costs()
    assert [(one.name, one.gpu_hours) for one in costs.tests] == [("large", 4), ("small", 1)]
    assert (costs.total.gpu_hours, costs.stages[0].runs) == (5, 1)


def test_each_window_holds_exactly_its_days_also_when_counted_anew(past):
    chance = random.Random(1)
    stored = [(chance.randrange(24), chance.choice("abc"), 2**at) for at in range(16)]
    for days_ago, name, seconds in stored:
        past.run((name, seconds), days_ago=days_ago)
    for days in range(24):
        expected = Counter()
        for days_ago, name, seconds in stored:
            expected[name] += seconds * (days_ago <= days)
        assert {one.name: one.seconds for one in past.costs(days).tests} == +expected
    before = past.costs(10)
    with past.database.write() as connection:
        connection.execute(delete(cost_totals))
        count_if_empty(connection)
    assert past.costs(10) == before


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(project, past):
    names = ["=1+1", " @SUM(A1)", "a;-2", 'b,"c"\n=3', "d\t+4", "é\x1b]0;title\x07"]
    past.run(*((name, 60 - at) for at, name in enumerate(names)), stage="+stage")
    rows = list(csv.DictReader(io.StringIO(project("costs", "--csv").stdout)))
    tests = [row for row in rows if row["kind"] == "test"]
    safe = ["'=1+1", "' @SUM(A1)", "a;'-2", 'b,"c"\\n=3', "d\\t+4", "é\\x1b]0;title\\x07"]
    assert [row["name"] for row in tests] == safe
    assert (tests[0]["stage"], tests[0]["seconds"]) == ("'+stage", "60.0")
    assert "\x1b" not in project("costs").stdout


def test_an_empty_answer_says_where_to_look(project):
    assert "there is no run yet" in project("costs").stderr
    assert not (project.root / ".testyard").exists()
    past = Past()
    past.repository = "git.example.org/acme/kernels"
    past.run(("a", 1), days_ago=40)
    assert "--repository: git.example.org/acme/kernels" in project("costs").stderr
    answer = project("costs", "--repository", past.repository)
    assert (answer.status, "reach it with --since" in answer.stderr) == (0, True)
    for since in ("41d", "2001-02-03"):
        answer = project("costs", "--repository", past.repository, "--since", since, "--json")
        assert column(answer.json["tests"]) == [("a",)]
    assert "YYYY-MM-DD" in project("costs", "--since", "01/02/2024").stderr
