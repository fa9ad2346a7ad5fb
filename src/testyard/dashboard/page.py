"""What a page is given, what it returns, and the templates that render it.

A page is a function from a `PageRequest` to a `Page`, which names a template and its values. Every
value is escaped, and no template marks one as safe.
"""

import time
from datetime import UTC, datetime
from functools import cached_property
from importlib import resources
from typing import Annotated, Literal, TypeVar
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from testyard import __version__
from testyard.core.executors import executor_of
from testyard.core.model.results import Outcome
from testyard.core.model.stage import is_simulated
from testyard.core.model.units import count, format_duration, format_share, format_size
from testyard.core.report.text import printable
from testyard.core.store.branches import Branch, BranchRun
from testyard.costs.report import beneath
from testyard.dashboard.queries import runs
from testyard.dashboard.sources import Sources

T = TypeVar("T")
Number = Annotated[int, Meta(ge=1, lt=2**31)]
Offset = Annotated[int, Meta(ge=0, lt=2**62)]
Text = Annotated[str, Meta(pattern="^[^\0]*$")]  # which PostgreSQL cannot hold
DAY = 86400
_YEAR = 365 * DAY
STATIC = resources.files(__package__) / "static"
_MAIN_BRANCHES = ("main", "master", "develop", "trunk")
_SMALL = (("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
_AGES = (("day", 86400), ("hour", 3600), ("minute", 60))


class Params(Struct, frozen=True):
    """Of all pages, since a name means the same on each."""

    number: Number = 0  # in the path
    repository: Text | None = None
    branch: Text | None = None
    pull: Number | None = None
    run: Number | None = None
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
    since: Text | None = None
    days: Annotated[int, Meta(ge=1, le=3660)] | None = None
    show: Literal["all"] | None = None


class Page:
    def __init__(self, template: str, /, **values: object) -> None:
        self.template, self.values = template, values


def missing(what: str) -> HTTPException:
    return HTTPException(404, f"There is no {what}.")


def _typed(name: str, value: str) -> str:
    """What is pasted into a field often has a space at its end. An id is exact."""
    return value.strip() if name in ("q", "commit", "branch") else value


class PageRequest:
    """One request: its checked parameters, and links from where it stands."""

    def __init__(self, sources: Sources, http: Request) -> None:
        self.sources, self.database = sources, sources.database
        self.path = http.scope["path"].removeprefix("/")
        # A form sends its empty fields too.
        given = ((name, _typed(name, value)) for name, value in http.query_params.items())
        self._query = {name: value for name, value in given if value}
        self._names = [name for name, _ in http.query_params.multi_items()]
        self._in_path = http.path_params

    @cached_property
    def params(self) -> Params:
        try:
            return msgspec.convert(self._query | self._in_path, Params, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, f"The address has a wrong parameter: {error}") from None

    def takes_only(self, *known: str) -> None:
        """A program that mistypes a filter must not get an answer to another question."""
        for name in self._names:
            if name not in known:
                others = f"It takes {', '.join(known)}." if known else "It takes none."
                raise HTTPException(400, f"This address has no parameter {name!r}. {others}")
            if self._names.count(name) > 1:
                raise HTTPException(400, f"The parameter {name!r} is given more than once.")

    def link(self, path: str, /, **query: object) -> str:
        """Relative, so that it holds under any proxy's prefix."""
        given = {name: value for name, value in query.items() if value not in (None, "")}
        text = urlencode(given, safe="/:", errors="replace", quote_via=quote)
        return ("../" * self.path.count("/") or "./") + path + f"?{text}" * bool(text)

    def again(self, **changes: object) -> str:
        """This page with other parameters, from its beginning unless they say otherwise."""
        return self.link(self.path, **(self._query | {"page": None, "before": None} | changes))

    def page_of(self, items: list[T], size: int) -> list[T]:
        return items[(self.params.page - 1) * size :][:size]

    @cached_property
    def repositories(self) -> list[str]:
        with self.database.read() as connection:
            stored = list(runs.repositories(connection))
        return list(dict.fromkeys([*self.sources.own, *stored] if self.sources.forges else stored))

    @cached_property
    def repository(self) -> str:
        """For the pages that show one."""
        if not (name := self.params.repository):
            own = [one for one in self.sources.own if one in self.repositories]
            return next(iter([*own, *self.repositories, *self.sources.own]), "")
        if name not in self.repositories and name not in self.sources.own:
            raise missing(f"repository {name}")
        return name

    @cached_property
    def branches(self) -> list[str | None]:
        with self.database.read() as connection:
            return runs.branches(connection, self.repository)

    @cached_property
    def branch(self) -> str | None:
        main = (name for name in _MAIN_BRANCHES if name in self.branches)
        return self.params.branch or next(main, next(filter(None, self.branches), None))

    @cached_property
    def history(self) -> Branch:
        return self.sources.branch(self.repository, self.branch)

    @cached_property
    def span(self) -> list[BranchRun]:
        """The branch's runs, latest first, from after the run `before` on."""
        found, before = self.history.runs, self.params.before
        places = (at + 1 for at, one in enumerate(found) if one.id == before)
        return found[next(places, len(found)) :] if before else found


def age(seconds: float) -> str:
    if seconds >= 2 * _YEAR:
        return f"{seconds / _YEAR:.1f} years"
    whole = ((unit, int(seconds // size)) for unit, size in _AGES if seconds >= size)
    return next((count(number, unit) for unit, number in whole), "")


def ago(moment: float) -> str:
    return f"{since} ago" if (since := age(time.time() - moment)) else "just now"


def duration(seconds: float) -> str:
    if not 0 < seconds < 0.9995:
        return format_duration(seconds)
    if seconds >= 0.00995:
        return f"{seconds * 1000:.0f}ms"
    unit, size = next((one for one in _SMALL if seconds >= one[1]), _SMALL[-1])
    return f"{seconds / size:.3g}{unit}"


def gpu_time(seconds: float) -> str:
    """In hours however many they are, since that is how GPUs are paid for."""
    return f"{seconds / 3600:,.0f}h" if seconds >= 36000 else format_duration(seconds)


def quantity(value: float, unit: str = "") -> str:
    if abs(value) >= 1e15:
        return f"{value:.4g} {unit}".strip()
    if unit in ("s", "B") and value >= 0:
        return duration(value) if unit == "s" else format_size(value)
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 1000 else f"{value:.4g} {unit}".strip()


def ratio(before: float, after: float) -> str:
    if before <= 0:
        return ""
    return f"{after / before:.1f}x" if after >= 2 * before else f"{after / before - 1:+z.0%}"


def _tidy(value: object) -> object:
    return printable(value) if type(value) is str else value


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_tidy,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"version": __version__, "now": time.time, "executor_of": executor_of}
templates.globals["beneath"] = beneath
templates.tests["simulated"] = is_simulated
templates.filters |= {
    "age": age,
    "ago": ago,
    "counted": count,
    "duration": duration,
    "gpu_time": gpu_time,
    "number": "{:,}".format,
    "percent": format_share,
    "quantity": quantity,
    "ratio": ratio,
    "size": format_size,
    "utc": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC",
    "words": lambda name: name.replace("_", " "),
}
