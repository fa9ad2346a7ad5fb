"""Finds the files of a layer that are copies of the build's context, and digests all the others."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from .wheel import EMPTY, FAULTS, READ, Wheel, blob_id, digest_of, without_version

_MAX_SOURCE = 64 << 20
_LITTER = re.compile(
    r".*/\.cache/(pip|uv)(/.*)?|.*/__pycache__"
    r"|/var/(cache/(apt|ldconfig)|lib/apt/lists|log/(apt|dpkg\.log|alternatives\.log))(/.*)?"
)
_UNCHECKED = b"\1\0\0\0"  # the flags of bytecode that Python does not hold against its source
_SITE = re.compile(r".*?/(site|dist)-packages(?=/|$)")
_ABOUT = re.compile(r".*\.(dist|egg)-info(?=/)")
_NATIVE = re.compile(r"\.(a|o|so|ptx|cubin|fatbin|hsaco)$")
_FOLDER, _FILE = tarfile.DIRTYPE.decode(), tarfile.REGTYPE.decode()


class _Entry(NamedTuple):
    kind: str
    content: str  # git's id, or where a link leads
    attributes: str = ""
    is_native: bool = False


@dataclass
class Layer:
    rest: str = ""  # the digest of what is neither in `files` nor among the binaries
    binaries: str = ""
    sites: list[str] = field(default_factory=list)  # its folders of installed packages
    files: dict[str, str] = field(default_factory=dict)  # by path: the id
    roots: dict[str, str] = field(default_factory=dict)  # by path: the folder that it was copied to


class Context:
    """The files that the build could copy. Only those whose name a layer has too are read."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._ids: dict[str, dict[str, list[str]]] = {}
        for folder, folders, files in os.walk(top):
            folders[:] = [] if "pyvenv.cfg" in files else set(folders) - {".git", ".testyard"}
            for name in files:
                self._paths[name].append(f"{folder[len(top) :]}/{name}")

    def sources_of(self, path: str, content: str) -> list[str]:
        """Those of the same name and content. Each begins with a slash."""
        name = posixpath.basename(path)
        if name in self._paths and name not in self._ids:
            self._ids[name] = defaultdict(list)
            for source in sorted(self._paths[name]):
                file = Path(self._top + source)
                if file.is_file() and (size := file.stat().st_size) <= _MAX_SOURCE:
                    with suppress(PermissionError), file.open("rb") as opened:
                        self._ids[name][blob_id(opened, size)].append(source)
        return self._ids.get(name, {}).get(content, [])


class LayerReader:
    def __init__(self, context: Context, scratch: Path) -> None:
        self._context = context
        self._spooled = scratch / "wheel"
        self._entries: dict[str, _Entry] = {}
        self._records: dict[str, str] = {}  # by the folder that tells of a package: its RECORD
        self._own: set[str] = set()  # those folders of the project, and its wheels

    def read(self, file: IO[bytes]) -> Layer:
        with tarfile.open(fileobj=file, mode="r|*") as tar:
            for member in tar:
                self._add(tar, member)
        entries = {path: one for path, one in self._entries.items() if not _LITTER.fullmatch(path)}
        layer = Layer(sites=sorted({found[0] for found in map(_SITE.match, entries) if found}))
        layer.roots = dict(self._copies(entries))
        layer.files = {path: entries[path].content for path in layer.roots}
        self._own.update(one for one in self._records if self._installed_a_copy(one, layer))
        for path, entry in entries.items():
            own = path if path in self._own else _about(path)
            if own in self._own and entry.kind == _FILE:
                layer.files[path], layer.roots[path] = READ + entry.content, own
        # The tree's own repository is no input either.
        repositories = tuple({f"{root}/.git/" for root in layer.roots.values()})
        folders = {folder for path in layer.files for folder in _above(path)}
        rest: list[tuple[str, _Entry]] = []
        binaries: list[tuple[str, _Entry]] = []
        attributes = set()
        for path, entry in entries.items():
            is_told = path in layer.files and not path.endswith("-info/entry_points.txt")
            if is_told or (path in folders and entry.kind == _FOLDER):
                attributes.add(entry.attributes)
            elif not f"{path}/".startswith(repositories):
                is_own = path in layer.files or path.partition(".whl/")[0] + ".whl" in self._own
                name = without_version(path) if is_own else path
                (binaries if entry.is_native else rest).append((name, entry))
        layer.rest = digest_of([sorted(rest), sorted(attributes)])
        layer.binaries = digest_of(sorted(binaries))
        return layer

    def _add(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        path = _absolute(member.name)
        extended = sorted(one for one in member.pax_headers.items() if "xattr" in one[0])
        attributes = repr((member.mode, member.uid, member.gid, extended))
        if member.islnk() and (linked := self._entries.get(_absolute(member.linkname))):
            self._entries[path] = linked
        elif not (member.isreg() and (file := tar.extractfile(member))):
            self._entries[path] = _Entry(member.type.decode(), member.linkname, attributes)
        elif path.endswith(".whl"):
            self._entries[path] = _Entry(_FILE, self._add_wheel(path, file), attributes)
        else:
            about, name = posixpath.split(path)
            is_telling = about.endswith(".dist-info") and name in ("RECORD", "direct_url.json")
            start = file.read(_MAX_SOURCE if is_telling else 8)
            if about.endswith("/__pycache__") and name.endswith(".pyc") and start[4:] != _UNCHECKED:
                return
            if is_telling and name == "RECORD":
                self._records[about] = start.decode(errors="replace")
            is_built_here = about.endswith(".egg-info") and not _SITE.match(about)
            if is_built_here or (is_telling and re.search(rb'"editable":\s*true', start)):
                self._own.add(about)
            is_native = start.startswith(b"\x7fELF") or bool(_NATIVE.search(name))
            content = blob_id(file, member.size, start)
            self._entries[path] = _Entry(_FILE, content, attributes, is_native)

    def _add_wheel(self, path: str, file: IO[bytes]) -> str:
        """The project's own counts as a folder of its members too. Returns its id."""
        with self._spooled.open("wb") as spooled:
            shutil.copyfileobj(file, spooled)
        ids: dict[str, str] = {}
        with suppress(*FAULTS), Wheel(self._spooled) as wheel:
            ids = {f"{path}/{name}": content for name, content in wheel.ids().items()}
        modules = (one for one in ids.items() if one[0].endswith(".py") and one[1] != EMPTY)
        if any(self._context.sources_of(*one) for one in modules):
            self._own.update([path], filter(None, map(_about, ids)))
            for name, content in ids.items():
                self._entries[name] = _Entry(_FILE, content, "", bool(_NATIVE.search(name)))
        with self._spooled.open("rb") as spooled:
            return blob_id(spooled, self._spooled.stat().st_size)

    def _copies(self, entries: dict[str, _Entry]) -> Iterator[tuple[str, str]]:
        """Other packages have empty files and licences too, so those count only among others."""
        doubtful, moves = {}, set()
        for path, entry in entries.items():
            if entry.kind != _FILE or _about(path) or path in self._own:
                continue
            sources = self._context.sources_of(path, entry.content)
            if entry.content == EMPTY or (_SITE.match(path) and not path.endswith(".py")):
                doubtful[path] = sources
            elif sources:
                move = min((_move(path, one) for one in sources), key=lambda one: len(one[0]))
                moves.add(move)
                yield path, move[0]
        for path, sources in doubtful.items():
            for root, origin in sorted(moves) if sources else ():
                if path.startswith(f"{root}/") and origin + path[len(root) :] in sources:
                    yield path, root
                    break

    def _installed_a_copy(self, about: str, layer: Layer) -> bool:
        site, lines = posixpath.dirname(about), self._records[about].splitlines()
        return any(f"{site}/{line.partition(',')[0]}" in layer.files for line in lines)


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _about(path: str) -> str:
    found = _ABOUT.match(path)
    return found[0] if found else ""


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _move(copy: str, source: str) -> tuple[str, str]:
    """Both paths without their common end."""
    while source and copy.rpartition("/")[2] == source.rpartition("/")[2]:
        copy, source = copy.rpartition("/")[0], source.rpartition("/")[0]
    return copy, source
