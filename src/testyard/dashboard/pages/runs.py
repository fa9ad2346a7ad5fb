"""The list of runs."""

from testyard.core.store.results import load_stage_results
from testyard.dashboard.clone import Commit
from testyard.dashboard.page import Page, PageRequest
from testyard.dashboard.pages.incidents import red_branches
from testyard.dashboard.queries import runs
from testyard.dashboard.queries.runs import RunRow

_RUNS_A_PAGE = 50
FILTERS = ("repository", "branch", "pull", "commit", "verdict", "purpose", "before")


def matching(request: PageRequest) -> tuple[list[RunRow], int | None]:
    """A page of runs, and the `before` of the next if there is one."""
    filters = {name: getattr(request.params, name) for name in FILTERS}
    with request.database.read() as connection:
        rows = runs.find(connection, _RUNS_A_PAGE + 1, **filters)
    return rows[:_RUNS_A_PAGE], rows[-2].id if len(rows) > _RUNS_A_PAGE else None


def listing(request: PageRequest) -> Page:
    rows, older = matching(request)
    with request.database.read() as connection:
        stages = load_stage_results(connection, [row.id for row in rows])
    commits: dict[str, Commit] = {}
    for name in {row.provenance.repository for row in rows}:
        heads = (row.head for row in rows if row.provenance.repository == name)
        commits |= request.sources.clone(name).commits(heads)
    return Page(
        "runs.html",
        rows=[(row, row.state, stages[row.id]) for row in rows],
        commits=commits,
        older=older,
        red=red_branches(request),
        is_filtered=any(getattr(request.params, name) for name in FILTERS[1:]),
    )
