"""Reports what pytest would say around the results: warnings, random seeds, and who deselected.

`session` registers it. The engine adds these up over all processes, in `core/engine/asides.py`.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from typing import Any

import pytest

from .. import events as ev
from ..task import Task
from . import Wrapper

_MAX_WARNINGS = 100  # distinct ones, of one process
_CALLERS = ("pluggy", __name__)


class Asides:
    def __init__(self, task: Task, events: ev.Writer) -> None:
        self._task = task
        self._events = events
        self._tree = os.path.join(os.path.realpath(task.job.tree), "")
        self._repeats: Counter[tuple[str, bool]] = Counter()
        self._deselecters: set[str] = set()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        """Each process would draw a seed of its own, which no command could repeat."""
        option, seed = config.option, self._task.job.seed
        if getattr(option, "randomly_seed", None) == "default":
            option.randomly_seed = seed
        if _is_default(getattr(option, "random_order_seed", "")):
            option.random_order_seed = f"default:{seed}"  # A plain one would turn the plugin on.
        yield

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        option = vars(session.config.option)
        is_shown, most = not option.get("disable_warnings"), _most_warnings(session.config)
        if not is_shown or most is not None:
            self._events.write(ev.WarningRules(is_shown, most))
        if "randomly_seed" in option:
            self._events.write(ev.Seeded("pytest-randomly", str(option["randomly_seed"])))
        if seed := option.get("random_order_seed"):
            is_chosen = not (_is_default(seed) and _is_default(option["random_order_bucket"]))
            if is_chosen or option["random_order_enabled"]:
                self._events.write(ev.Seeded("pytest-random-order", seed.removeprefix("default:")))
        for who in sorted(self._deselecters) if not session.items else ():
            self._events.write(ev.Deselected(who))

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__", "").startswith(_CALLERS):
            frame = frame.f_back
        if items:
            self._deselecters.add(_name_of(frame))

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        one, is_of_test = warning_message, when == "runtest"
        place = f"{one.filename.removeprefix(self._tree)}:{one.lineno}"
        key = ev.clip(f"{place}: {one.category.__name__}: {one.message}", 1000), is_of_test
        if key not in self._repeats and len(self._repeats) >= _MAX_WARNINGS:
            key = ev.OTHER_WARNINGS, is_of_test
        if key in self._repeats:
            self._repeats[key] += 1
        else:  # At once, since the process may crash. Parameters may hold a secret.
            self._repeats[key] = 0
            self._events.write(ev.Warned(*key, detail=nodeid.partition("[")[0]))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        config = session.config
        terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._task.job.options.streams:  # The user gets these for the whole run.
            terminal.reportchars, config.option.tbstyle, config.option.durations = "", "no", None
        yield
        for key, count in (+self._repeats).items():
            self._events.write(ev.Warned(*key, count, is_repeat=True))


def _is_default(value: str) -> bool:
    return value.startswith("default:")


def _most_warnings(config: pytest.Config) -> int | None:
    if "max_warnings" not in config.option:  # in an older pytest
        return None
    given = config.option.max_warnings
    given = config.getini("max_warnings") if given is None else given
    return None if given is None else int(given)


def _name_of(caller: Any) -> str:
    module, function = caller.f_globals.get("__name__", ""), caller.f_code.co_name
    if module.startswith("_pytest."):
        return {"deselect_by_keyword": "-k", "deselect_by_mark": "-m"}.get(function, "--deselect")
    is_conftest = module.rpartition(".")[2] == "conftest"
    return "a conftest.py" if is_conftest else f"the plugin {module.partition('.')[0]}"
