"""Collects a stage once before a local run, when history cannot say what to share out.

`testyard run` calls it between two plannings. What it finds is handed to the planner as history.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from testyard.core.engine.ending import learn
from testyard.core.engine.events import ShardEvents
from testyard.core.engine.jobs import RunSettings, Supplies, run_attached
from testyard.core.executors import executor_of, with_resources
from testyard.core.model.history import History, Timing, collection_key, members_by_key
from testyard.core.model.plan import Shard, Share, StagePlan
from testyard.core.model.run import new_seed
from testyard.worker.ids import EVERYTHING
from testyard.worker.job import PytestStep, Step

# An untimed fixture may load a model. Guess that it costs twice its tests, up to this many.
_MAX_FIXTURE_GUESS = 16


def needs_survey(stage: StagePlan, known: History) -> bool:
    """Only a stage that can be collected here and now, before anything else has run."""
    config = stage.config
    if not executor_of(stage.pool).is_local or stage.needs or stage.after or not stage.whole:
        return False
    if config.image or config.setup or config.install or config.launcher or config.wrapper:
        return False
    return any(_is_unknown(step, known) for step in stage.steps)


def _is_unknown(step: Step, known: History) -> bool:
    if not isinstance(step, PytestStep):
        return False
    suite = step.suite
    broad = (scope for scope in suite.scopes or [EVERYTHING] if "::" not in scope)
    lone_node = len(suite.scopes) == 1 and suite.scopes[0] not in known.tests
    scopes = suite.scopes if lone_node else broad
    return any(collection_key(suite, scope) not in known.members for scope in scopes)


def survey(stage: StagePlan, root: Path, python: str, known: History) -> History:
    """`known`, with what the collection adds. If that fails, the run itself will say why."""
    steps = tuple(_unshared(step) for step in stage.steps if _is_unknown(step, known))
    shares = tuple(Share("", 0, at) for at in range(len(steps)))
    shard = Shard(f"{stage.name}-1", 0, 0, 0, shares)
    settings = RunSettings(root, python, new_seed())
    events = ShardEvents(stage.name)
    with tempfile.TemporaryDirectory(prefix="testyard-survey-") as folder:
        stage = with_resources(structs.replace(stage, steps=steps, shards=(shard,)))
        run_attached(Path(folder), settings, stage, stage.shards[0], Supplies(survey=True))
        events.open(Path(folder))
        events.read()
    history = structs.replace(
        known,
        tests=dict(known.tests),
        fixtures=dict(known.fixtures),
        members=dict(known.members),
        startups=learn(stage, {shard.name: events}, History()).startups | known.startups,
    )
    for step in steps:
        if isinstance(step, PytestStep) and (collected := events.collections.get(step.name)):
            history.members.update(members_by_key(step.suite, collected.tests))
            untimed = {t: keys for t, keys in collected.fixtures.items() if t not in known.tests}
            history.tests.update((t, Timing(fixtures=tuple(keys))) for t, keys in untimed.items())
            for key, users in Counter(key for keys in untimed.values() for key in keys).items():
                history.fixtures.setdefault(key, Timing(hint=min(2 * users, _MAX_FIXTURE_GUESS)))
    return history


def _unshared(step: Step) -> Step:
    assert isinstance(step, PytestStep)
    return replace(step, suite=replace(step.suite, owners={EVERYTHING: (0,)}))
