"""What a shard needs before its `verify` may judge it.

A process may write its tests' output only when it ends, or replace that of the process before it.
So `verify` judges only a round of all the shard's tests in which none failed or forced a restart.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from .job import VERIFY, Job
from .progress import Progress


def may_start_over(job: Job, progress: Progress) -> bool:
    """Whether another round could lift every failure. That of a file or of `verify` stays."""
    scripts = {step.name for step in job.steps}
    return all(
        ("::" in test or test in scripts) and test in progress.latest and progress.may_retry(test)
        for test in progress.failing
    )


def obstacle(job: Job, progress: Progress) -> str:
    """Why the latest round's output may not be whole, if it may not."""
    if progress.failing - {VERIFY}:
        return "a test of its shard failed"
    if progress.has_problem or not all(map(progress.is_through, job.steps)):
        return "not all the tests of its shard ran"
    if restarts := [one.test for one in progress.latest.values() if one.restart]:
        return f"pytest had to be restarted after {restarts[0]}, which may have lost output"
    return ""


def empty(folder: Path) -> None:
    """The folder itself stays, since other nodes may remember it."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
