"""Sets up one pytest session: its command line, its options and our plugins.

The package's `main` calls `run`. `selector` then chooses the tests and `reporter` reports them,
while the small plugins here keep pytest from losing or doubling tests and from keeping too much.
"""

from __future__ import annotations

import gc
import io
import logging
import os
import platform
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from _pytest.capture import DontReadFromInput

from .. import events as ev
from ..events import MAX_TEXT, Problem, Writer, clip
from ..folder import write_whole
from ..gpus import VISIBLE
from ..job import PytestStep
from ..masking import Secrets, holds_secret
from ..node.cuda import Cuda, CudaError
from ..node.state import Node, node_name
from ..packages import installed_packages
from ..task import Task
from . import Wrapper
from .asides import Asides
from .cache import CacheFilter
from .debugger import Debugger
from .lockstep import RankPlace
from .naming import ItemNamer
from .options import take_over
from .outputs import Outputs
from .reporter import Reporter
from .selector import Selector
from .sharing import leave_if_crowded
from .stopper import MarkingWriter, Stopper
from .xdist import AsUnderXdist

# In pytest's order, each with what it must hold to count.
_FILES = {
    **dict.fromkeys(("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"), b""),
    "pyproject.toml": rb"^\s*\[\s*tool\.pytest\b",
    "tox.ini": rb"^\[pytest\]",
    "setup.cfg": rb"^\[tool:pytest\]",
}
_MAX_RECORDS = 10_000  # of one phase of a test
_MAX_CHARACTERS = 4 << 20
_KEPT_OF_A_PASS = 4 << 10


def run(task: Task, events: Writer, secrets: Secrets) -> int:
    assert isinstance(task.step, PytestStep)
    suite = task.step.suite
    events = MarkingWriter(task) if task.job.options.maxfail else events
    namer = ItemNamer(task, suite, secrets)
    paths = [os.path.join(namer.root, path) for path in suite.paths]
    present = [_as_argument(os.path.relpath(path)) for path in paths if os.path.exists(path)]
    selector = Selector(task, suite, namer, events, nothing_to_collect=bool(paths) and not present)
    reporter = Reporter(task, namer, selector, events)
    options = _OptionGuard(task, namer, events)
    ending = _ExitStatusCheck(selector, reporter, options, events)
    if not task.announced:
        packages = {
            name: version
            for name, version in installed_packages().items()
            if not (namer.mask and holds_secret(namer.mask, f"{name} {version}"))
        }
        events.write(ev.Environment(platform.python_version(), packages))
    # Paths first: an option that takes any number of values would swallow them.
    # So would a bare `--cov` at the end of `addopts`, but for an option that we set anyway.
    args = [*["--continue-on-collection-errors"] * bool(present), *present, *suite.args]
    if task.job.snapshot:
        args[:0] = _own_configuration(task.attempt.copy.resolve(), args)
    sys.argv[:] = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *args]
    limits = _RelaxedCollector(), _RecordLimit(), CacheFilter(namer.mask)
    plugins = [options, selector, reporter.clock, reporter, *limits, ending]
    plugins += [_OtherCollectors(), Asides(task, events), Debugger(task, reporter, events)]
    plugins += [Stopper(task, reporter)] if task.job.options.maxfail or task.slot else []
    plugins += [RankPlace(events)] if task.ranks > 1 else []
    plugins += filter(None, [AsUnderXdist(task), selector.puller, selector.unit])
    plugins.append(Outputs(task, namer, selector, events))
    status = int(pytest.main(args, plugins=plugins))
    events.write(ev.SessionEnded(status, ending.explains(status)))
    # A wrapper's own error must not pass for a test's failure, which a retry may lift.
    return 0 if task.wrapper and ending.explains(status) else status


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@")) else path


def _own_configuration(copy: Path, args: list[str]) -> list[str]:
    """The options that make pytest choose as it would in a clone with nothing around it."""
    is_surrounded = _first(copy.parents, [*_FILES, "setup.py"])
    given = [*os.environ.get("PYTEST_ADDOPTS", "").split(), *args]
    if not is_surrounded or any(arg.startswith(("-c", "--config-file")) for arg in given):
        return []
    names = (arg.partition("::")[0] for arg in args if not arg.startswith("-"))
    paths = [Path(name).resolve() for name in names if os.path.exists(name)]
    paths = [path for path in paths if path.is_relative_to(copy)] or [Path.cwd()]

    def upwards(path: Path) -> list[Path]:
        return [one for one in (path, *path.parents) if one.is_relative_to(copy)]

    common = upwards(Path(os.path.commonpath(paths)))
    if _configured(common):
        return []
    file, setup = _first(common, ["pyproject.toml"]), _first(common, ["setup.py"])
    if not (file or setup):
        file = _configured(one for path in paths for one in upwards(path))
    if file:
        return ["-c", str(file)]
    root = setup.parent if setup else os.path.commonpath([Path.cwd(), *paths])
    lacking = (o for o in ("--rootdir", "--confcutdir") if not any(a.startswith(o) for a in given))
    return ["-c", os.devnull, *(f"{option}={root}" for option in lacking)]


def _first(folders: Iterable[Path], names: list[str]) -> Path | None:
    return next((one / name for one in folders for name in names if (one / name).is_file()), None)


def _configured(folders: Iterable[Path]) -> Path | None:
    files = (one / name for one in folders for name in _FILES if (one / name).is_file())
    return next((f for f in files if re.search(_FILES[f.name], f.read_bytes(), re.M)), None)


class _OptionGuard:
    """Overrides the options that would lose or double tests, and checks the GPUs."""

    def __init__(self, task: Task, namer: ItemNamer, events: Writer) -> None:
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
            result = ev.Finished(file, "failed", 0, reason, clip("".join(own)))
            leave_if_crowded(self._task, self._events, result)
            self._events.write(result)

    def pytest_collection_finish(self) -> None:
        """With such a torch each GPU test skips itself, and the rest would make a pass."""
        build: Any = getattr(sys.modules.get("torch"), "version", None)
        if self._task.expects_cuda and getattr(build, "cuda", "") is None and not build.hip:
            message = f"the stage has GPUs, but its torch {build.__version__} is built without CUDA"
            self._events.write(Problem("failure", message))

    @pytest.hookimpl(trylast=True, specname="pytest_collection_finish")
    def pytest_guard_gpus(self) -> None:
        if self._task.has_gpus and (problem := _changed_gpus(self._task)):
            self._events.write(problem)
            if problem.blame != "note":  # the tests would run on what may be another's GPU
                pytest.exit(problem.message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        option = config.option
        for problem in take_over(option, self._task):
            self._events.write(problem)
        option.capture = "no"
        option.continue_on_collection_errors = True
        if hasattr(option, "numprocesses"):  # pytest-xdist
            option.numprocesses, option.dist, option.tx = 0, "no", []
            option.distload = False
        if option.basetemp:  # pytest empties it at start, so each process needs its own
            task = self._task
            name = f"{task.attempt.path.name}-{task.path.name.rpartition('-')[2]}-{task.rank}"
            os.makedirs(option.basetemp, exist_ok=True)
            option.basetemp = os.path.join(option.basetemp, name)
        yield


def _changed_gpus(task: Task) -> Problem | None:
    """A problem if a wrapper, a `conftest.py` or an import has taken the shard's GPUs away."""
    node = Node(task)
    was = node.cuda.variables
    now = {name: os.environ.get(name) for name in was}
    if now == was or not node.cuda.uuids:
        return None
    try:
        seen = _devices(task, node, now)
    except CudaError as error:
        if error.is_the_nodes and task.expects_cuda:
            return Problem("infrastructure", f"{node_name()}: {error}", node=node_name())
        seen = []
    is_within = set(seen) <= {*node.cuda.uuids.values(), ""}
    if is_within and (not task.expects_cuda or _are_enough(task, node, seen)):
        return None
    changes = (f"unset {k}" if v is None else f"set {k}={v}" for k, v in now.items() if v != was[k])
    message = (
        f"a wrapper, a conftest.py or an import {' and '.join(changes)}, "
        f"but the shard's GPUs are {','.join(node.cuda.uuids)}; leave it as it is"
    )
    return Problem("failure" if task.expects_cuda else "note", message)


def _devices(task: Task, node: Node, now: dict[str, str | None]) -> list[str]:
    """A rank that is bound in the usual way spares CUDA's start."""
    names, local = list(node.cuda.uuids), os.environ.get("LOCAL_RANK", "")
    own = names[int(local) % len(names)] if task.launcher and local.isdecimal() else None
    if own and now == {**node.cuda.variables, VISIBLE: own}:
        return [node.cuda.uuids[own]]
    return [one.uuid for one in Cuda(task.attempt.worker, node.python).devices(os.environ)]


def _are_enough(task: Task, node: Node, seen: list[str]) -> bool:
    """Ranks may divide the GPUs. The last of a node to come here sees whether they did."""
    hardware = task.job.hardware
    if not seen or len(seen) >= hardware.gpus or not (task.bind or task.ranks > 1):
        return len(seen) >= hardware.gpus
    (folder := node.folder / f"gpus-of-{task.path.name}").mkdir(exist_ok=True)
    write_whole(folder / f"{task.rank}.txt", " ".join(seen).encode())
    shares = [file.read_text().split() for file in folder.glob("[0-9]*.txt")]
    ranks = task.ranks // hardware.nodes
    used = {uuid for share in shares for uuid in share}
    return len(shares) != ranks or "" in seen or len(used) >= min(ranks, hardware.gpus)


class _OtherCollectors:
    """Tells the recorder of files whose tests are not their functions, as with doctests."""

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        is_plain = type(collector) in (pytest.Module, pytest.Package)
        if isinstance(collector, pytest.File) and not is_plain:
            sys.audit("testyard.read", str(collector.path))


class _RelaxedCollector:
    """Importing and collecting make many objects and little garbage. Tests get the usual collector.

    It begins before pytest starts, since a plugin or a `conftest.py` may be what imports torch.
    """

    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._relaxed = (self._usual[0] * 50, *self._usual[1:])
        gc.set_threshold(*self._relaxed)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self) -> Wrapper:
        yield
        if gc.get_threshold() == self._relaxed:  # else an imported module has made its own choice
            gc.set_threshold(*self._usual)


class _RecordLimit:
    """Bounds what pytest keeps of `logging`: every record of a test, and their text to the end."""

    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        self._reports: list[pytest.TestReport] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if plugin := session.config.pluginmanager.get_plugin("logging-plugin"):
            self._bound(plugin.report_handler, serves_caplog=False)
            self._bound(plugin.caplog_handler, serves_caplog=True)

    def _bound(self, handler: Any, serves_caplog: bool) -> None:
        def make_room(_: logging.LogRecord) -> bool:
            is_full = len(handler.records) > _MAX_RECORDS or handler.stream.tell() > _MAX_CHARACTERS
            if is_full and not (serves_caplog and self._uses_caplog()):
                with handler.lock:
                    del handler.records[:-100]
                    kept = clip(handler.stream.getvalue(), 4 * MAX_TEXT)
                    handler.stream = io.StringIO()
                    handler.stream.write(kept)
            return True

        handler.addFilter(make_room)

    def _uses_caplog(self) -> bool:
        """Such a test may assert that some record is absent, so it must see them all."""
        request = getattr(self._item, "_request", None) or self._item
        return "caplog" in getattr(request, "fixturenames", ())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.sections:
            self._reports.append(report)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        self._item, self._reports = item, []
        yield
        # Only now, when every plugin has had the whole of it.
        for report in self._reports:
            limit = MAX_TEXT if report.failed else _KEPT_OF_A_PASS
            report.sections = [
                (title, clip(text, limit) if title.startswith("Captured log") else text)
                for title, text in report.sections
            ]
        item._report_sections[:] = [one for one in item._report_sections if one[1] != "log"]


class _Status(int):
    """Equal to pytest's status, but told from any that a plugin assigns."""


class _ExitStatusCheck:
    """Tells whether the results explain pytest's exit status."""

    def __init__(
        self, selector: Selector, reporter: Reporter, options: _OptionGuard, events: Writer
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
        self._events.write(ev.SessionEnding(int(before), self.explains(before)))
        outcome = yield
        if outcome.excinfo:
            self._events.write(ev.TeardownFailed())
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
