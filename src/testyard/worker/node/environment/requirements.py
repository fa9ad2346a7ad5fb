"""Reads the entries of `packages`, which are lines as in a requirements file.

The config checks each entry with `split_option`. A job follows `-r`, since it must know every
folder that is named before uv runs a build backend in it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from ..install import Failed

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-setting",
}
# These travel in variables, so that no password shows in the list of processes.
_VARIABLES = {
    "--index-url": ("UV_DEFAULT_INDEX", ""),
    "--extra-index-url": ("UV_INDEX", " "),
    "--find-links": ("UV_FIND_LINKS", ","),
}
_SWITCHES = ("--no-index", "--pre", "--no-build-isolation")
_FOR_RESOLVING = ("--group", "--prerelease", "--resolution", "--exclude-newer")
_FOR_ALL = ("--torch-backend", "--index-strategy", "--only-binary", "--no-binary", "--trusted-host")
_FOR_BUILDING = ("--no-build-isolation-package", "--config-setting")
OPTIONS = sorted(
    {*_SHORT.values(), *_VARIABLES, *_SWITCHES, *_FOR_RESOLVING, *_FOR_ALL, *_FOR_BUILDING}
)
_FOLDER = re.compile(r"((?:[\w.-]+(?:\[[^]]*\])?\s*@\s*)?)(file://)?(.+?)(\[[^]]*\])?(\s*;.*)?")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def split_option(line: str) -> tuple[str, str]:
    """An option's long name and its value, or "" and a requirement. Raises `ValueError`."""
    if not (found := re.fullmatch(r"(--[\w-]*|-\w?)[\s=]*(.*)", line.strip(), re.DOTALL)):
        return "", line.strip()
    option, value = _SHORT.get(found[1], found[1]), found[2]
    if option not in OPTIONS:
        raise ValueError(f"{found[1]} is no option of packages")
    if bool(value) == (option in _SWITCHES):
        raise ValueError(f"{found[1]} takes {'no value' if value else 'a value'}")
    return option, value


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)
    folders: list[tuple[str, str, str]] = field(default_factory=list)  # with the text around each
    variables: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)  # for every command
    resolving: list[str] = field(default_factory=list)
    building: list[str] = field(default_factory=list)
    isolates_projects: bool = True
    hidden: set[str] = field(default_factory=set)  # what `${NAME}` has stood for

    def text(self, copy_of: Callable[[str], Path]) -> str:
        folders = (f"{start}{copy_of(path).as_uri()}{end}" for start, path, end in self.folders)
        return "".join(f"{line}\n" for line in (*self.lines, *folders))


def read_requirements(entries: Iterable[str], tree: str, env: Mapping[str, str]) -> Requirements:
    reader = _Reader(tree, env)
    reader.read(entries, tree, ())
    return reader.found


class _Reader:
    def __init__(self, tree: str, env: Mapping[str, str]) -> None:
        self._tree, self._env = tree, env
        self.found = Requirements()

    def read(self, lines: Iterable[str], folder: str, within: tuple[str, ...]) -> None:
        """As in pip, an option's path starts at `folder`, and a package's at the tree."""
        found = self.found
        for line in lines:
            try:
                option, value = split_option(_VARIABLE.sub(self._value_of, line))
            except ValueError as error:
                raise Failed(f"{within[-1] if within else 'packages'}: {error}") from None
            is_url = "://" in value
            path = Path(os.path.abspath(os.path.join(folder, value)))
            if option in ("", "--editable"):
                self._add("-e " if option else "", value)
            elif option == "--requirement" and not is_url:
                self._follow(path, within)
            elif option in ("--requirement", "--constraint"):
                found.lines.append(f"{option} {value if is_url else path}")
            elif option in _VARIABLES:
                name, separator = _VARIABLES[option]
                others = found.variables.get(name, self._env.get(name)) if separator else None
                own = value if is_url else path.as_uri()
                found.variables[name] = separator.join(filter(None, (others, own)))
            elif option == "--no-build-isolation":
                found.isolates_projects = False
            elif option == "--pre" or option in _FOR_RESOLVING:
                found.resolving.append(f"{option}={value}" if value else "--prerelease=allow")
            else:
                flags = found.building if option in _FOR_BUILDING else found.flags
                flags.append(f"{option}={value}" if value else option)

    def _value_of(self, found: re.Match[str]) -> str:
        if not (value := self._env.get(found[1])):
            raise Failed(f"packages holds {found[0]}, which is not set; name it under secrets")
        if "://" in found.string:
            self.found.hidden.add(value)
        return value

    def _add(self, option: str, text: str) -> None:
        if parts := _FOLDER.fullmatch(text):
            name, scheme, path, extras, marker = parts.groups("")
            path = unquote(path) if scheme else path
            folder = os.path.realpath(os.path.join(self._tree, os.path.expanduser(path)))
            if (option or name or path[0] == "." or "/" in path) and os.path.isdir(folder):
                end = extras + (f" {marker.strip()}" if marker else "")
                self.found.folders.append((option + name, folder, end))
                return
        self.found.lines.append(option + text)

    def _follow(self, file: Path, within: tuple[str, ...]) -> None:
        name = os.path.relpath(file, self._tree)
        try:
            data = b"" if name in within else file.read_bytes()
        except OSError as error:
            raise Failed(f"packages: cannot read {name}: {error.strerror}") from None
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell's `>` writes it
        text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
        text = "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
        text = text.replace("\\\n", " ")
        self.read(filter(str.strip, text.splitlines()), str(file.parent), (*within, name))
