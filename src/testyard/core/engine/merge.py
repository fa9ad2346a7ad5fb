"""Joins the results of shards that ran elsewhere into one stored run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from testyard.core.engine.ending import conclude
from testyard.core.engine.ledger import Ledger
from testyard.core.engine.saved_plan import LABEL, Label
from testyard.core.engine.verdict import Stop, judge
from testyard.core.model.plan import SavedPlan
from testyard.core.model.results import Remark, Report, Severity, Verdict
from testyard.core.model.run import Attempt, AttemptState, Run
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs


def merge(database: Database, run: Run, saved: SavedPlan, folders: Sequence[Path]) -> Report:
    stages = {s.name: stage.sized_for(s) for stage in run.plan.stages for s in stage.shards}
    ledgers = {name: Ledger(stage.name) for name, stage in stages.items()}
    attempts: dict[str, list[Attempt]] = {name: [] for name in stages}
    foreign = []
    for folder, label in _labelled(folders):
        if label is None or label.plan != saved.id or label.shard not in stages:
            foreign.append(Remark(Severity.INCOMPLETE, f"{folder} is not from this plan"))
            continue
        # A shard that the CI ran again counts as a retry.
        ledger, stage = ledgers[label.shard], stages[label.shard]
        ledger.open(folder)
        ledger.read()
        attempt = Attempt(
            run=run.id,
            stage=stage.name,
            shard=label.shard,
            number=len(attempts[label.shard]) + 1,
            folder=folder,
            state=AttemptState.FINISHED if ledger.ended else AttemptState.LOST,
            hardware=stage.hardware,
        )
        attempts[label.shard].append(attempt)
        Runs(database).add_attempt(ledger.describe(attempt), ledger.packages)
    stops = {
        name: Stop(
            ledgers[name].fault
            or f"the results of {name} are {'cut short' if given else 'missing'}"
        )
        for name, given in attempts.items()
        if not ledgers[name].ended
    }
    report = judge(run.plan, ledgers, stops)
    verdict = Verdict.INCOMPLETE if foreign and report.verdict is Verdict.PASSED else report.verdict
    spans = [(one.began.at, one.ended.at) for one in ledgers.values() if one.began and one.ended]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
    report = structs.replace(
        report, verdict=verdict, seconds=seconds, remarks=(*report.remarks, *foreign)
    )
    return conclude(database, run, ledgers, report, {}, {})


def _labelled(folders: Sequence[Path]) -> Iterator[tuple[Path, Label | None]]:
    """In the order in which they ran, each once."""
    labels: dict[Label, Path] = {}
    for path in (path for folder in folders for path in sorted(folder.resolve().rglob(LABEL))):
        try:
            labels.setdefault(msgspec.json.decode(path.read_bytes(), type=Label), path.parent)
        except (OSError, msgspec.MsgspecError):
            yield path.parent, None
    yield from ((labels[label], label) for label in sorted(labels, key=lambda label: label.at))
