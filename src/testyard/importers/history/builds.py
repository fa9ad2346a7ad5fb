"""Sorts JUnit files into the builds that they are of."""

import functools
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from testyard.core.model.errors import Source, UsageError
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Result
from testyard.core.model.units import count
from testyard.core.workspace import git
from testyard.core.workspace.project import Project
from testyard.importers.junit.masking import masked
from testyard.importers.junit.names import Files, Namer
from testyard.importers.junit.paths import Found, Labels
from testyard.importers.junit.reader import NotJunit, Suite, read_junit
from testyard.importers.junit.results import results_of
from testyard.importers.junit.stages import Stages

_WHOLE_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class ReportFile(Struct, frozen=True):
    path: Path
    digest: str
    labels: Labels
    began: float | None


class Build(Struct, frozen=True):
    commit: str | None
    branch: str | None
    began: float
    files: list[ReportFile]


class BuiltStage(Struct, frozen=True):
    plan: StagePlan
    results: list[Result]
    shard_seconds: list[float]  # a file each


class Builds:
    """Each file is read twice, so that all are checked first and one build is in memory at once."""

    def __init__(self, project: Project, stages: Stages, secrets: Collection[str]) -> None:
        self._secrets = secrets
        self._project = project
        self._stages = stages
        self._commit = functools.cache(self._resolve)
        self._guessed: set[str] = set()
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        notes = [*self._notes, *self._stages.notes]
        if guessed := sorted(self._guessed):
            files = count(len(guessed), "test file")
            notes.append(f"git has no single match for {files}, such as {guessed[0]}")
        return notes

    def survey(self, found: Iterable[Found], skip_broken: bool) -> list[ReportFile]:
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

    def _read(self, found: Found, skip_broken: bool) -> list[Suite]:
        try:
            if suites := read_junit(found.path):
                return suites
            self._notes.append(f"{found.path} holds no test")
        except UsageError as error:
            if skip_broken or (isinstance(error, NotJunit) and not found.is_named):
                self._notes.append(f"left out {error.source}: {error.message}")
            else:
                fix = f"{error.fix} To leave out such files, pass --skip-broken.".lstrip()
                raise UsageError(error.message, fix, error.source) from None
        return []

    def _describe(self, found: Found, suites: list[Suite]) -> ReportFile:
        labels = found.labels
        try:
            labels = msgspec.structs.replace(labels, commit=self._commit(labels.commit))
            for name in {suite.name for suite in suites}:
                self._stages.place(labels.stage, labels.hardware, name)
        except UsageError as error:
            raise UsageError(error.message, error.fix, Source(str(found.path))) from None
        began = min((suite.began for suite in suites if suite.began), default=None)
        # Without a time in it, a file of quick tests can be the same in every build.
        given = labels if found.labels.commit else found.labels
        content = msgspec.json.encode((suites, None if began else given))
        return ReportFile(found.path, hashlib.sha256(content).hexdigest(), labels, began)

    def _resolve(self, revision: str | None) -> str | None:
        commit = git.commit_of(self._project.root, revision or "HEAD")
        if commit or not revision:
            return commit
        if not _WHOLE_HASH.fullmatch(revision.lower()):
            raise UsageError(f"{revision!r} is no commit here", "Fetch it, or give its whole hash.")
        self._notes.append(f"git lacks {revision[:10]}, so its tests are named by today's files")
        return revision.lower()

    def group(self, files: Iterable[ReportFile], began: float | None) -> list[Build]:
        """Oldest first. `began` overrides the times in the files."""
        groups = defaultdict(list)
        for file in files:
            groups[msgspec.structs.replace(file.labels, stage=None)].append(file)
        root, builds = self._project.root, []
        current = git.branch_of(root)
        for labels, own in groups.items():
            commit, branch = labels.commit, labels.branch
            if not branch and commit:
                is_on_it = git.git(root, "merge-base", "--is-ancestor", commit, "HEAD") is not None
                branch = current if is_on_it else None
            when = began or min((file.began for file in own if file.began), default=None)
            if not when and commit:
                when = float(
                    (git.git(root, "rev-list", "-1", "--timestamp", commit) or "0").split()[0]
                )
            builds.append(Build(commit, branch, min(when or time.time(), time.time()), own))
        return sorted(builds, key=lambda build: build.began)

    def stages_of(self, build: Build) -> Iterator[BuiltStage]:
        plans: dict[str, StagePlan] = {}
        suites: dict[str, dict[Path, list[Suite]]] = defaultdict(lambda: defaultdict(list))
        for file in build.files:
            for suite in read_junit(file.path):
                plan = self._stages.place(file.labels.stage, file.labels.hardware, suite.name)
                plans[plan.name] = plan
                suites[plan.name][file.path].append(suite)
        tree = self._files_at(build.commit)
        for name, plan in plans.items():
            namer, shards = Namer(tree, plan.config), suites[name].values()
            results = results_of((suite for shard in shards for suite in shard), name, namer)
            results = masked(
                results, self._secrets, (self._project.root / plan.config.root).resolve()
            )
            self._guessed |= namer.guessed
            yield BuiltStage(plan, results, [sum(map(_seconds, shard)) for shard in shards])

    def _files_at(self, commit: str | None) -> Files:
        project = self._project
        top = project.top or project.root
        listed = commit and git.git(top, "ls-tree", "-r", "-z", "--name-only", commit)
        paths = listed.split("\0") if listed else []
        # Today's stand in for a submodule's files, and for those of a commit that git lacks.
        if not paths or ".gitmodules" in paths:
            paths = list({*paths, *self._todays_paths})
        return Files(paths, str(project.root.relative_to(top)))

    @functools.cached_property
    def _todays_paths(self) -> list[str]:
        return [file.path for file in self._project.files()]


def _seconds(suite: Suite) -> float:
    """Tests that ran side by side add up to more than their suite. CTest rounds a suite's down."""
    cases = sum(case.seconds for case in suite.cases)
    return cases if not suite.seconds or 0 < cases - suite.seconds < 1 else suite.seconds
