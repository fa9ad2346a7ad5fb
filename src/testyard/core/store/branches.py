"""A branch's runs, in the order of its commits. "Latest" and "earlier" mean this order everywhere.

A run belongs to a branch if it tested one of the branch's commits, whatever was checked out then.
Only where git cannot tell does the branch's name decide. A run's number has no bearing, since an
import may be of any age.
"""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from sqlalchemy import Connection, select

from testyard.core.model.request import Scope
from testyard.core.model.run import WAIVER_TRIAL, Provenance, Purpose
from testyard.core.store.runs import LATEST_FIRST, RUNS_READ
from testyard.core.store.schema import runs
from testyard.core.workspace.git import GitError, run_git

_OF_NO_BRANCH = (Purpose.PULL_REQUEST, Purpose.MERGE_GROUP, Purpose.BISECTION)
OF_A_BRANCH = runs.c.purpose.not_in(_OF_NO_BRANCH) | (runs.c.change == WAIVER_TRIAL)
_ALL_COMMITS, _NEAR_COMMITS, _NEAR_RUNS = 50_000, 2000, 500


class BranchRun(Struct, frozen=True, gc=False):
    id: int
    commit: str | None
    branch: str | None
    edited: bool
    created: float
    purpose: str
    scope: Scope


BRANCH_RUNS = select(*(runs.c[name] for name in BranchRun.__struct_fields__)).where(OF_A_BRANCH)


class Branch(Struct, frozen=True):
    runs: list[BranchRun]  # latest first
    positions: dict[str, int]  # of its commits, from the oldest on; empty if git cannot tell


def branch_of(
    candidates: Sequence[BranchRun],
    name: str | None,
    folder: Path | None,
    tip: str | None,
    depth: int = _ALL_COMMITS,
) -> Branch:
    """`folder` is a clone that has the `tip`."""
    line, positions = _first_parents(folder, tip, depth)
    elsewhere = {one.commit for one in candidates if one.branch == name and one.commit}
    dated = _times_of(folder, elsewhere - line.keys())

    def belongs(run: BranchRun) -> bool:
        if run.commit in line:  # Edits are no part of a commit, and so stay on their own branch.
            return not run.edited or run.branch == name
        return run.branch == name and not (line and run.commit in dated)

    own = sorted(filter(belongs, candidates), key=lambda one: (one.created, one.id))
    # A commit that git lacks stands where it was first run.
    times: dict[str, float] = {one.commit: one.created for one in own[::-1] if one.commit}
    times |= dated | line

    def place(run: BranchRun) -> tuple[float, int]:
        commit = run.commit or ""
        return times.get(commit, run.created), positions.get(commit, len(positions))

    return Branch(sorted(own, key=place)[::-1], positions)


def earlier_runs(
    connection: Connection, folder: Path | None, origin: Provenance, until: float
) -> list[int]:
    """Those that a run's failures are held against, latest first.

    They tested its base, or else its own commit, or one before that, and began before `until`.
    """
    query = BRANCH_RUNS.where(runs.c.repository == origin.repository, runs.c.created < until)
    query = query.where(runs.c.verdict.is_not(None), ~runs.c.edited, runs.c.scope != "waived")
    rows = connection.execute(query.order_by(*LATEST_FIRST).limit(_NEAR_RUNS))
    tip = origin.base if origin.change else origin.commit
    branch = branch_of([BranchRun(*row) for row in rows], origin.branch, folder, tip, _NEAR_COMMITS)
    return [one.id for one in branch.runs[:RUNS_READ]]


def _first_parents(
    folder: Path | None, tip: str | None, depth: int
) -> tuple[dict[str, float], dict[str, int]]:
    """Each commit's time and position."""
    with contextlib.suppress(GitError):
        if folder and tip:
            return _read_first_parents(folder, tip, depth)
    return {}, {}


@lru_cache(8)
def _read_first_parents(
    folder: Path, tip: str, depth: int
) -> tuple[dict[str, float], dict[str, int]]:
    dated = _listed(folder, [tip], "--first-parent", "--reverse", f"--max-count={depth}")
    # A commit is never older than its parent, whatever their clocks said.
    times = dict(zip(dated, itertools.accumulate(dated.values(), max), strict=True))
    return times, {commit: at for at, commit in enumerate(dated)}


def _times_of(folder: Path | None, commits: set[str]) -> dict[str, float]:
    """Of those that the clone has."""
    with contextlib.suppress(GitError):
        if folder and commits:
            return _listed(folder, commits, "--no-walk", "--ignore-missing")
    return {}


def _listed(folder: Path, commits: Iterable[str], *options: str) -> dict[str, float]:
    given = "".join(f"{one}\n" for one in commits if one.isalnum())
    text = run_git(folder, "rev-list", "--timestamp", *options, "--stdin", input=given)
    return {commit: int(time) for time, commit in map(str.split, text.splitlines())}
