"""`slowdowns` on imported history."""

import pytest
from sqlalchemy import update

from testyard.cli.context import CommandContext
from testyard.core.store.schema import runs, stage_results
from testyard.slowdowns.queries import stage_runs

TESTS = "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass\n"
STAGES = """
[pool.h100]
gpu = "H100"
gpus_per_node = 4
simulated = true
[[stage]]
name = "tests"
pool = "h100"
gpus = 4
budget = "10m"
[[stage]]
name = "nightly"
"""


@pytest.fixture
def history(history):
    history.project.config(STAGES)
    history.project.write("test_a.py", TESTS)
    history.grow(20)
    return history


def at(numbers, values):
    return dict(zip(numbers, values, strict=True))


def subjects(finding):
    return [(one["subject"]["kind"], one["subject"]["name"]) for one in finding["changes"]]


def test_a_step_is_found_in_commit_order_with_its_range_cost_and_budget(history, project):
    numbers = [0, 2, 3, 8, 9, 12]
    slow, spike = [104, 106, 103, 540, 535, 545], [104, 540, 103, 105, 104, 106]
    series = {"test_a": at(numbers, slow), "test_b": at(numbers, [10, 10, 10, 20, 20, 20])}
    series["test_c"] = at(numbers, spike)
    for part in (numbers[3:], numbers[:3]):  # the newer commits ran first
        history.report({name: {n: values[n] for n in part} for name, values in series.items()})
    (finding,) = history.findings()
    assert (history.range_of(finding), finding["suspects"]) == ((3, 8), 5)
    assert subjects(finding)[:2] == [("test", "test_a.py::test_a"), ("test", "test_a.py::test_b")]
    assert ("test", "test_a.py::test_c") not in subjects(finding)
    first = finding["changes"][0]
    assert (first["before"], first["after"]) == (104, 540)
    assert first["hours_a_week"] == pytest.approx(436 * 4 * 6 / 3600)  # 4 GPUs, 6 runs
    assert finding["hours_a_week"] == pytest.approx(446 * 4 * 6 / 3600, rel=0.03)
    text = project("slowdowns").stdout
    assert "1m44s -> 9m (5.2x)" in text and "over its 10m" in text, text
    assert history.findings() == [finding]


def test_a_finding_narrows_is_accepted_recovers_and_can_come_back(history, project):
    history.report({"test_a": at([0, 1, 2, 6, 7, 8], [100, 101, 99, 500, 505, 495])})
    (finding,) = history.findings()
    history.report({"test_a": at([3, 5], [100, 500])})
    (narrowed,) = history.findings()
    assert (narrowed["id"], history.range_of(narrowed)) == (finding["id"], (3, 5))

    assert project("slowdowns", "--accept", finding["id"], "--note", "a larger model").status == 0
    history.report({"test_a": {9: 500}})
    assert history.findings() == []
    assert "accepted: a larger model" in project("slowdowns", "--all").stdout
    project("slowdowns", "--reopen", finding["id"])

    history.report({"test_a": at([10, 11], [100, 101])})
    assert [one["id"] for one in history.findings()] == [finding["id"]]
    history.report({"test_a": at([12, 13, 14], [99, 100, 100])})
    assert [one["state"] for one in history.findings("--all")] == ["recovered"]
    assert "closed already" in project("slowdowns", "--accept", finding["id"]).stderr

    history.report({"test_a": at([15, 16, 17], [500, 500, 500])})
    found = [(one["state"], history.range_of(one)) for one in history.findings("--all")]
    assert found == [("open", (14, 15)), ("recovered", (3, 5))]


def test_a_jump_is_told_at_once_and_dismissed_if_it_does_not_last(history, project):
    history.report({"test_a": at(range(5), [104, 106, 103, 105, 540])})
    (jump,) = history.findings()
    assert not jump["changes"][0]["is_certain"]
    assert "measure it again with: testyard bisect --slowdown 1" in project("slowdowns").stdout
    history.report({"test_a": at([5, 6], [103, 104])})
    assert [one["state"] for one in history.findings("--all")] == ["dismissed"]
    history.report({"test_a": at([7, 8, 9, 10], [540, 541, 539, 540])})
    assert [history.range_of(one) for one in history.findings()] == [(6, 7)]


def test_a_jump_that_was_measured_again_stays_dismissed(history, project):
    history.report({"test_a": at(range(5), [104, 106, 103, 105, 540])}, "nightly")
    history.findings()
    assert project("bisect", "--slowdown", 1, "--max-samples", 4, "--json").json["samples"] == 4
    assert [one["state"] for one in history.findings("--all")] == ["dismissed"]


def test_an_accepted_finding_hides_no_further_step(history, project):
    history.report({"test_a": at(range(5), [100, 101, 99, 100, 200])})
    project("slowdowns", "--accept", history.findings()[0]["id"])
    history.report({"test_a": at(range(5, 11), [201, 900, 905, 899, 900, 901])})
    assert [one["changes"][0]["after"] for one in history.findings()] == [pytest.approx(900, abs=5)]


def test_a_second_slow_point_does_not_dismiss_a_jump(history, project):
    history.report({"test_a": at(range(8), [100] * 5 + [200] * 3)})
    project("slowdowns", "--accept", history.findings()[0]["id"])
    for number in (8, 9):
        history.report({"test_a": {number: 500}})
        assert [history.range_of(one) for one in history.findings()] == [(7, 8)]


def test_each_hardware_has_its_own_series_and_only_related_steps_join(history):
    steps = [10, 10, 10, 30, 30, 30]
    history.report({"test_a": at([2, 3, 4, 5, 6, 7], steps)})
    numbers = [0, 1, 2, 10, 11, 12]
    history.report({"test_a": at(numbers, [100 * s for s in steps])}, "nightly")
    (finding,) = history.findings()
    tests = [one for one in finding["changes"] if one["subject"]["kind"] == "test"]
    levels = {one["subject"]["hardware"]: one["after"] for one in tests}
    assert levels == {"cpu": 3000, "simulated 4x H100": 30}
    assert history.range_of(finding) == (4, 5)


def test_other_branches_and_uncommitted_edits_do_not_count(history, project):
    history.report({"test_a": at(range(6), [0.2, 0.2, 0.2, 0.2, 0.2, 0.2])}, "nightly")
    project.git("switch", "-c", "topic")
    history.grow(3)
    history.report({"test_a": at([20, 21, 22], [5, 5, 5])}, "nightly")
    assert [history.range_of(one) for one in history.findings()] == [(5, 20)]
    project.git("switch", "main")
    project.write("test_a.py", "import time\ndef test_a(): time.sleep(1.3)")
    assert project.run("--stage-list", "nightly").status == 0
    answer = project("slowdowns", "--all")
    assert answer.stdout.startswith("No open finding"), answer
    assert "from 6 runs. 3 runs tested commits that are not on this branch" in answer.stdout


def as_own_runs(first, overhead):
    """Makes the runs from `first` on testyard's own, whose jobs take time to start."""
    with CommandContext().database.write() as connection:
        connection.execute(update(runs).where(runs.c.id >= first).values(purpose="local"))
        longer = {name: stage_results.c[name] + overhead for name in ("seconds", "longest")}
        connection.execute(update(stage_results).where(stage_results.c.run >= first).values(longer))


def test_an_imported_stage_has_steps_but_none_where_own_runs_follow(history, project):
    for numbers in (range(6), range(6, 10)):
        added = {number: 40 for number in numbers if number >= 3}
        history.report({"test_a": dict.fromkeys(numbers, 50), "test_b": added})
    as_own_runs(7, overhead=60)
    (finding,) = history.findings()
    assert (history.range_of(finding), subjects(finding)) == ((2, 3), [("stage", "")])
    assert "stage tests, as imported [simulated 4x H100]: 50" in project("slowdowns").stdout


def test_a_finding_from_imports_recovers_in_own_runs(history):
    history.report({"test_a": at(range(6), [100, 100, 100, 500, 500, 500])})
    (finding,) = history.findings()
    assert [kind for kind, _ in subjects(finding)] == ["test", "stage"]
    history.report({"test_a": dict.fromkeys([6, 7, 8], 100)})
    as_own_runs(7, overhead=60)
    assert [one["state"] for one in history.findings("--all")] == ["recovered"]


def test_old_builds_that_are_imported_late_are_not_the_latest_runs(history, project):
    for day in (2, 1):
        case = f'<testcase classname="test_a" name="test_a" time="{day}"/>'
        project.write("r.xml", f'<testsuite timestamp="2020-01-0{day}">{case}</testsuite>')
        project("import", "junit", "r.xml", "--stage", "tests")
    bench = CommandContext()
    with bench.database.read() as connection:
        assert [one.run for one in stage_runs(connection, bench.project.repository)] == [2, 1]


def test_a_metric_has_steps_too(history):
    values = at(range(6), [900, 910, 905, 600, 610, 590])
    history.report({"test_a": values}, metric="tokens_per_second")
    ((change,),) = (one["changes"] for one in history.findings())
    assert (change["subject"]["metric"], change["after"]) == ("tokens_per_second", 600)
