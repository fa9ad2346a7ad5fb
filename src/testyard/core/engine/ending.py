"""The end of a run: stores its verdict and what it has taught, both or neither.

The reconciler hands over the report. Lost tests and standing failures may still add remarks to it.
Then each stage's summary, the history that the planner reads, and the records for reuse go to the
store.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.engine import standing
from testyard.core.engine.affected.account import settle_units
from testyard.core.engine.affected.recording import UnitsToSave, learn_groups
from testyard.core.engine.affected.records import save_unit_record
from testyard.core.engine.events import EventsByShard, ShardEvents
from testyard.core.engine.lost import LostTests
from testyard.core.engine.needs import learn_needs, learn_skipped_files, seconds_alone
from testyard.core.engine.reuse.record import ReuseRecord
from testyard.core.engine.reuse.store import save_record
from testyard.core.engine.verdict import StageReport, by_stage, with_remarks
from testyard.core.executors import gpus_held
from testyard.core.model.history import (
    NEGLIGIBLE,
    SAMPLES_KEPT,
    History,
    Peak,
    Room,
    Timing,
    inner_key,
    job_key,
    members_by_key,
    startup_key,
)
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import (
    FixtureResult,
    Outcome,
    Remark,
    Report,
    StageResult,
    Verdict,
    is_idle,
    outside_cause,
)
from testyard.core.model.run import Attempt, AttemptState, Run
from testyard.core.planning.waves import plan_waves
from testyard.core.store.cost_totals import counting
from testyard.core.store.database import Database
from testyard.core.store.history import load_history, save_history, save_past_values
from testyard.core.store.results import load_statuses, save_report, save_stage_result
from testyard.core.store.runs import Runs
from testyard.core.workspace.snapshot import TestedFiles
from testyard.worker.crowding import OUT_OF_GPU_MEMORY
from testyard.worker.events import Finished
from testyard.worker.ids import NOT_BUILT
from testyard.worker.job import FAILURES, VERIFY, SuiteStep


def save_ending(
    database: Database,
    run: Run,
    shard_events: EventsByShard,
    report: Report,
    records: Mapping[str, ReuseRecord],
    liftable: Mapping[str, standing.StandingFailures],
    audited: Container[str] = (),
    units: Mapping[str, UnitsToSave] | None = None,
) -> Report:
    """The mappings are by stage. `liftable` has the failures that stand and that it could lift.

    The failures of the `audited` stages can show what reuse would miss.
    """
    attempts = Runs(database).attempts(run.id)
    with TestedFiles(run) as files, database.write() as connection, counting(connection, run.id):
        report = settle_units(connection, run, shard_events, report, audited)
        report = _save_stages(connection, run, attempts, shard_events, report, files, liftable)
        for name, record in records.items():
            save_record(connection, run.id, name, record)
        for name, one in (units or {}).items():
            save_unit_record(connection, run.id, name, one.summary, one.record)
        seconds = report.seconds or time.time() - run.created
        stages = load_statuses(connection, run.id)
        report = structs.replace(report, run=run.id, seconds=seconds, stages=stages)
        save_past_values(connection, run, report)
        save_report(connection, database.home, run, report)
    return report


def _save_stages(
    connection: Connection,
    run: Run,
    attempts: list[Attempt],
    shard_events: EventsByShard,
    report: Report,
    files: TestedFiles,
    liftable: Mapping[str, standing.StandingFailures],
) -> Report:
    """The history is large, and is freed on return, before the results are stored."""
    plan, origin = run.plan, run.provenance
    lost = LostTests(run, shard_events, report, files)
    kinds = {one.hardware for one in plan.stages}
    known = {kind: load_history(connection, origin.repository, kind) for kind in kinds}
    report = with_remarks(plan, report, lost.settle(connection, known))
    report = _save_failures(connection, run, shard_events, report, liftable, known)
    reports = by_stage(plan, report)
    for stage in plan.stages:
        own, history = reports[stage.name], known[stage.hardware]
        launched = [one for one in attempts if one.stage == stage.name]
        summary = _stage_result(plan, stage, own, launched, shard_events, history)
        # A unit's record has its time even if only a pull request, which teaches nothing, ran it.
        spared = (one.choice for one in report.units if one.fate == "reused")
        recorded = sum(one.seconds for one in spared if one.stage == stage.name)
        summary = structs.replace(summary, reused=max(summary.reused, recorded))
        save_stage_result(connection, run.id, summary, _fixture_results(stage, shard_events))
        if origin.trusted:
            news = learn(stage, shard_events, history)
            if stage.config.has_units and not (plan.request.picks_tests or stage.config.isolate):
                news.groups.update(learn_groups(stage, shard_events, history))
            if summary.seconds and stage.name in news.rooms and _is_all(plan, stage, own):
                saved = _saved_by_sharing(stage, shard_events, history, news)
                news.savings[stage.name] = min(1, saved / summary.seconds)
            save_history(connection, origin.repository, stage.hardware, news)
    return report


def _is_all(plan: Plan, stage: StagePlan, report: StageReport) -> bool:
    has_gaps = any(one.outcome in (Outcome.REUSED, Outcome.NOT_RUN) for one in report.results)
    return stage.whole and not plan.request.picks_tests and not has_gaps


def _saved_by_sharing(
    stage: StagePlan, shard_events: EventsByShard, known: History, news: History
) -> float:
    """The seconds that `processes = "auto"` would take off the run, if the stage does not share."""
    keys = stage.config
    if keys.processes != 1 or keys.verify or keys.wrapper or keys.isolate:
        return 0
    now = History(
        tests=known.tests | news.tests,
        fixtures=known.fixtures | news.fixtures,
        needs=known.needs | news.needs,
    )
    saved = 0.0
    for events in (shard_events[shard.name] for shard in stage.shards):
        for collected in events.collections.values():
            ran = (test for test in collected.tests if test in events.readings.used)
            saved += plan_waves(ran, now, news.rooms[stage.name], collected.seconds).saved
    return saved


def _save_failures(
    connection: Connection,
    run: Run,
    shard_events: EventsByShard,
    report: Report,
    earlier: Mapping[str, standing.StandingFailures],
    known: Mapping[str, History],
) -> Report:
    reports, remarks = by_stage(run.plan, report), list[Remark]()
    for stage in run.plan.stages:
        results, before = reports[stage.name].results, earlier.get(stage.name, {})
        # Only a whole run has the tests that a crash had parted from those before it.
        is_whole = not run.plan.request.picks_tests
        liftable = {test: one for test, one in before.items() if is_whole or not one.ended_process}
        if not (is_whole and stage.whole):  # `verify` has then judged only a part
            liftable.pop(VERIFY, None)
        failures = standing.failures_of(stage, shard_events, results, liftable)
        if run.provenance.trusted:
            news = _flakes(stage, shard_events, failures.lifted, known[stage.hardware])
            save_history(connection, run.provenance.repository, stage.hardware, news)
        gone = standing.unlisted(stage, shard_events, before) if is_whole else []
        untried = standing.untested(stage, results, before) + gone
        # A placeholder's tests have taken its place.
        built = [test for test in gone if test.endswith(NOT_BUILT)]
        lifted = untried if run.plan.request.selection.accept_lost else built
        if is_whole and stage.whole and reports[stage.name].verdict is Verdict.PASSED:
            picked = (test for test, one in before.items() if one.is_picked)
            lifted = lifted + standing.outside_stage(stage, results, picked)
        failures = structs.replace(
            failures, lifted=(*failures.lifted, *lifted), is_picked=standing.has_picked(run.plan)
        )
        standing.save_failures(connection, run.id, stage.name, failures)
        remarks += standing.unlifted(stage.name, results, before, failures, untried)
    return with_remarks(run.plan, report, remarks)


def _flakes(
    stage: StagePlan, shard_events: EventsByShard, lifted: Iterable[str], known: History
) -> History:
    """A pass in a fresh process proves no flake: the tests before it may have broken it."""
    tests = set(lifted)
    for events in (shard_events[shard.name] for shard in stage.shards):
        leading = {sequence[0] for sequence in events.sequences if sequence}
        following = {test for sequence in events.sequences for test in sequence[1:]}
        for test, tries in events.tries.items():
            was_retried = tries[0].outcome in FAILURES and test in leading and test not in following
            if tries[-1].outcome == "passed" and (tries[-1].reruns or was_retried):
                tests.add(test)
    return History(flakes={test: (*known.flakes.get(test, ())[-1:], time.time()) for test in tests})


def _stage_result(
    plan: Plan,
    stage: StagePlan,
    report: StageReport,
    attempts: Sequence[Attempt],
    shard_events: EventsByShard,
    known: History,
) -> StageResult:
    """`report` and `attempts` are the stage's own."""
    began = [one for one in attempts if one.began]
    by_shard: dict[str, float] = defaultdict(float)
    for one in began:
        by_shard[one.shard] += _wall([one])
    tries = (tries for shard in stage.shards for tries in shard_events[shard.name].tries.values())
    spent = [one for some in tries for one in some[:-1]]
    spent += (one for s in stage.shards for one in shard_events[s.name].set_aside.values())
    retried = sum(one.seconds / (one.shared or 1) for one in spent)
    retried += sum(t.seconds for s in stage.shards for t in shard_events[s.name].trials.values())
    reused = [one.id for one in report.results if one.outcome is Outcome.REUSED and not one.script]
    ran_once = len(attempts) == len(began) == len(stage.shards) and not (reused or retried)
    has_shared = any(shard_events[shard.name].width for shard in stage.shards)
    use = _use_of_pools(stage, attempts)
    main = max(use, key=lambda name: use[name][0], default=stage.pool.name)
    gpus, other_sizes = _sizes(stage, began, main)
    return StageResult(
        stage=stage.name,
        pool=main,
        elsewhere={name: part for name, part in use.items() if name != main} or None,
        hardware=stage.hardware,
        gpus=gpus,
        other_sizes=other_sizes or None,
        shards=len(stage.shards),
        verdict=report.verdict,
        is_idle=is_idle(report.results),
        tests=len(report.results),
        failed=sum(one.outcome.is_failure for one in report.results),
        seconds=_wall(began),
        longest=max(by_shard.values(), default=0),
        budget=stage.config.budget,
        queued=sum(map(_queued, attempts)),
        lost=_wall(one for one in began if one.state is AttemptState.LOST),
        retried=retried,
        reused=sum(known.tests.get(test, Timing()).seconds or 0 for test in reused),
        is_whole=bool(began and ran_once and stage.whole and not plan.request.picks_tests)
        and not has_shared
        and report.verdict is Verdict.PASSED,
    )


def _use_of_pools(
    stage: StagePlan, attempts: Sequence[Attempt]
) -> dict[str, tuple[float, float, int]]:
    """Each one's time, queue time and shards. A shard counts where it ended."""
    by_pool = defaultdict(list)
    for one in attempts:
        by_pool[one.pool or stage.pool.name].append(one)
    ends = Counter({one.shard: one.pool or stage.pool.name for one in attempts}.values())
    return {name: (_wall(own), sum(map(_queued, own)), ends[name]) for name, own in by_pool.items()}


def _queued(attempt: Attempt) -> float:
    until = attempt.began or (attempt.state is AttemptState.MOVED and attempt.ended)
    return max(0, until - attempt.stored) if until and attempt.stored else 0


def _sizes(
    stage: StagePlan, attempts: Sequence[Attempt], main: str
) -> tuple[int, dict[str, tuple[int, float]]]:
    """The GPUs of a shard, and the shards on the main pool that differ, as benchmarks may.

    Time on another pool is charged at the mean of the sizes that were held there.
    """
    planned = stage.devices * stage.config.nodes
    if not stage.benchmarks:
        return planned, {}
    held = [(one, gpus_held(stage, one.shard, one.pool), _wall([one])) for one in attempts]
    away = [row for row in held if (row[0].pool or stage.pool.name) != main]
    if not (total := sum(took for *_, took in away or held)):
        return planned, {}
    usual = round(sum(gpus * took for _, gpus, took in away or held) / total)
    others: dict[str, tuple[int, float]] = {}
    for one, gpus, took in (row for row in held if row not in away and row[1] != usual):
        others[one.shard] = gpus, took + others.get(one.shard, (0, 0))[1]
    return usual, others


def _wall(attempts: Iterable[Attempt]) -> float:
    return sum(max(0, one.ended - one.began) for one in attempts if one.began and one.ended)


def _fixture_results(stage: StagePlan, shard_events: EventsByShard) -> list[FixtureResult]:
    seconds: dict[str, float] = defaultdict(float)
    events = [event for shard in stage.shards for event in shard_events[shard.name].fixtures]
    for event in events:
        seconds[event.key] += event.seconds / (event.shared or 1)
    shared = {event.key for event in events if event.shared}
    setups = Counter(event.key for event in events)
    return [FixtureResult(key, total, setups[key], key in shared) for key, total in seconds.items()]


def learn(stage: StagePlan, shard_events: EventsByShard, known: History) -> History:
    """The items of the history that the stage's events change."""
    changes = History()
    own = [shard_events[shard.name] for shard in stage.shards]
    # A fixture made five times in one run would otherwise push out all earlier runs.
    timed = {event.key: event for events in own for event in events.fixtures}
    for key, event in timed.items():
        if event.seconds >= NEGLIGIBLE or key in known.fixtures:
            timing = known.fixtures.get(key, Timing())
            changes.fixtures[key] = timing.with_sample(seconds_alone(event, timing))
    latest = [tries[-1] for events in own for tries in events.tries.values()]
    for script in [one for one in latest if one.inner]:
        latest += script.inner
        members = tuple(one.test for one in script.inner)
        if known.members.get(inner_key(script.test)) != members:
            changes.members[inner_key(script.test)] = members
    for last in latest:
        if (test := last.test) == VERIFY:  # each shard pays for it, so it counts as overhead
            continue
        timing = known.tests.get(test, Timing())
        costly = tuple(k for k in last.fixtures if k in changes.fixtures or k in known.fixtures)
        if last.outcome in ("passed", "xfailed") and not last.reruns:
            changes.tests[test] = timing.with_sample(seconds_alone(last, timing), costly)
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
    for test, peak in (item for events in own for item in events.peaks.items()):
        if changes.tests.get(test, Timing()).samples:  # it passed, so it reached its true peak
            before = known.peaks[test].samples_mib if test in known.peaks else ()
            changes.peaks[test] = Peak((*before, peak.mib)[-SAMPLES_KEPT:], peak.total_mib)
    for events in own:
        changes.needs.update(learn_needs(events, known))
        changes.skipped_files.update(learn_skipped_files(events, known))
        if has := events.capacity:
            changes.rooms[stage.name] = Room(has.cores, has.host_mib, has.gpu_mib)
    if overheads := [one for one in map(_overhead, own) if one is not None]:
        key = job_key(stage.name)
        changes.startups[key] = known.startups.get(key, Timing()).with_sample(min(overheads))
    for at, step in enumerate(stage.steps):
        sharing = [shard_events[one.name] for one in stage.shards if at in stage.steps_of(one)]
        found = [one.collections[step.name] for one in sharing if step.name in one.collections]
        if isinstance(step, SuiteStep) and found:
            key = startup_key(stage.name, step.name)
            started = [one.seconds for one in found if one.seconds]  # and was not reused
            if started and not (key in known.startups and any(one.width for one in sharing)):
                changes.startups[key] = known.startups.get(key, Timing()).with_sample(min(started))
            queued = (one.queued[step.name] for one in sharing if step.name in one.queued)
            tests = next(queued, [test for collected in found for test in collected.tests])
            if len(tests) == found[0].total:
                for key, members in members_by_key(step.suite, tests).items():
                    if known.members.get(key) != members:
                        changes.members[key] = members
    return changes


def _overhead(events: ShardEvents) -> float | None:
    """The time of a job's copy, container, setup and processes, if nothing else can hide in it."""
    began, ended = events.began, events.ended
    collecting = [collected.seconds for collected in events.collections.values()]
    is_plain = events.sessions == len(collecting) and not (events.failing or events.remarks)
    if not (began and ended and collecting and all(collecting) and is_plain):
        return None
    testing = sum(one.seconds for t, tries in events.tries.items() if t != VERIFY for one in tries)
    rest = ended.at - began.at - sum(collecting) - testing - sum(f.seconds for f in events.fixtures)
    return round(rest, 3) if 0 < rest < math.inf else None


def _ran_out_of_memory(failure: Finished) -> bool:
    """Looks at messages alone, since a traceback also quotes source code."""
    messages = (line for line in failure.detail.split("\n") if line.startswith("E "))
    return any(map(OUT_OF_GPU_MEMORY.search, (failure.reason, *messages)))
