import itertools

import pytest
from fit.checkpoints import LARGE, write_config
from hypothesis import given
from hypothesis import strategies as st

from testyard.fit.assessment import Capabilities, Worker, can_place
from testyard.worker.ids import covers, may_cover_part


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 2), st.integers(1, 2)), max_size=3),
    st.integers(1, 3),
    st.integers(1, 20),
)
def test_placing_agrees_with_trying_every_way(kinds, gpus, memory):
    workers = [Worker(size=size * tp, tp=tp, count=count) for size, tp, count in kinds]
    each = [(size, tp) for size, tp, count in kinds for _ in range(count)]
    ways = itertools.product(*(itertools.combinations(range(gpus), tp) for _, tp in each))
    expected = any(
        all(
            sum(size for (size, _), at in zip(each, way, strict=True) if gpu in at) <= memory
            for gpu in range(gpus)
        )
        for way in ways
    )
    assert can_place(workers, gpus, memory) is expected


def test_a_placement_that_greed_misses_is_found():
    assert can_place([Worker(size=3, count=2), Worker(size=2, count=3)], 2, 6)


@pytest.mark.parametrize(
    ("args", "verdict", "remedy"),
    [
        ("--layers 20", "fits", None),
        ("--layers 20 --workers 2", "cannot_fit", "with 2 GPUs"),
        ("--layers 20 --workers 2 --gpus 2", "fits", None),
        ("--layers 20 --workers 3 --gpus 2", "cannot_fit", "with at most 14 layers"),
        ("--layers 20 --tokens 1000000", "cannot_fit", "with at most 2 layers"),
        ("", "cannot_fit", "with tp = 2 on 2 GPUs"),
        ("--gpus 2", "cannot_fit", "with tp = 2"),
        ("--gpus 2 --tp 2", "fits", None),
        ("--gpus 2 --tp 2 --pp 2", "cannot_fit", "with 4 GPUs"),
        ("--layers 29 --tokens 3000", "unknown", None),  # under the total, but not by enough
    ],
)
def test_workers_add_up_and_parallelism_divides(project, fit, args, verdict, remedy):
    answer = fit(write_config(project.root / "m", LARGE), *args.split())
    assert (answer.json["verdict"], answer.status) == (verdict, int(verdict == "cannot_fit"))
    assert remedy in (answer.json["remedies"] or [None]), answer


def test_capabilities_are_a_minimum_a_range_or_a_set():
    def allowed(*choices):
        return [one for one in ("8.9", "9.0", "12.0") if Capabilities.parse(choices).allow(one)]

    assert allowed(">=9.0") == ["9.0", "12.0"]
    assert allowed(">=9, <12") == ["9.0"]
    assert allowed("8.9", "12.0") == ["8.9", "12.0"]


@pytest.mark.parametrize(
    ("pattern", "scope", "whole", "part"),
    [
        ("a.py::test_x", "a.py::test_x[1]", True, False),
        ("a.py::test_x", "a.py::test_xy", False, False),
        ("a.py::test_x[1]", "a.py::test_x1", False, False),
        ("a.py::test_x[?]", "a.py::test_x[1]", False, False),
        ("a.py::test_x[big*", "a.py::test_x", False, True),
        ("a.py::*", "a.py", True, True),
        ("big", "big/a.py::test_x", True, False),
        ("*70B*", "any", False, True),
        ("big/a.py::test_x", "bigger", False, False),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, scope, whole, part):
    assert (covers(pattern, scope), may_cover_part(pattern, scope)) == (whole, part)
