"""Takes the place of built-in functions for which Python has no audit event, or too poor a one."""

from __future__ import annotations

import os
import sys

from .callers import OUR_FILE
from .journal import GAP, Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SETS = ("supports_fd", "supports_dir_fd", "supports_follow_symlinks", "supports_effective_ids")
# Where the standard library may have bound such a function before we came.
_BINDERS = ("subprocess", "pathlib._NormalAccessor", "glob._StringGlobber")


class StandIns:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._replaced: list[tuple[Any, str, Any]] = []

    def safely(self, note: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """A fault of ours must not reach the test, but what its signal handler raises must."""
        try:
            return note(*args, **named)
        except Exception as error:
            last = error.__traceback__
            while last and last.tb_next:
                last = last.tb_next
            if last and last.tb_frame.f_globals.get("__file__") != OUR_FILE:
                raise
            self._journal.add(GAP, f"the recorder met a {type(error).__name__}")

    def before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        """`note` gets the arguments of each call."""
        safely, original = self.safely, getattr(owner, name, None)

        def call(*args: Any, **named: Any) -> Any:
            safely(note, *args, **named)
            return original(*args, **named)  # type: ignore[misc]

        self.replace(owner, name, call)

    def replace(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is None:
            return
        standin = _like(original, owner.__name__, name, call)
        setattr(owner, name, standin)
        self._replaced.append((owner, name, original))
        for members in (getattr(os, one) for one in _SETS):
            if original in members:
                members.add(standin)
        for module, _, inner in (one.partition(".") for one in _BINDERS):
            binder = sys.modules.get(module)
            binder = getattr(binder, inner, None) if inner else binder
            for alias in (name, f"_{name}"):
                if getattr(binder, alias, None) is original:
                    setattr(binder, alias, standin)

    def check(self) -> None:
        for owner, name, original in self._replaced:
            if getattr(owner, name, None) is original:
                self._journal.add(GAP, f"a test took the recorder out of {owner.__name__}.{name}")
                return


def _like(original: Any, module: str, name: str, call: Callable[..., Any]) -> Any:
    """Like a built-in function, it is no method in a class, and is pickled by its name."""

    class StandIn:
        __call__ = staticmethod(call)
        __class__ = property(lambda _: original.__class__)
        __doc__ = original.__doc__
        __module__ = module

        def __getattr__(self, attribute: str) -> Any:
            return getattr(original, attribute)

        def __repr__(self) -> str:
            return repr(original)

        def __reduce_ex__(self, protocol: object) -> str:
            return name

    return StandIn()
