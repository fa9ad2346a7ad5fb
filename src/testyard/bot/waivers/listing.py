"""The waivers of a commit, each with the stages on which it keeps tests from running."""

from collections.abc import Iterator
from datetime import date
from functools import cache, lru_cache
from itertools import product
from pathlib import Path

from msgspec import Struct, structs

from testyard.bot.context import RepoContext
from testyard.bot.store import baselines
from testyard.core.config.files import read_text
from testyard.core.config.project import ProjectConfig
from testyard.core.engine.start import Starter
from testyard.core.model.errors import Source
from testyard.core.model.plan import StagePlan
from testyard.core.model.request import Request, Selection
from testyard.core.model.stage import Entry, Stage, in_project
from testyard.core.planning.ctest import is_pytests
from testyard.core.planning.planner import Planner
from testyard.core.planning.waivers import key_of
from testyard.worker.ids import file_of, inner_id, is_within, narrowest_of, scopes_of, script_of


class Place(Struct, frozen=True, kw_only=True):
    """What a waiver covers on one stage."""

    stage: str
    hardware: str
    scopes: tuple[str, ...]  # as results name them
    targets: tuple[str, ...]  # that select them
    entry: str  # the id under which a plan leaves all of it out
    is_by_name: bool = False  # CTest's names do not nest
    is_simulated: bool = False

    def holds(self, test: str) -> bool:
        if self.is_by_name:
            return test in self.scopes
        return test == self.entry or any(is_within(test, scope) for scope in self.scopes)


class Waiver(Struct, frozen=True):
    line: Entry
    text: str  # the whole line of its file
    places: tuple[Place, ...]

    @property
    def subject(self) -> str:
        return f"full:{self.line.platform}/" * bool(self.line.platform) + self.line.id

    def key(self, place: Place) -> str:
        """It stays the same while the line does, wherever that moves in its file."""
        return ascii((self.line.source.path, self.text, self.line.id, place.stage, place.hardware))


def read_config(starter: Starter, folder: Path) -> ProjectConfig:
    """Of a fresh checkout. A submodule may hold lists."""
    starter.complete(folder, structs.replace(starter.read_config(folder).checkout, lfs=False))
    return starter.read_config(folder)


def waivers_at(repo: RepoContext, commit: str) -> list[Waiver]:
    branch = repo.default_branch
    with repo.database.read() as connection:
        latest = max(baselines.latest_runs(connection, repo.key, branch), default=0)
    return _waivers_at(repo, commit, latest)


@lru_cache(16)
def _waivers_at(repo: RepoContext, commit: str, _latest_run: int) -> list[Waiver]:
    """Each run of the branch may show that another script holds a waived test."""
    with repo.starter.private_checkout(commit) as folder:
        return waivers_of(repo.starter, read_config(repo.starter, folder))


def planner_of(starter: Starter, config: ProjectConfig, request: Request) -> Planner:
    """To it no waiver has expired, since one that has is still to be removed."""
    return Planner(config, request, starter.history, date.min)


def lines_of(config: ProjectConfig, stage: Stage) -> list[Entry]:
    """All that is said about the stage's tests, in its list and in its file of waivers."""
    return [*config.entries(stage), *(config.waivers(stage) if stage.has_waivers else ())]


def waivers_of(starter: Starter, config: ProjectConfig, with_xfails: bool = False) -> list[Waiver]:
    """In the order of their files. One that covers nothing is left to `testyard check`."""
    planners = {"skip": planner_of(starter, config, Request(selection=Selection(waived=True)))}
    planners |= {"xfail": planner_of(starter, config, Request())} if with_xfails else {}
    found: dict[tuple[Source, str], tuple[Entry, list[Place]]] = {}
    for stage, (marker, planner) in product(config.stages, planners.items()):
        if lines := [one for one in lines_of(config, stage) if getattr(one, marker) is not None]:
            for line, place in _places(lines, config.entries(stage), planner.plan_stage(stage)):
                found.setdefault((line.source, line.id), (line, []))[1].append(place)

    @cache
    def texts(path: str) -> list[str]:
        return read_text(config.file(path), path).split("\n")

    waivers = (
        Waiver(line, texts(source.path)[source.line - 1].strip(), tuple(places))
        for (source, _), (line, places) in found.items()
    )
    return sorted(waivers, key=lambda one: (one.line.source.path, one.line.source.line))


def _places(
    lines: list[Entry], entries: list[Entry], planned: StagePlan
) -> Iterator[tuple[Entry, Place]]:
    """`planned` runs the tests that the lines name, as far as the stage has them."""
    stage, scripts = planned.config, planned.inner_suites
    steps = {step.name for step in planned.steps} - scripts.keys()
    listed = set(map(key_of, entries))
    run = {scope for suite in (*planned.suites, *scripts.values()) for scope in suite.scopes}
    run.update(scope for one in entries if one.id in steps for scope in one.scopes)
    around = {outer for scope in run for outer in scopes_of(scope)}
    for line in lines:
        key = key_of(line)
        is_inner = bool(script_of(key, [file_of(key)]))
        if stage.ctest:
            is_others = is_pytests(line.id) or (is_inner and is_pytests(key.partition("::")[2]))
            scopes = [line.id] if line.id in run and not is_others else []
        elif stage.runs_pytest and is_inner:
            continue
        elif key in listed or (not line.args and ("::" in key or key.endswith(".py"))):
            path = in_project(key, stage.root_of(key))
            inside = (inner_id(script, path) for script in scripts if not line.args)
            scopes = [s for s in (*line.scopes, *inside) if s in around or narrowest_of(s, run)]
        else:
            continue
        is_as_named = stage.ctest or stage.is_command
        targets = (s if is_as_named else in_project(s, stage.root_of_test(s)) for s in scopes)
        place = Place(
            stage=stage.name,
            hardware=planned.hardware,
            scopes=tuple(scopes),
            targets=tuple(targets),
            entry=key,
            is_by_name=bool(stage.ctest),
            is_simulated=planned.pool.simulated,
        )
        if scopes:
            yield line, place
