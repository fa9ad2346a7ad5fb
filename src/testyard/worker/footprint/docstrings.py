"""Finds out whether a process looks at docstrings, which needs no call of what they describe.

Code looks if it loads `__doc__` for more than to copy it, as a decorator does. What a library does
while it is imported concerns its own docstrings. This needs to see each call, so Python 3.12.
"""

from __future__ import annotations

import sys

from .callers import USER, Callers, outside
from .journal import DOCSTRINGS, READ, Journal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType

DOC = "__doc__"
# These only pass a docstring on, or supply one where there is none.
_HARMLESS = {"functools", "dataclasses", "enum", "typing", "collections", "contextlib", "types"}
# Each with the number of flags that its argument holds beside the name's index.
_LOADS = {"LOAD_ATTR": 1, "LOAD_SUPER_ATTR": 2, "LOAD_GLOBAL": 1, "LOAD_NAME": 0, "IMPORT_FROM": 0}
_IN_FORMATS = ("}", "!", ":", ")s", ")r")  # what follows a field's name
_AMONG_ALL = {"WRAPPER_ASSIGNMENTS", "getmembers", "getmembers_static"}
_OF_OWNERS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")


class Docstrings:
    def __init__(self, journal: Journal, callers: Callers, is_own: Callable[[str], object]) -> None:
        """`is_own` tells of a file whether it is the project's."""
        self._journal, self._callers, self._is_own = journal, callers, is_own
        self._has_looked = False

    def is_settled(self, code: CodeType) -> bool:
        """Call it as the code starts. False if a later call of it must be seen too."""
        if self._has_looked:
            return True
        names = [DOC] if DOC in code.co_names else []
        if is_own := self._is_own(code.co_filename):  # It may keep copies under names like `_doc`.
            names = [one for one in code.co_names if one[:1] == "_" and one.endswith(("doc", DOC))]
        by_text = DOC in code.co_consts or (is_own and _is_named_in(code))
        if not (names or by_text) or self._callers.about(code.co_filename)[0] in _HARMLESS:
            return True
        if not self._is_for_the_project(bool(is_own)):
            return code.co_name == "<module>"
        if by_text or any(_uses(code, name, names) for name in names):
            self._has_looked = True
            self._journal.add(DOCSTRINGS)
        return True

    def _is_for_the_project(self, is_own: bool) -> bool:
        frame = outside()
        while frame and frame.f_code.co_name != DOC and not _is_module(frame.f_code):
            frame = frame.f_back
        if frame and frame.f_code.co_name == DOC:  # Whoever has loaded that property counts.
            return False
        is_import = frame and frame.f_globals.get("__name__") != "__main__"
        if not is_own and frame and is_import and not self._is_own(frame.f_code.co_filename):
            return False
        return is_own or self._callers.who(READ) == USER


def _is_named_in(code: CodeType) -> bool:
    """As one of several names, in a format, or as a copy that `getattr` fetches."""
    groups = (one if type(one) in (tuple, frozenset) else (one,) for one in code.co_consts)
    return not _AMONG_ALL.isdisjoint(code.co_names) or any(
        text == "_doc" or text.endswith(DOC) or any(DOC + sign in text for sign in _IN_FORMATS)
        for group in groups
        for text in group
        if type(text) is str and "doc" in text
    )


def _is_module(code: CodeType) -> bool:
    is_text = code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen")
    return code.co_name == "<module>" and not is_text


def _uses(code: CodeType, name: str, copies: list[str]) -> bool:
    """Whether it loads the name other than as in `a.__doc__ = b.__doc__`."""
    if not (opcode := sys.modules.get("opcode")):
        return True
    data, index = code.co_code, code.co_names.index(name)
    # In a class that defines such a property, the bare name is that property.
    is_defined = any(type(one) is type(code) and one.co_name == name for one in code.co_consts)
    for load, flags in (
        one for one in _LOADS.items() if not (is_defined and one[0] == "LOAD_NAME")
    ):
        for low in range(1 << flags):
            for at in _places(data, bytes([opcode.opmap[load], (index << flags | low) & 255])):
                pairs = zip(data[at + 2 : at + 60 : 2], data[at + 3 : at + 60 : 2])
                after = [(opcode.opname[one], argument) for one, argument in pairs if one]
                (owner, _), (store, target), *_ = *after, ("", 0), ("", 0)
                is_stored = owner.startswith(_OF_OWNERS) and store == "STORE_ATTR"
                if not (is_stored and "_LOAD" not in owner and code.co_names[target] in copies):
                    return True
    return False


def _places(data: bytes, instruction: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(instruction, at + 1)) >= 0:
        if at % 2 == 0:
            yield at
