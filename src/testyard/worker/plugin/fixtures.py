"""Times each test apart from the fixtures that it shares with others.

`reporter` starts and stops the clock. The planner uses the fixtures' times to keep tests together.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from ..events import FixtureTimed, Writer
from . import Wrapper
from .naming import ItemNamer

if TYPE_CHECKING:
    from .leaks import LeakWatch


class FixtureClock:
    def __init__(self, namer: ItemNamer, events: Writer, leaks: LeakWatch | None = None) -> None:
        self._namer = namer
        self._events = events
        self._leaks = leaks
        # A clock that libraries for freezing time leave alone.
        self.now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
        self._shared = 0.0  # all the time spent in shared fixtures so far
        self._keys: dict[object, str] = {}  # of the live instance of each shared fixture
        self._parameters: dict[str, set[str]] = {}
        self._used: set[str] = set()
        self._test_began = 0.0
        self.set_up: set[str] = set()  # the shared fixtures that are set up now
        self.narrow: set[str] = set()  # those of them that belong to a class or a module
        self.on_setup: Callable[[str, bool], None] = lambda key, has_ended: None

    def _own_time(self) -> float:
        """A clock that stands still during shared fixtures, so nested ones are not counted."""
        return self.now() - self._shared

    def begin(self) -> None:
        self._used = set()
        self._test_began = self._own_time()

    def end(self) -> tuple[float, list[str]]:
        return round(max(0, self._own_time() - self._test_began), 6), sorted(self._used)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if not self._keys:
            return
        # A cached fixture fires no hook, so ask the request which ones this test had.
        used = getattr(getattr(item, "_request", None), "_fixture_defs", {}).values()
        self._used.update(self._keys[fixture] for fixture in used if fixture in self._keys)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Wrapper:
        if request.scope == "function":
            yield
            return
        key = self._keys[fixturedef] = self._key(fixturedef, request)
        spent = teardown_began = 0.0
        self.set_up.add(key)
        if request.scope in ("class", "module"):
            self.narrow.add(key)

        def before_teardown() -> None:
            nonlocal teardown_began
            teardown_began = self._own_time()

        def after_teardown() -> None:
            seconds = self._charge(teardown_began) + spent
            if self._leaks:
                self._leaks.release(key)
            self.set_up.discard(key)
            self.narrow.discard(key)
            if not failed:
                self._events.write(FixtureTimed(key, round(seconds, 6)))

        # Finalizers run last to first, so these two enclose the fixture's own.
        request.addfinalizer(after_teardown)
        self.on_setup(key, False)
        with self._leaks.holding(key) if self._leaks else contextlib.nullcontext():
            began = self._own_time()
            outcome = yield
            spent = self._charge(began)
        self.on_setup(key, True)
        failed = outcome.excinfo is not None  # it skipped or broke, so its time says nothing
        request.addfinalizer(before_teardown)

    def _charge(self, began: float) -> float:
        seconds = self._own_time() - began
        self._shared += seconds
        return seconds

    def _key(self, fixture: Any, request: Any) -> str:
        """Name, scope and parameters. Each parameter of a fixture that it uses makes it anew."""
        name = fixture.argname
        parameters = {one for used in fixture.argnames for one in self._parameters.get(used, ())}
        if hasattr(request, "param"):
            plain = isinstance(request.param, (str, int, float)) and len(str(request.param)) < 60
            plain = plain and not self._namer.holds_secret(str(request.param), request.node)
            parameters.add(f"{name}={request.param if plain else request.param_index}")
        self._parameters[name] = parameters
        scope = "session" if request.node is request.session else self._namer.node(request.node)
        return f"{name}@{scope}" + (f"[{','.join(sorted(parameters))}]" if parameters else "")
