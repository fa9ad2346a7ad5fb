"""The passes on which a `wrapper` has not had its word. The worker and the engine both ask.

A tool such as a sanitizer reports when its process ends. What it saw is lost if that process
crashes or is ended, so those tests have not passed yet.
"""

from __future__ import annotations

from . import events as ev


class Unconfirmed:
    def __init__(self) -> None:
        self.tests: set[str] = set()
        self._of_process: set[str] | None = None  # while a wrapper runs

    def begin(self) -> None:
        self._of_process = set()

    def note(self, result: ev.Finished) -> None:
        if self._of_process is not None and result.outcome in ("passed", "xfailed"):
            self._of_process.add(result.test)
            self.tests.add(result.test)
        else:
            self.tests.discard(result.test)

    def end(self, has_judged: bool) -> None:
        if has_judged and self._of_process:
            self.tests -= self._of_process
        self._of_process = None
