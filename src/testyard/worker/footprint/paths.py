"""Gives a path the name that a footprint has for it, or none if it is noise."""

from __future__ import annotations

import os
import sys
from posix import F_OK, O_RDONLY, access, close, getcwd, read, readlink
from posix import open as open_descriptor

from .journal import pass_on

O_PATH: int = getattr(os, "O_PATH", 0)
# In place of a folder's name. Only code from a temporary folder may matter.
NOISE, TEMPORARY = "<noise>", "<temporary>"
_CACHES = {"__pycache__", ".pytest_cache", ".hypothesis", ".testyard", ".coverage"}
_ENCODING = sys.getfilesystemencoding()


def as_text(path: object) -> str | None:
    if not isinstance(path, (str, bytes)):
        method = getattr(type(path), "__fspath__", None)
        path = method(path) if method else None
    if isinstance(path, bytes):
        path = path.decode(_ENCODING, "surrogateescape")
    return str.__str__(path) if isinstance(path, str) and "\0" not in path else None


def absolute(path: object, folder: object = None) -> str | None:
    """`path` and `folder` may be descriptors. None for what can name no file."""
    try:
        if isinstance(path, int):
            return found if (found := readlink(f"/proc/self/fd/{path}"))[0] == "/" else None
        if (text := as_text(path)) is None or text.startswith("/"):
            return text
        start = getcwd() if folder is None or folder == -1 else absolute(folder)
    except OSError as error:
        pass_on(error)
        return None
    return start and f"{start}/{text}"


def normal(path: str) -> str:
    if "/." not in path and "//" not in path and not path.endswith("/"):
        return path
    parts: list[str] = []
    for part in path.split("/"):
        if part == "..":
            del parts[-1:]
        elif part and part != ".":
            parts.append(part)
    return "/" + "/".join(parts)


def real(path: str) -> str:
    """The kernel follows the links, in three calls however deep the path lies."""
    rest = ""
    while path:
        try:
            descriptor = open_descriptor(path, O_PATH)
            try:
                return normal(readlink(f"/proc/self/fd/{descriptor}") + rest)
            finally:
                close(descriptor)
        except OSError as error:
            pass_on(error)
        except UnicodeError:
            pass
        path, _, last = path.rpartition("/")
        rest = f"/{last}{rest}"
    return normal(rest)


def content_of(path: str, most: int = 1 << 26) -> str:
    """Empty if it cannot be read."""
    data = b""
    try:
        descriptor = open_descriptor(path, O_RDONLY)
        try:
            while len(data) < most and (more := read(descriptor, min(most, 1 << 18))):
                data += more
        finally:
            close(descriptor)
    except OSError as error:
        pass_on(error)
    return data.decode("utf-8", "surrogateescape")


def allows(path: str, mode: int = F_OK) -> bool:
    try:
        return access(path, mode)
    except UnicodeError:
        return False


class Areas:
    """Folders with their names. The innermost one around a path decides."""

    def __init__(self, names: dict[str, str]) -> None:
        self._names: dict[str, str] = {}
        self.libraries: list[str] = []  # the standard one, and each site-packages
        self.above = {""}  # `realpath` asks about these, and they must be there.
        for folder, name in names.items():
            self.add(folder, name)

    def add(self, folder: str, name: str) -> None:
        for form in (normal(folder), real(folder)):
            self._names.setdefault(form, name)
            while form:
                self.above.add((form := form.rpartition("/")[0]) or "/")

    def add_library(self, folder: str) -> None:
        self.libraries.append(folder)
        self.add(folder, NOISE)

    def locate(self, path: str) -> tuple[str | None, str]:
        """The area's name, or None outside all, and the name of the path."""
        folder, names = path, self._names
        while folder and folder not in names:
            folder = folder[: folder.rfind("/")]
        area, rest = names.get(folder), path[len(folder) :]
        if area == NOISE or "/.coverage." in rest or not _CACHES.isdisjoint(rest.split("/")):
            return NOISE, path
        if area is None or area == TEMPORARY:
            return area, path
        return area, area + rest if area else rest[1:]

    def places(self, path: str) -> set[tuple[str | None, str]]:
        """As it is named, and where its links lead."""
        named = normal(path)
        if named.startswith(("/proc/", "/sys/")) and "/cwd/" not in named:
            return set()
        first, target = self.locate(named), real(path)
        if target == named or not target.startswith("/"):
            return {first}
        # An installer may link a library's files to its own cache.
        is_library = first[0] == NOISE and not named.startswith("/dev/")
        return (
            {first} if is_library and not self.is_projects(target) else {first, self.locate(target)}
        )

    def names(self, path: str) -> list[str]:
        return [name for area, name in self.places(path) if area not in (NOISE, TEMPORARY)]

    def is_projects(self, path: str) -> bool:
        return self.locate(path)[0] not in (None, NOISE, TEMPORARY)
