"""The step detector on labelled series: its scores, cross-validated, and its speed beside others.

python benchmarks/steps.py SERIES.jsonl [--scorer score-series.py]
"""

import argparse
import itertools
import random
import runpy
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import ruptures
from otava.analysis import compute_change_points

from testyard.slowdowns.statistics import steps

GRID = {
    "LEAST_STEP": (0.11, 0.125, 0.14),
    "LEAST_NOISE": (0.04, 0.05, 0.06),
    "PENALTY": (9, 11, 13),
    "WITHIN": (4, 5, 6),
}
FOLDS = 5


def ours(series):
    return [[step.index for step in found] for found in steps.find_all_steps(series)]


def ours_singly(series):
    return [[step.index for step in steps.find_steps(values)] for values in series]


def scaled_logs(series):
    for points in map(np.log, series):
        distances = np.sort(np.abs(points[1:] - points[:-1]))
        yield points / max(distances[len(distances) // 2], steps.LEAST_NOISE)


def ruptures_tuned(series):
    """Its compiled PELT, with a kernel that caps outliers. The best of twelve settings."""
    search = ruptures.KernelCPD(kernel="rbf", min_size=7, params={"gamma": 0.03})
    return [search.fit(points).predict(pen=4)[:-1] for points in scaled_logs(series)]


def ruptures_quickest(series):
    search = ruptures.KernelCPD(kernel="linear", min_size=7)
    return [search.fit(points).predict(pen=80)[:-1] for points in scaled_logs(series)]


def otava(series):
    found = (compute_change_points(values, min_magnitude=0.12)[0] for values in series)
    return [[point.index for point in points] for points in found]


def figures(counts):
    """F1, the share of labels with the exact index, and false alarms in 1,000 quiet points."""
    total = sum(counts, Counter())
    return (
        2 * total["hits"] / (total["hits"] + total["false"] + total["labels"]),
        total["exact"] / total["labels"],
        1000 * total["quiet_alarms"] / total["quiet_points"],
    )


def shown(scores):
    return "F1 {:.3f}, exact {:.1%}, false alarms {:.3f}".format(*scores)


def cross_validate(count_by_file, values):
    """Each fold of test files is scored with the settings that do best on the other folds."""
    results = []
    for setting in itertools.product(*GRID.values()):
        with mock.patch.multiple(steps, **dict(zip(GRID, setting, strict=True))):
            results.append(count_by_file(ours(values)))

    def merit(result, files):
        f1, exact, alarms = figures(result[file] for file in files)
        return f1 + exact - max(alarms - 0.1, 0)

    rounds = []
    for seed in range(10):
        files, counts = random.Random(seed).sample(sorted(results[0]), len(results[0])), []
        for fold in range(FOLDS):
            others = [file for number, file in enumerate(files) if number % FOLDS != fold]
            best = max(results, key=lambda result, others=others: merit(result, others))
            counts += [best[file] for file in files[fold::FOLDS]]
        rounds.append(figures(counts))
    print(f"cross-validated, mean of 10 splits: {shown(np.mean(rounds, axis=0))}")


def resample(counts):
    draw = random.Random(0)
    scores = [figures(draw.choices(counts, k=len(counts))) for _ in range(500)]
    for share in (0.05, 0.95):
        print(f"other test files, {share:.0%} quantile: {shown(np.quantile(scores, share, 0))}")


def single_points(quiet):
    def shares(test, length):
        windows = [row[at - length : at + 1] for row in quiet for at in range(length, len(row))]
        alarms = np.mean([bool(test(window)) for window in windows])
        seen = [
            np.mean([bool(test([*window[:-1], window[-1] * factor])) for window in windows[::10]])
            for factor in (2, 5)
        ]
        return f"{alarms:.2%} false alarms; sees {seen[0]:.0%} of 2-fold, {seen[1]:.0%} of 5-fold"

    print("jump:", shares(steps.jump, 11))
    for length in (1, 3, 10):
        print(f"differs from {length}:", shares(lambda w: steps.differs(w[:-1], w[-1]), length))


def whole_repository(quiet):
    draw = random.Random(0)
    series = [draw.choices(row, k=200) for row in draw.choices(quiet, k=10_000)] * 10
    started = time.process_time()
    ours(series)
    print(f"100,000 quiet series of 200 points: {time.process_time() - started:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("series", type=Path)
    parser.add_argument("--scorer", type=Path, help="default: the one that comes with the series")
    args = parser.parse_args()
    scorer = args.scorer or args.series.resolve().parents[2] / "scripts" / "score-series.py"
    scoring = runpy.run_path(str(scorer))
    labelled = [one for one in scoring["read"](args.series) if one["source"] == "pytorch"]
    values = [one["values"] for one in labelled]

    def count_by_file(found):
        counts = defaultdict(Counter)
        for one, indexes in zip(labelled, found, strict=True):
            counts[one["id"].split("@")[0]].update(scoring["count"](one, indexes, 5, False))
        return counts

    for detector in (ours, ours_singly, ruptures_tuned, ruptures_quickest, otava):
        seconds = []
        while len(seconds) < 10 and sum(seconds) < 2:
            started = time.process_time()
            found = detector(values)
            seconds.append(time.process_time() - started)
        scores = shown(figures(count_by_file(found).values()))
        print(f"{detector.__name__}: {scores}, {1000 * min(seconds) / len(values):.3f} ms a series")
    cross_validate(count_by_file, values)
    resample(list(count_by_file(ours(values)).values()))
    quiet = [one["values"] for one in labelled if not one["changes"] + one["ignore"]]
    single_points(quiet)
    whole_repository(quiet)


if __name__ == "__main__":
    main()
