"""Requirements as pip and uv read them: from a command line and from requirements files."""

import posixpath
import re
from collections.abc import Mapping

from msgspec.structs import replace
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from testyard.stack.environment import Include, Install, Package
from testyard.stack.files import FileSystem, resolve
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
_LOCAL = re.compile(r"(?i)\d(?:\+|%2B)([\w.]+)(?:-[^/]*\.whl|\s*(?:[;,]|$))")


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
    local = _LOCAL.search(text)
    build = local and text.group(local, 1)
    name = canonicalize_name(name)
    return Package(name, text, specifier, source, marker, is_constraint, build=build)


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
        self._install.hides_pypi |= options.has("-i", "--index-url")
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
            self.add(line, posixpath.dirname(path), limits)

    def add(self, line: Text, folder: str, limits: bool = False) -> None:
        line = self._expander.word(line, quotes=False) if "${" in line else line
        if line.startswith("-"):
            options = Arguments(line.pieces(), FILE_OPTIONS)
            self.follow(options, folder, True, limits)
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


def taken_from(package: Package, address: Text) -> Package:
    """From a wheel's address. With any other source, such as git, its version is unknown."""
    wheel = parse_package(address) if _WHEEL.search(address) else None
    if not wheel:
        return replace(package, specifier=None)
    return replace(wheel, marker=package.marker, is_constraint=package.is_constraint)


def with_overrides(
    packages: list[Package], overrides: list[Package], install: Install
) -> list[Package]:
    """An override replaces every requirement of its package, also that of a companion."""
    wanted, overridden = {one.name for one in packages}, {one.name for one in overrides}
    install.resolves &= not overridden & {"torch", "torchvision", "torchaudio", "triton"}
    kept = [one for one in packages if one.name not in overridden]
    return kept + [replace(one, is_constraint=one.name not in wanted) for one in overrides]


def holds(marker: Marker | None, python: str | None = None, extra: str = "") -> bool:
    """On Linux for x86-64, whatever machine does the reading."""
    version = ".".join((python or "3.12").split(".")[:2])
    machine = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    versions = {"python_version": version, "python_full_version": f"{version}.0"}
    try:
        return marker is None or marker.evaluate(machine | versions | {"extra": extra})
    except (ValueError, KeyError):
        return False
