"""The waivers by age, and which of them can go."""

from collections import Counter
from datetime import UTC, datetime

from testyard.dashboard.page import Page, PageRequest
from testyard.dashboard.queries.waivers import waivers_on

_WAIVERS_A_PAGE = 100


def branch_asked(request: PageRequest) -> str | None:
    """Without a server it is the working tree, unless the address names a branch."""
    return request.params.branch if request.sources.project else request.branch


def listing(request: PageRequest) -> Page:
    waivers = waivers_on(request.sources, request.repository, branch_asked(request))
    return Page(
        "waivers.html",
        branch=waivers.branch,
        waivers=request.page_of(waivers.found, _WAIVERS_A_PAGE),
        total=len(waivers.found),
        size=_WAIVERS_A_PAGE,
        states=Counter(one.state for one in waivers.found),
        oldest=min((one.since for one in waivers.found if one.since), default=None),
        problems=waivers.problems,
        today=datetime.now(UTC).date(),
    )
