"""Turns the way a task ended into results and problems."""

from __future__ import annotations

from collections.abc import Iterator

from . import events as ev
from .account import Account
from .job import Step
from .output import without_own_frames
from .processes import describe_status, is_library_helper
from .task import Task

_INTERRUPTED = 2
_USAGE_ERROR = 4


def conclude(task: Task, account: Account, exit: ev.Exited) -> Iterator[ev.Event]:
    if not task.step.reports_tests:
        yield _command_result(task.step, account, exit)
    elif account.test:
        yield _unfinished_test(account.test, account, exit)
    elif account.file:
        yield _unfinished_import(task, account, exit)
    elif not account.has_reported and (problem := _unexplained_end(account, exit)):
        problem.after = account.last_pass
        yield problem
    yield from _leaks(account, exit)


def _command_result(step: Step, account: Account, exit: ev.Exited) -> ev.Finished:
    outcome: ev.Ending = "passed"
    reason = ""
    if account.timed_out or exit.seconds - account.paused > step.timeout:
        outcome, reason = "timed_out", f"still running after {step.timeout:g}s"
    elif exit.status:
        outcome = "crashed" if exit.status < 0 else "failed"
        reason = f"the command {describe_status(exit.status)}"
    return ev.Finished(step.name, outcome, account.seconds, reason)


def _unfinished_test(test: ev.Started, account: Account, exit: ev.Exited) -> ev.Finished:
    outcome: ev.Ending = "crashed"
    if account.timed_out:
        outcome, reason = "timed_out", f"still running after {test.timeout:g}s"
    elif account.ending or account.session:
        reason = "the test stopped pytest"
    else:
        reason = f"the test's process {describe_status(exit.status)}"
    details = [account.failing.detail if account.failing else "", stacks_of(exit)]
    return ev.Finished(test.test, outcome, account.seconds, reason, "\n\n".join(details).strip())


def _unfinished_import(task: Task, account: Account, exit: ev.Exited) -> ev.Finished:
    if account.timed_out:
        reason = f"still importing after {task.import_timeout:g}s (import_timeout)"
        return ev.Finished(account.file, "timed_out", task.import_timeout, reason, stacks_of(exit))
    reason = f"pytest {describe_status(exit.status)} while it imported this file"
    return ev.Finished(account.file, "crashed", 0, reason, without_own_frames(exit.last_output))


def _unexplained_end(account: Account, exit: ev.Exited) -> ev.Problem | None:
    """An exit status never makes a pass, but one that no result explains must prevent it."""
    how, output = describe_status(exit.status), without_own_frames(exit.last_output)
    # After a spoilt CUDA context even tearing down may abort, and the run has its failure.
    if account.has_ended_in_order or (account.restart and account.has_failed):
        return None
    if account.is_wrapped and account.collected and not (exit.status or account.timed_out):
        message = "pytest ended badly outside any test, though the wrapper exited with status 0"
        return ev.Problem("failure", message, output)
    if account.is_wrapped and account.session and account.session.explained:
        how = "did not exit" if account.timed_out else how
        message = f"the wrapper, or the Python in it, {how} after the last test"
        return ev.Problem("failure", message, stacks_of(exit) or output)
    if account.timed_out and account.session:
        message = "Python did not exit after the last test, so plain pytest would hang"
        return ev.Problem("failure", message, stacks_of(exit))
    if account.timed_out:
        when = "between tests" if account.collected else "at start (see import_timeout)"
        return ev.Problem("failure", f"pytest hung {when}", stacks_of(exit))
    if account.collected:
        return ev.Problem("failure", f"pytest {how} outside any test", output)
    if exit.status == _USAGE_ERROR:
        return ev.Problem("misuse", "pytest could not start", output)
    return ev.Problem("failure", f"pytest {how} before it had collected the tests", output)


def _leaks(account: Account, exit: ev.Exited) -> Iterator[ev.Event]:
    starter = {str(spawned.pid): spawned.test for spawned in account.spawned}
    was_cut_short = account.session and account.session.status == _INTERRUPTED and account.restart
    if was_cut_short and starter and not account.has_failed:
        message = (
            f"pytest was restarted, since {account.spawned[-1].test} left a process running, "
            "so the later tests ran without the state of the earlier ones"
        )
        yield ev.Problem("note", message)
    for pid, command in exit.survivors.items():
        if not is_library_helper(command):
            yield ev.Leaked(starter.get(pid, account.test.test if account.test else ""), command)


def stacks_of(exit: ev.Exited | None) -> str:
    return without_own_frames(exit.stacks).strip() if exit else ""
