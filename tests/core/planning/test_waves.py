"""Which tests share a GPU under `processes = "auto"`."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testyard.core.model.history import History, Need, Room, Timing
from testyard.core.planning.waves import plan_waves

ROOM = Room(cores=16, host_mib=200_000, gpu_mib=80_000)
SMALL = Need(outside_mib=500, tensors_mib=200, host_mib=1000, cpu=1)


def widths(tests, room=ROOM, start=5):
    """`tests` holds each one's need and seconds."""
    timings = {str(at): Timing((seconds,)) for at, (_, seconds) in enumerate(tests)}
    needs = {str(at): need for at, (need, _) in enumerate(tests) if need}
    found = plan_waves(timings, History(timings, needs=needs), room, start).widths
    return [found.get(test, 1) for test in timings]


@pytest.mark.parametrize(
    ("tests", "room", "expected"),
    [
        ([(SMALL, 1)] * 900, ROOM, {16: 900}),
        ([(SMALL, 1)] * 900, Room(4, 200_000, 80_000), {4: 900}),
        ([(SMALL, 1)] * 900, Room(16, 4000, 80_000), {3: 900}),
        ([(SMALL, 1)] * 900, Room(16, 200_000, 0), {1: 900}),
        ([(SMALL, 1)] * 900 + [(Need(500, 16_000), 60)] * 30, ROOM, {16: 900, 3: 30}),
        ([(SMALL, 1)] * 3 + [(Need(500, 16_000), 60)] * 30, ROOM, {3: 33}),
        ([(SMALL, 1)] * 3 + [(Need(70_000), 60)], ROOM, {1: 4}),
        ([(None, 60)] * 9 + [(Need(500, alone=1), 60)] * 9, ROOM, {1: 18}),
    ],
    ids=["small", "cores", "host", "unknown GPU", "two", "joined", "no gain", "unmeasured"],
)
def test_a_wave_fits_and_pays_for_its_starts(tests, room, expected):
    assert Counter(widths(tests, room)) == expected


_NEEDS = st.builds(Need, st.integers(0, 40_000), st.integers(0, 40_000))


@given(st.lists(st.tuples(_NEEDS, st.floats(0, 600)), max_size=30))
def test_each_process_of_a_wave_can_hold_its_largest_test_at_once(tests):
    for width, (need, _) in zip(widths(tests), tests, strict=True):
        assert width == 1 or width * need.gpu_mib <= 0.85 * ROOM.gpu_mib
