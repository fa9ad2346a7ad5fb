"""Finds the outline of a Python file, in the tested tree or in an earlier one.

git has nearly all of them, so only a file that has changed is ever parsed. A record keeps the
outlines of the others, such as uncommitted edits.
"""

import contextlib
import posixpath
from collections.abc import Callable, Iterable
from functools import cached_property

from testyard.core.engine.affected.outline import Outline, Version, outline_of
from testyard.core.engine.reuse.inputs import prefix_of
from testyard.core.model.run import Run
from testyard.core.workspace import git
from testyard.core.workspace.snapshot import TestedFiles

_MOST_BYTES = 4 << 20  # A larger file counts as one whole.


def object_id(identity: str) -> str:
    """Without the mode that a file of the tree has before it."""
    return identity.rpartition(" ")[2]


def from_top(*parts: str) -> str:
    """Joins the parts of a path as footprints name it. The top itself is empty."""
    return posixpath.normpath("/".join(("", *parts))).lstrip("/")


class Sources(contextlib.ExitStack):
    """Use it in a `with`. `read_product` gives a file that a build has made."""

    def __init__(self, run: Run, read_product: Callable[[str], bytes | None]) -> None:
        super().__init__()
        self._run = run
        self._read_product = read_product
        self._outlines: dict[tuple[str, Version], Outline | None] = {}
        self.prefix = prefix_of(run)

    @cached_property
    def _blobs(self) -> git.Blobs:
        return self.enter_context(git.Blobs(self._run.root))

    @cached_property
    def _tested(self) -> TestedFiles:
        return self.enter_context(TestedFiles(self._run))

    def outline(self, identity: str, python: Version, path: str | None = None) -> Outline | None:
        """With a `path`, it is a file of this run."""
        key = object_id(identity), python
        if not self._outlines.get(key):
            source = self._blobs.read(key[0], _MOST_BYTES) if _is_object(key[0]) else None
            if source is None and path:
                source = self._read_product(path)
            if source is None and path:
                source = self._tested.read(posixpath.relpath(f"/{path}", f"/{self.prefix}"))
            is_usable = source is not None and len(source) <= _MOST_BYTES
            self._outlines[key] = outline_of(source or b"", python) if is_usable else None
        return self._outlines[key]

    def not_in_git(self, identities: Iterable[str]) -> set[str]:
        """Their object ids."""
        wanted = set(filter(_is_object, map(object_id, identities)))
        names = "".join(f"{one}\n" for one in wanted)
        rows = git.run_git(self._run.root, "cat-file", "--batch-check", input=names).splitlines()
        return {row.split()[0] for row in rows if row.endswith(" missing")}


def _is_object(name: str) -> bool:
    return len(name) in (40, 64) and name.isalnum()
