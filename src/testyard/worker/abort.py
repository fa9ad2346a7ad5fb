"""After `MPI_Abort` or a fatal MPI error the launcher kills the keepers, so none can report."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import events as ev
from .account import Account
from .output import end_of
from .task import Task

_ANSWER_PATIENCE = 60


def may_have_aborted(launcher: str, status: int | None) -> bool:
    """Slurm kills a step that aborts. Keepers that were only asked to end leave srun a 0."""
    if status is None or status < 0:  # the launcher was ended itself
        return False
    return launcher == "mpirun" or (launcher == "srun" and status > 0)


def slurm_keeps_the_job() -> bool:
    """A job is no longer RUNNING when its signals arrive, unless preemption gives it grace."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return True
    command = ["scontrol", "--oneliner", "show", "job", job]
    try:
        said = subprocess.run(command, capture_output=True, timeout=_ANSWER_PATIENCE).stdout
    except FileNotFoundError:  # as in a container, where Slurm's signals reach us too
        return True
    except subprocess.TimeoutExpired:
        return False
    return b" JobState=RUNNING " in said and not re.search(rb" PreemptTime=\d", said)


def describe(task: Task, status: int | None) -> str:
    return f"{task.launcher} exited with status {status}, as after MPI_Abort or a fatal MPI error"


def conclude_abort(
    task: Task, overall: Account, accounts: list[Account], how: str, said: str
) -> Iterator[ev.Event]:
    """Which rank aborted is not known, so it is the fault of what the ranks were doing."""
    test = overall.test.test if overall.test else ""
    file = next((account.file for account in accounts if account.file), "")
    outputs = (_output(task.log(rank), rank, test) for rank in range(task.ranks))
    failing = overall.failing if test else None
    parts = (failing.detail if failing else "", *outputs, said)
    detail = ev.clip("\n\n".join(filter(None, parts)))
    if test:
        reason = f"{failing.reason} (then {how})" if failing else how
        yield ev.Finished(test, "crashed", overall.seconds, reason, detail)
    elif file:
        yield ev.Finished(file, "crashed", 0, f"while this file was imported, {how}", detail)
    elif not (overall.restart and overall.has_failed):  # which explains a disorderly end
        yield ev.Problem("failure", f"outside any test, {how}", detail, after=overall.last_pass)


def _output(log: Path, rank: int, test: str) -> str:
    """A killed keeper has not said where in its log the test's output is."""
    *_, text = re.split(r"(?m)^(?===> )", end_of(log))
    if test and text.startswith("==> "):
        heading, _, output = text.partition("\n")
        text = output if heading == f"==> {test}" else ""
    return text and f"rank {rank}:\n{text}"
