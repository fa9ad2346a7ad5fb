"""Runs a plan in the Slurm allocation that this process is in, as a printed batch script does."""

import glob
import uuid
from pathlib import Path

from msgspec import structs

from testyard.core.engine.jobs import Setting, Supplies
from testyard.core.engine.merge import merge
from testyard.core.engine.saved_plan import run_shard
from testyard.core.model.plan import SavedPlan
from testyard.core.model.results import Report, Verdict
from testyard.core.model.run import Run
from testyard.core.store.database import Database


def run_in_allocation(database: Database, run: Run, workdir: Path) -> Report:
    """One shard after another, in the working tree. Needed stages come first."""
    plan, setting = run.plan, Setting(run.root, run.python, run.seed, commit=run.provenance.commit)
    saved = SavedPlan(
        id=uuid.uuid4().hex, commit=None, edits=None, base=None, seed=run.seed, plan=plan
    )
    output = workdir / "runs" / f"{run.id}-{saved.id[:12]}"
    given = tuple(map(glob.escape, plan.request.submission.wheels))
    stages = sorted(plan.stages, key=lambda stage: len(plan.needed_by(stage)))
    for stage, shard in ((one, shard) for one in stages for shard in one.shards):
        built = tuple(path for one in plan.needed_by(stage) for path in one.config.artifacts)
        alone = structs.replace(stage.sized_for(shard), shards=(shard,), whole=False, left_out=())
        narrowed = structs.replace(plan, stages=(alone,), remarks=())
        report = run_shard(saved.id, narrowed, setting, Supplies(wheels=given or built), output)
        if report.verdict is not Verdict.PASSED:
            break
    return merge(database, run, saved, [output])
