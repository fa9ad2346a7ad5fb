"""The grid of a branch's commits and its stages, and since when each red stage has been red."""

import itertools

from msgspec import Struct

from testyard.core.model.results import StageResult
from testyard.core.model.run import Purpose
from testyard.core.store.branches import BranchRun
from testyard.core.store.results import load_stage_results
from testyard.dashboard.page import Page, PageRequest
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.runs import RunRow

_RUNS_A_PAGE = 60  # and the other runs of the last commit
_MOST_RUNS = 1000
_WHOLE_PASSES = ("passed", "flaky", "failed_in_part")


class _Cell(Struct):
    state: str
    run: RunRow
    stage: StageResult
    start: str = ""  # of a breakage: "here", or "here or earlier" after untested commits


class _CommitRow(Struct, frozen=True):
    commit: str
    is_edited: bool
    position: int | None  # on the branch, if git can tell
    runs: list[RunRow]  # latest first
    cells: dict[str, _Cell]


class _Breakage(Struct, frozen=True):
    stages: list[str]
    bad: _CommitRow
    good: _CommitRow | None  # None if no pass is in sight
    in_part: _CommitRow | None  # the latest at which a part of the stage has passed since

    @property
    def untested(self) -> int | None:
        return _between(self.bad, self.good) if self.good else None


def grid(request: PageRequest) -> Page:
    branch = request.history
    span = [one for one in request.span if one.commit and one.scope != "waived"]
    shown = _first_page(span)
    with request.database.read() as connection:
        found = runs.by_id(connection, [one.id for one in shown])
        stages = load_stage_results(connection, found.keys())
    rows = []
    for commit, of_commit in itertools.groupby(shown, lambda one: one.commit or ""):
        own = [found[one.id] for one in of_commit if one.id in found]
        for is_edited in (True, False):
            if some := [one for one in own if one.provenance.edited == is_edited]:
                position = branch.positions.get(commit)
                rows.append(_CommitRow(commit, is_edited, position, some, _cells(some, stages)))
    names = sorted({name for row in rows for name in row.cells})
    breakages = _breakages([row for row in rows if not row.is_edited], names)
    placed = [row for row in rows if row.position is not None]
    gaps = {id(older): _between(newer, older) for newer, older in itertools.pairwise(placed)}
    if placed and not request.params.before:
        gaps[id(placed[0])] = len(branch.positions) - 1 - (placed[0].position or 0)
    return Page(
        "commits.html",
        rows=[(gaps.get(id(row)) or 0, row) for row in rows],
        stages=names,
        commits=request.sources.clone(request.repository).commits(row.commit for row in rows),
        breakages=[] if request.params.before else _of_present_stages(request, breakages, rows),
        older=shown[-1].id if len(span) > len(shown) else None,
    )


def _of_present_stages(
    request: PageRequest, breakages: list[_Breakage], rows: list[_CommitRow]
) -> list[_Breakage]:
    """A stage that has been renamed or removed is red no more. The latest plan names them all."""
    own = (run for row in rows if not row.is_edited for run in row.runs if run.scope == "full")
    latest = next(own, None) if breakages else None
    plan = latest and request.sources.run(latest.id).plan
    if not (latest and plan and plan.unselected is not None):
        return breakages
    present = {*plan.unselected, *(stage.name for stage in plan.stages)}
    newer = itertools.takewhile(lambda row: latest not in row.runs, rows)
    present.update(cell.stage.stage for row in newer for cell in row.cells.values())
    for one in breakages:
        one.stages[:] = [name for name in one.stages if one.bad.cells[name].stage.stage in present]
    return [one for one in breakages if one.stages]


def _first_page(span: list[BranchRun]) -> list[BranchRun]:
    first, rest = span[:_RUNS_A_PAGE], span[_RUNS_A_PAGE:_MOST_RUNS]
    return [*first, *itertools.takewhile(lambda one: one.commit == first[-1].commit, rest)]


def _between(newer: _CommitRow, older: _CommitRow) -> int | None:
    """How many commits lie between the two."""
    if newer.position is None or older.position is None:
        return None
    return max(0, newer.position - older.position - 1)


def _cells(own: list[RunRow], stages: dict[int, list[StageResult]]) -> dict[str, _Cell]:
    """Each stage's latest result. A pass hides no failure, nor a part the whole."""
    cells: dict[str, _Cell] = {}
    for run in reversed(own):
        for one in stages[run.id]:
            state = "partial" if one.state == "passed" and not _is_whole(run, one) else one.state
            # In a column of its own, so that it says nothing of the real GPUs.
            name = "simulated " * one.is_simulated + one.stage
            known, cell = cells.get(name), _Cell(state, run, one)
            if known and known.state in ("failed", "flaky") and _lifts(cell, known):
                is_whole = known.run.scope != "tests"
                known.state = "flaky"
                cells[name] = known if is_whole else _Cell("failed_in_part", run, one)
            elif known and known.state in _WHOLE_PASSES and run.scope == "tests":
                known.state = "failed_in_part" if state == "failed" else known.state
            elif not known or _weight(state, one) >= _weight(known.state, known.stage):
                cells[name] = cell
    return cells


def _is_whole(run: RunRow, stage: StageResult) -> bool:
    """Nothing says that an import's reports are all there were."""
    is_named = stage.is_whole and run.provenance.purpose is not Purpose.IMPORTED
    return run.scope == "full" or is_named


def _weight(state: str, stage: StageResult) -> tuple[int, int]:
    """How much a result says of its stage. Of two that say as much, the later is shown."""
    ranks = {"nothing_ran": 0, "incomplete": 1, "partial": 2, "passed": 3}
    return ranks.get(state, 4), stage.tests


def _breakages(rows: list[_CommitRow], stages: list[str]) -> list[_Breakage]:
    """Marks where each one starts, and returns those that last until now."""
    lasting: dict[tuple[str | None, ...], _Breakage] = {}
    for stage in stages:
        bad: _CommitRow | None = None
        good = in_part = None
        for row in reversed([row for row in rows if stage in row.cells]):
            cell, failure = row.cells[stage], bad.cells[stage] if bad else None
            if _lifts(cell, failure):
                good, bad, in_part = row, None, None
            elif cell.state == "failed" and not bad:
                bad = row
                cell.start = (
                    "" if not good else "here" if _between(row, good) == 0 else "here or earlier"
                )
            elif bad and cell.state in ("failed", "partial"):
                in_part = row if cell.state == "partial" else None
        if bad:
            key = tuple(one.commit if one else None for one in (bad, good, in_part))
            lasting.setdefault(key, _Breakage([], bad, good, in_part)).stages.append(stage)
    return list(lasting.values())


def _lifts(cell: _Cell, failure: _Cell | None) -> bool:
    """An import's pass does, if its reports have as many tests as the failure's run had."""
    if cell.state == "partial" and cell.run.provenance.purpose is Purpose.IMPORTED:
        return not failure or cell.stage.tests >= failure.stage.tests
    return cell.state in _WHOLE_PASSES
