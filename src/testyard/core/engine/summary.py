"""Sums up each stage of a run: its verdict and where its time went."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from testyard.core.engine.verdict import Ledgers, StageReport
from testyard.core.model.history import History, Timing
from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import FixtureResult, Outcome, StageResult, Verdict
from testyard.core.model.run import Attempt, AttemptState


def summarize(
    plan: Plan,
    stage: StagePlan,
    report: StageReport,
    attempts: Sequence[Attempt],
    ledgers: Ledgers,
    known: History,
) -> StageResult:
    """`report` and `attempts` are the stage's own."""
    began = [one for one in attempts if one.began]
    by_shard: dict[str, float] = defaultdict(float)
    for one in began:
        by_shard[one.shard] += _wall([one])
    tries = (tries for shard in stage.shards for tries in ledgers[shard.name].tries.values())
    retried = sum(one.seconds for some in tries for one in some[:-1])
    retried += sum(t.seconds for s in stage.shards for t in ledgers[s.name].trials.values())
    reused = [one.id for one in report.results if one.outcome is Outcome.REUSED]
    verdict = report.verdict
    ran_once = len(attempts) == len(began) == len(stage.shards) and not (reused or retried)
    return StageResult(
        stage=stage.name,
        pool=stage.pool.name,
        hardware=stage.hardware,
        gpus=_gpus(stage, by_shard),
        shards=len(stage.shards),
        verdict=verdict,
        tests=len(report.results),
        failed=sum(one.outcome.is_failure for one in report.results),
        seconds=_wall(began),
        longest=max(by_shard.values(), default=0),
        budget=stage.config.budget,
        queued=sum(max(0, one.began - one.stored) for one in began if one.began and one.stored),
        lost=_wall(one for one in began if one.state is AttemptState.LOST),
        retried=retried,
        reused=sum(known.tests.get(test, Timing()).seconds or 0 for test in reused),
        is_whole=bool(began and ran_once and stage.whole and not plan.request.picks_tests)
        and verdict is Verdict.PASSED,
    )


def _gpus(stage: StagePlan, seconds: dict[str, float]) -> int:
    """Shards of benchmarks differ in size, so this is their mean over the time that they ran."""
    if not (stage.benchmarks and (total := sum(seconds.values()))):
        return stage.devices * stage.config.nodes
    held = (one.resources.all_devices * seconds.get(one.name, 0) for one in stage.shards)
    return round(sum(held) / total)


def fixture_results(stage: StagePlan, ledgers: Ledgers) -> list[FixtureResult]:
    seconds: dict[str, float] = defaultdict(float)
    events = [event for shard in stage.shards for event in ledgers[shard.name].fixtures]
    for event in events:
        seconds[event.key] += event.seconds
    setups = Counter(event.key for event in events)
    return [FixtureResult(key, total, setups[key]) for key, total in seconds.items()]


def _wall(attempts: Iterable[Attempt]) -> float:
    return sum(max(0, one.ended - one.began) for one in attempts if one.began and one.ended)
