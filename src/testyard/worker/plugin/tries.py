"""Turns pytest's reports on one try of a test into its outcome.

`reporter` and `inner` both use it, so that a test ends alike inside a script and outside.
"""

from __future__ import annotations

import pytest

from .. import events as ev
from ..events import MAX_TEXT, Caveat, Ending, clip


class Try:
    def __init__(self, test: str) -> None:
        self.test = test
        self.ending: tuple[Ending, str, Caveat] | None = None
        self.reason = ""  # of the first failure
        self.detail = ""
        self.has_failed = False  # also if a plugin that runs it again has not said so
        self.reruns = 0
        self.rerun_reason = self.rerun_detail = ""
        self.spoilt = ""  # by which error
        self.has_passed_subtest = False
        self.subtest_skip = ""
        self.expected_failure: tuple[Ending, str, Caveat] | None = None  # in any phase or subtest
        self.overruled: tuple[Ending, str] | None = None

    def note_setup(self) -> None:
        """Each plugin that reruns tests reports them in its own way, but all set them up anew."""
        if self.has_failed:
            self.reruns += 1
            self.rerun_reason = self.rerun_reason or self.reason
            self.rerun_detail = self.rerun_detail or self.detail
            self.ending, self.reason, self.detail = None, "", ""

    def note(self, report: pytest.TestReport) -> bool:
        """Returns whether this is its first failure."""
        if report.skipped and hasattr(report, "wasxfail"):
            self.expected_failure = _quiet_ending(report)
        if not (report.passed or report.failed or report.skipped):  # such as "rerun" or "retried"
            self.has_failed, self.ending = True, None
            self.rerun_detail = self.rerun_detail or report.longreprtext
        elif report.failed:
            if len(self.detail) < MAX_TEXT:
                title = f"subtest {report.head_line}\n" if hasattr(report, "context") else ""
                self.detail = f"{self.detail}\n\n{title}{report.longreprtext}".lstrip("\n")
                if not self.reason and report.caplog:
                    self.detail += f"\n\nCaptured log:\n{clip(report.caplog, MAX_TEXT // 4)}"
            if not self.reason:
                self.reason = _failure_reason(report)
                return True
        elif hasattr(report, "context"):  # a subtest's
            self.has_passed_subtest |= report.passed
            if report.skipped and not hasattr(report, "wasxfail"):
                self.subtest_skip = f"{ev.SUBTESTS_SKIPPED}: {skip_reason(report)}"
        elif report.when != "teardown":
            self.ending = _quiet_ending(report) or self.ending
        return False

    def note_counted_failure(self) -> None:
        """pytest may still count a failure that a plugin has run again."""
        self.reason = self.reason or self.rerun_reason

    def conclusion(self) -> tuple[Ending, str, Caveat]:
        outcome, reason, caveat = self.ending or ("failed", "pytest reported no result", "")
        if self.overruled:
            return *self.overruled, ""
        if self.reason:
            return "failed", self.reason, ""
        if self.reruns and outcome != "passed":
            return "failed", f"failed, then {outcome} when run again", ""
        if self.reruns:
            return outcome, self.rerun_reason, ""
        if caveat == "unexpected_pass" and self.expected_failure:
            return self.expected_failure
        if outcome == "passed" and self.subtest_skip and not self.has_passed_subtest:
            return outcome, self.subtest_skip, "subtests_skipped"
        return outcome, reason, caveat


def uncollected(node: str, report: pytest.CollectReport) -> ev.Finished:
    """The result of a file, or another node, that has skipped or failed as a whole."""
    if report.skipped:
        return ev.Finished(node, "skipped", reason=skip_reason(report))
    detail = report.longreprtext
    error = detail.strip().rpartition("\n")[2].removeprefix("E ").strip()
    return ev.Finished(node, "failed", 0, clip(f"collection error: {error}", 500), clip(detail))


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return clip(text.removeprefix("Skipped: "), 500)


def _failure_reason(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or ["failed"]
    marked = next((line[1:].strip() for line in lines if line.startswith("E ")), "")
    reason = lines[0] if crash or not marked else marked
    return clip(reason if report.when == "call" else f"error in {report.when}: {reason}", 500)


def _quiet_ending(report: pytest.TestReport) -> tuple[Ending, str, Caveat] | None:
    """What a report that is no failure says about the whole test, if anything."""
    if report.skipped and hasattr(report, "wasxfail"):
        has_run = not report.wasxfail.startswith(ev.XFAIL_NOT_RUN)
        return "xfailed", clip(report.wasxfail, 500), "" if has_run else "xfail_not_run"
    if report.skipped:
        return "skipped", skip_reason(report), ""
    if report.passed and report.when == "call":
        if hasattr(report, "wasxfail"):
            return "passed", ev.UNEXPECTED_PASS, "unexpected_pass"
        return "passed", "", ""
    return None
