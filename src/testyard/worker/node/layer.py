"""Lays a temporary environment over the user's. It is copied there, and a `.pth` file calls it.

So it holds for every Python that the tests start, also by `multiprocessing` or a console script.
"""

from __future__ import annotations

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder


def lay_over(below: list[str], replaced: list[str], own: list[str], hidden: list[str]) -> None:
    """`replaced` holds the `.pth` files of the project's editable install, if the user has one."""
    for folder in (folder for folder in below if folder not in sys.path):
        sys.path.append(folder)
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth") and name not in replaced:
                site.addpackage(folder, name, set(sys.path))
    sys.meta_path.insert(0, _WheelFirst(own, hidden))


class _WheelFirst:
    """pytest puts the tree on `sys.path`, where the source would stand in for the wheel."""

    def __init__(self, own: list[str], hidden: list[str]) -> None:
        self._own, self._hidden = own, hidden

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self._hidden:
            raise ModuleNotFoundError(f"the wheel under test has no module {name!r}", name=name)
        here = os.path.dirname(__file__)
        spec = PathFinder.find_spec(name, [here]) if name in self._own else None
        return spec if spec and spec.origin else None  # a namespace has parts elsewhere too
