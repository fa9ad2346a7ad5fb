"""Decides which units of a stage must run, from the records of earlier runs.

`Reuser` asks before it launches a stage. A unit is reused only as a whole, and only if a record of
each of its files still holds. Whatever is unknown runs.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from testyard.core.engine.affected import records
from testyard.core.engine.affected.changes import Cause, Changes, StageFiles
from testyard.core.engine.affected.products import Products
from testyard.core.engine.affected.records import StageRecord, UnitRecord, Use, bits_of, numbers_of
from testyard.core.engine.affected.sources import Sources, object_id
from testyard.core.engine.affected.trees import Files, load_tree
from testyard.core.engine.jobs import Supplier
from testyard.core.engine.lost import lost_tests
from testyard.core.engine.reuse.inputs import Inputs, Unseen
from testyard.core.engine.reuse.outside import Outside, OutsideInputs, for_job, rivals
from testyard.core.engine.reuse.record import ReuseRecord
from testyard.core.engine.standing import load_standing
from testyard.core.engine.state import RunState
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import UnitChoice
from testyard.core.model.run import Run
from testyard.core.store.accounts import missed_files
from testyard.core.store.database import Database
from testyard.worker import events as ev
from testyard.worker.ids import EVERYTHING, file_of, is_within, reach_of, scopes_of
from testyard.worker.job import ReusedUnit, Suite, unit_of

_RECORDS_TRIED = 3  # for each unit
_NO_RECORD = Cause("it is new, or its entries or waivers have changed")
_NO_RECORDS = Cause("no earlier run has a record with these keys, packages and hardware")


@dataclass
class Decision:
    choices: list[UnitChoice] = field(default_factory=list)
    units: dict[str, ReusedUnit] = field(default_factory=dict)  # by step
    shared: ReuseRecord | None = None  # what holds for all of those, such as their driver
    outside: Outside = field(default_factory=dict)  # what only a job can check of them
    inputs: str = ""  # the digest of all that goes into the stage beside its files


@dataclass
class _Unit:
    """A unit of the plan, while the records are read."""

    step: str
    suite: Suite
    keys: list[str]
    found: dict[str, tuple[int, UnitRecord]] = field(default_factory=dict)  # by key, with the run
    cause: Cause | None = None  # by the latest record that did not hold
    seconds: dict[str, float] = field(default_factory=dict)
    is_barred: bool = False

    @property
    def is_reusable(self) -> bool:
        return not self.is_barred and len(self.found) == len(self.keys)

    def bar(self, reason: str, fix: str = "") -> None:
        self.cause, self.is_barred = self.cause or Cause(reason, fix), True


class Decider:
    """`tree` holds the run's files. For a forecast, no stage of the run has run."""

    def __init__(
        self,
        database: Database,
        run: Run,
        supplier: Supplier,
        inputs: Inputs,
        outside: OutsideInputs,
        tree: Files | None,
    ) -> None:
        self._database, self._run, self._supplier = database, run, supplier
        self._inputs, self._outside, self._tree = inputs, outside, tree

    def decide(self, stage: StagePlan, barred: Collection[str]) -> Decision:
        """`barred` holds the tests that have failed or been lost."""
        if not stage.config.has_units:
            why = "only a stage of pytest tests, without verify and artifacts, has units"
            return Decision([UnitChoice(stage=stage.name, step="", reason=why)])
        suites = {step.name: suite for step in stage.steps if (suite := unit_of(step))}
        units = [_Unit(name, suite, records.keys_of(suite)) for name, suite in suites.items()]
        with self._database.read() as connection:
            missed = missed_files(connection, self._run.provenance.repository)
        for unit in _holding(units, missed):
            unit.bar("reuse has missed a failure in it", "Clear that with: testyard misses --clear")
        for unit in _holding(units, barred):
            unit.bar("a test in it has failed or is lost")
        decision = Decision()
        try:
            decision.inputs = self._inputs.digest(stage, without_files=True)
            fallback = self._read_records(stage, units, decision)
        except Unseen as error:
            for unit in units:
                unit.bar(str(error))
            fallback = _NO_RECORDS
        for unit in units:
            cause = Cause("") if unit.is_reusable else unit.cause or fallback
            if unit.is_reusable:
                decision.units[unit.step] = _reused(unit)
            decision.choices.append(
                UnitChoice(
                    stage=stage.name,
                    step=unit.step,
                    files=unit.suite.only,
                    reason=cause.reason,
                    fix=cause.fix,
                    seconds=sum(unit.seconds.values()),
                    passed_in=max(run for run, _ in unit.found.values()) if unit.is_reusable else 0,
                )
            )
        return decision

    def _read_records(self, stage: StagePlan, units: list[_Unit], decision: Decision) -> Cause:
        """Latest first, until each unit is settled. Returns why a unit may have met none."""
        if self._tree is None:
            raise Unseen("the working tree changed while the run began")
        run, only_run = self._run, self._run.plan.request.selection.reuse_from
        is_built = run.id or not run.plan.suppliers_of(stage)
        products = Products(run, self._supplier, stage) if is_built else None
        by_key = {key: unit for unit in units for key in unit.keys}
        tries = Counter[str]()
        with self._database.read() as connection:
            summaries = records.summaries(connection, run, decision.inputs)
        fallback = _NO_RECORDS
        with Sources(run, products.read if products else lambda _: None) as sources:
            for number, summary in summaries:
                if fallback is _NO_RECORDS:
                    why = f"run {number} left no record, since {summary.unseen}"
                    fallback = Cause(why) if summary.unseen else _NO_RECORD
                for key in summary.not_passed & by_key.keys():
                    by_key[key].bar(f"it did not pass in run {number}")
                if only_run in (None, number) and not summary.passed.isdisjoint(by_key):
                    tries.update(summary.passed)
                    self._try(stage, number, by_key, decision, sources, products)
                by_key = {
                    key: unit
                    for key, unit in by_key.items()
                    if not (unit.is_barred or key in unit.found or tries[key] >= _RECORDS_TRIED)
                }
                if not by_key:
                    break
        return fallback

    def _try(
        self,
        stage: StagePlan,
        number: int,
        by_key: Mapping[str, _Unit],
        decision: Decision,
        sources: Sources,
        products: Products | None,
    ) -> None:
        """Takes from one run's record what still holds."""
        with self._database.read() as connection:
            record = records.load_record(connection, number, decision.inputs)
            tree = record and load_tree(connection, record.tree)
        if not (record and tree and self._tree):
            return
        old = StageFiles(tree, record.products)
        new = StageFiles(self._tree, products.files if products else _foreseen(old, self._tree))
        changes = Changes(stage, record, old, new, sources)
        builds = self._run.plan.needed_by(stage)
        for_all = self._shared_cause(record.shared, decision) or changes.cause_for_all(builds)
        reasons = {} if for_all else dict(self._reasons(stage, record, changes, decision.outside))
        changed, taken = int.from_bytes(bits_of(list(reasons)), "little"), 0
        for one in record.units:
            unit = by_key.get(one.keys[0])
            if not unit or unit.is_barred or any(by_key.get(key) is not unit for key in one.keys):
                continue
            unit.seconds = dict.fromkeys(one.keys, one.seconds / len(one.keys)) | unit.seconds
            facts, cause = one.facts, for_all or changes.cause_by_inputs(unit.suite)
            if not cause and (hits := facts & changed):
                cause = Cause(reasons[min(numbers_of(hits), key=lambda at: record.facts[at][0])])
            if not cause and one.unknown and (changes.paths or one.is_void):
                cause = Cause(one.unknown)
            if cause:
                unit.cause = unit.cause or cause
            else:
                unit.found |= dict.fromkeys(one.keys, (number, one))
                decision.shared, taken = decision.shared or record.shared, taken | facts
        used = (record.facts[at] for at in numbers_of(taken))
        decision.outside |= for_job(
            {fact: stamp for use, fact, stamp in used if use is Use.OUTSIDE}
        )

    def _shared_cause(self, shared: ReuseRecord, decision: Decision) -> Cause | None:
        latest = decision.shared or shared
        if (shared.driver, shared.packages) != (latest.driver, latest.packages):
            return Cause("it last ran with another driver or other packages")
        if any(one.threshold for one in shared.coverings):
            return Cause("only all the tests can reach the coverage threshold")
        return Cause(why) if (why := self._inputs.changed_file(shared.loaded)) else None

    def _reasons(
        self, stage: StagePlan, record: StageRecord, changes: Changes, for_the_job: Outside
    ) -> Iterator[tuple[int, str]]:
        """The number of each fact that has changed, and how."""
        is_rival = rivals(for_the_job)
        for at, fact in enumerate(record.facts):
            use, name, stamp = fact
            if use is not Use.OUTSIDE:
                why = changes.of_fact(fact)
            elif is_rival(name):
                why = "it last ran after another setup"
            else:
                why = self._outside.change(stage, name, stamp)
            if why:
                yield at, why


def _holding(units: list[_Unit], tests: Collection[str]) -> Iterator[_Unit]:
    """A result of a folder or of a `conftest.py` speaks for all the files below it."""
    files = {reach_of(file_of(test)) for test in tests}
    for unit in units if files else ():
        if unit.suite.only:
            is_hit = any(not files.isdisjoint(scopes_of(file)) for file in unit.suite.only)
        else:
            scopes = unit.suite.scopes or [EVERYTHING]
            left = files.difference(unit.suite.others)
            is_hit = any(is_within(a, b) or is_within(b, a) for a in left for b in scopes)
        if is_hit:
            yield unit


def _foreseen(old: StageFiles, tree: Files) -> Files:
    """What a build would make of that tree if it only copied files."""
    now = {object_id(was): object_id(tree.get(path, was)) for path, was in old.tree.items()}
    return {path: now.get(identity, identity) for path, identity in old.products.items()}


def _reused(unit: _Unit) -> ReusedUnit:
    parts = {id(one): (run, one) for run, one in map(unit.found.__getitem__, unit.keys)}.values()
    waivers = {mark.scope: mark.waived for mark in unit.suite.marks if mark.waived is not None}

    def as_of_today(test: str, outcome: ev.Ending, reason: str, caveat: ev.Caveat) -> ev.Finished:
        if outcome == "waived":
            reason = next((waivers[one] for one in scopes_of(test) if one in waivers), reason)
        return ev.Finished(test, outcome, reason=reason, caveat=caveat)

    tests = {test: run for run, one in parts for test in one.tests}
    unpassed = {each[0]: each for _, one in parts for each in one.unpassed}.values()
    return ReusedUnit(unit.step, tests, tuple(as_of_today(*each) for each in unpassed))


def forecast(database: Database, run: Run, files: Files) -> list[UnitChoice]:
    """For a run that is not stored. A build is taken to change only its copies of the sources."""
    supplier = Supplier(database.home, RunState(run, []))
    inputs, outside = Inputs(run, supplier), OutsideInputs(run, supplier)
    decider = Decider(database, run, supplier, inputs, outside, files)
    standing = load_standing(database, run)
    choices = []
    for stage in (one for one in run.plan.stages if one.config.asks_for_units):
        with database.read() as connection:
            barred = {*lost_tests(connection, run, stage), *standing.get(stage.name, ())}
        choices += decider.decide(stage, barred).choices
    return choices
