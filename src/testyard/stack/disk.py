"""The files in an image or a job, as far as they come from the repository or its scripts."""

import posixpath
from dataclasses import dataclass, field, replace

from testyard.core.model.patterns import matches_path
from testyard.stack.files import Repository
from testyard.stack.text import HOLE, Text

CHECKOUT = "/checkout"  # where a CI job has the repository


@dataclass(frozen=True)
class Context:
    """The folder that a build copies from."""

    folder: str = ""
    ignored: tuple[str, ...] = ()  # the lines of .dockerignore

    def hides(self, path: str) -> bool:
        parts = posixpath.relpath(path, self.folder or ".").split("/")
        names = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        for pattern in reversed(self.ignored):
            if any(matches_path(pattern.removeprefix("!"), name) for name in names):
                return not pattern.startswith("!")
        return False


@dataclass(frozen=True)
class Placed:
    """What was put at a path. With neither an origin nor content, it is unknown."""

    path: str
    origin: str | None = None  # a file or folder of the repository
    content: Text | None = None
    lacking: str | None = None  # the file that was to be copied here, if the repository lacks it


@dataclass
class Disk:
    repository: Repository
    context: Context = field(default_factory=Context)
    placed: list[Placed] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the repository's files that steps have read
    is_bare: bool = True  # the base image holds little but a system

    @classmethod
    def checkout(cls, repository: Repository) -> "Disk":
        return cls(repository, placed=[Placed(CHECKOUT, "")])

    def copy(self) -> "Disk":
        return replace(self, placed=list(self.placed), used=set(self.used))

    def find(self, path: str) -> Placed | None:
        """None if no step put anything there. The base image still may have."""
        if HOLE in path:
            return Placed(path)
        repository, unknown = self.repository, None
        for one in reversed(self.placed):
            if one.path == path and one.origin is None:
                return one
            if not is_within(path, one.path):
                continue
            if one.origin is None:
                unknown = Placed(path)
                continue
            origin = f"{one.origin}/{path[len(one.path) :].lstrip('/')}".strip("/")
            if origin in repository.folders:
                return Placed(path, origin)
            if origin in repository.paths and not self.context.hides(origin):
                return Placed(path, origin)
            if repository.is_closed(origin):
                unknown = Placed(path)
        return unknown

    def lacks(self, path: str) -> bool:
        """A richer base image may hold it, unless the folder is one that builds fill."""
        folder = posixpath.dirname(path)
        is_filled = folder in ("/", "/tmp", "/workspace") or any(
            is_within(path, one.path) or posixpath.dirname(one.path) == folder
            for one in self.placed
            if one.origin is not None
        )
        return self.find(path) is None and (self.is_bare or is_filled)

    def origin(self, path: str) -> str | None:
        """The repository's file that lies there."""
        found = self.find(path)
        return found.origin if found and found.origin in self.repository.paths else None

    def exists(self, path: str) -> bool:
        found = self.find(path)
        return found is not None and (found.origin is not None or found.content is not None)

    def is_folder(self, path: str) -> bool:
        found = self.find(path)
        if found and found.origin is not None:
            return found.origin in self.repository.folders
        inside = (one.path != path and is_within(one.path, path) for one in self.placed)
        return path in ("/", "/tmp", "/opt", "/root") or any(inside)

    def read(self, path: str) -> Text | None:
        if origin := self.origin(path):
            self.used.add(origin)
            return self.repository.text(origin)
        found = self.find(path)
        return found.content if found else None

    def write(self, path: str, content: Text | None = None) -> None:
        if HOLE not in path and not path.startswith("/dev/"):
            self.placed.append(Placed(path, content=content))

    def transfer(self, source: "Disk", old: str, new: str) -> None:
        """Copy a file, or what a folder holds."""
        found = source.find(old)
        below = [one for one in source.placed if one.path != old and is_within(one.path, old)]
        self.placed.append(replace(found, path=new) if found else Placed(new))
        for one in below[-200:]:
            self.placed.append(replace(one, path=resolve(new, posixpath.relpath(one.path, old))))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def resolve(folder: str, path: str) -> str:
    if path.startswith("~"):
        path = Text.unknown("HOME") + path[1:]
    full = path if path.startswith(HOLE) else posixpath.join(folder, path)
    return str(full) if HOLE in full else posixpath.normpath(full).replace("//", "/")
