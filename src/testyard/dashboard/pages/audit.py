"""The audit log. By default it shows the overrides alone."""

from testyard.bot.store import audit
from testyard.dashboard.page import Page, PageRequest

_ENTRIES_A_PAGE = 100


def matching(
    request: PageRequest, only_overrides: bool
) -> tuple[list[audit.AuditEntry], int | None]:
    """A page of entries, latest first, and the `before` of the next if there is one."""
    params = request.params
    equal = {"repository": params.repository, "pull": params.pull}
    equal["ground"] = "override" if only_overrides else None
    with request.database.read() as connection:
        given = {name: value for name, value in equal.items() if value}
        found = audit.latest(connection, _ENTRIES_A_PAGE + 1, params.before, **given)
    older = list(found)[-2] if len(found) > _ENTRIES_A_PAGE else None
    return list(found.values())[:_ENTRIES_A_PAGE], older


def log(request: PageRequest) -> Page:
    entries, older = matching(request, only_overrides=not request.params.show)
    return Page("audit.html", entries=entries, older=older)
