"""Ids are relative to a root, which is relative to the project."""

import posixpath

from testyard.worker.ids import EVERYTHING, is_within


def as_id(target: str, root: str) -> str:
    """A path in the project, as an id under `root`."""
    file, separator, rest = target.partition("::")
    if is_within(root, file):
        return EVERYTHING
    return posixpath.relpath(f"/{file}", posixpath.normpath(f"/{root}")) + separator + rest


def in_project(test: str, root: str) -> str:
    file, separator, rest = test.partition("::")
    return posixpath.normpath(posixpath.join(root, file)) + separator + rest
