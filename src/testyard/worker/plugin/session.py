"""Builds pytest's command line, and overrides the options that would lose or double tests."""

from __future__ import annotations

import os
import platform
import sys
import traceback
from typing import Any

import pytest
from _pytest.capture import DontReadFromInput

from ..events import (
    Environment,
    Finished,
    Problem,
    SessionEnded,
    SessionEnding,
    TeardownFailed,
    Writer,
    clip,
)
from ..job import PytestStep
from ..masking import Secrets
from ..names import holds_secret
from ..packages import installed_packages
from ..task import Task
from .cache import CacheFilter
from .configuration import own_configuration
from .devices import changed_gpus
from .fixtures import FixtureClock
from .hooks import Wrapper
from .leaks import LeakWatch
from .naming import Namer
from .records import RecordLimit
from .reporter import Reporter
from .selector import Selector
from .sources import SourceWatch

_RUNS_NO_TEST = (
    "help",
    "version",
    "markers",
    "showfixtures",
    "collectonly",
    "setuponly",
    "setupplan",
)
_BY_CACHE = ("lf", "stepwise", "stepwise_skip", "stepwise_reset")


def run(task: Task, events: Writer, secrets: Secrets) -> int:
    assert isinstance(task.step, PytestStep)
    suite = task.step.suite
    namer = Namer(task, suite, secrets)
    paths = [os.path.join(namer.root, path) for path in suite.paths]
    present = [_as_argument(os.path.relpath(path)) for path in paths if os.path.exists(path)]
    selector = Selector(task, suite, namer, events, nothing_to_collect=bool(paths) and not present)
    leaks = LeakWatch(task, events, namer.mask)
    clock = FixtureClock(namer, events, leaks)
    sources = SourceWatch(task, events, namer.mask)
    reporter = Reporter(task, namer, selector, clock, leaks, sources, events)
    options = Options(task, namer, events)
    ending = Ending(selector, reporter, options, events)
    if not task.announced and not task.survey:
        packages = {
            name: version
            for name, version in installed_packages().items()
            if not (namer.mask and holds_secret(namer.mask, f"{name} {version}"))
        }
        events.write(Environment(platform.python_version(), packages))
    # Paths first: an option that takes any number of values would swallow them.
    args = [*present, *suite.args]
    if not task.in_place:
        args[:0] = own_configuration(task.attempt.copy.resolve(), args)
    sys.argv[:] = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *args]
    plugins = [options, selector, clock, reporter, RecordLimit(), CacheFilter(namer.mask), ending]
    status = int(pytest.main(args, plugins=plugins))
    events.write(SessionEnded(status, ending.explains(status)))
    # A wrapper's own error must not pass for a test's failure, which a retry may lift.
    return 0 if task.wrapper and ending.explains(status) else status


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@")) else path


class _Status(int):
    """Equal to pytest's status, but told from any that a plugin assigns."""


class Ending:
    """Tells whether the results explain pytest's exit status."""

    def __init__(
        self, selector: Selector, reporter: Reporter, options: Options, events: Writer
    ) -> None:
        self._selector = selector
        self._reporter = reporter
        self._options = options
        self._events = events
        self._counted_failures = 0
        self._is_status_pytests = True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        """A plugin's own verdict must not hide behind a test's failure, which a retry may lift."""
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = _Status(session.exitstatus)
        before, self._counted_failures = session.exitstatus, session.testsfailed
        self._events.write(SessionEnding(int(before), self.explains(before)))
        outcome = yield
        if outcome.excinfo:
            self._events.write(TeardownFailed())
        self._is_status_pytests = session.exitstatus is before
        self._counted_failures = session.testsfailed

    def explains(self, status: int) -> bool:
        selector, reporter = self._selector, self._reporter
        expected = {
            pytest.ExitCode.OK: selector.has_collected,
            pytest.ExitCode.NO_TESTS_COLLECTED: selector.has_collected,
            pytest.ExitCode.TESTS_FAILED: self._is_status_pytests
            and 0 < self._counted_failures <= reporter.failures + selector.failures,
            pytest.ExitCode.INTERRUPTED: reporter.asked_to_stop,
            pytest.ExitCode.USAGE_ERROR: self._options.conftest_failed,
        }
        return any(status == code for code in expected if expected[code])


class Options:
    def __init__(self, task: Task, namer: Namer, events: Writer) -> None:
        self._task = task
        self._namer = namer
        self._events = events
        self.conftest_failed = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Wrapper:
        # pytest would hold all output in memory, and lose it in a crash. The keeper bounds it.
        if getattr(early_config.known_args_namespace, "capture", "no") != "no":
            sys.stdin = DontReadFromInput()
        early_config.known_args_namespace.capture = "no"
        outcome = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        if error and type(error).__name__ == "ConftestImportFailure":
            self.conftest_failed = True
            cause = error.__cause__ or error
            lines = traceback.format_exception(type(cause), cause, cause.__traceback__)
            own = [line for line in lines if "/_pytest/" not in line and "<frozen " not in line]
            reason = clip(f"collection error: {lines[-1].strip()}", 500)
            file = self._namer.file(error.path)
            self._events.write(Finished(file, "failed", 0, reason, clip("".join(own))))

    def pytest_collection_finish(self) -> None:
        """With such a torch each GPU test skips itself, and the rest would make a pass."""
        build: Any = getattr(sys.modules.get("torch"), "version", None)
        if self._task.expects_cuda and getattr(build, "cuda", "") is None and not build.hip:
            message = f"the stage has GPUs, but its torch {build.__version__} is built without CUDA"
            self._events.write(Problem("failure", message))

    @pytest.hookimpl(trylast=True, specname="pytest_collection_finish")
    def pytest_guard_gpus(self) -> None:
        if self._task.has_gpus and (problem := changed_gpus(self._task)):
            self._events.write(problem)
            if problem.blame != "note":  # the tests would run on what may be another's GPU
                pytest.exit(problem.message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        option = config.option
        if any(getattr(option, name, False) for name in _RUNS_NO_TEST):
            fix = "Give such options to pytest itself, or see: testyard plan"
            self._events.write(Problem("misuse", "with these options pytest runs no test", fix))
        # Each process would choose by what the one before it has just written to the cache.
        if any(getattr(option, name, False) for name in _BY_CACHE):
            self._events.write(Problem("note", "--lf and --sw are turned off; see --reuse-test"))
        vars(option).update(dict.fromkeys(_BY_CACHE, False))
        option.capture = "no"
        option.maxfail = 0
        option.continue_on_collection_errors = True
        if hasattr(option, "numprocesses"):  # pytest-xdist
            option.numprocesses, option.dist, option.tx = 0, "no", []
            option.distload = option.looponfail = False
        if getattr(option, "randomly_seed", None) == "default":  # pytest-randomly
            option.randomly_seed = self._task.seed
        if option.basetemp:  # pytest empties it at start, so each process needs its own
            task = self._task
            name = f"{task.attempt.path.name}-{task.path.name.rpartition('-')[2]}-{task.rank}"
            os.makedirs(option.basetemp, exist_ok=True)
            option.basetemp = os.path.join(option.basetemp, name)
        yield
