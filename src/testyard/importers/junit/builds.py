"""Finds the JUnit files that a path stands for, and sorts them into builds and stages."""

import contextlib
import functools
import glob
import hashlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Remark, Result, Severity
from testyard.core.model.run import Purpose
from testyard.core.model.stage import SIMULATED, FoundGpus, Pool, Stage, hardware_of
from testyard.core.model.units import count
from testyard.core.workspace import git
from testyard.core.workspace.project import Project
from testyard.importers.junit.naming import Namer, Reports, has_namesakes
from testyard.importers.junit.node_ids import ModuleFiles, NodeIds
from testyard.importers.junit.reader import (
    NAMELESS,
    WHOLE_SUITE,
    JunitSuite,
    Malformed,
    NotJunit,
    read_junit,
)
from testyard.importers.junit.results import results_of, seconds_of
from testyard.importers.junit.secrets import masked

_FIELD = re.compile(r"\{(\w+)\}")
_WILD = re.compile(r"(\{\w+\}|\*\*/|\*)")
_WHOLE_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Labels(Struct, frozen=True):
    """What a report is of."""

    commit: str | None = None
    branch: str | None = None
    stage: str | None = None
    hardware: str | None = None
    build: str | None = None  # tells builds of one commit apart


class ReportPath(Struct, frozen=True):
    path: Path
    labels: Labels
    is_named: bool  # rather than met in a folder, among other XML


def find_reports(text: str, labels: Labels) -> list[ReportPath]:
    """`text` is a file, a folder, or a pattern whose `{fields}` override the `labels`."""
    matches = [(text, labels)] if os.path.exists(text) else list(_matches(text, labels))
    found = []
    for match, own in matches:
        if os.path.isdir(match):
            inside = sorted(Path(match).rglob("*.[xX][mM][lL]"))
            found += [ReportPath(path, own, False) for path in inside if path.is_file()]
        elif os.path.isfile(match) and (match == text or match.lower().endswith(".xml")):
            found.append(ReportPath(Path(match), own, match == text))
    if not found:
        fix = "Give a file, a folder, or a pattern in quotes such as 'builds/{commit}/{stage}'."
        raise UsageError(f"there is no XML file at {text!r}", fix)
    return found


def _matches(pattern: str, labels: Labels) -> Iterator[tuple[str, Labels]]:
    fields = _FIELD.findall(pattern)
    for field in fields:
        if field not in Labels.__struct_fields__:
            message = f"{{{field}}} is no field of a pattern"
            raise UsageError(message, suggest(field, Labels.__struct_fields__))
    wanted = expression = ""
    for at, piece in enumerate(_WILD.split(os.path.normpath(os.path.expanduser(pattern)))):
        if at % 2 == 0:
            wanted, expression = wanted + glob.escape(piece), expression + re.escape(piece)
        elif piece == "**/":
            wanted, expression = wanted + piece, expression + "(?:.*/)?"
        else:
            wanted += "" if wanted.endswith("*") else "*"
            expression += "[^/]*" if piece == "*" else "([^/]+?)"
    for path in sorted(glob.glob(wanted, recursive=True)):
        if found := re.fullmatch(expression, path):
            yield path, structs.replace(labels, **dict(zip(fields, found.groups(), strict=True)))


class StageFinder:
    """Files a report under a stage and its hardware. Under any other, no run would find it."""

    def __init__(self, config: ProjectConfig, stored_hardware: Collection[str]) -> None:
        self._config = config
        self._by_name = {name: one for one in config.stages for name in one.shard_names}
        self._by_name |= {one.name: one for one in config.stages}
        kinds = {*stored_hardware, *map(self._hardware, config.stages)}
        self._kinds = {kind.casefold(): kind for kind in kinds}
        self.notes: dict[str, None] = {}

    def place(self, name: str | None, hardware: str | None, suite: str) -> StagePlan:
        """A stage of a plan, without shards. `suite` is the name that the report gives itself."""
        stage = self._named(name, hardware) if name else self._only(hardware, suite)
        pool = self._config.pool(stage)
        if hardware and not self._runs_on(stage, hardware):
            return self._on_other_hardware(stage, self._kinds.get(hardware.casefold(), hardware))
        devices = (stage.gpus or 0) // stage.nodes
        if stage.gpus is None and pool.found and not stage.is_command:
            devices = pool.found.count
        return StagePlan(config=stage, pool=pool, reason=Purpose.IMPORTED, devices=devices)

    def _hardware(self, stage: Stage) -> str:
        return hardware_of(stage, self._config.pool(stage))

    def _runs_on(self, stage: Stage, hardware: str) -> bool:
        pool = self._config.pool(stage)
        names = (self._hardware(stage), pool.name, pool.gpu or "", *pool.aliases)
        return hardware.casefold() in map(str.casefold, names)

    def _find(self, name: str) -> Stage | None:
        return self._by_name.get(name) or self._by_name.get(re.sub(r"-\d+$", "", name))

    def _named(self, name: str, hardware: str | None) -> Stage:
        if stage := self._find(name):
            return stage
        if not hardware:
            fix = f"{suggest(name, self._by_name)} Or keep the name, and give --hardware."
            raise UsageError(f"there is no stage or shard {name!r}", fix)
        self.notes[f"there is no stage {name!r}, so no run will continue its history"] = None
        return Stage(name=name)

    def _only(self, hardware: str | None, suite: str) -> Stage:
        if suite in self._by_name:  # as `--junit` writes it
            return self._by_name[suite]
        stages = [one for one in self._config.stages if one.kind != "build"]
        stages = [one for one in stages if hardware and self._runs_on(one, hardware)] or stages
        if len(stages) == 1:
            return stages[0]
        fix = "Give --stage, or {stage} in the path. " + suggest("", (one.name for one in stages))
        raise UsageError("it is unclear which stage the reports are of", fix)

    def _on_other_hardware(self, stage: Stage, hardware: str) -> StagePlan:
        if stage.name in self._by_name:
            own = self._hardware(stage)
            note = f"{stage.name} runs on {own!r} here, and takes no estimates from {hardware!r}"
            self.notes[note] = None
        counted = re.match(r"(\d{1,5})x ", hardware.removeprefix(SIMULATED))
        is_cpu = hardware.casefold().partition(" ")[0] == "cpu"
        gpus = int(counted[1]) if counted else 0 if is_cpu else stage.gpus or 1
        # `hardware_of` names such a stage after what its pool turned out to have.
        stage = structs.replace(stage, gpus=None, nodes=1, command=None, dockerfile=None)
        pool = Pool(name=hardware, found=FoundGpus(hardware, gpus))
        return StagePlan(config=stage, pool=pool, reason=Purpose.IMPORTED, devices=gpus)


class ReportFile(Struct, frozen=True):
    path: Path
    digest: str
    former_digest: str  # under which an earlier version of testyard stored it
    labels: Labels
    began: float | None


class CiBuild(Struct, frozen=True):
    commit: str | None
    branch: str | None
    began: float
    files: list[ReportFile]
    unread: list[Remark]  # one for each of its files that was left out as broken


class BuiltStage(Struct, frozen=True):
    plan: StagePlan
    results: list[Result]
    shard_seconds: list[float]  # a file each


class Builds:
    """Files are read anew for each step, so that only one build is in memory at once."""

    def __init__(
        self,
        project: Project,
        stages: StageFinder,
        secrets: Collection[str],
        placed_ids: Mapping[str, Sequence[str]],
    ) -> None:
        """`placed_ids` are, by stage, the stored ids that say where their test stands."""
        self._namers = defaultdict(Namer, {name: Namer(ids) for name, ids in placed_ids.items()})
        self._unread: dict[Labels, list[Remark]] = defaultdict(list)
        self._lacking: set[str] = set()  # the commits that git does not have
        self._secrets = secrets
        self._project = project
        self._stages = stages
        self._commit = functools.cache(self._resolve)
        self._place = functools.cache(stages.place)
        self._files_at = functools.lru_cache(4)(self._list_files)
        self._guessed: set[str] = set()
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        notes = [*self._notes, *self._stages.notes]
        if guessed := sorted(self._guessed):
            files = count(len(guessed), "test file")
            notes.append(f"git has no single match for {files}, such as {guessed[0]}")
        return notes

    def read_files(self, found: Iterable[ReportPath], skip_broken: bool) -> list[ReportFile]:
        """Those that hold tests, each once."""
        files: dict[str, ReportFile] = {}
        for one in found:
            if suites := self._read(one, skip_broken):
                file = self._describe(one, suites)
                if (first := files.setdefault(file.digest, file)).path != file.path:
                    self._notes.append(f"left out {file.path}, which is a copy of {first.path}")
        if not files:
            raise UsageError("no report holds a test", "\n".join(self._notes[:10]))
        return list(files.values())

    def _read(self, found: ReportPath, skip_broken: bool) -> list[JunitSuite]:
        try:
            if suites := read_junit(found.path):
                return suites
            self._notes.append(f"{found.path} holds no test")
        except UsageError as error:
            if isinstance(error, NotJunit) and (skip_broken or not found.is_named):
                self._notes.append(f"left out {error.source}: {error.message}")
            elif skip_broken:
                self._leave_out(found, error)
            else:
                fix = f"{error.fix} To leave out such files, pass --skip-broken.".lstrip()
                raise UsageError(error.message, fix, error.source) from None
        return []

    def _leave_out(self, found: ReportPath, error: UsageError) -> None:
        """The file may have held a failure, so its build must not pass without it."""
        message = f"left out {error.source}: {error.message}"
        self._notes.append(f"{message}, so its build is no pass")
        severity = Severity.FAILURE if isinstance(error, Malformed) else Severity.INCOMPLETE
        with contextlib.suppress(UsageError):  # No build has a commit that cannot be resolved.
            labels = structs.replace(found.labels, commit=self._commit(found.labels.commit))
            self._unread[_of_build(labels)].append(Remark(severity, message))

    def _describe(self, found: ReportPath, suites: list[JunitSuite]) -> ReportFile:
        labels = found.labels
        try:
            labels = structs.replace(labels, commit=self._commit(labels.commit))
            for name in {suite.name for suite in suites}:
                self._place(labels.stage, labels.hardware, name)
        except UsageError as error:
            raise UsageError(error.message, error.fix, Source(str(found.path))) from None
        began = min((suite.began for suite in suites if suite.began), default=None)
        # Without a time in it, a file of quick tests can be the same in every build.
        given = labels if found.labels.commit else found.labels
        digest, former = (
            hashlib.sha256(msgspec.json.encode((content, None if began else given))).hexdigest()
            for content in (
                list(map(_content, suites)),
                [one for one in map(_as_formerly_read, suites) if one["cases"]],
            )
        )
        return ReportFile(found.path, digest, former, labels, began)

    def _resolve(self, revision: str | None) -> str | None:
        commit = git.commit_of(self._project.root, revision or "HEAD")
        if commit or not revision:
            return commit
        if not _WHOLE_HASH.fullmatch(revision.lower()):
            raise UsageError(f"{revision!r} is no commit here", "Fetch it, or give its whole hash.")
        self._notes.append(f"git lacks {revision[:10]}, so its tests are named by today's files")
        self._lacking.add(revision.lower())
        return revision.lower()

    def group(self, files: Iterable[ReportFile], began: float | None) -> list[CiBuild]:
        """Oldest first. `began` overrides the times in the files."""
        groups = defaultdict(list)
        for file in files:
            groups[_of_build(file.labels)].append(file)
        root, builds = self._project.root, []
        current = git.branch_of(root)
        merged = self._in_head({one.commit for one in groups if one.commit and not one.branch})
        for labels, own in groups.items():
            commit, branch = labels.commit, labels.branch
            if not branch and commit in merged:
                branch = current
            when = began or min((file.began for file in own if file.began), default=None)
            if not when and commit:
                committed = git.git(root, "rev-list", "-1", "--timestamp", commit) or "0"
                when = float(committed.split()[0])
            when = min(when or time.time(), time.time())
            builds.append(CiBuild(commit, branch, when, own, self._unread[labels]))
        return sorted(builds, key=lambda build: build.began)

    def _in_head(self, commits: set[str]) -> set[str]:
        """Asks once, since git would walk the history anew for each."""
        present = commits - self._lacking
        revisions = "".join(f"{one}\n" for one in (*present, "^HEAD"))
        try:
            others = git.run_git(self._project.root, "rev-list", "--stdin", input=revisions)
        except git.GitError:
            return set()
        return present.difference(others.split())

    def learn_names(self, builds: Sequence[CiBuild]) -> None:
        """So that a test has one id in all builds, even in those that lack its namesake."""
        for build in builds if len(builds) > 1 else ():
            for plan, reports in self._reports_of(build):
                if has_namesakes(suite for own in reports.values() for suite in own):
                    nodes = NodeIds(self._files_at(build.commit), plan.config)
                    self._namers[plan.name].sessions(reports, nodes)

    def stages_of(self, build: CiBuild) -> Iterator[BuiltStage]:
        for plan, reports in self._reports_of(build):
            nodes = NodeIds(self._files_at(build.commit), plan.config)
            results = results_of(self._namers[plan.name].sessions(reports, nodes), plan.name)
            root = (self._project.root / plan.config.root).resolve()
            results = masked(results, self._secrets, root)
            self._guessed |= nodes.guessed
            yield BuiltStage(plan, results, [sum(map(seconds_of, own)) for own in reports.values()])

    def _reports_of(self, build: CiBuild) -> list[tuple[StagePlan, Reports]]:
        plans: dict[str, StagePlan] = {}
        suites: dict[str, dict[Path, list[JunitSuite]]] = defaultdict(lambda: defaultdict(list))
        for file in build.files:
            for suite in read_junit(file.path):
                plan = self._place(file.labels.stage, file.labels.hardware, suite.name)
                plans[plan.name] = plan
                suites[plan.name][file.path].append(suite)
        return [(plan, suites[name]) for name, plan in plans.items()]

    def _list_files(self, commit: str | None) -> ModuleFiles:
        project = self._project
        top = project.top or project.root
        listed = commit and git.git(top, "ls-tree", "-r", "-z", "--name-only", commit)
        paths = listed.split("\0") if listed else []
        # Today's stand in for a submodule's files, and for those of a commit that git lacks.
        if not paths or ".gitmodules" in paths:
            paths = list({*paths, *self._todays_paths})
        return ModuleFiles(paths, str(project.root.relative_to(top)))

    @functools.cached_property
    def _todays_paths(self) -> list[str]:
        return [file.path for file in self._project.files()]


def _of_build(labels: Labels) -> Labels:
    return structs.replace(labels, stage=None)


def _content(suite: JunitSuite) -> dict[str, object]:
    """What a digest is taken of. Another field would make every imported file look new."""
    return {field: getattr(suite, field) for field in ("name", "seconds", "began", "cases")}


def _as_formerly_read(suite: JunitSuite) -> dict[str, object]:
    """What the stored digests of earlier versions were taken of."""
    fields = ("classname", "name", "seconds", "status", "marks", "properties")
    written = (case for case in suite.cases if case.name not in (WHOLE_SUITE, NAMELESS))
    cases = [{field: getattr(case, field) for field in fields} for case in written]
    return _content(suite) | {"cases": cases}
