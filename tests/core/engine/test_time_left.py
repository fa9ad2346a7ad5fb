import time

import pytest
from msgspec import structs

from testyard.cli.context import CommandContext
from testyard.core.engine.progress import progress_of
from testyard.core.engine.state import RunState
from testyard.core.model.request import Request
from testyard.core.model.run import Attempt, AttemptState, Provenance, Run
from testyard.worker import events as ev


@pytest.mark.parametrize(("measured", "elapsed", "left"), [(True, 2000, 4000), (False, 1000, 5000)])
def test_a_second_attempt_is_judged_by_the_tests_that_remain(
    project, tmp_path, measured, elapsed, left
):
    """Of 100 tests of 100 s each, the first attempt got through 40, and the second 10 so far."""
    tests = [f"test_a.py::test_{n}" for n in range(100)]
    plan = CommandContext().plan(Request(), None)
    shard = structs.replace(plan.stages[0].shards[0], seconds=10_000)
    stage = structs.replace(plan.stages[0], shards=(shard,), measured=measured)
    plan, origin = structs.replace(plan, stages=(stage,)), Provenance(repository="")
    run = Run(id=1, plan=plan, provenance=origin, root=tmp_path, python="", seed=1, created=0)
    attempts = []
    for number, state, done in [(1, "lost", tests[:40]), (2, "launched", tests[40:50])]:
        began = ev.Began(1, "", time.time() - elapsed)
        events = [began, ev.Collected("pytest", "", 100, 1, tests)]
        events += (ev.Finished(test, "passed") for test in done)
        (folder := tmp_path / state).mkdir()
        (folder / "events.jsonl").write_bytes(b"".join(map(ev.encode, events)))
        names = {"run": 1, "stage": stage.name, "shard": shard.name, "number": number}
        attempts.append(Attempt(**names, folder=folder, state=AttemptState(state)))
    state = RunState(run, attempts)
    state.shards[shard.name].is_running = True
    assert progress_of(state, []).seconds_left == pytest.approx(left, rel=0.05)
