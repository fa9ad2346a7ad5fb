"""Makes up the events that a shard would report of its reused tests. `offers` calls it."""

import dataclasses
import time
from collections.abc import Iterator, Mapping

from testyard.core.engine.reuse.inputs import (
    digest_of,
)
from testyard.core.engine.reuse.record import WITHOUT_PASS, ReuseRecord
from testyard.core.model.plan import Shard, StagePlan
from testyard.core.model.results import Result
from testyard.worker import events as ev
from testyard.worker import ids
from testyard.worker.job import FORMAT, Step, Suite, SuiteStep, inner_of


def idle_stream() -> list[ev.Event]:
    """The events of a shard that takes nothing from its stage's queue."""
    return [ev.Began(FORMAT, "", time.time()), ev.Ended(time.time())]


def replay(
    step: Step, shard: Shard, passed: dict[str, int], known: ReuseRecord
) -> Iterator[ev.Event | None]:
    """The events that a shard would report, with None for each thing that it must really do."""
    own: dict[str, str | None] = {step.name: None}
    if isinstance(step, SuiteStep):
        if not (tests := known.collections.get(suite_key(step.suite))):
            yield None
            return
        together = known.groups.get(suite_key(step.suite), [])
        owners = ids.assign(tests, step.suite.owners, together)
        own = {test: waiver for test, waiver in tests.items() if owners[test] == shard.index}
        yield ev.Collected(
            step.name, ids.digest_of(tests), len(tests), 0, list(own), groups=together
        )
    else:
        yield ev.Took(step.name, [step.name])
        if inner := inner_of(step):
            yield from known.inner.get(script_key(step.name, inner), ())
    for test, waiver in own.items():
        if waiver is not None:
            yield ev.Finished(test, "waived", reason=waiver)
        elif isinstance(step, SuiteStep) and (reason := step.suite.unfit_reason(test)):
            yield ev.Finished(test, "unfit", reason=reason)
        else:
            yield ev.reused(test, passed[test]) if test in passed else None


def suite_key(suite: Suite) -> str:
    return digest_of(dataclasses.replace(suite, owners={}))


def script_key(script: str, suite: Suite) -> str:
    """With other waivers a script runs other tests."""
    return digest_of((script, suite.marks))


def inner_results(
    stage: StagePlan, results: list[Result], passed: Mapping[str, int]
) -> dict[str, tuple[ev.Finished, ...]]:
    """By each script that can be reused: what its tests are then reported as."""
    found: dict[str, list[ev.Finished]] = {one: [] for one in stage.inner_suites if one in passed}
    for one in (one for one in results if one.script in found):
        if one.id in passed:
            found[one.script].append(ev.reused(one.id, passed[one.id]))
        elif one.outcome in WITHOUT_PASS:
            told = ev.Finished(one.id, WITHOUT_PASS[one.outcome], reason=one.reason)
            found[one.script].append(dataclasses.replace(told, caveat=one.caveat))
        else:
            del found[one.script]
    return {
        script: tuple(dataclasses.replace(one, script=script) for one in inside)
        for script, inside in found.items()
    }
