"""Sets aside the results that sharing a GPU may have changed, in a process that runs in a slot.

`reporter` shows it each error and each result. `selector` and `session` ask it about the files that
did not import. `crowding` knows the signs.
"""

from __future__ import annotations

import fcntl
import json
import os
import struct
import termios
from collections.abc import Iterable, Sequence
from dataclasses import replace
from time import sleep

from .. import crowding
from ..events import Doubt, Finished, Writer
from ..ids import file_of
from ..job import ESTIMATES_FILE, FAILURES
from ..task import Task

_PAUSE, _PAUSES = 0.02, 100


def _shortage_among(errors: Iterable[BaseException]) -> str:
    """A failed command carries its output."""
    for error in errors:
        parts = (*error.args, *(getattr(error, name, "") for name in ("stderr", "output")))
        texts = (p.decode(errors="replace") if isinstance(p, bytes) else p for p in parts)
        text = " ".join(one for one in texts if isinstance(one, str))
        text += " (SIGKILL)" if getattr(error, "returncode", 0) == -9 else ""
        if found := crowding.shortage_in(f"{type(error).__name__}: {text}"):
            return found
    return ""


def leave_if_crowded(task: Task, events: Writer, result: Finished) -> None:
    """`result` is that of a file that did not import, so the process would lack its tests."""
    if not task.slot:
        return
    errors = (line for line in result.detail.splitlines() if line.startswith("E "))
    reason = crowding.shortage_in("\n".join((result.reason, *errors)))
    if result.outcome == "skipped" and crowding.is_skipped_for_size(result.reason):
        known = json.loads((task.attempt.path / ESTIMATES_FILE).read_bytes())
        reason = "" if result.test in known["skipped_files"] else f"skipped: {result.reason}"
    if reason:
        events.write(crowding.set_aside(result, "import", reason, task.width))
        os._exit(1)


class SharedResults:
    def __init__(self, task: Task, pipe: int) -> None:
        """The keeper reads the tests' output from `pipe`."""
        self._task = task
        self._pipe = pipe
        self._hurt: dict[str, Finished] = {}  # by file, and by test
        self._shortage = ""  # that the running test has met

    def note(self, errors: Iterable[BaseException]) -> None:
        if self._task.slot:
            self._shortage = self._shortage or _shortage_among(errors)

    def judge(
        self,
        result: Finished,
        seconds: float,
        has_metrics: bool,
        was_refused: bool,
        groups: Sequence[list[str]],
    ) -> Finished:
        """`seconds` include shared fixtures. The tests in each of `groups` lean on each other."""
        if not self._task.slot:
            earlier = self._task.set_aside.get(result.test)
            return crowding.after_timeout(result, seconds, earlier) if earlier else result
        if was_refused and not self._shortage:
            self._shortage = "torch was refused memory, and the test caught the error"
        doubt, reason = self._doubt(result, has_metrics, groups)
        self._shortage = ""
        if not doubt:
            return result
        result = crowding.set_aside(
            replace(result, seconds=seconds), doubt, reason, self._task.width
        )
        if doubt != "metrics" or result.detail:
            self._hurt[result.test] = result
        if result.needs_company:  # A test that always skips for its size must excuse no failure.
            self._hurt[file_of(result.test)] = result
        return result

    def _doubt(
        self, result: Finished, has_metrics: bool, groups: Sequence[list[str]]
    ) -> tuple[Doubt, str]:
        if self._shortage:
            return "memory", self._shortage
        if crowding.is_timeout(result):
            return "time", result.reason
        if has_metrics:
            return "metrics", "it records metrics"
        if result.outcome not in FAILURES and (missed := self._missed_company(result.test)):
            return "company", f"it failed before after {missed}, which was set aside"
        if result.outcome == "passed" and not (result.reruns or result.caveat):
            return "", ""
        if result.outcome != "failed" and crowding.is_skipped_for_size(result.reason):
            return "memory", f"{result.outcome}: {result.reason}"
        if result.detail and (printed := crowding.shortage_in(self._output_of(result.test))):
            return "memory", printed  # as by a server that it started
        mates = (t for g in groups if result.test in g for t in g) if self._hurt else ()
        leads = (file_of(result.test), result.blocked_by, *mates)
        if cause := next(filter(None, map(self._hurt.get, leads)), None):
            return "company", f"{result.outcome} after {cause.test} was set aside"
        return "", ""

    def _missed_company(self, test: str) -> str:
        company, done = self._task.job.company_of(test), self._task.done
        return next((one for one in company if one in self._hurt or done.get(one) == "not_run"), "")

    def _output_of(self, test: str) -> str:
        for _ in range(_PAUSES):
            unread = fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4))
            sleep(_PAUSE)  # for the keeper to write what it has read
            if not struct.unpack("i", unread)[0]:
                break
        return crowding.output_of(self._task.log(self._task.rank), test)
