"""Cuts a pytest step into units: a file, or a fixed group of files, in a process of its own.

Only pytest knows which files it collects, and planning must not ask it. So the files here are a
guess, and a last unit collects whatever the guess has missed. A wrong guess costs time, not a test.
"""

import fnmatch
import glob
import os
import posixpath
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from testyard.core.config.addopts import addopts_of, files_above, pytest_settings
from testyard.core.model.history import Groups, History, startup_key
from testyard.core.model.request import words_of
from testyard.core.planning.steps import Draft
from testyard.core.workspace.tree import NOT_COLLECTED
from testyard.worker.ids import EVERYTHING, covers, file_of, may_cover_part, scopes_of
from testyard.worker.job import Mark, PytestStep, Suite

_NAMES_OTHER_TESTS = re.compile(rb"mark\.(dependency|depends|order)\b|pytest_dependency")
_MOST_READ = 1 << 20  # bytes of a file
_COSTLY_START = 1.0  # seconds
_LEAST_SAVED = 5.0
_WORK_PER_START = 3


def cut_into_units(project: Path, stage: str, history: History, draft: Draft) -> list[Draft]:
    step = draft.step
    if not isinstance(step, PytestStep):
        return [draft]
    suite = replace(step.suite, is_unit=True, whole=step.name)
    if draft.entries.get(EVERYTHING, EVERYTHING) != EVERYTHING:  # A command line stays as it is.
        return [Draft(replace(step, suite=suite), draft.entries)]
    layout = _Layout(project, suite)
    files = list(dict.fromkeys(layout.test_files()))
    parts = _Parts(suite, files, narrows_paths=not layout.differs_by_folder())
    tied = [file for file in files if _NAMES_OTHER_TESTS.search(_start_of(layout.root / file))]
    groups = () if suite.isolate else history.groups.get(startup_key(stage, step.name), ())
    suites = {f"{step.name}: {one[0]}": parts.of(one) for one in _units(files, [tied, *groups])}
    if folders := [scope for scope in suite.scopes if file_of(scope) not in parts.scopes]:
        required = tuple(scope for scope in suite.required if scope in folders)
        marks = tuple(mark for mark in suite.marks if file_of(mark.scope) not in parts.scopes)
        paths = tuple(p for p in suite.paths if p not in parts.scopes or not parts.narrows_paths)
        suites[step.name] = replace(
            suite, others=tuple(files), scopes=tuple(folders), required=required, marks=marks,
            paths=paths,
        )  # fmt: skip
    return [
        Draft(replace(step, name=name, suite=one), {s: draft.entries.get(s, s) for s in one.scopes})
        for name, one in suites.items()
    ]


def _units(files: list[str], groups: Iterable[Sequence[str]]) -> list[list[str]]:
    """In the order of their first files."""
    number: dict[str, int] = {}
    for at, group in enumerate(groups):
        number.update({file: at for file in group if file not in number})
    units: dict[str | int, list[str]] = defaultdict(list)
    for file in files:
        units[number.get(file, file)].append(file)
    return list(units.values())


def _start_of(file: Path) -> bytes:
    if file.is_symlink() or not file.is_file() or not os.access(file, os.R_OK):
        return b""
    with file.open("rb") as opened:
        return opened.read(_MOST_READ)


class _Layout:
    """Where pytest is likely to find the suite's tests."""

    def __init__(self, project: Path, suite: Suite) -> None:
        self._suite = suite
        self.root, self._cwd = project / suite.root, project / suite.cwd
        self._paths = [self.root / path for path in suite.paths]
        folders = [one if one.is_dir() else one.parent for one in self._paths]
        self._common = Path(os.path.commonpath(folders or [self._cwd]))
        self._folders = set(folders)
        candidates = files_above(self._common, project)
        self._ini, self._settings = pytest_settings(candidates)
        self._args = [*addopts_of(candidates), *suite.args]

    def _setting(self, name: str) -> list[str]:
        value = self._settings.get(name, "")
        return list(map(str, value)) if isinstance(value, list) else words_of(str(value))

    def test_files(self) -> Iterator[str]:
        patterns = self._setting("python_files") or ["test_*.py", "*_test.py"]
        patterns += ["*.py"] if {"--doctest-modules", "--doctest-plus"} & {*self._args} else []
        is_wanted = _matcher(patterns)
        is_skipped = _matcher(self._setting("norecursedirs"))
        given = " ".join(self._args)
        ignored = {str(self._cwd / one) for one in re.findall(r"--ignore[= ](\S+)", given)}
        for start in self._starts():
            if start.is_file():
                yield os.path.relpath(start, self.root)
            for folder, folders, names in os.walk(start):
                if "pyvenv.cfg" in names or folder in ignored:
                    folders.clear()
                    continue
                kept = (n for n in folders if not (NOT_COLLECTED.fullmatch(n) or is_skipped(n)))
                folders[:] = sorted(kept)
                inner = os.path.relpath(folder, self.root)
                for name in sorted(filter(is_wanted, names)):
                    if name != "conftest.py" and os.path.join(folder, name) not in ignored:
                        yield name if inner == "." else f"{inner}/{name}"

    def _starts(self) -> list[Path]:
        if self._paths:
            return self._paths
        pairs = pairwise(["", *self._suite.args])
        words = (word for before, word in pairs if "=" in before or not before.startswith("-"))
        if named := [self._cwd / word for word in words if os.path.exists(self._cwd / word)]:
            return named
        is_at_ini = self._ini and self._ini.parent == self._cwd
        patterns = self._setting("testpaths") if is_at_ini else []
        inside = (one for one in patterns if not (one.startswith("/") or ".." in one))
        found = (name for one in inside for name in sorted(glob.glob(one, root_dir=self._cwd)))
        return [self._cwd / name for name in found] or [self._cwd]

    def differs_by_folder(self) -> bool:
        """Whether pytest might be set up in another way if it were given only some of the paths."""
        above = {one for folder in self._folders for one in (folder, *folder.parents)}
        return any(
            pytest_settings(files_above(one, one))[0]
            or b"pytest_addoption" in _start_of(one / "conftest.py")
            for one in above
            if self._common in one.parents
        )


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


class _Parts:
    """What a suite says of each file, indexed once, since it may have thousands."""

    def __init__(self, suite: Suite, files: Sequence[str], narrows_paths: bool) -> None:
        self._suite, self.narrows_paths = suite, narrows_paths
        self._rank = {scope: at for at, scope in enumerate(suite.scopes)}
        self._paths, self._required = set(suite.paths), set(suite.required)
        self._marks: dict[str, list[Mark]] = defaultdict(list)
        for mark in suite.marks:
            self._marks[file_of(mark.scope)].append(mark)
        self.scopes: dict[str, dict[str, int]] = {file: {} for file in files}  # with their ranks
        for scope, rank in self._rank.items():
            self.scopes.get(file_of(scope), {})[scope] = rank
        for file, own in self.scopes.items():
            if ranks := [self._rank[one] for one in scopes_of(file) if one in self._rank]:
                own[file] = ranks[0]

    def of(self, files: Sequence[str]) -> Suite:
        suite = self._suite
        ranks = {scope: rank for file in files for scope, rank in self.scopes[file].items()}
        scopes = tuple(sorted(ranks, key=ranks.__getitem__))
        around = dict.fromkeys(scope for file in files for scope in scopes_of(file))
        paths = tuple(one for one in around if one in self._paths)
        return replace(
            suite,
            only=tuple(files),
            paths=paths if self.narrows_paths else suite.paths,
            scopes=scopes,
            required=tuple(scope for scope in scopes if scope in self._required),
            marks=tuple(mark for scope in around for mark in self._marks.get(scope, ())),
            unfit={
                pattern: why
                for pattern, why in suite.unfit.items()
                if any(covers(pattern, file) or may_cover_part(pattern, file) for file in files)
            },
        )


def new_groups(starts: Sequence[float], seconds: Mapping[str, float]) -> Groups:
    """Packs files that take less time than a few starts. `seconds` are of those that ran alone."""
    start = statistics.median(starts) if starts else 0
    enough = _WORK_PER_START * start
    groups: list[list[str]] = []
    work = enough
    for file in sorted(seconds, key=posixpath.split) if start >= _COSTLY_START else ():
        if seconds[file] < enough:
            if work >= enough:
                groups.append([])
                work = 0
            groups[-1].append(file)
            work += seconds[file]
    is_worthwhile = sum(len(group) - 1 for group in groups) * start >= _LEAST_SAVED
    return tuple(tuple(group) for group in groups if len(group) > 1 and is_worthwhile)
