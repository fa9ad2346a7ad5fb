"""What earlier runs suggest about memory. It only ever warns."""

from collections.abc import Iterator
from functools import cached_property

from testyard.core.config.hooks import HistoryOf
from testyard.core.model.history import History
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Remark, Severity
from testyard.core.model.stage import Stage, hardware_of
from testyard.core.model.units import MIB, count, format_size
from testyard.fit.assessment import Gpus, gpus_in
from testyard.fit.requirements import Requirements
from testyard.worker.ids import scopes_of
from testyard.worker.job import Step, SuiteStep

_FULL = 0.85  # serving engines take nine tenths of a card unless told otherwise
_SAME_SHARE = 0.05
_OTHER_SIZE = 1.2


class Measurements:
    def __init__(self, requirements: Requirements, history_of: HistoryOf) -> None:
        self._requirements = requirements
        self._config = requirements.project
        self._history_of = history_of
        self._warnings: dict[tuple[str, Gpus], dict[str, str]] = {}

    @cached_property
    def _hardware(self) -> dict[str, tuple[Gpus, History]]:
        """Each kind of real GPUs that some stage runs on."""
        real = (stage for stage in self._config.stages if not self._config.pool(stage).simulated)
        kinds = dict(map(self._kind_of, real))
        return {name: (gpus, self._history_of(name)) for name, gpus in kinds.items() if gpus.count}

    def _kind_of(self, stage: Stage) -> tuple[str, Gpus]:
        pool = self._config.pool(stage)
        return hardware_of(stage, pool), gpus_in(pool, stage.gpus)

    def warnings(self, stage: Stage) -> dict[str, str]:
        """By test, whether or not the stage lists it: why it may run out of memory there."""
        key = hardware, gpus = self._kind_of(stage)
        if gpus.count and key not in self._warnings:
            own = self._history_of(hardware)
            histories = (own, *(history for _, history in self._hardware.values()))
            tests = sorted({t for one in histories for t in (*one.peaks, *one.out_of_memory)})
            found = ((test, next(self._signs(test, hardware, gpus), "")) for test in tests)
            self._warnings[key] = {test: sign for test, sign in found if sign}
        return self._warnings.get(key, {})

    def remark(self, planned: StagePlan) -> Remark | None:
        warnings = self.warnings(planned.config)
        tests = [test for test in warnings if any(_runs(step, test) for step in planned.steps)]
        if not tests:
            return None
        message = f"{count(len(tests), 'test')} may run out of GPU memory"
        detail = "\n".join(f"{test}: {warnings[test]}" for test in tests[:10])
        return Remark(Severity.NOTE, message, planned.name, detail)

    def _signs(self, test: str, hardware: str, gpus: Gpus) -> Iterator[str]:
        if times := self._history_of(hardware).out_of_memory.get(test):
            runs = "run" if times == 1 else count(times, "run")
            yield f"it ran out of GPU memory in its last {runs} on {hardware}"
        if not gpus.memory or self.fills_its_gpu(test):
            return
        roomier = {}
        for name, (other, history) in self._hardware.items():
            has_passed = test in history.tests and history.tests[test].samples
            if has_passed and not history.out_of_memory.get(test) and _holds(gpus, other):
                return
            # With more GPUs than were measured, it may spread.
            if (other.count or 0) >= (gpus.count or 0):
                roomier[name] = other, history
        for name, (other, history) in roomier.items():
            if history.out_of_memory.get(test) and _holds(other, gpus):
                yield f"it ran out of GPU memory on {name}, which has no less"
        peaks = [
            (min(h.peaks[test].samples_mib) * MIB, name)
            for name, (_, h) in roomier.items()
            if test in h.peaks
        ]
        if peaks and min(peaks)[0] > gpus.memory:
            used, name = min(peaks)
            has = format_size(gpus.memory)
            yield f"it used {format_size(used)} of one GPU on {name}, and the {gpus.name} has {has}"

    def fills_its_gpu(self, test: str) -> bool:
        """Then its peak tells the size of the card, and not what it needs."""
        if any(one.fills_gpu for one in self._requirements.covering(test)):
            return True
        found = (history.peaks.get(test) for _, history in self._hardware.values())
        if not (peaks := [peak for peak in found if peak and peak.total_mib > 0]):
            return False
        shares = [max(peak.samples_mib) / peak.total_mib for peak in peaks]
        totals = [peak.total_mib for peak in peaks]
        scales = max(totals) > _OTHER_SIZE * min(totals) and max(shares) - min(shares) < _SAME_SHARE
        return scales or min(shares) >= _FULL


def _runs(step: Step, test: str) -> bool:
    if not isinstance(step, SuiteStep):
        return step.name == test
    suite = step.suite
    scopes = set(scopes_of(test))
    # A command line's paths stand among its arguments.
    listed = suite.scopes or [arg.rstrip("/") for arg in suite.args]
    is_waived = any(mark.waived is not None and mark.scope in scopes for mark in suite.marks)
    return not (scopes.isdisjoint(listed) or is_waived or suite.unfit_reason(test))


def _holds(gpus: Gpus, other: Gpus) -> bool:
    """Whether `gpus` are at least as many and as large as the others."""
    if not (gpus.memory and other.memory):
        return False
    return gpus.memory >= other.memory and (gpus.count or 0) >= (other.count or 0)
