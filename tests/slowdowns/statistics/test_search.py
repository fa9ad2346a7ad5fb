"""A bisection's decisions, in a simulated repository with heavy-tailed noise."""

import math
import random

import msgspec
import pytest

from testyard.slowdowns.model import Cause
from testyard.slowdowns.statistics.search import (
    Decision,
    Evidence,
    Measure,
    Observation,
    Trial,
    WorseWhen,
    next_move,
)


class Bisection:
    """`changes` gives the factor by which a commit changes the level, or the rate that it adds."""

    def __init__(self, changes, *, level=100, seed=0, noise=0.015, unbuilt=(), wild=None, **known):
        self.changes, self.level, self.noise = changes, level, noise
        self.random, self.samples = random.Random(seed), []
        known = {"commits": 64, "symptom": WorseWhen.HIGHER, "limit": 150} | known
        self.evidence = Evidence(samples=self.samples, **known)
        while not isinstance(move := next_move(self.evidence), Decision):
            if isinstance(move, Measure) and move.position in unbuilt:
                assert move.position not in self.evidence.broken
                broken = self.evidence.broken | {move.position}
                self.evidence = msgspec.structs.replace(self.evidence, broken=broken)
            else:
                factor = (wild or {}).get(len(self.samples), 1)
                self.samples.append(Observation(move, self.run(move) * factor))
        self.end, self.moves = move, [one.move for one in self.samples]

    def holds(self, move, commit):
        if isinstance(move, Measure):
            return commit <= move.position
        return not (move.reverted and commit == move.position)

    def run(self, move):
        held = [size for commit, size in self.changes.items() if self.holds(move, commit)]
        if self.evidence.symptom is WorseWhen.FAILURE:
            return float(self.random.random() < sum(held))
        student = self.random.gauss(0, 1) / math.sqrt(self.random.gammavariate(1.5, 2) / 3)
        return self.level * math.prod(held) * math.exp(self.noise * student)


def history(good, bad):
    return {0: [good * (1 + day % 3 / 100) for day in range(8)], 63: [bad, bad * 1.02, bad]}


@pytest.mark.parametrize(("factor", "mean_samples"), [(5, 17), (1.2, 21)])
def test_a_step_is_found_in_few_samples(factor, mean_samples):
    runs = {at: Bisection({at: factor}, seed=at, noise=0.02) for at in (1, *range(3, 64, 4))}
    assert [run.end.position for run in runs.values()] == list(runs)
    assert sum(len(run.samples) for run in runs.values()) <= mean_samples * len(runs)


def test_without_a_step_nobody_is_blamed():
    ends = [Bisection({}, seed=seed, noise=0.02).end for seed in range(30)]
    assert {(end.kind, end.position, end.suspects) for end in ends} == {
        (Cause.ENVIRONMENT, None, None)
    }
    assert "do not differ" in ends[0].reason


def test_the_ends_come_first_and_an_interleaved_revert_last():
    run = Bisection({20: 3}, commits=32)
    assert run.moves[:4] == [Measure(0), Measure(31)] * 2
    assert run.moves[-6:] == [Trial(20, True), Trial(20, False)] * 3
    assert len(run.moves) <= 16
    assert (run.end.kind, run.end.suspects) == (Cause.CULPRIT, (20, 20))
    assert (run.end.before, run.end.after) == pytest.approx((100, 300), rel=0.05)


def test_stored_evidence_gives_the_same_moves():
    run = Bisection({20: 1.3})
    for count, expected in enumerate([*run.moves, run.end]):
        part = msgspec.structs.replace(run.evidence, samples=run.samples[:count])
        assert next_move(msgspec.json.decode(msgspec.json.encode(part), type=Evidence)) == expected


@pytest.mark.parametrize(
    ("factor", "level", "symptom"),
    [(0.8, 100, "lower"), (0, 100, "lower"), (1.5, -10, "lower"), (-1, -2, "higher")],
)
def test_metrics_of_any_sign_and_direction(factor, level, symptom):
    assert Bisection({9: factor}, level=level, symptom=WorseWhen(symptom)).end.position == 9


def test_a_small_step_of_an_exact_metric_is_found():
    assert Bisection({9: 1.05}, noise=0).end.position == 9


@pytest.mark.parametrize("commits", [2, 3, 5000])
def test_ranges_of_any_length(commits):
    assert Bisection({1: 2}, commits=commits).end.position == 1


@pytest.mark.parametrize(("level", "reason"), [(500, "as slow as"), (100, "as fast as")])
def test_history_never_replaces_measuring_again(level, reason):
    end = Bisection({}, level=level, history=history(100, 500)).end
    assert end.kind is Cause.ENVIRONMENT
    assert reason in end.reason


def test_history_within_the_range_saves_samples_and_may_be_wrong():
    old = history(100, 500) | {39: [101], 40: [505]}
    seeded = Bisection({40: 5}, history=old)
    assert (seeded.end.position, len(seeded.samples)) == (40, 12)
    assert Bisection({11: 5}, history=old).end.position == 11


def test_a_step_partly_in_the_environment():
    end = Bisection({30: 1.25}, level=400, history=history(100, 500)).end
    assert end.position == 30
    assert "good commit is worse too" in end.reason


def test_a_good_commit_that_is_worse():
    end = Bisection({30: 0.5}).end
    assert (end.kind, end.suspects) == (Cause.INCONCLUSIVE, None)
    assert "good commit is worse" in end.reason


@pytest.mark.parametrize("changes", [{10: 2, 50: 2}, {40: 3, 45: 3}, {5: 1.3, 50: 1.3}])
def test_of_two_steps_one_is_named_as_a_part(changes):
    run = Bisection(changes)
    assert run.end.position in changes
    assert "a part" in run.end.reason
    assert len(run.samples) <= 35


def test_a_tiny_step_is_not_blamed_for_a_large_one():
    assert Bisection({20: 1.1, 50: 5}).end.position == 50


@pytest.mark.parametrize("sample", range(16))
def test_one_outlier_anywhere_misleads_nothing(sample):
    factor = 3 if sample % 3 else 1 / 3
    assert Bisection({20: 3}, wild={sample: factor}).end.position == 20


def test_the_search_goes_on_after_a_refuted_suspect():
    run = Bisection({20: 3}, wild={4: 1 / 3})
    assert len({move.position for move in run.moves if isinstance(move, Trial)}) == 2
    assert run.end.position == 20


def test_a_commit_whose_revert_does_not_help_is_not_blamed():
    class Repeated(Bisection):
        def holds(self, move, commit):
            return isinstance(move, Trial) or commit <= move.position

    end = Repeated({20: 3}).end
    assert (end.kind, end.position, end.suspects) == (Cause.INCONCLUSIVE, None, (20, 20))
    assert "does not undo" in end.reason


def test_commits_that_do_not_build_are_stepped_round():
    assert Bisection({20: 3}, unbuilt={0, 63, 21, *range(28, 36)}).end.position == 20


@pytest.mark.parametrize(
    ("culprit", "unbuilt", "suspects"),
    [(20, {18, 19, 20, 21}, (18, 22)), (1, {0, 1}, (1, 2)), (63, {63}, (63, 63))],
)
def test_a_culprit_among_commits_that_do_not_build_leaves_a_range(culprit, unbuilt, suspects):
    end = Bisection({culprit: 3}, unbuilt=unbuilt).end
    assert (end.kind, end.suspects) == (Cause.INCONCLUSIVE, suspects)


def test_when_nothing_builds():
    assert Bisection({1: 3}, commits=4, unbuilt=range(4)).end.suspects == (1, 3)


@pytest.mark.parametrize("limit", [0, 1, 3, 7, 12])
def test_the_limit_leaves_a_range_and_blames_nobody(limit):
    run = Bisection({20: 3}, limit=limit)
    first, last = run.end.suspects
    assert (run.end.kind, run.end.position, len(run.samples)) == (Cause.INCONCLUSIVE, None, limit)
    assert first <= 20 <= last
    assert last - first <= (62 if limit < 7 else 8)


def test_a_named_suspect_gets_only_the_experiment():
    guilty, innocent = (Bisection({20: 3}, suspect=suspect) for suspect in (20, 21))
    assert guilty.moves == [Trial(20, True), Trial(20, False)] * 3
    assert guilty.end.position == 20
    assert (innocent.end.kind, innocent.end.suspects) == (Cause.INCONCLUSIVE, None)
    assert Bisection({20: 3}, suspect=20, limit=4).end.kind is Cause.INCONCLUSIVE


@pytest.mark.parametrize(("rate", "samples"), [(1, 20), (0.5, 120)])
def test_a_failure_is_found_even_if_it_is_flaky(rate, samples):
    for at in (1, 22, 45):
        run = Bisection({at: rate}, symptom=WorseWhen.FAILURE, seed=at)
        assert (run.end.position, run.end.before) == (at, 0)
        assert len(run.samples) <= samples


@pytest.mark.parametrize(
    ("rate", "kind"), [(1, Cause.ENVIRONMENT), (0.4, Cause.ENVIRONMENT), (0, Cause.INCONCLUSIVE)]
)
def test_a_failure_at_every_commit_or_none_blames_nobody(rate, kind):
    end = Bisection({0: rate}, symptom=WorseWhen.FAILURE).end
    assert (end.kind, end.suspects) == (kind, None)


def test_three_lucky_runs_a_side_do_not_convict_a_suspect_of_a_failure():
    samples = [Observation(Trial(5, True), 0.0), Observation(Trial(5, False), 1.0)] * 3
    evidence = Evidence(commits=9, symptom=WorseWhen.FAILURE, limit=50, suspect=5, samples=samples)
    assert next_move(evidence) == Trial(5, True)
