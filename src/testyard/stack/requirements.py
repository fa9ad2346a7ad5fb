"""Requirements as pip reads them: on a command line, and in files that include each other."""

import posixpath
import re
from collections.abc import Mapping

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from testyard.stack.disk import Disk, resolve
from testyard.stack.environment import Include, Install, Package
from testyard.stack.shell.options import Options
from testyard.stack.shell.words import Expander
from testyard.stack.text import Text, joined

REQUIREMENTS = ("-r", "--requirement", "--requirements")
CONSTRAINTS = ("-c", "--constraint", "--constraints")
INDEXES = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "-f",
    "--find-links",
    "--index",
    "--default-index",
)
FILE_OPTIONS = " ".join((*REQUIREMENTS, *CONSTRAINTS, *INDEXES))

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(?=\s*(?:[\[=<>~!@;]|$))")
_WHEEL = re.compile(r"(?:^|/)([A-Za-z]\w*)-(\d[^-/]*)-[^/]*\.whl(?:#.*)?$")
_GIT = re.compile(r"git\+\w+://(?:[^/]*@)?[^@#]*/([\w.-]+?)(?:\.git)?/?(?:[@#].*)?$")


def parse_package(text: Text, is_constraint: bool = False) -> Package | None:
    """None for what names no package, such as a folder."""
    marker, specifier = None, None
    if wheel := _WHEEL.search(text):
        name, version = wheel[1], wheel[2].replace("%2B", "+")
        specifier = (
            SpecifierSet(f"=={version}") if re.fullmatch(r"[\d.]*\d(\+\w+)?", version) else None
        )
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

    def __init__(self, disk: Disk, install: Install, env: Mapping[str, Text]) -> None:
        self._disk = disk
        self._install = install
        self._expander = Expander(env.get)
        self._seen: set[str] = set()

    def follow(self, options: Options, folder: str, is_certain: bool, limits: bool = False) -> None:
        self._install.indexes += options.all(*INDEXES)
        for name in options.all(*REQUIREMENTS):
            self.read(name, folder, is_certain, limits)
        for name in options.all(*CONSTRAINTS):
            self.read(name, folder, is_certain, True)

    def read(self, name: Text, folder: str, is_certain: bool, limits: bool) -> None:
        path = resolve(folder, name)
        if path in self._seen or "://" in name or name in ("", "-") or path.startswith("/dev/"):
            return
        self._seen.add(path)
        if self._disk.lacks(path):
            self._install.missing.append(Include(name, path, is_certain))
        else:
            self._install.included.add(name.at(0))
        if (found := self._disk.find(path)) and found.lacking:
            self._install.missing.append(Include(name, path, is_certain, found.lacking))
        for line in _logical_lines(self._disk.read(path) or Text()):
            line = self._expander.word(line, quotes=False) if "${" in line else line
            if line.startswith("-"):
                options = Options(line.pieces(), FILE_OPTIONS)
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
