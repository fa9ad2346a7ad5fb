"""Starts the recording in one Python, and passes its audit events to those who note them."""

from __future__ import annotations

import atexit
import os
import sys
from posix import geteuid

from .callers import Callers
from .children import Children, Starts
from .files import Files
from .journal import BEGAN, GAP, LISTED, MAIN, READ, Journal
from .modules import Modules, UnitModules, add_copies
from .paths import Areas, allows, real
from .standins import StandIns
from .variables import watch_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def start(settings: dict[str, Any], token: str) -> None:
    if allows(settings["journal"], os.W_OK):  # Another node or another user cannot reach it.
        journal = Journal(settings["journal"])
        standins = StandIns(journal)
        standins.safely(Recorder, settings, token, journal, standins)


class Recorder:
    def __init__(
        self, settings: dict[str, Any], token: str, journal: Journal, standins: StandIns
    ) -> None:
        self._journal, self._standins = journal, standins
        self._site = settings["site"]
        if not (is_cpython := sys.implementation.name == "cpython"):
            journal.add(GAP, "only CPython tells all that it uses")
        standard = os.path.dirname(os.__file__)
        sites = [one for one in sys.path if one.endswith(("/site-packages", "/dist-packages"))]
        areas = Areas(settings["areas"])
        if os.path.dirname(sys.executable) != settings["commands"]:
            for name in (name for site in sites for name in areas.names(site)):
                journal.add(LISTED, name)  # The job knows nothing of this Python's packages.
        archives = [one for one in sys.path if one.startswith(sys.base_prefix) and ".zip" in one]
        for folder in (standard, os.path.dirname(real(os.__file__)), *archives, *sites):
            areas.add_library(folder)
        callers = Callers(standard, settings["worker"], areas)
        files = self._files = Files(journal, areas, callers, standins)
        self._entries: Any = None
        self._modules = Modules(journal, areas, files)
        if settings["is_unit"]:
            from .entering import Counters, Monitor

            add_copies(journal, areas, sites)
            modules = self._modules = UnitModules(journal, areas, files, callers, standins)
            if hasattr(sys, "monitoring"):
                self._entries = Monitor(journal, modules, callers, standins)
            elif is_cpython:
                self._entries = standins.safely(Counters, journal, modules)  # It needs ctypes.
        starts = Starts(journal, areas, settings["site"], settings["variable"])
        children = self._children = Children(journal, starts, standins, self._settle)
        watch_variables(journal, callers, standins)
        standins.before(os, "_exit", self._settle)
        for name in ("setuid", "seteuid", "setreuid", "setresuid", "chroot"):
            standins.before(os, name, self._leave)
        atexit.register(standins.safely, self._settle)  # the first to be added, so the last to run
        self._listen(
            {
                **files.handlers(),
                **children.handlers(),
                **self._modules.handlers(),
                "cpython.PyInterpreterState_New": self._lose_sight,
                "cpython.PyInterpreterState_Clear": self._settle_entries,
                # By these our pytest plugin speaks to the recorder, which it cannot import.
                "testyard.main": self._become_main,
                "testyard.read": lambda path: files.note(READ, path),
                "testyard.began": lambda: journal.add(BEGAN, token),
            }
        )
        sys.audit("testyard.began")  # An earlier hook may have refused ours.

    def _listen(self, handlers: dict[str, Callable[..., None]]) -> None:
        safely = self._standins.safely
        look = handlers.pop("object.__getattr__", None)

        def hear(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers:
                safely(handlers[event], *args)

        def hear_code(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers:
                safely(handlers[event], *args)
            elif event == "object.__getattr__" and args[1] == "__code__":
                safely(look, *args)  # type: ignore[arg-type]

        sys.addaudithook(hear_code if look else hear)

    def _become_main(self, site: str, answers: list[str]) -> None:
        if site == self._site:
            answers.append(site)
            self._journal.add(MAIN)
            if isinstance(self._modules, UnitModules):
                self._modules.seek_loaded()

    def _leave(self, *args: object) -> None:
        if any(one not in (-1, geteuid()) for one in args):
            self._journal.add(GAP, "a process changed its user or its root folder")

    def _lose_sight(self) -> None:
        self._journal.add(GAP, "a process started a second interpreter")

    def _settle(self, *_: object, **__: object) -> None:
        self._standins.check()
        self._children.look_for_others()
        self._files.look_at_libraries()
        self._settle_entries()

    def _settle_entries(self) -> None:
        if self._entries:
            self._entries.settle()
