"""Names a path so that it means the same in each copy of the project.

The plugins that keep coverage and JUnit records write such names. Whoever joins the records turns
them back into paths of its own tree, and asks here whether it may write there.
"""

from __future__ import annotations

import os

TREE = "{tree}"


def portable(path: str, tree: str, top: str) -> str:
    """`top` is that of the repository, of which the project's `tree` may be one folder."""
    for form in (os.path.abspath, os.path.realpath):
        if os.path.isabs(path) and f"{path}/".startswith(f"{form(top)}/"):
            return f"{TREE}/{os.path.relpath(path, form(tree))}"
    return path


def located(name: str, tree: str) -> str:
    return os.path.normpath(tree + name[len(TREE) :]) if name.startswith(TREE) else name


def writable(name: str, tree: str, within: str | None) -> str:
    """The path, with its folder made. A job that is not the user's own is held `within` one."""
    path = os.path.join(tree, located(name, tree))
    if within:
        parts = os.path.relpath(os.path.realpath(path), os.path.realpath(within)).split("/")
        if not {".", "..", ".git"}.isdisjoint(parts):
            raise OSError(f"{path} is not among the project's files")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
