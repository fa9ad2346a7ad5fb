"""Measures what each test takes of the processor, the host's memory and torch's GPU memory.

`reporter` calls it around each test. The supervisor's samples of the whole GPU miss quick tests,
and count what the allocator has cached. torch's own counters do neither, and they belong to one
process, so they hold while the GPU is shared too. The engine puts both together in `needs`.
"""

from __future__ import annotations

import contextlib
import resource
import sys
from typing import Any, NamedTuple

import pytest

from .. import gpus
from ..events import OutsideTorch, Used, Writer
from ..node.state import NOISE_MIB, Node
from ..task import Task

_MARKS = ("alone", "benchmark")
_MOST_CACHED_MIB = 1024


def must_run_alone(item: pytest.Item) -> bool:
    """`benchmark` is the fixture and the mark of pytest-benchmark and of pytest-codspeed."""
    uses_fixture = "benchmark" in getattr(item, "fixturenames", ())
    return uses_fixture or any(mark.name in _MARKS for mark in item.iter_markers())


class _Counters(NamedTuple):
    """Of torch's allocator on one GPU, in bytes. A sum counts from the start of the process."""

    live: int = 0
    peak: int = 0
    live_sum: int = 0
    reserved: int = 0
    reserved_sum: int = 0
    refusals: int = 0


class UsageMeter:
    def __init__(self, task: Task, events: Writer) -> None:
        self._task = task
        self._events = events
        self._is_on = task.has_gpus and not task.launcher
        self._getrusage = resource.getrusage  # bound now, since tests patch modules
        self._torch: list[_Counters] = []
        self._host = (0.0, 0, 0)
        self._has_measured = False
        self.was_refused = False  # torch was denied memory in the latest test, caught or not

    def begin(self) -> None:
        if not self._is_on:
            return
        self._torch = self._counters()
        is_inherited = any((one.peak - one.live) >> 20 > NOISE_MIB for one in self._torch)
        if is_inherited and self._task.job.shares_by_need:
            with contextlib.suppress(Exception):
                for device in range(len(self._torch)):
                    _cuda().reset_peak_memory_stats(device)
            self._torch = self._counters()
        self._host = self._host_usage()

    def end(self, test: str, item: pytest.Item) -> None:
        if not self._is_on:
            return
        now = self._counters()
        pairs = list(zip(self._torch or [_Counters()] * len(now), now))
        self.was_refused = any(new.refusals > old.refusals for old, new in pairs)
        cpu, own_mib, child_mib = self._host_usage()
        # These are the highest so far, so they speak of this test only if it has raised them.
        host_mib = own_mib if own_mib > self._host[1] else _resident_mib() or own_mib
        used = Used(
            test,
            cpu=round(cpu - self._host[0], 4),
            host_mib=host_mib + (child_mib if child_mib > self._host[2] else 0),
            tensors_mib=max((_most_live(old, new) >> 20 for old, new in pairs), default=0),
            reserved_mib=max(
                (max(old.reserved, new.reserved) >> 20 for old, new in pairs), default=0
            ),
            is_steady=all(_is_steady(old, new) for old, new in pairs),
            alone=must_run_alone(item),
        )
        self._events.write(used)
        self._has_measured = True
        if self._task.slot and any((c.reserved - c.live) >> 20 > _MOST_CACHED_MIB for c in now):
            with contextlib.suppress(Exception):  # or a large test would crowd out all later ones
                _cuda().empty_cache()

    def read_gpus(self) -> None:
        """After the last test, since no sample of the supervisor's may follow it."""
        if self._task.slot or not self._has_measured:
            return
        with contextlib.suppress(gpus.ProbeError, OSError):
            idle = Node(self._task).idle_mib
            used = gpus.memory_used() if idle else {}
            if held := [used[uuid] - mib for uuid, mib in idle.items() if uuid in used]:
                reserved = max((one.reserved >> 20 for one in self._counters()), default=0)
                self._events.write(OutsideTorch(max(0, max(held) - reserved)))

    def _host_usage(self) -> tuple[float, int, int]:
        own, children = map(self._getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        return cpu, own.ru_maxrss >> 10, children.ru_maxrss >> 10

    def _counters(self) -> list[_Counters]:
        """Never imports torch or starts CUDA. Tests may have put anything in torch's place."""
        try:
            if not ((cuda := _cuda()) and cuda.is_initialized() is True):
                return []
            devices = range(len(self._torch) or cuda.device_count())
            return [_parse(cuda.memory_stats_as_nested_dict(device)) for device in devices]
        except Exception:
            return []


def _cuda() -> Any:
    return getattr(sys.modules.get("torch"), "cuda", None)


def _parse(stats: Any) -> _Counters:
    live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    numbers = [live["current"], live["peak"], live["allocated"]]
    numbers += reserved["current"], reserved["allocated"], stats["num_ooms"]
    return _Counters(*map(int, numbers))


def _most_live(old: _Counters, new: _Counters) -> int:
    """The least of the upper bounds that hold. A test may reset the peak or the sums itself."""
    bounds = [max(old.reserved, new.reserved, new.peak)]
    if new.live_sum >= max(old.live_sum, new.live):
        bounds = [old.live + new.live_sum - old.live_sum]
        bounds.append(old.reserved + new.reserved_sum - old.reserved_sum)
    if new.peak >= old.peak:
        bounds.append(new.peak)
    return max(min(bounds), new.live, new.reserved - old.reserved)


def _is_steady(old: _Counters, new: _Counters) -> bool:
    return (old.reserved, old.reserved_sum) == (new.reserved, new.reserved_sum)


def _resident_mib() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize() >> 20
    except Exception:  # a fixture may have patched `open`
        return 0
