"""Lets CTest run some tests one after the other, and turns its lines into events.

Under `-V` CTest puts a test's number before each line of its output, so none passes for a result.
"""

from __future__ import annotations

import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import IO

from .. import events as ev
from ..halt import Halt
from ..job import FAILURES, Mark
from ..output import marker
from ..processes import describe_status, die_with_parent
from ..task import Task
from .choice import blocked
from .googletest import Output
from .listing import CTest, Test, Unusable

_LEAD = 10  # CTest gets the first chance to end a test, since it goes on to the cleanups.
_ROUNDING = 0.005
_LONGEST_LINE = 1 << 16
_OUTPUT = re.compile(rb"\d+: ")
_START = re.compile(r" +Start +(\d+): (.*)")
_RESULT = re.compile(r" *\d+/\d+ Test +#(\d+): (.*?)(?: +(\d+\.\d+) sec)?")
_PREAMBLE = (b"Test timeout computed to be: ", b"Working Directory: ")
_JUDGES = {"WILL_FAIL", "PASS_REGULAR_EXPRESSION"}  # With these, a pass means what its author says.


def outcome_of(words: str) -> tuple[ev.Ending, str]:
    """From what follows the name and its dots in a result line."""
    before, _, said = " ".join(words.split()).partition("***")
    if before == "Passed":
        return "passed", ""
    if said.startswith("Not Run (Disabled)"):
        return "skipped", "disabled"
    if said.startswith("Skipped"):
        return "skipped", "it skipped itself"
    if said.startswith("Timeout"):
        return "timed_out", said
    if said.startswith("Exception"):
        return "crashed", before or said.removeprefix("Exception: ")
    return "failed", said.removeprefix("Failed ") or before


class Follower:
    def __init__(
        self, task: Task, ctest: CTest, events: ev.Writer, marks: Mapping[str, list[Mark]]
    ) -> None:
        self._task = task
        self._ctest = ctest
        self._events = events
        self._marks = marks
        self._command = [*ctest.command, "-V", "-j", "1", "-FA", ".*"]
        if "--timeout" not in ctest.command:
            self._command += ["--timeout", f"{min(task.step.timeout, ctest.default_timeout):f}"]
        self._timeout = float(self._command[self._command.index("--timeout") + 1])
        self._halt = Halt(task.job, task.attempt)
        self._test: Test | None = None
        self._failed: set[Test] = set()  # in CTest's eyes
        self._own_lines: deque[str] = deque(maxlen=20)
        self._began, self._output = 0.0, Output()

    def run(self, tests: list[Test]) -> bool:
        """Whether CTest got through them all."""
        for test in filter(self._marked_limit, tests):
            self._ctest.set_property(test, "TIMEOUT", f"{self._limit(test):f}")
        chosen = self._ctest.folder / "chosen"
        chosen.write_text(f"0,0,0,{','.join(str(test.place) for test in tests)}\n")
        owed, self._failed = {test.number: test for test in tests}, set()
        stops = self._any_failure_halts(tests)
        child = subprocess.Popen(
            [*self._command, "-I", str(chosen), *["--stop-on-failure"] * stops],
            cwd=self._ctest.folder,
            env=self._ctest.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        )
        assert child.stdout
        for line, is_output in _lines(child.stdout):
            if is_output:
                self._keep(line)
            else:
                self._read(line.decode(errors="replace").rstrip("\n"), owed)
            if self._failed and not (stops or self._test) and self._halt.is_due:
                child.kill()
                child.wait()
                return False
        how = f"ctest {describe_status(child.wait())}"
        if self._test:
            self._finish(ev.Finished(self._test.id, "crashed", self._seconds(), how))
            return False
        # Only a failure explains a status other than 0, or tests without a result.
        if bool(self._failed) != bool(child.returncode) or (owed and not self._failed):
            message = f"{how}, which its tests' results do not explain"
            self._events.write(ev.Problem("failure", message, "\n".join(self._own_lines)))
            return False
        return not (self._failed and stops)

    def _any_failure_halts(self, tests: list[Test]) -> bool:
        """Only then may CTest stop by itself, since it knows nothing of retries and waivers."""
        job = self._task.job
        may_xfail = any(mark.xfail is not None for one in tests for mark in self._marks[one.id])
        return job.options.maxfail == 1 and not (job.retries.count or may_xfail)

    def _marked_limit(self, test: Test) -> float | None:
        return next((mark.timeout for mark in self._marks[test.id] if mark.timeout), None)

    def _limit(self, test: Test) -> float:
        return self._marked_limit(test) or test.properties.get("TIMEOUT") or self._timeout

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _keep(self, line: bytes) -> None:
        if not line.startswith(_PREAMBLE):
            _write(line)
        self._output.read(line)

    def _read(self, line: str, owed: dict[int, Test]) -> None:
        if not self._test and (start := _START.fullmatch(line)):
            test = owed.pop(int(start[1]), None)
            if not test or start[2] != test.name.partition("\n")[0]:
                raise Unusable("ctest ran other tests than it had listed", "Is it being built?")
            self._test, self._began, self._output = test, time.monotonic(), Output()
            self._own_lines.clear()
            later = test.properties.get("TIMEOUT_AFTER_MATCH", {}).get("timeout", 0)
            self._events.write(ev.Started(test.id, self._limit(test) + later + _LEAD))
            _write(marker(self._task.token, test.id))
        elif self._test and (end := _RESULT.fullmatch(line)) and int(end[1]) == self._test.number:
            result = self._result(self._test, end[2][len(self._test.name) :].lstrip(" ."))
            # CTest rounds its times, and ours are late if a line has had to wait.
            told = float(end[3] or self._seconds())
            result.seconds = min(max(self._seconds(), told - _ROUNDING), told + _ROUNDING)
            self._finish(result)
        elif line:
            self._own_lines.append(line)

    def _result(self, test: Test, words: str) -> ev.Finished:
        outcome, reason = outcome_of(words)
        if outcome in FAILURES:
            self._failed.add(test)
        if reason == "Not Run":
            if setup := next((one for one in test.setups if one in self._failed), None):
                return blocked(test, setup)
            why = self._own_lines[-1] if self._own_lines else "no reason given"
            return ev.Finished(test.id, "failed", reason=f"CTest could not run it: {why}")
        has_judge = any(map(test.properties.get, _JUDGES))
        if outcome == "passed" and self._output.is_hollow and not has_judge:
            outcome, reason = "skipped", "GoogleTest ran no case"
        if outcome == "timed_out":
            reason = f"still running after {self._limit(test):g}s"
        elif outcome in ("failed", "skipped") and self._output.hint:
            reason = self._output.hint
        elif reason == "Failed":
            reason = "it did not fail, though it has WILL_FAIL" * bool(
                test.properties.get("WILL_FAIL")
            )
            reason = reason or "its command failed"
        xfail = next((one.xfail for one in self._marks[test.id] if one.xfail is not None), None)
        if xfail is not None and outcome == "failed":
            return ev.Finished(test.id, "xfailed", reason=xfail)
        if xfail is not None and outcome == "passed":
            return ev.Finished(test.id, "passed", 0, ev.UNEXPECTED_PASS, caveat="unexpected_pass")
        return ev.Finished(test.id, outcome, reason=ev.clip(reason, 500))

    def _finish(self, result: ev.Finished) -> None:
        self._test = None
        _write(marker(self._task.token, ""))
        failures = 1 + (result.test in self._task.retry)
        if result.outcome in FAILURES and not self._task.job.retries.allow(failures, result):
            self._halt.mark([result.test])
        self._events.write(result)


def _lines(stream: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it is a test's output. A very long one comes in pieces."""
    goes_on = False
    while line := stream.readline(_LONGEST_LINE):
        prefix = None if goes_on else _OUTPUT.match(line)
        yield line[prefix.end() :] if prefix else line, goes_on or bool(prefix)
        goes_on = not line.endswith(b"\n")


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
