"""Takes over the passes of earlier runs whose inputs were equal.

The reconciler asks `Reuser` for an offer before it launches a stage. A shard with nothing left to
run gets made-up events in place of a job. `inputs` says what is equal, and a standing failure or a
lost test is never reused. The end of a run stores a record for later ones.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec import Struct, structs
from sqlalchemy import select

from testyard.core.engine.affected.account import note_choices
from testyard.core.engine.affected.decision import Decider, Decision
from testyard.core.engine.affected.made_from import MadeFrom
from testyard.core.engine.affected.misses import missed_files
from testyard.core.engine.affected.products import Products
from testyard.core.engine.affected.recording import Recorder, UnitsToSave
from testyard.core.engine.affected.records import Summary, note_units
from testyard.core.engine.affected.trees import Files, tree_of
from testyard.core.engine.inputs import (
    Inputs,
    Unseen,
    digest_of,
    has_real_gpus,
    has_steady_inputs,
    note_inputs,
    previous_inputs,
)
from testyard.core.engine.jobs import Supplier
from testyard.core.engine.lost import lost_tests
from testyard.core.engine.outside import Outside, OutsideInputs, for_job, rivals, unrecorded
from testyard.core.engine.replay import idle_stream, inner_results, replay, script_key, suite_key
from testyard.core.engine.reuse_record import ReuseRecord
from testyard.core.engine.reuse_store import load_records, unpack
from testyard.core.engine.signs import Signs
from testyard.core.engine.standing import StandingFailures, unfinished_reports
from testyard.core.engine.state import RunState, ShardState
from testyard.core.engine.verdict import by_stage
from testyard.core.engine.working_tree import TreeChanges
from testyard.core.executors import executor_of
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity
from testyard.core.model.run import Purpose
from testyard.core.store.database import Database
from testyard.core.store.schema import stage_inputs
from testyard.worker import events as ev
from testyard.worker import ids
from testyard.worker.image import archive_name
from testyard.worker.job import FORMAT, VERIFY, ReusedUnit, SuiteStep
from testyard.worker.launch import find_runtime, image_id

_NO_NEWS = (Outcome.NOT_RUN, Outcome.WAIVED, Outcome.UNFIT)


class Offer(Struct, frozen=True):
    """What a stage need not run again."""

    passed: dict[str, int] = {}
    failed: tuple[str, ...] = ()
    streams: dict[str, list[ev.Event]] = {}  # for the shards that need not be launched at all
    driver: str | None = None  # of those passes, where only a job can see today's
    inner: tuple[ev.Finished, ...] = ()  # the results inside the scripts that have passed
    packages: str | None = None  # the digest of their environment, which only a job can resolve
    # What only a job can check of those passes. With any, `streams` wait until one job has done so.
    outside: Outside = {}
    units: dict[str, ReusedUnit] = {}  # by step

    @property
    def tests(self) -> set[str]:
        events = (*self.inner, *(event for stream in self.streams.values() for event in stream))
        return {*self.passed, *(one.test for one in events if isinstance(one, ev.Finished))}


class Reuser:
    def __init__(
        self,
        database: Database,
        state: RunState,
        supplier: Supplier,
        standing: Mapping[str, StandingFailures],
    ) -> None:
        self._standing = standing
        self._database = database
        self._state = state
        self._run = state.run
        self._supplier = supplier
        self._inputs = Inputs(state.run, supplier)
        self._made_from = MadeFrom(database, state.run, supplier.artifacts)
        self._outside = OutsideInputs(state.run, supplier)
        self._loaded: dict[str, dict[str, str]] = {}  # by stage: what its reused work rests on
        self._facts: dict[str, Outside] = {}  # the same
        self._offers: dict[str, Offer] = {}
        self.graphs: dict[str, str] = {}  # by stage: the name of the compiled graphs that it gets
        self.remarks: list[Remark] = []
        self._decisions: dict[str, Decision] = {}  # by stage, whether or not the run reuses

    def offer(self, stage: StagePlan) -> Offer:
        """To be asked once the stage's needs are met. Notes its inputs for later runs, too."""
        if stage.name not in self._offers:
            self._offers[stage.name] = self._make_offer(stage)
        return self._offers[stage.name]

    def stream_for(self, shard: ShardState) -> list[ev.Event] | None:
        """The events of a shard that need not be launched."""
        offer = self.offer(shard.stage)
        if not Signs(self._state, shard).confirm(offer.driver, offer.outside):
            return None
        stream = offer.streams.get(shard.shard.name)
        if stream and _shares_work(shard.stage, offer):
            return idle_stream()  # The shards that have work take the reused tests too.
        return stream

    def awaited_sign(self, shard: ShardState) -> str:
        """What a shard with nothing to run waits for another job to show, if anything."""
        offer = self.offer(shard.stage)
        is_idle = shard.shard.name in offer.streams
        return Signs(self._state, shard).awaited(offer.driver, offer.outside) if is_idle else ""

    def replay_for(self, shard: ShardState) -> tuple[str, ...]:
        """What a job reports if it was launched only to check the offer, and finds it to hold."""
        offer, is_begun = self.offer(shard.stage), shard.events.tries or shard.events.taken
        if is_begun or not offer.outside or _shares_work(shard.stage, offer):
            return ()
        if shard.stage.queued and Signs(self._state, shard).changes:  # Another takes all the tests.
            return ()
        events = offer.streams.get(shard.shard.name, [])
        inside = (one for one in events if not isinstance(one, ev.Began | ev.Ended))
        return tuple(ev.encode(one).decode() for one in inside)

    def _make_offer(self, stage: StagePlan) -> Offer:
        run, flags = self._run, self._run.plan.request.selection
        try:
            digest: str | None = self._inputs.digest(stage, self._made_from.digest(stage))
            unseen = "its inputs changed while the run waited"
        except Unseen as error:
            digest, unseen = None, str(error)
        graphs = digest and self._graphs_of(stage, digest)  # before this run is the last one
        with self._database.write() as connection:
            is_steady = note_inputs(connection, run.id, stage.name, digest)
        if graphs and is_steady:
            self.graphs[stage.name] = graphs
        is_needed = run.plan.is_needed(stage)
        if run.provenance.purpose == Purpose.BISECTION and not is_needed:
            return Offer()  # a bisection's stage is there to be measured
        if not (flags.reuses or stage.config.asks_for_units):
            return Offer()
        with self._database.read() as connection:
            barred = lost_tests(connection, run, stage).union(self._standing.get(stage.name, ()))
        decision = self._decide(stage, barred)
        if not flags.reuses:
            return Offer()
        if not (digest and is_steady):
            return self._nothing(stage, unseen)
        with self._database.read() as connection:
            barred |= missed_files(connection, run.provenance.repository, stage.name)
            records = load_records(connection, run, digest, flags.reuse_from)
            # What such a stage left in the working tree is from its last run, whichever that was.
            leaves_files = is_needed and not run.snapshot and not stage.config.dockerfile
            if leaves_files and previous_inputs(connection, run, stage.name) != digest:
                records, decision = [], Decision()
        if not (records or decision.units):
            return Offer()
        try:
            for one in records[:1]:
                self._made_from.check(stage, one.tree, one.artifacts, one.image)
            reasons = [self._objection(stage, one) for one in records]
        except Unseen as error:
            return self._nothing(stage, str(error))
        of_units = [decision.shared] if decision.shared and decision.units else []
        latest = (*of_units, *records)[0]
        usable, facts = [], self._facts.setdefault(stage.name, {})
        for one, why in zip(records, reasons, strict=True):
            is_alike = not any(map(rivals(decision.outside | facts), one.outside or ()))
            is_fit = not why and is_alike and self._may_take(one, latest)
            usable.append(one if is_fit else one.without_passes())
            facts |= usable[-1].outside or {}
        offer = self._offer_from(stage, [*of_units, *usable], barred, decision)
        if offer.passed or offer.units or offer.streams:
            return structs.replace(offer, outside=for_job(decision.outside | facts))
        return self._nothing(stage, reasons[0]) if reasons and reasons[0] else offer

    def _objection(self, stage: StagePlan, record: ReuseRecord) -> str:
        """Why its passes no longer hold, if they do not."""
        if record.outside is None:
            return "an older testyard did not record what the tests used beyond the tree"
        changes = (self._outside.change(stage, *one) for one in record.outside.items())
        why = record.unseen or self._inputs.changed_file(record.loaded)
        return why or next(filter(None, changes), "")

    def _decide(self, stage: StagePlan, barred: set[str]) -> Decision:
        if not stage.config.asks_for_units:
            return Decision()
        own = (one for _, report in self._unfinished for one in report.tests)
        failed = {one.id for one in own if one.stage == stage.name and one.outcome.is_failure}
        tools = self._supplier, self._inputs, self._outside
        decision = Decider(self._database, self._run, *tools, self._tree).decide(
            stage, barred | failed
        )
        if decision.inputs:
            with self._database.write() as connection:
                note_units(connection, self._run.id, stage.name, decision.inputs)
        self._decisions[stage.name] = decision
        note_choices(self._database, self._run, stage.name, decision.choices)
        return decision

    def audited(self, records: Mapping[str, ReuseRecord]) -> set[str]:
        """The stages whose jobs would have taken the passes on offer. `records` are this run's."""
        refused = set()
        for name, decision in self._decisions.items():
            now, then = records[name], decision.shared or records[name]
            has_other_setup = any(map(rivals(decision.outside), now.outside or ()))
            if has_other_setup or (now.driver, now.packages) != (then.driver, then.packages):
                refused.add(name)
        return records.keys() - refused

    @cached_property
    def _tree(self) -> Files | None:
        return tree_of(self._database, self._run)

    def _graphs_of(self, stage: StagePlan, digest: str) -> str:
        """Only the last run with these inputs hands its graphs on, since it could add to them.

        It may have traced a file that was edited meanwhile, or a library that is rebuilt by now.
        """
        query = select(stage_inputs).where(stage_inputs.c.digest == digest)
        with self._database.read() as connection:
            last = connection.execute(query.order_by(stage_inputs.c.run.desc()).limit(1)).first()
        if last is None:
            return digest
        record = unpack(last.record) if last.record and last.run < self._run.id else ReuseRecord()
        with contextlib.suppress(Unseen):
            if record.graphs and not self._inputs.changed_file(record.loaded):
                self._loaded[stage.name] = record.loaded
                return record.graphs
        return digest_of((digest, self._run.id, self._run.created))

    def _nothing(self, stage: StagePlan, why: str) -> Offer:
        self.remarks.append(Remark(Severity.NOTE, f"nothing is reused, since {why}", stage.name))
        return Offer()

    def _may_take(self, record: ReuseRecord, latest: ReuseRecord) -> bool:
        has_company = record.targets in ((), self._run.plan.request.targets)
        return has_company and (record.driver, record.packages) == (latest.driver, latest.packages)

    def _offer_from(
        self, stage: StagePlan, records: list[ReuseRecord], barred: set[str], decision: Decision
    ) -> Offer:
        failed: dict[str, bool] = {}
        known = ReuseRecord()
        for record in reversed(records):  # the latest word on a test counts
            known.collections.update(record.collections)
            known.groups.update(record.groups)
            known.inner.update(record.inner)
            known.loaded.update(record.loaded)
            failed |= dict.fromkeys(record.passed, False) | record.not_passed
        self._loaded.setdefault(stage.name, {}).update(known.loaded)
        for state, report in self._unfinished:
            if _has_fault(r for s in state.by_stage.get(stage.name, ()) for r in s.events.remarks):
                return self._nothing(stage, f"run {report.run} had a fault outside its tests")
            found = (one for one in report.tests if one.stage == stage.name)
            failures = {one.id: True for one in found if one.outcome.is_failure}
            failed |= failures
            barred.update(failures)
        scripts = {name: script_key(name, suite) for name, suite in stage.inner_suites.items()}
        barred.update([ids.script_of(test, scripts) or test for test in barred])
        barred.update(name for name, key in scripts.items() if key not in known.inner)
        passed = _latest_passes(records, barred)
        latest = records[0]
        streams = {}
        for shard in stage.shards:
            steps = (stage.steps[at] for at in shard.steps)
            events: list[ev.Event | None] = []
            for step in steps:
                unit = decision.units.get(step.name)
                events += unit.events() if unit else replay(step, shard, passed, known)
                if events and events[-1] is None:
                    break
            if stage.config.verify:
                events.append(ev.reused(VERIFY, passed[VERIFY]) if VERIFY in passed else None)
            if None not in events and not stage.config.packages:  # which only a job resolves
                streams[shard.name] = [
                    ev.Began(FORMAT, "", time.time()),
                    *filter(None, events),
                    *next((one.coverings for one in records if one.coverings), ()),
                    *next((one.junits for one in records if one.junits), ()),
                    *latest.artifacts.get(shard.name, ()),
                    *([ev.Image(latest.image)] if latest.image else []),
                    ev.Ended(time.time()),
                ]
        is_remote = has_real_gpus(stage) and not executor_of(stage.pool).is_local
        driver = latest.driver or "" if is_remote else None
        if stage.config.artifacts or stage.config.dockerfile:  # half of what it makes is no use
            is_whole = {s.name for s in stage.shards} == streams.keys() == latest.artifacts.keys()
            is_usable = is_whole and self._products_exist(stage, latest)
            return Offer(streams=streams, driver=driver) if is_usable else Offer()
        if stage.config.verify:  # a shard that runs at all must give it the output of every test
            return Offer(streams=streams, driver=driver)
        failed_before = tuple(test for test in failed if failed[test] and passed)
        inner = (one for name in scripts if name in passed for one in known.inner[scripts[name]])
        offer = Offer(passed, failed_before, streams, driver, tuple(inner), latest.packages)
        return structs.replace(offer, units=decision.units)

    @cached_property
    def _unfinished(self) -> list[tuple[RunState, Report]]:
        return unfinished_reports(self._database, self._run)

    def _products_exist(self, stage: StagePlan, record: ReuseRecord) -> bool:
        artifacts = (artifact for found in record.artifacts.values() for artifact in found)
        if not all(self._supplier.artifacts.has(artifact.digest) for artifact in artifacts):
            return False
        if not stage.config.dockerfile or not record.image:
            return not stage.config.dockerfile
        if store := self._supplier.image_store(stage):
            kinds = {False, *(one.pool.runtime == "pyxis" for one in self._run.plan.stages)}
            return all((store / archive_name(record.image, kind)).exists() for kind in kinds)
        return bool(image_id(find_runtime(stage.pool.runtime), record.image))

    def records(
        self, report: Report, tree: TreeChanges, unproved: set[str]
    ) -> dict[str, ReuseRecord]:
        """What each stage of this run leaves for later ones. See `RunOutputs` for `unproved`."""
        records, reports = {}, by_stage(self._run.plan, report)
        for stage in self._run.plan.stages:
            name = stage.name
            record = self._record(stage, reports[name].results)
            shard_events = [shard.events for shard in self._state.by_stage[name]]
            try:
                if name in unproved:
                    record.not_passed[ids.EVERYTHING] = False
                    raise Unseen(f"run {self._run.id} has not shown its coverage to be enough")
                if tree.was_written:
                    raise Unseen(f"the working tree was written during run {self._run.id}")
                loaded = self._inputs.loaded(stage, shard_events, tree.files)
                loaded = self._loaded.get(name, {}) | loaded
                is_reused = any(one.outcome is Outcome.REUSED for one in reports[name].results)
                taken = self._facts.get(name, {}) if is_reused else {}
                outside = self._outside.of_stage(stage, tree, taken)
                records[name] = structs.replace(record, loaded=loaded, outside=outside)
            except Unseen as error:
                records[name] = structs.replace(record.without_passes(), unseen=str(error))
        return records

    def unit_records(
        self, report: Report, records: Mapping[str, ReuseRecord]
    ) -> dict[str, UnitsToSave]:
        """By stage. `records` are those that this run leaves for equal inputs."""
        run, found, reports = self._run, {}, by_stage(self._run.plan, report)
        for stage in (one for one in run.plan.stages if one.config.has_units):
            name, tree = stage.name, self._tree
            with self._database.read() as connection:
                is_steady = has_steady_inputs(connection, run.id, name)
            results = reports[name].results
            recorder = Recorder(run, stage, self._state.shard_events, results, records[name])
            record = None
            with contextlib.suppress(Unseen):
                if tree and is_steady:
                    products = Products(run, self._supplier, stage)
                    record = recorder.record(tree, products, self._outside)
            passed = {key for unit in record.units for key in unit.keys} if record else set()
            summary = Summary(passed, recorder.not_passed())
            found[name] = UnitsToSave(summary, record if passed else None)
        return found

    def _record(self, stage: StagePlan, results: list[Result]) -> ReuseRecord:
        shards = self._state.by_stage[stage.name]
        shard_events = [shard.events for shard in shards]
        # Only its unit's record lends a pass again, and only its offer tells what it rests on.
        offered = () if stage.config.has_units else self._offers.get(stage.name, Offer()).tests
        results = [one for one in results if one.outcome is not Outcome.REUSED or one.id in offered]
        # A fault outside any test would vanish if the tests around it were not run again.
        is_sound = not _has_fault(r for one in shard_events for r in one.remarks) and all(
            len({digest for one in shard_events for digest in one.digests.get(step.name, ())}) < 2
            for step in stage.steps
        )
        benchmarks = stage.benchmarks  # whose baselines move, and whose machines vary
        passed = {
            one.id: self._run.id if one.outcome is Outcome.PASSED else one.reused_from
            for one in results
            if is_sound and one.outcome in (Outcome.PASSED, Outcome.REUSED)
            if one.id not in benchmarks
        }
        for test in (test for shard in shards for test in unrecorded(shard)):
            if passed.get(test) == self._run.id:
                del passed[test]
        scripts, inner = stage.inner_suites, inner_results(stage, results, passed)
        for script in scripts.keys() - inner.keys():
            passed.pop(script, None)
        is_whole = stage.whole and not self._run.plan.request.picks_tests
        if stage.config.verify and not (is_whole and VERIFY in passed):
            passed = {}  # no pass counts until all the output has been judged
        if self._run.plan.request.last_failed or any(e.asides.was_debugged for e in shard_events):
            passed = {}  # they lacked their company, or the user may have changed their values
        resolved = {digest for one in shard_events for digest in one.resolved}
        if stage.config.packages and len(resolved) != 1:
            passed = {}  # a release came out between two of its jobs
        collections, groups = {}, {}
        collected = [one.collections for one in shard_events]
        owned = {VERIFY}.union(*(one.tests for by_step in collected for one in by_step.values()))
        waivers = {one.id: one.reason for one in results if one.outcome is Outcome.WAIVED}
        # With a file that could not be collected, only collecting again gives the same results.
        is_clean = is_sound and all(test in owned for one in shard_events for test in one.tries)
        for step in stage.steps if is_clean else ():
            found = [by_step[step.name] for by_step in collected if step.name in by_step]
            tests = [test for one in found for test in one.tests]
            is_complete = found and len(tests) == found[0].total
            if isinstance(step, SuiteStep) and is_complete and not any(c.missing for c in found):
                collections[suite_key(step.suite)] = {t: waivers.get(t) for t in tests}
                groups[suite_key(step.suite)] = found[0].groups
        is_remote = not executor_of(stage.pool).is_local  # or else the driver is among the inputs
        drivers = {one.driver for one in shard_events if one.driver and is_remote}
        not_passed = {
            one.id: one.outcome.is_failure
            for one in results
            if one.id not in passed and one.outcome not in _NO_NEWS
        }
        coverings = {(c.subject, c.threshold) for one in shard_events for _, c in one.coverings}
        junits = {asked.path: asked for one in shard_events for asked in one.junits.values()}
        return ReuseRecord(
            graphs=self.graphs.get(stage.name, ""),
            coverings=tuple(ev.Covering(subject, "", least) for subject, least in coverings),
            junits=tuple(dataclasses.replace(asked, records="") for asked in junits.values()),
            passed=passed,
            not_passed=not_passed if is_sound else {**not_passed, ids.EVERYTHING: False},
            collections=collections,
            inner={script_key(k, suite): inner[k] for k, suite in scripts.items() if k in inner},
            artifacts={
                s.shard.name: tuple(s.events.artifacts.values()) for s in shards if s.events.ended
            },
            image=shard_events[0].image if shard_events else None,
            tree=self._run.provenance.tree if stage.config.made_from else None,
            groups=groups,
            targets=() if self._run.plan.is_needed(stage) else self._run.plan.request.targets,
            driver=min(drivers, default=self._offers.get(stage.name, Offer()).driver),
            packages=min(resolved, default=None),
        )


def _latest_passes(records: list[ReuseRecord], barred: set[str]) -> dict[str, int]:
    """A file that has failed or skipped as a whole speaks for each of its tests."""
    passed: dict[str, int] = {}
    scopes = set(map(ids.reach_of, barred))
    for record in records:
        scopes.update(map(ids.reach_of, record.not_passed))
        for test in record.passed.keys() - passed.keys():
            if not (scopes and ids.narrowest_of(test, scopes)):
                passed[test] = record.passed[test]
    return passed


def _shares_work(stage: StagePlan, offer: Offer) -> bool:
    return stage.queued and len(offer.streams) < len(stage.shards)


def _has_fault(remarks: Iterable[Remark]) -> bool:
    return any(remark.severity is not Severity.NOTE for remark in remarks)
