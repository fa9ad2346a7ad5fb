"""Takes over the passes of earlier runs whose inputs were equal."""

import dataclasses
import time
from collections.abc import Iterator

from msgspec import Struct

from testyard.engine.inputs import Inputs, digest_of
from testyard.engine.state import RunState
from testyard.engine.supplies import Supplier
from testyard.engine.verdict import by_stage
from testyard.model.bisection import PURPOSE as BISECT
from testyard.model.plan import Shard, StagePlan
from testyard.model.results import Outcome, Report, Result, Severity
from testyard.store import reuse as stored
from testyard.store.database import Database
from testyard.store.reuse import Record
from testyard.worker import events as ev
from testyard.worker import ids
from testyard.worker.job import FORMAT, Step, Suite
from testyard.worker.site.container import find_runtime, image_id
from testyard.worker.site.image import archive_name

_NO_NEWS = (Outcome.NOT_RUN, Outcome.WAIVED, Outcome.UNFIT)


class Offer(Struct, frozen=True):
    passed: dict[str, int] = {}
    failed: tuple[str, ...] = ()
    streams: dict[str, list[ev.Event]] = {}  # for the shards that need not be launched at all


class Reuser:
    def __init__(self, database: Database, state: RunState, supplier: Supplier) -> None:
        self._database = database
        self._state = state
        self._run = state.run
        self._supplier = supplier
        self._inputs = Inputs(state.run, supplier)
        self._offers: dict[str, Offer] = {}
        self.news: list[str] = []

    def offer(self, stage: StagePlan) -> Offer:
        """To be asked once the stage's needs are met. Notes its inputs for later runs, too."""
        if stage.name not in self._offers:
            self._offers[stage.name] = self._make_offer(stage)
        return self._offers[stage.name]

    def _make_offer(self, stage: StagePlan) -> Offer:
        run, flags = self._run, self._run.plan.request.selection
        digest = self._inputs.digest(stage)
        with self._database.write() as connection:
            is_steady = stored.note_inputs(connection, run.id, stage.name, digest)
            if flags.disable_reuse_test or not (flags.reuse_test or flags.reuse_from):
                return Offer()
            is_needed = any(stage.name in other.needs for other in run.plan.stages)
            if run.provenance.purpose == BISECT and not is_needed:  # it is there to be measured
                return Offer()
            if not (digest and is_steady):
                self.news.append(f"{stage.name} reuses nothing, since one of its inputs is unknown")
                return Offer()
            records = stored.records(connection, run, digest, flags.reuse_from)
            # What such a stage left in the working tree is from its last run, whichever that was.
            leaves_files = is_needed and not run.snapshot and not stage.stage.dockerfile
            if leaves_files and stored.previous_inputs(connection, run, stage.name) != digest:
                records = []
        return self._offer_from(stage, records) if records else Offer()

    def _offer_from(self, stage: StagePlan, records: list[Record]) -> Offer:
        passed: dict[str, int] = {}
        failed: dict[str, bool] = {}
        collections: dict[str, dict[str, str | None]] = {}
        for record in reversed(records):  # the latest word on a test counts
            passed |= record.passed
            passed = {test: passed[test] for test in passed.keys() - set(record.not_passed)}
            collections |= record.collections
            failed |= dict.fromkeys(record.passed, False) | record.not_passed
        latest = records[0]
        streams = {}
        for shard in stage.shards:
            events = [
                e
                for at in shard.steps
                for e in _replay(stage.steps[at], shard, passed, collections)
            ]
            if None not in events:
                streams[shard.name] = [
                    ev.Began(FORMAT, "", time.time()),
                    *filter(None, events),
                    *latest.artifacts.get(shard.name, ()),
                    *([ev.Image(latest.image)] if latest.image else []),
                    ev.Ended(time.time()),
                ]
        if stage.stage.artifacts or stage.stage.dockerfile:  # half of what it makes is no use
            is_whole = (
                len(streams) == len(stage.shards) and streams.keys() == latest.artifacts.keys()
            )
            if not is_whole or not self._products_exist(stage, latest):
                return Offer()
        return Offer(passed, tuple(test for test in failed if failed[test] and passed), streams)

    def _products_exist(self, stage: StagePlan, record: Record) -> bool:
        artifacts = (artifact for found in record.artifacts.values() for artifact in found)
        if not all(self._supplier.artifacts.has(artifact.digest) for artifact in artifacts):
            return False
        if not stage.stage.dockerfile or not record.image:
            return not stage.stage.dockerfile
        if store := self._supplier.image_store(stage):
            kinds = {False, *(one.pool.runtime == "pyxis" for one in self._run.plan.stages)}
            return all((store / archive_name(record.image, kind)).exists() for kind in kinds)
        return bool(image_id(find_runtime(stage.pool.runtime), record.image))

    def records(self, report: Report) -> dict[str, Record]:
        """What each stage of this run leaves for later ones."""
        plan = self._run.plan
        reports = by_stage(plan, report)
        return {one.name: self._record(one, reports[one.name].results) for one in plan.stages}

    def _record(self, stage: StagePlan, results: list[Result]) -> Record:
        shards = self._state.by_stage[stage.name]
        ledgers = [shard.ledger for shard in shards]
        # A fault outside any test would vanish if the tests around it were not run again.
        is_sound = all(r.severity is Severity.NOTE for one in ledgers for r in one.remarks) and all(
            len({digest for one in ledgers for digest in one.digests.get(step.name, ())}) < 2
            for step in stage.steps
        )
        is_sound = is_sound and not any(one.has_unknown_input for one in ledgers)
        benchmarks = stage.benchmarks  # whose baselines move, and whose machines vary
        passed = {
            one.id: self._run.id if one.outcome is Outcome.PASSED else ev.run_of(one.reason)
            for one in results
            if is_sound and one.outcome in (Outcome.PASSED, Outcome.REUSED)
            if one.id not in benchmarks
        }
        collections = {}
        owned = {t for one in ledgers for found in one.collections.values() for t in found.tests}
        waivers = {one.id: one.reason for one in results if one.outcome is Outcome.WAIVED}
        # With a file that could not be collected, only collecting again gives the same results.
        is_clean = is_sound and all(test in owned for one in ledgers for test in one.tries)
        for step in stage.steps if is_clean else ():
            found = [one.collections[step.name] for one in ledgers if step.name in one.collections]
            tests = [test for collected in found for test in collected.tests]
            is_complete = found and len(tests) == found[0].total
            if step.suite and is_complete and not any(one.missing for one in found):
                collections[_suite_key(step.suite)] = {t: waivers.get(t) for t in tests}
        return Record(
            passed=passed,
            not_passed={
                one.id: one.outcome.is_failure
                for one in results
                if one.id not in passed and one.outcome not in _NO_NEWS
            },
            collections=collections,
            artifacts={
                s.shard.name: tuple(s.ledger.artifacts.values()) for s in shards if s.ledger.ended
            },
            image=ledgers[0].image if ledgers else None,
        )


def _suite_key(suite: Suite) -> str:
    return digest_of(dataclasses.replace(suite, owners={}))


def _replay(
    step: Step,
    shard: Shard,
    passed: dict[str, int],
    collections: dict[str, dict[str, str | None]],
) -> Iterator[ev.Event | None]:
    """The events that a shard would report, with None for each thing that it must really do."""
    own: dict[str, str | None] = {step.name: None}
    if step.suite:
        if not (tests := collections.get(_suite_key(step.suite))):
            yield None
            return
        owners = ids.assign(tests, step.suite.owners)
        own = {test: waiver for test, waiver in tests.items() if owners[test] == shard.index}
        yield ev.Collected(step.name, ids.digest_of(tests), len(tests), 0, list(own))
    for test, waiver in own.items():
        if waiver is not None:
            yield ev.Finished(test, "waived", reason=waiver)
        elif step.suite and (reason := step.suite.unfit_reason(test)):
            yield ev.Finished(test, "unfit", reason=reason)
        else:
            yield ev.reused(test, passed[test]) if test in passed else None
