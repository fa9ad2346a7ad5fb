"""A seeded simulation of bisection, with noise drawn from real series, beside plain bisection.

python benchmarks/bisection.py SERIES.jsonl [--trials 1000]

A trial takes one series. Each sample is a level times one of that series' values over the median of
its stretch between marked changes, drawn at random, so outliers come as often as they really do.
"""

import argparse
import json
import math
import random
import re
import statistics
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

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


@dataclass(frozen=True)
class Case:
    name: str
    good: float  # a level or a failure rate
    bad: float
    commits: int = 64
    symptom: WorseWhen = WorseWhen.HIGHER
    history: tuple[float, float] | None = None  # the levels of ten old values at each end
    drifting: bool = False  # the noise comes in its real order, so slow days come together
    target: bool = False  # the other cases get a fifth of the trials


CASES = [
    Case("5-fold", 1, 5, target=True),
    Case("20%", 1, 1.2, target=True),
    Case("20%, with history", 1, 1.2, history=(1, 1.2), target=True),
    Case("20%, drifting noise", 1, 1.2, drifting=True),
    Case("3-fold over 32 commits", 1, 3, commits=32, target=True),
    Case("no step", 1, 1, target=True),
    Case("no step, but 20% in history", 1.2, 1.2, history=(1, 1.2)),
    Case("no step, drifting noise", 1, 1, drifting=True),
    Case("a failure", 0, 1, symptom=WorseWhen.FAILURE),
    Case("a failure in 50% of runs", 0, 0.5, symptom=WorseWhen.FAILURE),
    Case("a failure in 20% of runs", 0, 0.2, symptom=WorseWhen.FAILURE),
    Case("30% fail at every commit", 0.3, 0.3, symptom=WorseWhen.FAILURE),
]


def read_noises(path):
    noises = []
    for series in map(json.loads, path.read_text().splitlines()):
        if series["source"] == "pytorch":
            values = series["values"]
            edges = [0, *sorted({*series["changes"], *series["ignore"]}), len(values)]
            # A short stretch lies too near its own median.
            parts = [values[start:end] for start, end in pairwise(edges) if end - start >= 7]
            noises.append([one / statistics.median(part) for part in parts for one in part])
    return [noise for noise in noises if noise]


class World:
    def __init__(self, case, noises, seed):
        self.case, self.random = case, random.Random(seed)
        self.noise = self.random.choice(noises)
        self.culprit = self.random.randrange(1, case.commits)
        self.day = self.random.randrange(len(self.noise))

    def draw(self, level):
        if self.case.symptom is WorseWhen.FAILURE:
            return float(self.random.random() < level)
        self.day += 1 if self.case.drifting else self.random.randrange(len(self.noise))
        return level * self.noise[self.day % len(self.noise)]

    def run(self, move):
        if isinstance(move, Trial):
            is_bad = not (move.reverted and move.position == self.culprit)
        else:
            is_bad = move.position >= self.culprit
        return self.draw(self.case.bad if is_bad else self.case.good)


def bisect(world):
    case, samples = world.case, []
    ends = zip((0, case.commits - 1), case.history or (), strict=False)
    evidence = Evidence(
        commits=case.commits,
        symptom=case.symptom,
        limit=case.symptom.default_limit,
        history={end: [world.draw(level) for _ in range(10)] for end, level in ends},
        samples=samples,
    )
    while not isinstance(move := next_move(evidence), Decision):
        samples.append(Observation(move, world.run(move)))
    return move, [one.move for one in samples]


def bisect_plainly(world):
    """One sample a commit. It is told the true levels, and parts them in the middle."""
    case, good, bad = world.case, 0, world.case.commits - 1
    threshold = 0.5 if case.symptom is WorseWhen.FAILURE else math.sqrt(case.good * case.bad)
    while bad - good > 1:
        half = (good + bad) // 2
        good, bad = (good, half) if world.run(Measure(half)) > threshold else (half, bad)
    return bad


def searching(moves, commits):
    """The samples between the first comparison of the ends and the last revert experiment."""
    inner = (n for n, move in enumerate(moves) if move.position not in (0, commits - 1))
    confirming = [move for move in moves if isinstance(move, Trial)]
    last = sum(move.position == confirming[-1].position for move in confirming)
    first = next(inner, len(moves) - last)
    return len(moves) - first - last


def simulate(case, noises, trials):
    right = wrong = plain = environment = 0
    searches, totals = [], []
    for seed in range(trials):
        world = World(case, noises, seed)
        conclusion, moves = bisect(world)
        culprit = world.culprit if case.good != case.bad else None
        blamed = conclusion.kind is Cause.CULPRIT
        right += blamed and conclusion.position == culprit
        wrong += blamed and conclusion.position != culprit
        environment += conclusion.kind is Cause.ENVIRONMENT
        plain += bisect_plainly(World(case, noises, seed)) == culprit
        searches.append(searching(moves, case.commits))
        totals.append(len(moves))
    shares = [f"{count / trials:.1%}" for count in (right, wrong, environment)]
    means = [f"{statistics.mean(counts):.1f}" for counts in (searches, totals)]
    few = f"{sum(total <= 25 for total in totals) / trials:.1%}"
    return [case.name, *shares, *means, few, str(max(totals)), f"{plain / trials:.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("series", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    args = parser.parse_args()
    noises = read_noises(args.series)
    print(
        "Case | Found | Wrong | Environment | Search | In all | Within 25 | Most | Plain | Trials"
    )
    for case in CASES:
        if re.search(args.only, case.name):
            trials = max(args.trials // (1 if case.target else 5), 1)
            print(" | ".join([*simulate(case, noises, trials), str(trials)]), flush=True)


if __name__ == "__main__":
    main()
