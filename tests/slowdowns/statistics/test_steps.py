import json
import random

import pytest
from harness import CORPUS, needs_corpus

from testyard.slowdowns.statistics.steps import (
    ChangePoint,
    differs,
    find_all_steps,
    find_steps,
    jump,
)


def noisy(*levels, seed=0, noise=0.02):
    draw = random.Random(seed)
    return [level * draw.lognormvariate(0, noise) for level, count in levels for _ in range(count)]


def indexes(values):
    return [step.index for step in find_steps(values)]


def test_a_step_gives_its_first_point_and_both_levels():
    assert find_steps([104, 106, 103, 540, 535, 545]) == [ChangePoint(3, 104, 540)]
    assert find_steps([540, 535, 545, 104, 106, 103]) == [ChangePoint(3, 540, 104)]


@pytest.mark.parametrize(
    "values",
    [
        [],
        [1],
        [104, 540, 103],
        [7] * 50,
        [0] * 50,
        [-3] * 50,
        noisy((100, 20), (540, 1), (100, 20)),
        noisy((100, 20), (540, 3), (100, 20)),
        noisy((100, 20), (0, 1), (100, 20)),
        noisy((100, 20), (540, 2)),
        noisy((100, 20), (125, 3)),
        noisy((100, 50), (106, 50)),
        noisy((100, 200), noise=0.4),
        [100 * 1.002**day for day in range(200)],
        [value - 100 for value in noisy((100, 200))],
    ],
)
def test_outliers_noise_drift_and_small_changes_are_no_steps(values):
    assert find_steps(values) == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (noisy((100, 30), (120, 7)), [30]),
        (noisy((100, 3), (125, 3), noise=0.005), [3]),
        ([*noisy((100, 30)), 480, 520, 560], [30]),
        (noisy((100, 10), (500, 5), (100, 10)), [10, 15]),
        (noisy((100, 15), (150, 15), (400, 15)), [15, 30]),
        (noisy((100, 9), (900, 1), (100, 9), (150, 9), (20, 1), (150, 9)), [19]),
        (noisy((0, 10), (5, 10)), [10]),
        (noisy((5, 10), (0, 10)), [10]),
        (noisy((-10, 10), (-13, 10)), [10]),
        (noisy((-4, 10), (4, 10)), [10]),
        (noisy((1e-300, 10), (1e300, 10)), [10]),
        (noisy((-1e-300, 10), (1e300, 10)), [10]),
    ],
)
def test_steps_are_found_at_their_index(values, expected):
    assert indexes(values) == expected


def test_a_long_series():
    assert indexes(noisy((10, 3_000), (13, 16_990), (10, 10))) == [3_000, 19_990]


def test_batches_and_the_shortcut_for_quiet_series_change_nothing(monkeypatch):
    draw = random.Random(1)
    series = [
        noisy((1, draw.randrange(30)), (draw.uniform(1, 1.4), draw.randrange(30)), seed=seed)
        if seed % 2
        else noisy((1, 20), (draw.uniform(1, 2), 9), (1, 9), seed=seed, noise=0.15)
        for seed in range(200)
    ]
    quick = find_all_steps(series)
    assert 50 < sum(map(bool, quick)) < 150
    monkeypatch.setattr("testyard.slowdowns.statistics.steps._moving", lambda rows: rows[:, 0] > 0)
    assert [find_steps(values) for values in series] == quick


def test_a_jump_is_the_last_one_or_two_points():
    quiet = [104, 106, 103, 105, 104]
    assert jump([*quiet, 540]) == ChangePoint(5, 104, 540)
    assert jump([*quiet, 540, 530]) == ChangePoint(5, 104, 535)
    assert jump([*quiet, 20]) == ChangePoint(5, 104, 20)
    assert jump([104, 106, 103, 540]) == ChangePoint(3, 104, 540)
    for values in ([], [104, 540], quiet, [*quiet, 125], [*quiet, 540, 103], [*quiet, *[540] * 3]):
        assert jump(values) is None


def test_one_sample_differs_only_beyond_what_the_baseline_allows():
    assert differs([104, 106, 103], 210)
    assert differs([104, 106, 103], 50)
    assert differs([104], 540)
    assert differs([0, 0, 0], 5)
    assert not differs([104], 190)
    assert not differs([104, 106, 103], 130)
    assert not differs([104, 190, 103], 260)
    assert not differs([0, 0, 0], 0)
    assert not differs([], 1)


@needs_corpus
def test_real_series_have_few_false_alarms_and_most_steps_are_exact():
    lines = (CORPUS / "series" / "dev.jsonl").read_text().splitlines()
    series = [one for one in map(json.loads, lines) if one["source"] == "pytorch"]
    found = list(zip(series, find_all_steps([one["values"] for one in series]), strict=True))
    exact = sum(step.index in one["changes"] for one, steps in found for step in steps)
    assert exact >= 0.78 * sum(len(one["changes"]) for one in series)
    quiet = [(one, steps) for one, steps in found if not one["changes"] + one["ignore"]]
    points = sum(len(one["values"]) for one, _ in quiet)
    assert sum(len(steps) for _, steps in quiet) <= 0.0001 * points


def test_the_command_reads_series_from_a_file(project):
    text = '\ufeff{"id": "a", "values": [104, 106, 103, 540, 535, 545], "more": 1}\r\n\r\n'
    (project.root / "s.jsonl").write_text(text + '{"id": "b", "values": []}', newline="")
    assert project("slowdowns", "--series", "s.jsonl", "--json").json["series"] == [
        {"id": "a", "changes": [{"index": 3, "before": 104, "after": 540}]},
        {"id": "b", "changes": []},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "b"}', "values"),
        ('{"id": "b", "values": [1, "2"]}', "values[1]"),
        ('{"id": "b", "values": [1, null]}', "values[1]"),
        ('{"id": "b", "values": [1e999]}', "out of range"),
        ('{"id": "b", "values": [NaN]}', "malformed"),
        ('{"id": "b", "val', "truncated"),
    ],
)
def test_a_bad_line_is_named(project, line, message):
    project.write("s.jsonl", f'{{"id": "a", "values": [1]}}\n{line}\n')
    answer = project("slowdowns", "--series", "s.jsonl")
    assert answer.status == 2
    assert "s.jsonl:2:" in answer.stderr
    assert message in answer.stderr
