"""Reports each test as it starts and ends, and stops pytest when a fresh process is needed.

`session` registers it. It turns pytest's reports into events, with what `fixtures`, `leaks` and
`sources` have seen during the test.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import SkipTest

import pytest

from .. import events as ev
from ..events import Ending, clip
from ..job import FAILURES
from ..metrics import metrics_of
from ..node.caches import CompileWatch
from ..node.state import Node
from ..output import TmpPaths, marker
from ..task import STOP, Task, paused_since
from . import Wrapper
from .fixtures import FixtureClock
from .leaks import LeakWatch
from .naming import ItemNamer
from .selector import Selector
from .sharing import SharedResults
from .sources import SourceWatch
from .tries import Try
from .usage import UsageMeter

_UNTESTED = ("skipped", "xfailed")
_CLOSED_BY_A_TEST = contextlib.suppress(ValueError, AttributeError)
# After one of these, every CUDA call in the process fails. The texts are those of
# cudaGetErrorString; the names are the runtime's and the driver's. Some programs print the number.
_STICKY_CUDA_ERROR = re.compile(
    r"an illegal memory access|an illegal instruction was encountered|device-side assert"
    r"|unspecified launch failure|misaligned address|hardware stack error"
    r"|invalid program counter|uncorrectable (ECC|NVLink) error"
    r"|the launch timed out and was terminated"
    r"|operation not supported on global/shared address space"
    r"|invalid access of peer GPU memory|tensor memory not completely freed"
    r"|MPS client has been terminated|async error has occurr?ed in external entity"
    r"|cuda_?error_?(illegal_?(address|instruction)|assert|launch_?(fail|timeout)|misaligned"
    r"|hardware_?stack|invalid_?(pc|address_?space)|(ecc|nvlink)_?uncorrectable|contained"
    r"|tensor_?memory_?leak|mps_?client_?terminated|external_?device)"
    r"|cuda (runtime |driver )?(error|failure)[ :=(]+(code[ :=]+)?"
    r"(214|220|226|70[02]|71[04-9]|721|810|911)\b",
    re.IGNORECASE,
)
# torch adds this to every CUDA error, sticky or not.
_TORCH_ADVICE = "to enable device-side assertions"


class Reporter:
    def __init__(self, task: Task, namer: ItemNamer, selector: Selector, events: ev.Writer) -> None:
        self._task = task
        self._namer = namer
        self._selector = selector
        self._leaks = LeakWatch(task, events, namer.mask)
        self.clock = FixtureClock(namer, events, self._leaks)  # a plugin of its own
        if puller := selector.puller:
            puller.set_up, self.clock.on_setup = self.clock.set_up, puller.note_setup
        self._sources = SourceWatch(task, events, namer.mask)
        self._compiles = CompileWatch(task)
        self._usage = UsageMeter(task, events)
        self._tmp_paths = TmpPaths(task, Node(task).folder)
        self._events = events
        # Bound now, since tests patch `os` and redirect their output.
        self._pipe = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
        self._sharing = SharedResults(task, self._pipe.fileno())
        self._getpid, self._exit, self._pid = os.getpid, os._exit, os.getpid()
        self._epoch = time.time() - self.clock.now()
        self._try = Try("")
        self._sleep = time.sleep
        self._previous = ""
        self._finished = 0
        self._has_leaked = False
        self._outcomes: dict[str, str] = {}  # in this process
        self._failed_before = set(task.job.failed_before)
        self.failures = 0
        self.asked_to_stop = False
        self.debugged = 0.0  # seconds of the current test

    @property
    def current_test(self) -> str:
        return self._try.test

    def overrule(self, outcome: Ending, reason: str) -> None:
        """The current test ends so, whatever pytest makes of it, unless it has failed already."""
        if not self._try.reason:
            self._try.overruled = outcome, reason

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        if item not in self._selector.ids:  # a plugin's own item
            yield
            return
        test = self._selector.ids[item]
        self._previous, self._try = self._try.test, Try(test)
        self.debugged = 0
        self._leaks.begin(test)
        timeout, began = self._selector.timeout(item), self.clock.now()
        failures_before = item.session.testsfailed
        self._events.write(ev.Started(test, timeout))
        self._mark_output(test)
        streams = sys.stdin, sys.stdout, sys.stderr
        self._usage.begin()
        self.clock.begin()
        outcome = yield
        self._end_forked_child(failed=True)
        seconds, fixtures = self.clock.end()
        # Only a debugger that was quit asks to stop during a test.
        if outcome.excinfo and not self.asked_to_stop:
            error = outcome.excinfo[1]
            detail = pytest.ExceptionInfo.from_exc_info(outcome.excinfo).exconly()
            interrupted = type(error) is KeyboardInterrupt
            name = type(error).__name__
            self._events.write(ev.Failing(name, clip(detail), self._now(), interrupted))
            return
        sys.stdin, sys.stdout, sys.stderr = streams  # as pytest's capture would restore them
        self._usage.end(test, item)
        one, overrun = self._try, self.clock.now() - began - timeout
        paused = self._paused_since(began) if overrun > 0 else 0
        paused += self.debugged
        is_late, seconds = overrun > paused, max(0, seconds - paused)
        if item.session.testsfailed > failures_before:
            one.note_counted_failure()
        self._has_leaked = self._leaks.end() or self._has_leaked
        self._sources.look(self._leaks.has_had_children)
        # A class's or a module's fixture may own the process, and later tests may need it.
        may_restart = not self.clock.narrow and test not in self._selector.batch.tied
        may_restart = may_restart and not self._task.job.verify  # a restart may lose its output
        restart = bool(one.spoilt) or is_late or (self._has_leaked and may_restart)
        metrics = list(metrics_of(test, self._namer.properties(item)))
        for event in metrics:
            self._events.write(event)
        result = self._result(item, seconds, fixtures, restart)
        result.compiled = self._compiles.has_compiled(self._epoch + began, seconds)
        if is_late:
            result.outcome, result.reason = "timed_out", f"still running after {timeout:g}s"
            result.caveat = ""
        if self._task.slot or self._task.set_aside:
            signs = bool(metrics), self._usage.was_refused, self._selector.dependencies.groups
            result = self._sharing.judge(result, self.clock.now() - began - paused, *signs)
        self._outcomes[test] = result.outcome
        self._tmp_paths.settle(keep=result.outcome in FAILURES)
        self._events.write(result)
        if self._selector.may_follow(item) and (restart or not self._may_go_on()):
            item.session.shouldstop = "testyard continues in a fresh process"
            self.asked_to_stop = True

    def _paused_since(self, began: float) -> float:
        self._sleep(0.3)  # the supervisor may have been woken only with us
        return paused_since(self._task.pauses, self._epoch + began)

    def _may_go_on(self) -> bool:
        """Ranks move in step, so that a fault on one is always that of one test."""
        self._finished += 1
        while self._task.ranks > 1 and (turn := self._task.current_turn()) != str(self._finished):
            if turn == STOP:
                return False
            self._sleep(0.01)
        return True

    def _result(
        self, item: pytest.Item, seconds: float, fixtures: list[str], restart: bool
    ) -> ev.Finished:
        one, batch, blocker = self._try, self._selector.batch, ""
        outcome, reason, caveat = one.conclusion()
        if outcome == "skipped":
            blocker = self._selector.dependencies.blocker(item, reason, self._outcomes)
            if self._selector.unit and not blocker:  # It may be a test of another unit.
                blocker = self._selector.dependencies.stranger(item, reason)
        if blocker and blocker not in self._outcomes:
            outcome, reason = "not_run", f"it depends on {blocker}, which did not run before it"
        elif outcome in _UNTESTED and one.test in self._failed_before and not batch.is_trial:
            reason = f"failed before, and {outcome} now that others are reused: {reason}"
            outcome, caveat = "failed", "failed_before"
        if one.spoilt:
            outcome, reason = self._spoilt(outcome, reason)
        detail = clip(one.detail or one.rerun_detail)
        return ev.Finished(
            *(one.test, outcome, seconds, reason, detail, fixtures, one.reruns, restart),
            trial=batch.is_trial,
            blocked_by=blocker,
            caveat=caveat,
        )

    def _spoilt(self, outcome: Ending, reason: str) -> tuple[Ending, str]:
        """Under pytest the next GPU test would fail, so even an xfail does not cover this."""
        if outcome == "xfailed" and self._selector.batch.is_isolated:
            return outcome, f"{reason} (it spoils the CUDA context of its own process)".strip()
        if outcome == "xfailed":
            reason = f"xfail does not cover {self._try.spoilt}; waive the test, or isolate it"
        reason += " (this spoils the CUDA context"
        if self._previous:
            reason += f"; such errors can surface late, and {self._previous} ran just before"
        return "failed", f"{reason})"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False  # the log names each test anyway
            terminal.write_ensure_prefix = terminal.wrap_write = lambda *_, **__: None  # with -v
        self._sources.look_at_collection(session)
        yield
        self._sources.look_at_libraries()
        self._usage.read_gpus()
        self._mark_output("")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Wrapper:
        outcome = yield
        if not outcome.excinfo and (status := outcome.get_result()):
            outcome.force_result((status[0], "", status[2]))  # no dots amid the tests' output

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Wrapper:
        self._try.note_setup()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Wrapper:
        outcome = yield
        if fixturedef.argname != "tmp_path" or outcome.excinfo:
            return
        basetemp, ours = request.config.option.basetemp, self._task.shared_tmp
        if not basetemp or os.path.dirname(basetemp) == ours:  # One that the user gave stays.
            self._tmp_paths.add(self._try.test, str(outcome.get_result()))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        outcome = yield
        one = self._try
        if call.excinfo:
            one.spoilt = one.spoilt or _sticky_cuda_error(call.excinfo.value)
            self._sharing.note(_chain(call.excinfo.value))
            one.has_failed |= not outcome.excinfo and outcome.get_result().failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._end_forked_child(report.failed)
        self.failures += report.failed
        if (one := self._try).note(report):
            self._events.write(ev.Failing(one.reason, clip(one.detail), self._now()))

    def _end_forked_child(self, failed: bool) -> None:
        """A child that returns from a test would tear its fixtures down and run the rest."""
        if self._getpid() != self._pid:
            self._exit(int(failed))

    def _mark_output(self, test: str) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with _CLOSED_BY_A_TEST:
                stream.flush()  # type: ignore[union-attr]
        self._pipe.write(marker(self._task.token, test))

    def _now(self) -> float:
        return self._epoch + self.clock.now()


def _chain(first: BaseException) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    pending: list[BaseException | None] = [first]
    seen = set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        yield error
        pending += [error.__cause__, error.__context__]
        if type(error).__name__.endswith("ExceptionGroup"):
            pending += getattr(error, "exceptions", ())


def _sticky_cuda_error(first: BaseException) -> str:
    """Its words, if there is one. Looks at messages alone, since a traceback also quotes code."""
    for error in _chain(first):
        texts = [part for part in error.args if isinstance(part, str)] + [getattr(error, "msg", "")]
        # The reason for a skip may well quote the error that it avoids.
        is_reason = isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, SkipTest))
        text = " ".join(map(str, texts)).replace(_TORCH_ADVICE, "")
        if not is_reason and (found := _STICKY_CUDA_ERROR.search(text)):
            return found[0]
    return ""
