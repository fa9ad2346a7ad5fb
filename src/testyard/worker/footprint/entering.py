"""Finds out which functions were entered, in any thread, and uses no tracer or profiler for it."""

from __future__ import annotations

import sys
from posix import getpid, register_at_fork, urandom

from .callers import Callers
from .docstrings import Docstrings
from .journal import CODE, DOCSTRINGS, GAP, OWING, SETTLED, Journal
from .modules import IS_FUNCTION, UnitModules
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

_TOOL = "testyard"
_FREE_TOOLS = (4, 3)  # The others are meant for debuggers, coverage, profilers and optimizers.


class Monitor:
    """From Python 3.12 on, each function reports its first call."""

    def __init__(
        self, journal: Journal, modules: UnitModules, callers: Callers, standins: StandIns
    ) -> None:
        self._journal = journal
        monitoring = self._monitoring = vars(sys)["monitoring"]
        safely, enter, disable = standins.safely, modules.enter, monitoring.DISABLE
        is_settled = Docstrings(journal, callers, modules.is_own).is_settled

        def on_start(code: CodeType, _: int) -> object:
            safely(enter, code)
            return None if safely(is_settled, code) is False else disable

        self._on_start, self._event = on_start, monitoring.events.PY_START
        self._tool = next((one for one in _FREE_TOOLS if not monitoring.get_tool(one)), None)
        if self._tool is not None:
            monitoring.use_tool_id(self._tool, _TOOL)
            monitoring.register_callback(self._tool, self._event, on_start)
            monitoring.set_events(self._tool, self._event)
            for name in ("free_tool_id", "clear_tool_id", "set_events", "register_callback"):
                standins.before(monitoring, name, self._meddle)
        else:
            self._meddle(None)

    def _meddle(self, tool: object = None, *_: object) -> None:
        if tool == self._tool:
            self._journal.add(GAP, "another tool took the recorder's place in sys.monitoring")

    def settle(self) -> None:
        """All is written already."""


class Counters:
    """CPython 3.9 to 3.11 counts the first calls of each code object, to know when to optimize it.

    Reading those counts costs the tests nothing. A profiler would slow them by half, and miss the
    threads that C code starts, such as those in which torch runs `backward`.
    """

    def __init__(self, journal: Journal, modules: UnitModules) -> None:
        from _ctypes import _SimpleCData

        self._journal = journal
        self._short: Any = type("short", (_SimpleCData,), {"_type_": "h"})
        self._waiting: dict[int, tuple[Any, CodeType, list[str], str]] = {}  # by address
        self._debt = ""
        self._offset, self._unused = self._find_counter()
        modules.on_module = self._watch
        journal.add(DOCSTRINGS)
        register_at_fork(before=self._report, after_in_child=self._owe)

    def _find_counter(self) -> tuple[int, int]:
        """The field that rises by one with each call, and its value before the first."""
        function = eval(compile("lambda: None", "<testyard>", "eval"))
        code, readings = function.__code__, []
        offsets = range(0, type(code).__basicsize__ - 1, 2)
        for _ in range(4):
            readings.append([self._short.from_address(id(code) + at).value for at in offsets])
            function()
        rising = [
            (at, values[0])
            for at, values in zip(offsets, zip(*readings))
            if values == tuple(range(values[0], values[0] + 4))
        ]
        (found,) = rising
        return found

    def _watch(self, module: CodeType, names: list[str]) -> None:
        for code, function in _outermost(module, ""):
            counter = self._short.from_address(address := id(code) + self._offset)
            self._waiting[address] = counter, code, names, function  # which keeps the code alive
        if not self._debt:
            self._owe()

    def _owe(self) -> None:
        self._debt = f"{getpid()}-{urandom(4).hex()}" if self._waiting else ""
        if self._debt:
            self._journal.add(OWING, self._debt)

    def _report(self) -> None:
        """Also before a fork, or each child would tell of the same functions."""
        unused, waiting = self._unused, self._waiting
        entered = [(key, one) for key, one in waiting.copy().items() if one[0].value != unused]
        records = [f"{CODE}{name}\0{one[3]}\0" for _, one in entered for name in one[2]]
        if records:
            self._journal.append("".join(records))
        for key, _ in entered:
            waiting.pop(key, None)

    def settle(self) -> None:
        self._report()
        if self._debt:
            self._journal.add(SETTLED, self._debt)


def _outermost(body: CodeType, prefix: str) -> Iterator[tuple[CodeType, str]]:
    """The functions of a module and its classes. No inner one runs before the one around it."""
    for code in body.co_consts:
        if type(code) is type(body) and not code.co_name.startswith("<"):
            if code.co_flags & IS_FUNCTION:
                yield code, prefix + code.co_name
            else:
                yield from _outermost(code, f"{prefix}{code.co_name}.")
