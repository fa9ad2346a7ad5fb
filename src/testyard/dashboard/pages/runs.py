"""The list of runs."""

from testyard.dashboard.clones import Commit
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.runs import RunRow
from testyard.dashboard.run_view import state_of
from testyard.dashboard.visit import Page, Visit

_RUNS_A_PAGE = 50
_FILTERS = ("repository", "branch", "pull", "commit", "verdict", "purpose", "before")


def matching(visit: Visit) -> tuple[list[RunRow], int | None]:
    """A page of runs, and the `before` of the next if there is one."""
    filters = {name: getattr(visit.params, name) for name in _FILTERS}
    with visit.board.database.read() as connection:
        rows = runs.find(connection, _RUNS_A_PAGE + 1, **filters)
    return rows[:_RUNS_A_PAGE], rows[-2].id if len(rows) > _RUNS_A_PAGE else None


def listing(visit: Visit) -> Page:
    rows, older = matching(visit)
    with visit.board.database.read() as connection:
        stages = runs.stages_of(connection, [row.id for row in rows])
    commits: dict[str, Commit] = {}
    for name in {row.provenance.repository for row in rows}:
        heads = (row.head for row in rows if row.provenance.repository == name)
        commits |= visit.board.clone(name).commits(heads)
    return Page(
        "runs.html",
        {
            "rows": [(row, state_of(row), stages[row.id]) for row in rows],
            "gpu_seconds": {n: sum(s.gpus * s.seconds for s in own) for n, own in stages.items()},
            "commits": commits,
            "older": older,
            "is_filtered": any(getattr(visit.params, name) for name in _FILTERS[1:]),
        },
    )
