"""Keeps secrets out of the names of files and packages, which the engine needs as they are."""

from __future__ import annotations

import os

from .events import Loaded
from .masking import Mask
from .spellings import as_bytes, as_text, is_distinct
from .task import Task

_INSTALLED = ("/site-packages/", "/dist-packages/")


def is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


def prefixes(*folders: str) -> tuple[str, ...]:
    """With which a path below one of these begins, whether or not its links are resolved."""
    return tuple(os.path.join(one, "") for f in folders for one in (f, os.path.realpath(f)))


def holds_secret(mask: Mask, name: str) -> bool:
    """For a name that a project or a package gives, which may share a word with a secret."""
    data = as_bytes(name)
    pieces = (as_text(data[start:end]) for start, end in mask.spans(data))
    return any(is_distinct(piece) or not piece.islower() for piece in pieces)


def without_secrets(event: Loaded, task: Task, mask: Mask) -> Loaded:
    """A masked path would name no file, so the engine is only told that it lacks some."""
    if not mask:
        return event
    trees = prefixes(*filter(None, (task.original, task.tree)))

    def is_secret(path: str) -> bool:
        if tree := next(filter(path.startswith, trees), ""):  # which the job names anyway
            return holds_secret(mask, path[len(tree) :])
        return holds_secret(mask, path) if is_installed(path) else mask.text(path) != path

    files = {path: digest for path, digest in event.files.items() if not is_secret(path)}
    return Loaded(event.since, files, event.has_children, len(files) < len(event.files))
