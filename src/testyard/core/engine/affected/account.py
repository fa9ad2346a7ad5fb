"""Holds the choice of each unit against its results: what became of it, and what reuse would miss.

A stage's choices are stored when they are first made, so that a resumed run is judged by what was
known before its tests ran. The transaction that ends the run settles them.
"""

import time
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.engine.standing import is_known_flaky
from testyard.core.engine.verdict import by_stage
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import (
    PASSES,
    Miss,
    Outcome,
    Report,
    Result,
    UnitChoice,
    UnitResult,
    outside_cause,
)
from testyard.core.model.run import Run
from testyard.core.store.accounts import add_misses, find_misses, load_units, save_units
from testyard.core.store.database import Database
from testyard.core.store.history import load_history
from testyard.worker.ids import file_of, is_within, reach_of, scopes_of, without_variant


def note_choices(database: Database, run: Run, stage: str, choices: Sequence[UnitChoice]) -> None:
    if units := [UnitResult(_encodable(one)) for one in choices]:
        with database.write() as connection:
            if not load_units(connection, run.id, stage=stage):
                save_units(connection, run.id, stage, units)


def _encodable(choice: UnitChoice) -> UnitChoice:
    """The name of a changed file need not be UTF-8."""
    reason, fix = (
        s.encode(errors="backslashreplace").decode() for s in (choice.reason, choice.fix)
    )
    return structs.replace(choice, reason=reason, fix=fix)


def settle_units(
    connection: Connection,
    run: Run,
    shard_events: EventsByShard,
    report: Report,
    audited: Container[str],
) -> Report:
    """Stores what became of the units, and the misses. Returns the report with both."""
    if not (noted := load_units(connection, run.id)):
        return report
    origin, request, reports = run.provenance, run.plan.request, by_stage(run.plan, report)
    # If a run that reuses has run such a unit, its job refused the pass, as any other's would.
    is_full = not (request.selection.reuses or request.picks_tests)
    audits = is_full and origin.trusted and not origin.change
    settled: list[UnitResult] = []
    for stage in sorted(run.plan.stages, key=lambda one: one.name):
        if not (choices := [one.choice for one in noted if one.choice.stage == stage.name]):
            continue
        own = [shard_events[shard.name] for shard in stage.shards]
        results = _StageResults(choices, own, reports[stage.name].results)
        units = list(map(results.settled, choices))
        save_units(connection, run.id, stage.name, units)
        settled += units
        if audits and stage.name in audited:
            add_misses(connection, list(_new_misses(connection, run, stage, choices, results)))
    return structs.replace(report, units=tuple(settled), misses=find_misses(connection, run=run.id))


def _new_misses(
    connection: Connection,
    run: Run,
    stage: StagePlan,
    choices: Sequence[UnitChoice],
    results: "_StageResults",
) -> Iterator[Miss]:
    spared = (one for one in choices if one.passed_in and not one.reason)
    if not (failures := [(one, *found) for one in spared for found in results.failures(one)]):
        return
    repository = run.provenance.repository
    flakes = load_history(connection, repository, stage.hardware, ["flakes"]).flakes
    # A run that was cancelled and resumed ends twice.
    told = {(m.file, m.test) for m in find_misses(connection, run=run.id, stage=stage.name)}
    for choice, file, failure in failures:
        is_flaky = is_known_flaky(flakes.get(failure.id, ()))
        if is_flaky or outside_cause(failure.reason, failure.detail) or (file, failure.id) in told:
            continue
        told.add((file, failure.id))
        yield Miss(
            repository=repository,
            stage=stage.name,
            file=file,
            test=failure.id,
            run=run.id,
            passed_in=choice.passed_in,
            found=time.time(),
        )


def _file_of(test: str) -> str:
    return file_of(without_variant(test))


class _StageResults:
    """Tells which results are a unit's. Several units may run one file, under other options."""

    def __init__(
        self, choices: Sequence[UnitChoice], own: Sequence[ShardEvents], results: list[Result]
    ) -> None:
        collections = [one for events in own for one in events.collections.values()]
        self._collected = {one.step: one.seconds for one in collections}  # 0 if it was not started
        self._bad_endings = {
            t: one.message for events in own for t, one in events.bad_endings.items()
        }
        self._of_folders: list[Result] = []
        self._by_step: dict[str, list[Result]] = defaultdict(list, {"": results})
        step_of = {test: one.step for one in collections for test in one.tests}
        holders: dict[str, list[str]] = defaultdict(list)
        for choice in (one for one in choices if one.step):
            for file in choice.files or ("",):
                holders[file].append(choice.step)
        folders = {scope for file in holders for scope in scopes_of(file)[1:]}
        for one in (one for one in results if holders and one.shard):
            if one.id in step_of:
                self._by_step[step_of[one.id]].append(one)
            elif reach_of(one.id) in folders:
                self._of_folders.append(one)
            else:
                for step in holders.get(_file_of(one.id), holders[""]):
                    self._by_step[step].append(one)

    def settled(self, choice: UnitChoice) -> UnitResult:
        results = self._by_step[choice.step]
        is_rest = choice.step and not choice.files
        found = tuple(sorted({_file_of(one.id) for one in results})) if is_rest else ()
        reused = [one.reused_from for one in results if one.outcome is Outcome.REUSED]
        has_run = any(one.outcome in PASSES or one.outcome.is_failure for one in results)
        if has_run or (self._collected.get(choice.step) and not reused) or self._stoppers(choice):
            return UnitResult(choice, "ran", found=found)
        if reused or choice.step in self._collected:
            return UnitResult(choice, "reused", max(reused, default=choice.passed_in), found)
        has_run = any(one.attempts for one in results)
        return UnitResult(choice, "ran" if has_run else "not_run", found=found)

    def failures(self, choice: UnitChoice) -> Iterator[tuple[str, Result]]:
        """Each with the file that is to run for it from now on."""
        results = self._by_step[choice.step]
        told_inside = {one.script for one in results if one.outcome.is_failure}
        for one in results:
            if one.outcome.is_failure and one.id not in told_inside:
                yield _file_of(one.id), one
            elif one.id in self._bad_endings:  # Its process crashed or hung as it exited.
                yield _file_of(one.id), structs.replace(one, reason=self._bad_endings[one.id])
        yield from self._stoppers(choice)

    def _stoppers(self, choice: UnitChoice) -> list[tuple[str, Result]]:
        """A folder or its conftest has one result, however many units it has stopped."""
        if not self._of_folders or any(one.attempts for one in self._by_step[choice.step]):
            return []
        if any(one.outcome is Outcome.REUSED for one in self._by_step[choice.step]):
            return []
        failed = (one for one in self._of_folders if one.outcome.is_failure)
        return [(f, one) for one in failed for f in choice.files if is_within(f, reach_of(one.id))]
