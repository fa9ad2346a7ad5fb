"""One request: its checked parameters, and links from where it stands."""

from functools import cached_property
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from testyard.core.model.results import Outcome
from testyard.dashboard.board import Board
from testyard.dashboard.queries import runs

Number = Annotated[int, Meta(ge=1, lt=2**31)]
Offset = Annotated[int, Meta(ge=0, lt=2**62)]
Text = Annotated[str, Meta(pattern="^[^\0]*$")]  # which PostgreSQL cannot hold

_MAIN_BRANCHES = ("main", "master", "develop", "trunk")


class Params(Struct, frozen=True):
    """Of all pages, since a name means the same on each."""

    number: Number = 0  # in the path
    repository: Text | None = None
    branch: Text | None = None
    pull: Number | None = None
    commit: Text | None = None
    verdict: Literal["passed", "failed", "incomplete", "cancelled", "running"] | None = None
    purpose: Text | None = None
    before: Number | None = None
    page: Number = 1
    stage: Text | None = None
    id: Text | None = None
    metric: Text | None = None
    q: Text | None = None
    outcome: Outcome | None = None
    sort: Literal["slowest"] | None = None
    shard: Text | None = None
    attempt: Number = 1
    file: Text | None = None
    offset: Offset | None = None
    start: Offset = 0
    end: Offset = 0
    days: Annotated[int, Meta(ge=1, le=3660)] | None = None
    show: Literal["all"] | None = None


class Page(Struct, frozen=True):
    template: str
    values: dict[str, Any]


def missing(what: str) -> HTTPException:
    return HTTPException(404, f"There is no {what}.")


class Visit:
    def __init__(self, board: Board, request: Request) -> None:
        self.board = board
        self.path = request.scope["path"].removeprefix("/")
        # A form sends its empty fields too.
        self._query = {name: value for name, value in request.query_params.items() if value}
        self._in_path = request.path_params

    @cached_property
    def params(self) -> Params:
        try:
            return msgspec.convert(self._query | self._in_path, Params, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, f"The address has a wrong parameter: {error}") from None

    def link(self, path: str, /, **query: object) -> str:
        """Relative, so that it holds under any proxy's prefix."""
        given = {name: value for name, value in query.items() if value not in (None, "")}
        text = urlencode(given, safe="/:", errors="replace", quote_via=quote)
        return ("../" * self.path.count("/") or "./") + path + f"?{text}" * bool(text)

    def again(self, **changes: object) -> str:
        """This page with other parameters, from its beginning unless they say otherwise."""
        return self.link(self.path, **(self._query | {"page": None, "before": None} | changes))

    @cached_property
    def repositories(self) -> list[str]:
        with self.board.database.read() as connection:
            stored = list(runs.repositories(connection))
        return list(dict.fromkeys([*self.board.own, *stored] if self.board.forges else stored))

    @cached_property
    def repository(self) -> str:
        """For the pages that show one."""
        if not (name := self.params.repository):
            own = [one for one in self.board.own if one in self.repositories]
            return next(iter([*own, *self.repositories]), "")
        if name not in self.repositories and name not in self.board.own:
            raise missing(f"repository {name}")
        return name

    @cached_property
    def branches(self) -> list[str | None]:
        with self.board.database.read() as connection:
            return runs.branches(connection, self.repository)

    @cached_property
    def branch(self) -> str | None:
        main = (name for name in _MAIN_BRANCHES if name in self.branches)
        return self.params.branch or next(main, next(iter(self.branches), None))
