"""Finds lost tests: they passed before, and now skip or are gone though their file is unchanged.

The end of a run calls `LostTests`, which also keeps the record of what has passed on each stage and
hardware. Reuse and the bot ask which tests are lost. `lost_gpus` does the same for a stage whose
GPUs have gone.
"""

import dataclasses
import os
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, delete, insert, select

from testyard.core.engine.events import EventsByShard
from testyard.core.engine.reuse.inputs import digest_of
from testyard.core.engine.verdict import by_stage
from testyard.core.executors import executor_of
from testyard.core.executors.devices import passed_over, takes_what_it_finds, why_no_gpu
from testyard.core.model.history import History, Timing
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import without_display, without_selection
from testyard.core.model.results import (
    PASSES,
    Outcome,
    Remark,
    RemarkKind,
    Report,
    Result,
    Severity,
)
from testyard.core.model.run import Purpose, Run
from testyard.core.model.stage import SIMULATED
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.store.schema import passed_tests
from testyard.core.workspace.snapshot import TestedFiles
from testyard.worker.ids import (
    EVERYTHING,
    file_of,
    inner_id,
    narrowest_of,
    scopes_of,
    script_of,
    without_script,
)
from testyard.worker.job import Suite

_VERSIONS_KEPT = 4  # of a file, for those who switch between branches
_BRANCHES_KEPT = 10
_LISTED = 20
_GONE = "they are no longer collected"
_FIX = "If that is meant, waive them or run once with --accept-lost."
_CTEST_SOURCES = re.compile(r"CMakeLists\.txt$|\.cmake$|(?i:test).*\.(c|cc|cpp|cxx|cuh?|h|hpp)$")
_NO_PROOF = ("unexpected_pass", "subtests_skipped")


class _PassesKey(NamedTuple):
    repository: str
    hardware: str
    stage: str
    options: str


class _FilePasses(Struct, omit_defaults=True):
    """What has passed of one file in one step."""

    versions: dict[str, set[str]] = {}  # by the file's digest, latest last
    lost: set[str] = set()
    accepted: dict[str, str] = {}  # tests that a pull request may lose, with its tree
    branches: list[str] = []  # that have run the whole file, latest last
    unpassed: set[str] = set()  # collected, but never passed
    absent_on: dict[str, set[str]] = {}  # those that ran it before another branch added a test


_Passes = dict[str, dict[str, _FilePasses]]  # by step and file


class LostTests:
    def __init__(
        self, run: Run, shard_events: EventsByShard, report: Report, files: TestedFiles
    ) -> None:
        self._run = run
        self._files = files
        self._shard_events = shard_events
        self._reports = by_stage(run.plan, report)
        self._request = run.plan.request
        self._accepts = self._request.selection.accept_lost

    def settle(self, connection: Connection, known: Mapping[str, History]) -> list[Remark]:
        """Tells of the lost tests, and stores them together with those that have passed."""
        remarks: list[Remark] = []
        for stage in (one for one in self._run.plan.stages if one.suites or one.inner_suites):
            key, passes = _passes_of(connection, self._run, stage)
            before = msgspec.json.encode(passes, order="sorted")
            results = {one.id: one for one in self._reports[stage.name].results}
            lost: dict[str, str] = {}
            for name, (suite, steps) in stage.whole_suites.items():
                lost |= self._settle_suite(stage, name, suite, steps, results, passes)
            inside: dict[str, dict[str, Result]] = defaultdict(dict)
            for one in (one for one in results.values() if one.script):
                inside[one.script][without_script(one.id, one.script)] = one
            for script, suite in stage.inner_suites.items():
                lost |= self._settle_script(results.get(script), suite, inside[script], passes)
            if msgspec.json.encode(passes, order="sorted") != before:
                _save_passes(connection, key, passes)
            remarks += self._remarks(stage, lost)
            remarks += _newly_skipped(stage, results, lost, known[stage.hardware])
        return remarks

    def _settle_suite(
        self,
        stage: StagePlan,
        name: str,
        suite: Suite,
        steps: list[str],
        results: Mapping[str, Result],
        passes: _Passes,
    ) -> dict[str, str]:
        """The lost tests, each with the reason."""
        shards = [self._shard_events[shard.name].collections for shard in stage.shards]
        by_step = [[one[step] for one in shards if step in one] for step in steps]
        collected = [test for found in by_step for one in found for test in one.tests]
        is_whole = all(by_step) and len(collected) == sum(found[0].total for found in by_step)
        fate = _Fate(suite, results, is_whole and self._sees_all(suite))
        if stage.config.ctest:
            known = passes.setdefault(name, {}).setdefault(EVERYTHING, _FilePasses())
            return self._settle_ctest(
                known, _FateByName(suite, results, fate.sees_all_of(EVERYTHING)), results
            )
        return self._settle_files(name, fate, collected, passes)

    def _settle_script(
        self, own: Result | None, suite: Suite, inside: Mapping[str, Result], passes: _Passes
    ) -> dict[str, str]:
        """`inside` is by the tests' ids without the script's name, and so is the record."""
        if not own or not (inside or own.id in passes):
            return {}
        is_whole = not own.outcome.is_failure and own.outcome is not Outcome.NOT_RUN
        is_whole = is_whole and not any(one.narrowed_by for one in self._shard_events.values())
        fate = _Fate(dataclasses.replace(suite, scopes=()), inside, is_whole)
        lost = self._settle_files(own.id, fate, inside, passes)
        return {inner_id(own.id, test): why for test, why in lost.items()}

    def _settle_files(
        self, step: str, fate: "_Fate", collected: Iterable[str], passes: _Passes
    ) -> dict[str, str]:
        files = passes.get(step, {})
        passed, others = defaultdict(set), defaultdict(set)
        for test in (one for one in collected if one in fate.results):
            result = fate.results[test]
            if result.outcome in PASSES and result.caveat not in _NO_PROOF:
                passed[file_of(test)].add(test)
            elif result.outcome is not Outcome.REUSED:
                others[file_of(test)].add(test)
        lost: dict[str, str] = {}
        origin = self._run.provenance
        for file in {*files, *passed}:
            path = posixpath.join(fate.suite.root, file)
            known = files.setdefault(file, _FilePasses())
            digest = self._files.digest(path)
            if not digest and self._files.is_not_checked_out(path):
                digest = next(reversed(known.versions), None)
            if digest and origin.trusted and origin.branch and passed[file]:
                known.unpassed |= others[file]
                _learn_branch(known, digest, passed[file], origin.branch, fate.sees_all_of(file))
            if digest:
                lost |= self._settle_file(known, digest, passed[file], fate)
        passes[step] = {file: one for file, one in files.items() if one != _FilePasses()}
        return lost

    def _settle_ctest(
        self, known: _FilePasses, fate: "_Fate", results: Mapping[str, Result]
    ) -> dict[str, str]:
        """No test has a file, so any file's edit excuses a test that is gone, but no skip."""
        proved = (one for one in results.values() if one.caveat not in _NO_PROOF)
        passed = {one.id for one in proved if one.outcome in PASSES}
        listed = set[str]().union(*known.versions.values()).intersection(results)
        digest = self._files.digest_of_all(may_define_ctest_tests)
        return self._settle_file(known, digest, passed, fate, listed)

    def _settle_file(
        self,
        known: _FilePasses,
        digest: str,
        passed: set[str],
        fate: "_Fate",
        also: Iterable[str] = (),
    ) -> dict[str, str]:
        origin = self._run.provenance
        expected = known.lost.union(known.versions.get(digest, ()), also) - passed
        lost = {test: why for test in sorted(expected) if (why := fate.of(test))}
        for test in known.absent_on.keys() & lost.keys():
            if lost[test] == _GONE and origin.branch in known.absent_on[test]:
                del lost[test]
        agreed = {t for t in lost if self._accepts or known.accepted.get(t, "") == origin.sources}
        if origin.purpose == Purpose.MERGE_GROUP:  # whose tree no writer has seen
            agreed |= lost.keys() & known.accepted.keys()
        if origin.trusted:
            _learn(known, digest, passed, lost.keys() - agreed)
            known.lost -= {test for test in known.lost if fate.is_excused(test)}
            _forget(known, agreed)
        elif self._accepts:
            # What the branch has lost too is accepted for good, and the rest for this tree.
            known.accepted |= dict.fromkeys(agreed - known.lost, origin.sources or "")
            _forget(known, agreed & known.lost)
        return {test: why for test, why in lost.items() if self._accepts or test not in agreed}

    def _sees_all(self, suite: Suite) -> bool:
        """Whether a test that was not collected is gone, and not just left out of this run."""
        is_from_root = suite.cwd == suite.root or bool(suite.paths)
        is_narrowed = any(one.narrowed_by for one in self._shard_events.values())
        return is_from_root and not (without_display(self._request.all_pytest_args) or is_narrowed)

    def _remarks(self, stage: StagePlan, lost: Mapping[str, str]) -> Iterator[Remark]:
        by_reason = defaultdict(list)
        for test, reason in lost.items():
            by_reason[reason].append(test)
        counts = bool(stage.devices) and not self._accepts
        for reason, tests in sorted(by_reason.items(), key=lambda item: -len(item[1])):
            what = "accepted the loss of" if self._accepts else "lost"
            message = f"{what} {count(len(tests), 'test')} that passed before on this hardware"
            lines = sorted(tests)[:_LISTED]
            lines += [f"and {len(tests) - _LISTED:,} more"] * (len(tests) > _LISTED)
            detail = "\n".join([*lines, *([] if self._accepts else [_FIX])])
            severity = Severity.INCOMPLETE if counts else Severity.NOTE
            kind = RemarkKind.LOST_TESTS
            yield Remark(severity, f"{message}: {reason}", stage.name, detail, kind=kind)


class _Fate:
    """What became, in this run, of a test that has passed before."""

    def __init__(self, suite: Suite, results: Mapping[str, Result], sees_all: bool) -> None:
        self.suite = suite
        self.results = results
        self._sees_all = sees_all
        self._scopes = set(suite.scopes or [EVERYTHING])
        self._marked = {m.scope for m in suite.marks if (m.waived, m.xfail) != (None, None)}

    def sees_all_of(self, file: str) -> bool:
        return self._sees_all and bool(narrowest_of(file, self._scopes))

    def is_excused(self, test: str) -> bool:
        return bool(narrowest_of(test, self._marked) or self.suite.unfit_reason(test))

    def of(self, test: str) -> str:
        """Why it is lost, if it is."""
        if self.is_excused(test) or not narrowest_of(test, self._scopes):
            return ""
        # A module that skips or fails at import has one result for all its tests.
        result = next(filter(None, map(self.results.get, scopes_of(test))), None)
        if result is None:
            return _GONE if self._sees_all else ""
        if result.outcome in (Outcome.SKIPPED, Outcome.XFAILED):
            return f"{result.outcome}: {result.reason or 'no reason given'}"
        return result.reason if result.caveat == "subtests_skipped" else ""


class _FateByName(_Fate):
    """For CTest, in which no test lies within another."""

    def is_excused(self, test: str) -> bool:
        return test in self._marked or bool(self.suite.unfit_reason(test))

    def of(self, test: str) -> str:
        if test in self.results and not self.is_excused(test):
            result = self.results[test]
            is_lost = result.outcome in (Outcome.SKIPPED, Outcome.XFAILED)
            return f"{result.outcome}: {result.reason}" if is_lost else ""
        return _GONE if self._sees_all and not self.is_excused(test) else ""


def may_define_ctest_tests(path: str) -> bool:
    return bool(_CTEST_SOURCES.search(path))


def _learn(known: _FilePasses, digest: str, passed: set[str], lost: set[str]) -> None:
    if passed:
        known.versions[digest] = known.versions.pop(digest, set()) | passed
        known.versions = dict(list(known.versions.items())[-_VERSIONS_KEPT:])
    known.lost = (known.lost | lost) - passed


def _learn_branch(
    known: _FilePasses, digest: str, passed: set[str], branch: str, is_whole: bool
) -> None:
    """A parameter that one branch adds in another file is not lost on those that never had it."""
    others = [one for one in known.branches if one != branch][-_BRANCHES_KEPT:]
    known.branches = [*others, branch] if is_whole else known.branches
    seen = (*known.versions.values(), known.lost, known.unpassed)
    new = passed.difference(*seen) if digest in known.versions else ()
    known.unpassed -= passed
    absent = known.absent_on | {test: set(others) for test in new}
    left = {test: on - {branch} if test in passed else on for test, on in absent.items()}
    known.absent_on = {test: on for test, on in left.items() if on}


def _forget(known: _FilePasses, tests: set[str]) -> None:
    for test in tests:
        known.accepted.pop(test, None)
    for some in (known.lost, *known.versions.values()):
        some -= tests


def _newly_skipped(
    stage: StagePlan, results: Mapping[str, Result], lost: Mapping[str, str], known: History
) -> Iterator[Remark]:
    """The other skips of tests that have passed, such as in a file that has changed."""
    tests = [
        one
        for one in results.values()
        if one.outcome is Outcome.SKIPPED and one.id not in lost
        if known.tests.get(one.id, Timing()).samples
    ]
    if tests:
        message = f"skipped {count(len(tests), 'test')} that passed before on this hardware"
        detail = "\n".join(f"{result.id}: {result.reason}" for result in tests[:10])
        yield Remark(Severity.NOTE, message, stage.name, detail, kind=RemarkKind.LOST_TESTS)


def lost_tests(connection: Connection, run: Run, stage: StagePlan) -> set[str]:
    """The tests that earlier runs have lost."""
    scripts = stage.inner_suites
    return {
        inner_id(step, test) if step in scripts else test
        for step, files in _passes_of(connection, run, stage)[1].items()
        for file in files.values()
        for test in file.lost
    }


def left_out_by(stage: StagePlan) -> Callable[[str, Result | None], bool]:
    """Tells whether the stage's lists, waivers or requirements say that a test need not pass."""
    kind = _FateByName if stage.config.ctest else _Fate
    fates = [kind(suite, {}, sees_all=True) for suite, _ in stage.whole_suites.values()]
    scripts = {name: _Fate(suite, {}, True) for name, suite in stage.inner_suites.items()}

    def is_left_out(test: str, result: Result | None) -> bool:
        if result and result.outcome in (Outcome.WAIVED, Outcome.UNFIT):
            return True
        if script := script_of(test, scripts):
            return scripts[script].is_excused(without_script(test, script))
        return not any(fate.of(test) for fate in fates) if fates else result is None

    return is_left_out


def lost_gpus(database: Database, run: Run, report: Report) -> Iterator[Remark]:
    """A stage that takes whatever GPUs it finds must not pass on the CPU since they have broken."""
    if any(executor_of(one.pool).is_local and takes_what_it_finds(one) for one in run.plan.stages):
        yield from (Remark(Severity.NOTE, why) for why in passed_over(os.environ))
    with_passes = select(passed_tests.c.hardware).filter_by(repository=run.provenance.repository)
    for planned in run.plan.stages:
        stage, pool = planned.config, planned.pool
        if stage.gpus is not None or planned.devices or not executor_of(pool).is_local:
            continue
        with database.read() as connection:
            kinds = set(connection.scalars(with_passes.filter_by(stage=stage.name)))
        if not (kinds := {one for one in kinds if not one.startswith(("cpu", SIMULATED))}):
            continue
        skips = sum(
            one.stage == stage.name and one.outcome is Outcome.SKIPPED for one in report.tests
        )
        if fault := why_no_gpu(os.environ):
            message = f"it passed on {min(kinds)} before, and now no GPU can be used: {fault}"
            fix = 'To test without a GPU, set CUDA_VISIBLE_DEVICES="".'
            yield Remark(Severity.INCOMPLETE, message, stage.name, fix)
        elif skips:
            message = f"it passed on {min(kinds)} before, and has no GPU here"
            yield Remark(Severity.NOTE, f"{message}; {count(skips, 'test')} skipped", stage.name)


def _passes_of(connection: Connection, run: Run, stage: StagePlan) -> tuple[_PassesKey, _Passes]:
    """Other pytest options may let other tests pass, so they have a record of their own."""
    options = without_selection(without_display(run.plan.request.all_pytest_args))
    plain = _PassesKey(run.provenance.repository, stage.hardware, stage.name, "")
    key = plain._replace(options=digest_of(options)) if options else plain
    return key, _load_passes(connection, key) or _load_passes(connection, plain) or {}


def _load_passes(connection: Connection, key: _PassesKey) -> _Passes | None:
    body = connection.scalar(select(passed_tests.c.body).filter_by(**key._asdict()))
    return msgspec.json.decode(zlib.decompress(body), type=_Passes) if body else None


def _save_passes(connection: Connection, key: _PassesKey, passes: _Passes) -> None:
    body = zlib.compress(msgspec.json.encode(passes), 1)
    connection.execute(delete(passed_tests).filter_by(**key._asdict()))
    connection.execute(insert(passed_tests).values(**key._asdict(), body=body))
