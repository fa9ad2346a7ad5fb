"""Makes one footprint out of the journal that all the processes of a launch have written."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse
from pathlib import Path

from ..events import Footprint, open_plain_file
from ..masking import Mask, holds_secret
from . import journal as j
from .paths import NOISE, TEMPORARY

MOST_NAMES = 100_000
MOST_BYTES = 8 << 20  # of all names together
_MOST_JOURNAL = 256 << 20
_RECORD = re.compile("([^\0])([^\0]*)\0([^\0]*)\0")
_USES = (j.READ, j.LISTED, j.PROBED, j.ARGUMENT, j.CODE, j.SOUGHT)
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_COMPILED = ("/torchinductor_", "_cache_dir/", "/vllm_cache_root/")  # filed under their content

Records = dict[str, set[tuple[str, str]]]  # by kind


class Merger:
    def __init__(self, footprint: Footprint, areas: dict[str, str], began: int) -> None:
        """`began` is by the clock of the scratch folder."""
        self._footprint, self._began = footprint, began
        self._folders = {n: one for one, n in areas.items() if n not in (NOISE, TEMPORARY)}

    def merge(self, file: Path, needs_main: bool, mask: Mask) -> Footprint:
        footprint = self._footprint
        try:
            records = self._without_its_own(_records_in(file))
        except (OSError, ValueError):
            footprint.gap = "its record is damaged"
            return footprint
        gaps = sorted(first for first, _ in records[j.GAP])
        gaps += ["pytest left no record"] if needs_main and not records[j.MAIN] else []
        gaps += ["a process could not write its record"] * os.path.exists(f"{file}{j.LACK}")
        footprint.gap = gaps[0][:200] if gaps else ""
        self._fill(records)
        _bound(footprint, mask)
        return footprint

    def _without_its_own(self, journal: Iterator[tuple[str, str, str]]) -> Records:
        """What the launch has made is no input from then on."""
        records: Records = defaultdict(set)
        own: set[str] = set()
        for kind, first, second in journal:
            is_own = bool(own) and not own.isdisjoint(_upwards(first))
            if kind in (j.CREATED, j.REPLACED):
                own.add(first)
                records[j.WRITTEN].add((first, ""))
                if kind == j.CREATED and not is_own and not first.startswith("/"):
                    records[j.PROBED].add((first, ""))  # Another commit may bring it.
            elif not (is_own and kind in _USES):
                records[kind].add((first, second))
        return records

    def _fill(self, records: Records) -> None:
        footprint = self._footprint
        sets = defaultdict(set, {kind: {one for one, _ in some} for kind, some in records.items()})
        read, listed, probed = sets[j.READ], sets[j.LISTED], sets[j.PROBED]
        answered = sets[j.BEGAN] - {""}
        folders = set(filter(self._is_folder, read))  # It only opened these.
        read -= folders
        probed |= folders
        read |= sets[j.ARGUMENT]
        listed |= set(filter(self._is_folder, sets[j.ARGUMENT]))
        read |= set(filter(self._was_there, sets[j.TEMPORARY_CODE]))
        code: dict[str, set[str]] = defaultdict(set)
        for file, function in records[j.CODE]:
            code[file].update(filter(None, [function]))
        if sets[j.OWING] - sets[j.SETTLED]:  # Any function of these may have run unseen.
            read |= set(code)
        for file in [one for one in code if not os.path.exists(self._path(one))]:
            read.add(file)
            del code[file]
        if sets[j.COPY]:
            self._to_sources(sets, code)
        unseen = {name for name, token in records[j.STARTING] if token not in answered}
        footprint.read, footprint.listed = sorted(read), sorted(listed)
        footprint.probed = sorted(probed - read)
        footprint.written = sorted(filterfalse(self._is_untouched, sets[j.WRITTEN]))
        footprint.variables, footprint.programs = sorted(sets[j.VARIABLE]), sorted(unseen)
        footprint.has_all_variables = bool(unseen or sets[j.ALL_VARIABLES])
        footprint.code = {file: sorted(code[file]) for file in sorted(code)}
        footprint.reads_docstrings = bool(sets[j.DOCSTRINGS])
        footprint.sought = sorted(sets[j.SOUGHT])

    def _to_sources(self, sets: dict[str, set[str]], code: dict[str, set[str]]) -> None:
        """An installed file stands for its source if they are equal. Any other stays absolute."""
        top, copies = Path(self._folders[""]), sets[j.COPY]

        @cache
        def source_of(copy: str) -> Path | None:
            name = os.path.basename(copy)
            found = (one for depth in range(4) for one in top.glob(f"{'[!.]*/' * depth}{name}"))
            sample = "__init__.py" if os.path.exists(f"{copy}/__init__.py") else ""
            fitting = [one for one in found if "build" not in one.relative_to(top).parts]
            fitting = [one for one in fitting if _are_alike(Path(copy, sample), one / sample)]
            return fitting[0] if len(fitting) == 1 else None

        def mapped(name: str, is_content: bool) -> str:
            copy = next((one for one in _upwards(name) if one in copies), None)
            if not copy or not (source := source_of(copy)):
                return name
            path = source / os.path.relpath(name, copy)
            if is_content and os.path.exists(name) and not _are_alike(Path(name), path):
                return name
            for folder in (one for one in source.parents if one.is_relative_to(top)):
                built_by.update(os.path.relpath(folder / one, top) for one in _BUILD_FILES)
            return os.path.relpath(path, top)

        built_by: set[str] = set()
        for file in [one for one in code if one.startswith("/")]:
            functions = code.pop(file)
            if (name := mapped(file, True)) == file:
                sets[j.READ].add(file)
            else:
                code[name] |= functions
        for kind in (j.READ, j.LISTED, j.PROBED, j.SOUGHT):
            names = {mapped(name, kind == j.READ) for name in sets[kind]}
            sets[kind].clear()
            sets[kind].update(one for one in names if kind != j.SOUGHT or not one.startswith("/"))
        sets[j.READ].update(one for one in built_by if (top / one).exists())

    def _path(self, name: str) -> str:
        for area in _upwards(name):
            if area in self._folders and not name.startswith("/"):
                return self._folders[area] + name[len(area) :]
        return os.path.join(self._folders.get("", "/"), name)

    def _is_folder(self, name: str) -> bool:
        return os.path.isdir(self._path(name))

    def _is_untouched(self, name: str) -> bool:
        """It was only opened for writing, as `numpy.memmap` does, or a link to it was removed."""
        with contextlib.suppress(OSError, ValueError):
            return os.lstat(self._path(name)).st_ctime_ns < self._began
        return False

    def _was_there(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            is_older = os.stat(path).st_ctime_ns < self._began
            return is_older and not any(part in path for part in _COMPILED)
        return False


def _records_in(file: Path) -> Iterator[tuple[str, str, str]]:
    with open(open_plain_file(file), "rb") as stream:
        data = stream.read(_MOST_JOURNAL)
    if len(data) == _MOST_JOURNAL:
        yield j.GAP, j.TOO_MUCH, ""
        return
    text, at = data.decode("utf-8", "surrogatepass"), 0
    known: set[str] = set()  # Each child tells much the same.
    while at < len(text) and len(known) <= j.MOST_RECORDS:
        if not (record := _RECORD.match(text, at)):
            raise ValueError("a record is cut off")
        at = record.end()
        if record[0] not in known:
            known.add(record[0])
            yield record[1], record[2], record[3]
    if at < len(text):
        yield j.GAP, j.TOO_MUCH, ""


def _upwards(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition("/")[0]


def _are_alike(copy: Path, source: Path) -> bool:
    with contextlib.suppress(OSError):
        return source.is_dir() if copy.is_dir() else filecmp.cmp(copy, source, shallow=False)
    return False


def _bound(footprint: Footprint, mask: Mask) -> None:
    """With a gap, the lists that remain still tell of what lies outside the tree."""
    lists = [one for one in vars(footprint).values() if isinstance(one, list)]
    lists += [files := list(footprint.code), *footprint.code.values()]
    count = size = 0
    for names in lists:
        kept = []
        for name in names:
            count, size = count + 1, size + len(name)
            if count > MOST_NAMES or size > MOST_BYTES:
                footprint.gap = footprint.gap or j.TOO_MUCH
            elif not name.isascii() and name != name.encode(errors="replace").decode():
                footprint.gap = footprint.gap or "a name that it used is not UTF-8"
            elif mask and _is_secret(mask, name):
                footprint.gap = footprint.gap or "a name that it used holds a secret"
            else:
                kept.append(name)
        names[:] = kept
    footprint.code = {file: footprint.code[file] for file in files}


def _is_secret(mask: Mask, name: str) -> bool:
    """A name in the project may share a word with a secret."""
    return mask.text(name) != name if name.startswith("/") else holds_secret(mask, name)
