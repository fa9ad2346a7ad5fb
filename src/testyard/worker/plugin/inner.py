"""Reports the tests of a pytest that a script has started, and skips those that are waived.

`startup/customize.py` registers it. Unlike the other plugins it changes no option, order or output.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import sysconfig
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from .. import events as ev
from ..ids import file_of, nodes_of
from ..job import Job, Mark, Suite, inner_of, is_version
from ..masking import job_secrets
from ..metrics import metrics_of
from ..output import size_of
from ..ranks import place_under_any
from ..task import CRASHED_AT_EXIT, INNER_VARIABLE, TERMINATED, Task
from . import ExitReport, Wrapper
from .cache import CacheFilter
from .fixtures import FixtureClock
from .naming import ItemNamer
from .tries import Try, uncollected

_USAGE_ERROR = 4
_WITHOUT_TESTS = (
    "collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test",
    "help", "version",
)  # fmt: skip


class InnerPytest:
    """Holds the variable back while pytest runs, so that a pytest which a test starts is idle."""

    def __init__(self, manager: Any) -> None:
        self._folder = ""
        self._reporter: _Reporter | None = None
        self._was_stopped = False
        if hasattr(pytest, "version_tuple"):  # new in pytest 7
            manager.register(self)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_parse(self) -> Wrapper:
        """Before a `conftest.py` can set a rank's variables, or fail."""
        self._folder = os.environ.pop(INNER_VARIABLE, "")
        self._name = os.urandom(8).hex()
        self._begin(self._folder, self._name)
        outcome = yield
        if outcome.excinfo:
            self._was_stopped = True
            self._end(getattr(outcome.excinfo[1], "code", _USAGE_ERROR))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        if given := getattr(config, "workerinput", {}).get(INNER_VARIABLE):
            self._begin(given[0], f"{given[1]}+{self._name}")
        runs_tests = not any(getattr(config.option, name, None) for name in _WITHOUT_TESTS)
        if self._reporter and runs_tests:
            self._reporter.register(config)
        outcome = yield
        self._end(_USAGE_ERROR if outcome.excinfo else outcome.get_result())

    def pytest_keyboard_interrupt(self) -> None:
        """Also for `pytest.exit`, which can give status 0 before any test is collected."""
        self._was_stopped = True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        if not self._reporter or hasattr(session.config, "workerinput"):
            yield
            return
        logged = self._reporter.logged()
        self._reporter.write(ev.InnerSummary("", logged))  # A plugin may now leave by `os._exit`.
        yield
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        with contextlib.suppress(Exception):  # A plugin may have replaced or removed it.
            counts = ", ".join(text for text, _ in terminal.build_summary_stats_line()[0])
            self._reporter.write(ev.InnerSummary(counts, logged))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Each of pytest-xdist's workers reports for itself."""
        if self._folder:
            node.workerinput[INNER_VARIABLE] = self._folder, self._name

    def _begin(self, folder: str, name: str) -> None:
        if folder and os.access(folder, os.W_OK):  # The script may have changed its user.
            self._reporter = _Reporter(Task.load(folder), name)

    def _end(self, status: object) -> None:
        if self._reporter:
            number = int(status) if isinstance(status, int) else 0
            self._reporter.write(ev.SessionEnded(number, not self._was_stopped))
            atexit.register(self._reporter.watch_exit)  # the last to be added, so the first to run
        if self._folder:  # for the next `pytest.main` of this process
            os.environ[INNER_VARIABLE] = self._folder


def _astray(job: Job) -> str:
    """Why this is not the stage's Python. An environment that the script made may be meant."""
    kind, number = sys.implementation.name, ".".join(map(str, sys.version_info[:3]))
    is_free = bool(job.python_version and sysconfig.get_config_var("Py_GIL_DISABLED"))
    has = f"{kind.replace('cpython', '')}{number}{'t' * is_free}"
    if job.python_version and not is_version(has, job.python_version):
        return f"its pytest ran on Python {has}, but the axis python is {job.python_version}"
    is_users = os.path.dirname(sys.executable) == os.path.dirname(job.python)
    if job.packages and (is_users or sys.prefix == sys.base_prefix):
        return f"its pytest ran on {sys.executable}, outside the environment of packages"
    return ""


class _Namer(ItemNamer):
    rootdir = Path()

    def file(self, path: os.PathLike[str]) -> str:
        """A file outside the project may lie elsewhere in the next run."""
        if not (name := super().file(path)).startswith("../"):
            return name
        if not (name := super().file(Path(path).resolve())).startswith("../"):
            return name
        if "site-packages" not in Path(path).parts and Path(path).is_relative_to(self.rootdir):
            return os.path.relpath(path, self.rootdir)
        return name.partition("/site-packages/")[2] or os.path.basename(path)


class _Reporter:
    def __init__(self, task: Task, name: str) -> None:
        suite = inner_of(task.step) or Suite(".", ".")
        self._file = task.inner / name
        self._events = ev.Writer(self._file)
        self._exit = ExitReport(self._file, self._events)
        self._namer = _Namer(task, suite, job_secrets())
        self._clock = FixtureClock(self._namer, self._events)
        self._marks: dict[str, list[Mark]] = defaultdict(list)
        for mark in suite.marks:
            self._marks[mark.scope].append(mark)
        self._ids: dict[pytest.Item, str] = {}
        self._try = Try("")
        self._has_waived_file = False
        # Bound now, since tests patch `os` and freeze the time.
        self._getpid, self._pid = os.getpid, os.getpid()
        self._epoch = time.time() - self._clock.now()
        self._log = task.log(0)
        rank, ranks = place_under_any(os.environ)
        self.write(ev.InnerBegan(time.time(), rank, ranks, self.logged(), _astray(task.job)))
        if ranks > 1:  # A launcher ends the others once one rank has died. They are not the cause.
            stacks = self._open(TERMINATED)
            faulthandler.register(signal.SIGTERM, stacks, all_threads=False, chain=True)

    def _open(self, suffix: str) -> int:
        return os.open(f"{self._file}{suffix}", os.O_WRONLY | os.O_CREAT, 0o644)

    def watch_exit(self) -> None:
        """The script may hide the status of a Python that crashes as it shuts down."""
        if self._getpid() == self._pid:
            self._exit.status = 0
            with contextlib.suppress(OSError):
                faulthandler.enable(self._open(CRASHED_AT_EXIT), all_threads=False)

    def logged(self) -> int:
        return size_of(self._log)

    def write(self, event: ev.Event) -> None:
        if self._getpid() == self._pid:
            self._events.write(event)

    def register(self, config: pytest.Config) -> None:
        self._namer.rootdir = config.rootpath
        for plugin in (self._clock, CacheFilter(self._namer.mask), self):
            config.pluginmanager.register(plugin)

    def _marks_of(self, test: str) -> list[Mark]:
        return [mark for node in nodes_of(test) for mark in self._marks.get(node, ())]

    def _waiver(self, test: str) -> str | None:
        return next((one.waived for one in self._marks_of(test) if one.waived is not None), None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        node, is_file = self._namer.node(collector), isinstance(collector, pytest.File)
        if is_file:
            self.write(ev.Collecting(node))
        outcome = yield
        if outcome.excinfo:
            return
        if is_file:
            self.write(ev.Collecting(""))
        if (report := outcome.get_result()).passed:
            self._namer.meet(report.result)
        elif (waiver := self._waiver(node)) is not None:
            report.outcome, report.longrepr = "skipped", (file_of(node), 0, waiver)
            self._has_waived_file = True
            self.write(ev.Finished(node, "waived", reason=waiver))
        else:
            self.write(uncollected(node, report))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        for mark in self._marks_of(self._namer.node(item)) if self._marks else ():
            if mark.waived is not None:
                item.add_marker(pytest.mark.skip(reason=f"waived: {mark.waived}"))
            if mark.xfail is not None:
                item.add_marker(pytest.mark.xfail(reason=mark.xfail))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        named = self._namer.items(session.items)
        self._ids = {item: test for test, item in named.items()}
        self.write(ev.Collected("", "", len(named), 0, list(named)))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        one = self._try = Try(self._ids.get(item) or self._namer.node(item))
        failures_before = item.session.testsfailed
        self.write(ev.Started(one.test, 0))
        self._clock.begin()
        outcome = yield
        seconds, fixtures = self._clock.end()
        self._try = Try("")
        if outcome.excinfo:
            return
        if item.session.testsfailed > failures_before:
            one.note_counted_failure()
        ending, reason, caveat = one.conclusion()
        if ending == "skipped" and (waiver := self._waiver(one.test)) is not None:
            ending, reason, seconds = "waived", waiver, 0
        for event in metrics_of(one.test, self._namer.properties(item)):
            self.write(event)
        detail = ev.clip(one.detail or one.rerun_detail)
        told = one.test, ending, seconds, reason, detail, fixtures, one.reruns
        self.write(ev.Finished(*told, caveat=caveat))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Wrapper:
        self._try.note_setup()
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        outcome = yield
        if call.excinfo and not outcome.excinfo:
            self._try.has_failed |= outcome.get_result().failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (one := self._try).test and one.note(report):  # A controller runs no test itself.
            for title, text in (("stdout", report.capstdout), ("stderr", report.capstderr)):
                one.detail += text and f"\n\nCaptured {title}:\n{ev.clip(text, ev.MAX_TEXT // 4)}"
            self.write(ev.Failing(one.reason, ev.clip(one.detail), self._epoch + self._clock.now()))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._has_waived_file:
            session.exitstatus = pytest.ExitCode.OK
        self.write(ev.SessionEnding(int(session.exitstatus), True))
        yield
