"""What imported builds teach the planner."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.engine.survey import needs_survey
from testyard.core.model.errors import UsageError
from testyard.core.model.history import SAMPLES_KEPT, History, Timing, members_by_key
from testyard.core.model.results import Outcome
from testyard.core.model.stage import Stage
from testyard.core.planning.planner import Planner
from testyard.core.store.history import load_history, save_history
from testyard.importers.history.builds import Build, BuiltStage

_Samples = dict[str, list[tuple[float, float]]]  # by test: when each was taken, and its seconds


class Estimates:
    def __init__(self) -> None:
        self._samples: dict[str, _Samples] = defaultdict(lambda: defaultdict(list))
        self._latest: dict[tuple[str, str], tuple[Stage, list[str]]] = {}

    def add(self, build: Build, built: BuiltStage) -> None:
        """Oldest first."""
        plan, results = built.plan, built.results
        passes = {
            r.id: r.seconds for r in results if r.outcome in (Outcome.PASSED, Outcome.XFAILED)
        }
        if plan.config.is_command and passes and not any(r.outcome.is_failure for r in results):
            passes = {plan.name: sum(built.shard_seconds)}  # to a run it is one test
        for test, seconds in passes.items():
            samples = self._samples[plan.hardware][test]
            samples[:] = [*samples, (build.began, seconds)][-SAMPLES_KEPT:]
        tests = [result.id for result in results if ".py::" in result.id]
        self._latest[plan.hardware, plan.name] = plan.config, tests

    def members(self, planner: Planner) -> dict[str, dict[str, tuple[str, ...]]]:
        """By hardware, for the stages that cannot be collected before they are cut into shards."""
        members: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        for (hardware, _), (stage, tests) in self._latest.items():
            with contextlib.suppress(UsageError, KeyError):  # it is gone, or cannot be planned
                planned = planner.plan_stage(stage)
                if planned.hardware == hardware and not needs_survey(planned, History()):
                    for suite in planned.suites:
                        members[hardware] |= members_by_key(suite, tests)
        return members

    def save(
        self,
        connection: Connection,
        repository: str,
        last_ran: Mapping[str, float],
        members: Mapping[str, dict[str, tuple[str, ...]]],
    ) -> None:
        """A sample from before its hardware `last_ran` pushes out none that is stored."""
        for hardware, by_test in self._samples.items():
            known, since = load_history(connection, repository, hardware), last_ran.get(hardware, 0)
            changes = History()
            for test, samples in by_test.items():
                timing = known.tests.get(test, Timing())
                older = [seconds for at, seconds in samples if at < since]
                newer = [seconds for at, seconds in samples if at >= since]
                kept = (*older, *timing.samples, *newer)[-SAMPLES_KEPT:]
                changes.tests[test] = structs.replace(timing, samples=kept, hint=None)
            found = members.get(hardware, {})
            changes.members.update((key, found[key]) for key in found.keys() - known.members.keys())
            save_history(connection, repository, hardware, changes)
