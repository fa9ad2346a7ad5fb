"""What a run teaches about costs and collections."""

import math
import re
import time
from collections.abc import Iterable

from testyard.core.engine.ledger import Ledger
from testyard.core.engine.verdict import Ledgers
from testyard.core.model.history import (
    SAMPLES_KEPT,
    History,
    Peak,
    Timing,
    job_key,
    members_by_key,
    startup_key,
)
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import outside_cause
from testyard.worker.events import Finished
from testyard.worker.job import FAILURES, VERIFY, PytestStep

NEGLIGIBLE = 0.005  # a shared fixture below this is not worth a row
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( \w+)?( error:?)? out of memory|(torch|cuda)[\w.]*\.OutOfMemoryError"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED"
    r"|CUDA runtime error in .{0,200}: out of memory"
)


def learn(stage: StagePlan, ledgers: Ledgers, known: History) -> History:
    """The items of the history that change."""
    changes = History()
    own = [ledgers[shard.name] for shard in stage.shards]
    # A fixture made five times in one run would otherwise push out all earlier runs.
    timed = {event.key: event.seconds for ledger in own for event in ledger.fixtures}
    for key, seconds in timed.items():
        if seconds >= NEGLIGIBLE or key in known.fixtures:
            changes.fixtures[key] = known.fixtures.get(key, Timing()).with_sample(seconds)
    for test, tries in (item for ledger in own for item in ledger.tries.items()):
        if test == VERIFY:  # each shard pays for it, so it counts with the job's overhead
            continue
        last, timing = tries[-1], known.tests.get(test, Timing())
        costly = tuple(k for k in last.fixtures if k in changes.fixtures or k in known.fixtures)
        if last.outcome in ("passed", "xfailed") and not last.reruns:
            changes.tests[test] = timing.with_sample(last.seconds, costly)
        elif outside_cause(last.reason, last.detail):
            continue  # its time is that of the outage
        elif not timing.samples and (
            last.outcome == "failed" or (last.outcome == "skipped" and timing.hint is None)
        ):
            changes.tests[test] = Timing(hint=last.seconds, fixtures=costly)
        if last.outcome == "passed" and known.out_of_memory.get(test):
            changes.out_of_memory[test] = 0
        elif last.outcome in FAILURES and _ran_out_of_memory(last):
            changes.out_of_memory[test] = known.out_of_memory.get(test, 0) + 1
    for test, peak in (item for ledger in own for item in ledger.peaks.items()):
        if changes.tests.get(test, Timing()).samples:  # it passed, so it reached its true peak
            before = known.peaks[test].samples_mib if test in known.peaks else ()
            changes.peaks[test] = Peak((*before, peak.mib)[-SAMPLES_KEPT:], peak.total_mib)
    if overheads := [one for one in map(_overhead, own) if one is not None]:
        key = job_key(stage.name)
        changes.startups[key] = known.startups.get(key, Timing()).with_sample(min(overheads))
    for at, step in enumerate(stage.steps):
        sharing = [ledgers[shard.name] for shard in stage.shards if at in shard.steps]
        found = [one.collections[step.name] for one in sharing if step.name in one.collections]
        if isinstance(step, PytestStep) and found:
            key = startup_key(stage.name, step.name)
            if started := [one.seconds for one in found if one.seconds]:  # and was not reused
                changes.startups[key] = known.startups.get(key, Timing()).with_sample(min(started))
            tests = [test for collected in found for test in collected.tests]
            if len(tests) == found[0].total:
                members = members_by_key(step.suite, tests)
                changes.members.update(
                    (key, tests)
                    for key, tests in members.items()
                    if known.members.get(key) != tests
                )
    return changes


def _overhead(ledger: Ledger) -> float | None:
    """The time of a job's copy, container, setup and processes, if nothing else can hide in it."""
    began, ended = ledger.began, ledger.ended
    collecting = [collected.seconds for collected in ledger.collections.values()]
    is_plain = ledger.sessions == len(collecting) and not (ledger.failing or ledger.remarks)
    if not (began and ended and collecting and all(collecting) and is_plain):
        return None
    testing = sum(one.seconds for t, tries in ledger.tries.items() if t != VERIFY for one in tries)
    rest = ended.at - began.at - sum(collecting) - testing - sum(f.seconds for f in ledger.fixtures)
    return round(rest, 3) if 0 < rest < math.inf else None


def _ran_out_of_memory(failure: Finished) -> bool:
    """Looks at messages alone, since a traceback also quotes source code."""
    messages = (line for line in failure.detail.split("\n") if line.startswith("E "))
    return any(map(_OUT_OF_MEMORY.search, (failure.reason, *messages)))


def flakes(stage: StagePlan, ledgers: Ledgers, lifted: Iterable[str], known: History) -> History:
    """A pass in a fresh process proves no flake: the tests before it may have broken it."""
    tests = set(lifted)
    for ledger in (ledgers[shard.name] for shard in stage.shards):
        leading = {sequence[0] for sequence in ledger.sequences if sequence}
        following = {test for sequence in ledger.sequences for test in sequence[1:]}
        for test, tries in ledger.tries.items():
            was_retried = tries[0].outcome in FAILURES and test in leading and test not in following
            if tries[-1].outcome == "passed" and (tries[-1].reruns or was_retried):
                tests.add(test)
    return History(flakes={test: (*known.flakes.get(test, ())[-1:], time.time()) for test in tests})
