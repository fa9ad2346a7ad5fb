"""A branch's commits against its stages, where a breakage is the foot of a red column."""

from collections import defaultdict

from msgspec import Struct

from testyard.core.model.results import Verdict
from testyard.core.model.stage_result import StageResult
from testyard.dashboard.queries import runs as run_lists
from testyard.dashboard.queries.runs import RunRow
from testyard.dashboard.run_view import state_of
from testyard.dashboard.visit import Page, Visit

_RUNS_A_PAGE = 60


class Cell(Struct):
    state: str
    run: int
    failed: int
    is_start: bool = False  # of a breakage


class Row(Struct, frozen=True):
    commit: str
    is_edited: bool
    runs: list[RunRow]  # latest first
    cells: dict[str, Cell]

    @property
    def state(self) -> str:
        return state_of(self.runs[0])


class Breakage(Struct, frozen=True):
    stages: list[str]
    bad: Row
    good: Row | None  # None if no pass is in sight


def grid(visit: Visit) -> Page:
    repository, branch, before = visit.repository, visit.branch, visit.params.before
    with visit.board.database.read() as connection:
        found = run_lists.of_branch(connection, repository, branch, _RUNS_A_PAGE + 1, before)
        runs = [one for one in found[:_RUNS_A_PAGE] if one.provenance.commit]
        stages = run_lists.stages_of(connection, [one.id for one in runs])
    commits = visit.board.clone(repository).commits(one.head for one in runs)
    by_commit = defaultdict(list)
    for run in runs:
        by_commit[run.head or "", run.provenance.edited].append(run)
    rows = [Row(*key, own, _cells(own, stages)) for key, own in by_commit.items()]

    def moment(row: Row) -> tuple[float, int]:
        """An old commit that is run again keeps its place."""
        first = row.runs[-1]
        return commits[row.commit].time if row.commit in commits else first.created, first.id

    rows.sort(key=moment, reverse=True)
    names = sorted({name for row in rows for name in row.cells})
    breakages = _breakages([row for row in rows if not row.is_edited], names)
    return Page(
        "commits.html",
        {
            "rows": rows,
            "stages": names,
            "commits": commits,
            "breakages": [] if before else breakages,
            "older": found[-2].id if len(found) > _RUNS_A_PAGE else None,
        },
    )


def _cells(runs: list[RunRow], stages: dict[int, list[StageResult]]) -> dict[str, Cell]:
    """The latest word on each stage. A pass hides no failure, and stands only for what ran."""
    cells: dict[str, Cell] = {}
    for run in reversed(runs):
        for one in stages[run.id]:
            is_partial = one.verdict is Verdict.PASSED and run.scope != "full"
            state = "partial" if is_partial else one.verdict
            # In a column of its own, so that it says nothing of the real GPUs.
            name = "simulated " * one.is_simulated + one.stage
            known = cells.get(name)
            if known and state in ("partial", "incomplete") and known.state != "incomplete":
                continue
            if known and state == "passed" and known.state in ("failed", "flaky"):
                known.state = "flaky"
            else:
                cells[name] = Cell(state, run.id, one.failed)
    return cells


def _breakages(rows: list[Row], stages: list[str]) -> list[Breakage]:
    """Marks where each one starts, and returns those that last until now."""
    lasting: dict[tuple[str, str | None], Breakage] = {}
    for stage in stages:
        good = bad = None
        for row in reversed([row for row in rows if stage in row.cells]):
            cell = row.cells[stage]
            if cell.state in ("passed", "flaky"):
                good, bad = row, None
            elif cell.state == "failed" and not bad:
                bad, cell.is_start = row, good is not None
        if bad:
            key = bad.commit, good.commit if good else None
            lasting.setdefault(key, Breakage([], bad, good)).stages.append(stage)
    return list(lasting.values())
