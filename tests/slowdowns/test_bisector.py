"""A bisection's rules, with a function in place of its runs."""

import pytest
from msgspec import structs

from testyard.slowdowns.bisector import next_step
from testyard.slowdowns.model import Bisection, Question, Sample

COMMITS = tuple(f"{number:02}" for number in range(17))


def bisect(measure, history=None, **asked):
    question = Question(test="t", stage="s", hardware="cpu", good="00", bad="16", **asked)
    bisection = Bisection(repository="r", question=question, commits=COMMITS)
    while isinstance(step := next_step(bisection, history or {}), Sample):
        value = measure(step)
        fields = value if isinstance(value, dict) else {"value": value, "has_run": True}
        sample = structs.replace(step, run=len(bisection.samples) + 1, gpu_seconds=360, **fields)
        bisection = structs.replace(bisection, samples=(*bisection.samples, sample))
    return step, bisection


def slow_from_9(sample):
    return 5.0 if int(sample.commit) >= 9 and not sample.is_reverted else 1.0


def test_a_revert_that_does_not_build_gives_way_to_the_parent():
    answer, bisection = bisect(lambda s: {"reason": "no"} if s.is_reverted else slow_from_9(s))
    assert answer.commit == "09"
    trials = [(one.role, one.commit) for one in bisection.samples if one.suspect]
    assert trials == [("without", "16"), *[("without", "08"), ("with", "09")] * 3]


def test_a_culprit_among_commits_that_do_not_build_is_not_named():
    broken = {"07", "08"}
    answer, _ = bisect(lambda s: {"reason": "no"} if s.commit in broken else slow_from_9(s))
    assert (answer.conclusion, answer.commit) == ("inconclusive", None)
    assert answer.left == ("07", "08", "09")


def test_an_outage_is_tried_again_and_an_end_that_stays_broken_is_named():
    outages = iter([True, False, True])
    outage = {"reason": "a node was lost", "may_repeat": True}
    answer, _ = bisect(lambda s: outage if next(outages, False) else slow_from_9(s))
    assert answer.commit == "09"
    answer, bisection = bisect(lambda s: outage if s.commit == "16" else 1.0)
    assert answer.reason == "The bad commit cannot be measured: a node was lost."
    assert len(bisection.samples) == 3


@pytest.mark.parametrize("limit", [{"max_samples": 6}, {"max_gpu_hours": 0.65}])
def test_it_stops_within_its_limits_with_the_range_that_is_left(limit):
    answer, bisection = bisect(slow_from_9, **limit)
    assert (answer.conclusion, answer.commit, bisection.times_run) == ("inconclusive", None, 6)
    assert "09" in answer.left and len(answer.left) < 10


def test_the_budget_foresees_the_bad_commit_from_history():
    answer, bisection = bisect(slow_from_9, {0: [240], 16: [1200]}, max_gpu_hours=1 / 6)
    assert ("budget" in answer.reason, bisection.samples) == (True, ())


def test_ends_that_both_time_out_are_not_alike():
    answer, _ = bisect(lambda _: {"value": 60.0, "has_timed_out": True})
    assert (answer.conclusion, "Raise --timeout" in answer.reason) == ("inconclusive", True)


def test_a_metric_needs_a_direction():
    answer, bisection = bisect(slow_from_9, symptom="metric", metric="loss", better=None)
    assert "--better" in answer.reason and bisection.times_run == 1
    answer, _ = bisect(lambda s: 1 / slow_from_9(s), symptom="metric", metric="x", better="higher")
    assert answer.commit == "09"
