"""Works out from a shard's events what each test needs, for `processes = "auto"` to go by.

A need has two parts. torch's counters bound the test's tensors. The rest lies *outside* torch: the
context, other libraries and child processes. Only a sample of the whole GPU shows it, and only
while the test runs alone. `fit` never reads a need, since an upper bound would mislead it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import structs

from testyard.core.model.history import History, Need, Timing
from testyard.worker import events as ev
from testyard.worker.crowding import is_skipped_for_size
from testyard.worker.ids import file_of
from testyard.worker.job import FAILURES

if TYPE_CHECKING:
    from testyard.core.engine.events import ShardEvents

_RUNS_ALONE = 10  # after sharing has cost a test its result
_GROWTH, _NOISE_MIB = 1.25, 256


class Readings:
    """Follows the processes that ran alone, one after the other."""

    def __init__(self) -> None:
        self.used: dict[str, ev.Used] = {}  # in each test's latest try
        self.outside: dict[str, int] = {}
        self._first: dict[str, int] = {}
        self._peak: dict[str, int] = {}
        self._waiting: list[str] = []  # for the next sample
        self._latest = 0

    def begin_process(self) -> None:
        self._first, self._peak, self._waiting, self._latest = {}, {}, [], 0

    def note(self, event: ev.GpuMemory | ev.Used | ev.OutsideTorch) -> None:
        """A test between two samples gets the higher, since it may have held either."""
        match event:
            case ev.GpuMemory():
                self._first.setdefault(event.test, event.mib)
                self._peak[event.test] = event.mib
            case ev.OutsideTorch():
                self._settle(event.mib)
            case ev.Used(test=test):
                self.used[test] = event
                self.outside.pop(test, None)
                if test in self._first:
                    # What torch had reserved at a sample is known only if that never changed.
                    if event.is_steady:
                        self._settle(self._first[test] - event.reserved_mib)
                    self._latest = self._peak[test] - max(event.reserved_mib, event.tensors_mib)
                self._peak[test] = self._latest
                self._waiting.append(test)

    def _settle(self, mib: int) -> None:
        self.outside |= {test: max(0, mib, self._peak[test]) for test in self._waiting}
        self._waiting = []


def learn_needs(events: "ShardEvents", known: History) -> dict[str, Need]:
    readings, needs = events.readings, {}
    for test, tries in events.tries.items():
        last, used, old = tries[-1], readings.used.get(test), known.needs.get(test)
        # It may have failed for a port or a file that a peer held.
        is_lifted = not last.shared and last.outcome == "passed" and len(tries) > 1
        # One that fails alone too keeps its place, or it would escape a test that makes it fail.
        is_excused = test in events.set_aside and last.outcome not in FAILURES
        was_hurt = is_excused or (is_lifted and _failed_shared(tries))
        if not (used or old or was_hurt):
            continue
        need = old or Need()
        if used and last.outcome not in (*FAILURES, "not_run"):  # so it reached its true peak
            need = _measured(need, used, readings.outside.get(test), bool(last.shared))
        if used and (used.alone or test in events.metrics):
            need = structs.replace(need, alone=max(1, need.alone))
        elif not used and last.outcome == "passed":  # Without a GPU there is nothing to measure.
            need = structs.replace(need, alone=max(test in events.metrics, need.alone - 1))
        if was_hurt:
            need = structs.replace(need, alone=_RUNS_ALONE)
        if need != old:
            needs[test] = need
    if _is_shortage_unexplained(events, known, needs):
        for test in (test for test, tries in events.tries.items() if tries[-1].shared):
            if latest := needs.get(test) or known.needs.get(test):
                needs[test] = structs.replace(latest, outside_mib=None)
    return needs


def learn_skipped_files(events: "ShardEvents", known: History) -> dict[str, bool]:
    """Those that skip for their size even alone. A slot need not give up for them."""
    ran = {file_of(test) for test in events.tries if "::" in test} if known.skipped_files else ()
    found = {file: False for file in ran if known.skipped_files.get(file)}
    for test, tries in events.tries.items():
        last = tries[-1]
        if last.outcome == "skipped" and not ("::" in test or last.shared):
            found[test] = is_skipped_for_size(last.reason)
    return {file: skips for file, skips in found.items() if skips or file in known.skipped_files}


def _failed_shared(tries: Iterable[ev.Finished]) -> bool:
    return any(one.shared and one.outcome in FAILURES for one in tries)


def _measured(old: Need, used: ev.Used, outside: int | None, is_shared: bool) -> Need:
    need = structs.replace(old, tensors_mib=used.tensors_mib, host_mib=used.host_mib, cpu=used.cpu)
    if is_shared:
        return need
    need = structs.replace(need, alone=max(0, old.alone - 1))
    if outside is None:
        return need
    return structs.replace(need, outside_mib=outside)


def _is_shortage_unexplained(events: "ShardEvents", known: History, now: dict[str, Need]) -> bool:
    """Then some test has grown outside torch. Only running alone shows which."""
    short = (t for t, one in events.set_aside.items() if one.set_aside in ("memory", "import"))
    # One that fares no better alone has not lacked memory for another's sake.
    if not any(t not in events.tries or events.tries[t][-1].outcome == "passed" for t in short):
        return False
    pairs = ((known.needs[test], new) for test, new in now.items() if test in known.needs)
    return not any(new.gpu_mib > _GROWTH * old.gpu_mib + _NOISE_MIB for old, new in pairs)


def seconds_alone(result: ev.Finished | ev.FixtureTimed, known: Timing) -> float:
    """A shared try took between one and `shared` times as long as it would alone.

    So the estimate moves only as far as it must to lie within those bounds.
    """
    if not result.shared or known.seconds is None:
        return result.seconds
    return min(max(known.seconds, result.seconds / result.shared), result.seconds)
