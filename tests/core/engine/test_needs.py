"""What the samples of a whole GPU say of each test, and what a shared time says."""

import pytest

from testyard.core.engine.needs import Readings, seconds_alone
from testyard.core.model.history import Timing
from testyard.worker import events as ev


def outside(*tests, last=500):
    """Each test is given by its samples, its tensors, torch's reserve, and if that was steady."""
    readings = Readings()
    for at, (samples, *of_torch) in enumerate(tests):
        for mib in samples:
            readings.note(ev.GpuMemory(str(at), mib, 80_000))
        readings.note(ev.Used(str(at), 0, 0, *of_torch, alone=False))
    if last:
        readings.note(ev.OutsideTorch(last))
    return [readings.outside.get(str(at)) for at in range(len(tests))]


def test_a_quick_test_is_bounded_by_the_samples_around_it():
    quick = ((), 0, 0, True)
    server, small = ((600, 40_000), 0, 0, True), ((700,), 0, 0, True)
    assert outside(quick, server, quick, small, quick) == [600, 40_000, 40_000, 700, 700]
    assert outside(quick, last=None) == [None]


@pytest.mark.parametrize("reserved", [60_000, 0], ids=["cached", "emptied"])
def test_a_small_test_does_not_inherit_from_a_large_one(reserved):
    large, small = ((60_500,), 60_000, reserved, False), ((), 10, reserved, bool(reserved))
    assert outside(large, small) == [500, 500]


@pytest.mark.parametrize(("shared", "learnt"), [(1, 1), (2, 2), (7, 2), (40, 10)])
def test_a_shared_time_moves_an_estimate_only_if_sharing_cannot_explain_it(shared, learnt):
    assert seconds_alone(ev.Finished("t", "passed", shared, shared=4), Timing((2,))) == learnt
