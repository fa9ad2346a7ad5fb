"""Requirements as pip and uv read them: from requirements files, `pyproject.toml` and `uv.lock`."""

import posixpath
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from testyard.stack.environment import Include, Install, Package
from testyard.stack.files import FileSystem, Unreadable, resolve
from testyard.stack.shell.commands import Arguments
from testyard.stack.shell.words import Expander
from testyard.stack.text import Text, joined

_REQUIREMENTS = ("-r", "--requirement", "--requirements")
_CONSTRAINTS = ("-c", "--constraint", "--constraints")
_INDEXES = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "-f",
    "--find-links",
    "--index",
    "--default-index",
)
FILE_OPTIONS = " ".join((*_REQUIREMENTS, *_CONSTRAINTS, *_INDEXES))

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(?=\s*(?:[\[=<>~!@;]|$))")
_WHEEL = re.compile(r"(?:^|/)([A-Za-z]\w*)-(\d[^-/]*)-[^/]*\.whl(?:#.*)?$")
_GIT = re.compile(r"git\+\w+://(?:[^/]*@)?[^@#]*/([\w.-]+?)(?:\.git)?/?(?:[@#].*)?$")

_load = lru_cache(maxsize=16)(tomllib.loads)


def parse_package(text: Text, is_constraint: bool = False) -> Package | None:
    """None for what names no package, such as a folder."""
    marker, specifier = None, None
    if wheel := _WHEEL.search(text):
        name, version = wheel[1], wheel[2].replace("%2B", "+")
        if re.fullmatch(r"[\d.]*\d(\+\w+)?", version):
            specifier = SpecifierSet(f"=={version}")
        source = text.at(wheel.start(2))
    elif git := _GIT.match(text):
        name, source = git[1], text.at(len(text) - 1)
    elif (named := _NAME.match(text)) and not text.endswith((".whl", ".gz", ".zip")):
        name, rest = named[0], text.cut(named.end())
        source = rest.source if re.search(r"\d", rest) else text.at(0)
        try:
            parsed = Requirement(text)
            marker, specifier = parsed.marker, None if parsed.url else parsed.specifier
        except InvalidRequirement:
            if text.known and "@" not in text:
                return None
    else:
        return None
    return Package(canonicalize_name(name), text, specifier, source, marker, is_constraint)


class RequirementFiles:
    """Adds what files hold to an install."""

    def __init__(self, fs: FileSystem, install: Install, env: Mapping[str, Text]) -> None:
        self._fs = fs
        self._install = install
        self._expander = Expander(env.get)
        self._seen: set[str] = set()

    def follow(
        self, options: Arguments, folder: str, is_certain: bool, limits: bool = False
    ) -> None:
        self._install.indexes += options.all(*_INDEXES)
        for name in options.all(*_REQUIREMENTS):
            self.read(name, folder, is_certain, limits)
        for name in options.all(*_CONSTRAINTS):
            self.read(name, folder, is_certain, True)

    def read(self, name: Text, folder: str, is_certain: bool, limits: bool) -> None:
        path = resolve(folder, name)
        if path in self._seen or "://" in name or name in ("", "-") or path.startswith("/dev/"):
            return
        self._seen.add(path)
        if self._fs.lacks(path):
            self._install.missing.append(Include(name, path, is_certain))
        else:
            self._install.included.add(name.at(0))
        if (found := self._fs.find(path)) and found.lacking:
            self._install.missing.append(Include(name, path, is_certain, found.lacking))
        for line in _logical_lines(self._fs.read(path) or Text()):
            line = self._expander.word(line, quotes=False) if "${" in line else line
            if line.startswith("-"):
                options = Arguments(line.pieces(), FILE_OPTIONS)
                self.follow(options, posixpath.dirname(path), True, limits)
                line = next(iter(options.operands), Text())  # what -e names
            if package := parse_package(line.around(" --")[0].trimmed(), limits):
                self._install.packages.append(package)


def _logical_lines(text: Text) -> list[Text]:
    lines = []
    for line in text.pieces(r"(?:\\\n|[^\n])+"):
        comment = re.search(r"(?:^|\s)#", line)
        content = line.cut(0, comment.start()) if comment else line
        lines.append(joined(content.pieces(r"(?:[^\\\n]|\\(?!\n))+")).trimmed())
    return [line for line in lines if line]


class Pyproject:
    def __init__(self, text: Text) -> None:
        self._text = text
        try:
            values = _load(str(text))
        except tomllib.TOMLDecodeError:
            raise Unreadable("it is not valid TOML", text.at(0)) from None
        self._project = values.get("project", {})
        self._uv = values.get("tool", {}).get("uv", {})
        self._poetry = values.get("tool", {}).get("poetry", {}).get("dependencies", {})
        self.extras: dict[str, list[Any]] = self._project.get("optional-dependencies", {})
        self.groups: dict[str, list[Any]] = values.get("dependency-groups", {})

    def add_to(self, install: Install, sets: Collection[str], with_uv: bool) -> None:
        """`sets` names extras and dependency groups."""
        packages = self._packages("dependencies", self._project.get("dependencies", []))
        packages += self._poetry_pins()
        for name in sets:
            packages += self._packages(name, self.extras.get(name) or self.groups.get(name, []))
        if with_uv:
            key = "override-dependencies"
            overrides = self._packages(key, self._uv.get(key, []))
            wanted, overridden = {one.name for one in packages}, {one.name for one in overrides}
            packages = [one for one in packages if one.name not in overridden]
            packages += [replace(one, is_constraint=one.name not in wanted) for one in overrides]
            install.indexes += self._indexes({one.name for one in packages}, sets)
            install.resolves &= not overridden & {"torch", "torchvision", "torchaudio", "triton"}
        install.packages += packages

    def _located(self, value: str, key: str = "") -> Text:
        """tomllib keeps no positions, so look for the string after its key."""
        start = re.search(rf"""(?m)^["']?{re.escape(key)}["']?\s*=""", self._text) if key else None
        quoted = re.compile(rf"""(?m)^[^#\n]*?(["']){re.escape(value.partition('"')[0])}["'\\]""")
        found = quoted.search(self._text, start.start() if start else 0)
        return Text(value, self._text.at(found.start(1) if found else 0))

    def _packages(self, key: str, lines: list[Any]) -> list[Package]:
        found = (parse_package(self._located(one, key)) for one in lines if isinstance(one, str))
        return [package for package in found if package]

    def _poetry_pins(self) -> list[Package]:
        """Only exact ones: Poetry has a syntax of its own for ranges."""
        found = []
        for name, value in self._poetry.items():
            is_plain = isinstance(value, dict) and value.keys() <= {"version", "source", "extras"}
            version = value.get("version") if is_plain else value
            if isinstance(version, str) and re.fullmatch(r"(==)?\d+(\.\d+){2}(\+\w+)?", version):
                source = self._located(version, name).at(0)
                found.append(parse_package(Text(f"{name}=={version.lstrip('=')}", source)))
        return [package for package in found if package]

    def _indexes(self, names: set[str], sets: Collection[str]) -> list[Text]:
        indexes = self._uv.get("index", [])
        chosen = set()
        for name, sources in self._uv.get("sources", {}).items():
            for source in sources if isinstance(sources, list) else [sources]:
                only_for = source.get("extra") or source.get("group")
                marker = Marker(source["marker"]) if "marker" in source else None
                if canonicalize_name(name) in names and only_for in (None, *sets) and holds(marker):
                    chosen.add(source.get("index"))
        used = (one for one in indexes if not one.get("explicit") or one.get("name") in chosen)
        return [self._located(one["url"]) for one in used]


def holds(marker: Marker | None, python: str | None = None) -> bool:
    """On Linux for x86-64, whatever machine does the reading."""
    version = ".".join((python or "3.12").split(".")[:2])
    machine = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    versions = {"python_version": version, "python_full_version": f"{version}.0"}
    try:
        return marker is None or marker.evaluate(machine | versions)
    except (ValueError, KeyError):
        return False


def locked_versions(content: str) -> dict[str, str]:
    """From `uv.lock`, with the commit of what comes from git. A broken file locks nothing."""
    versions: dict[str, list[str]] = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        for package in _load(content)["package"]:
            commit = re.search(r"#([0-9a-f]{40})", str(package.get("source")))
            if found := f"{package.get('version', '')} {commit[1] if commit else ''}".strip():
                versions.setdefault(str(package["name"]), []).append(found)
    return {name: " or ".join(found) for name, found in versions.items()}
