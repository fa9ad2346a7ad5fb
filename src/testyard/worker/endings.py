"""Turns the way in which a process ended into results and problems.

`watch` calls it after each task, with the state of each process. After `MPI_Abort` the launcher
kills the keepers, so none can report, and the fault is put on what the ranks were doing.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import crowding
from . import events as ev
from .job import Step
from .output import end_of, without_own_frames
from .processes import describe_status, is_library_helper
from .progress import ProcessState
from .task import Task

_INTERRUPTED = 2
_USAGE_ERROR = 4
_ANSWER_PATIENCE = 60


def explain_exit(task: Task, state: ProcessState, exit: ev.Exited) -> Iterator[ev.Event]:
    if not task.step.reports_tests:
        yield _command_result(task.step, state, exit)
    elif state.test:
        result = _unfinished_test(state.test, state, exit)
        yield _beside_others(task, result, state, exit) if task.slot else result
    elif task.slot and not state.collected and (state.is_set_aside or _lacked_memory(exit)):
        if not state.is_set_aside:
            result = ev.Finished(state.file or task.step.name, "crashed")
            yield crowding.set_aside(result, "import", _lacked_memory(exit), task.width)
    elif state.file:
        yield _unfinished_import(task, state, exit)
    elif not state.has_reported and (problem := _unexplained_end(task.step.kind, state, exit)):
        if task.slot and (crowding.was_killed(exit) or (state.restart and state.is_set_aside)):
            problem.blame = "note"
            if state.last_pass and not state.is_set_aside:  # The process may end so alone too.
                result = ev.Finished(state.last_pass, "crashed")
                yield crowding.set_aside(result, "memory", _lacked_memory(exit), task.width)
        else:
            problem.after = state.last_pass
        yield problem
    yield from _leaks(state, exit)


def _lacked_memory(exit: ev.Exited, output: str | None = None) -> str:
    """What speaks for it, if anything does."""
    if crowding.was_killed(exit):
        return "its process was killed, as when the host lacks memory"
    output = exit.last_output if output is None else output
    return crowding.shortage_in(output) if exit.status else ""


def _beside_others(
    task: Task, result: ev.Finished, state: ProcessState, exit: ev.Exited
) -> ev.Finished:
    """A test may also hang for memory, as when it waits for a server that was refused it."""
    said = crowding.output_of(task.log(0), result.test)
    if shortage := _lacked_memory(exit, f"{state.failing.reason if state.failing else ''}\n{said}"):
        return crowding.set_aside(result, "memory", shortage, task.width)
    if crowding.is_timeout(result, said) and not state.failing:
        return crowding.set_aside(result, "time", result.reason, task.width)
    return result


def _command_result(step: Step, state: ProcessState, exit: ev.Exited) -> ev.Finished:
    outcome: ev.Ending = "passed"
    reason = ""
    if state.timed_out or exit.seconds - state.paused > step.timeout:
        outcome, reason = "timed_out", f"still running after {step.timeout:g}s"
    elif exit.status:
        outcome = "crashed" if exit.status < 0 else "failed"
        reason = f"the command {describe_status(exit.status)}"
    return ev.Finished(step.name, outcome, state.seconds, reason)


def _unfinished_test(test: ev.Started, state: ProcessState, exit: ev.Exited) -> ev.Finished:
    outcome: ev.Ending = "crashed"
    if state.timed_out:
        outcome, reason = "timed_out", f"still running after {test.timeout:g}s"
    elif state.ending or state.session:
        reason = "the test stopped pytest"
    else:
        reason = f"the test's process {describe_status(exit.status)}"
    details = [state.failing.detail if state.failing else "", stacks_of(exit)]
    return ev.Finished(test.test, outcome, state.seconds, reason, "\n\n".join(details).strip())


def _unfinished_import(task: Task, state: ProcessState, exit: ev.Exited) -> ev.Finished:
    if state.timed_out:
        reason = f"still importing after {task.import_timeout:g}s (import_timeout)"
        return ev.Finished(state.file, "timed_out", task.import_timeout, reason, stacks_of(exit))
    reason = f"pytest {describe_status(exit.status)} while it imported this file"
    return ev.Finished(state.file, "crashed", 0, reason, without_own_frames(exit.last_output))


def _unexplained_end(program: str, state: ProcessState, exit: ev.Exited) -> ev.Problem | None:
    """An exit status never makes a pass, but one that no result explains must prevent it."""
    how, output = describe_status(exit.status), without_own_frames(exit.last_output)
    # After a spoilt CUDA context even tearing down may abort, and the run has its failure.
    if state.has_ended_in_order or (state.restart and state.has_failed):
        return None
    if state.is_wrapped and state.collected and not (exit.status or state.timed_out):
        message = "pytest ended badly outside any test, though the wrapper exited with status 0"
        return ev.Problem("failure", message, output)
    if state.is_wrapped and state.session and state.session.explained:
        how = "did not exit" if state.timed_out else how
        message = f"the wrapper, or the Python in it, {how} after the last test"
        return ev.Problem("failure", message, stacks_of(exit) or output)
    if state.timed_out and state.session:
        message = "Python did not exit after the last test, so plain pytest would hang"
        return ev.Problem("failure", message, stacks_of(exit))
    if state.timed_out:
        when = "between tests" if state.collected else "at start (see import_timeout)"
        return ev.Problem("failure", f"{program} hung {when}", stacks_of(exit))
    if state.collected:
        return ev.Problem("failure", f"{program} {how} outside any test", output)
    if exit.status == _USAGE_ERROR:
        return ev.Problem("misuse", "pytest could not start", output)
    return ev.Problem("failure", f"{program} {how} before it had collected the tests", output)


def _leaks(state: ProcessState, exit: ev.Exited) -> Iterator[ev.Event]:
    starter = {str(spawned.pid): spawned.test for spawned in state.spawned}
    was_cut_short = state.session and state.session.status == _INTERRUPTED and state.restart
    if was_cut_short and starter and not state.has_failed:
        message = (
            f"pytest was restarted, since {state.spawned[-1].test} left a process running, "
            "so the later tests ran without the state of the earlier ones"
        )
        yield ev.Problem("note", message)
    for pid, command in exit.survivors.items():
        if not is_library_helper(command):
            yield ev.Leaked(starter.get(pid, state.test.test if state.test else ""), command)


def stacks_of(exit: ev.Exited | None) -> str:
    return without_own_frames(exit.stacks).strip() if exit else ""


def may_have_aborted(launcher: str, status: int | None) -> bool:
    """Slurm kills a step that aborts. Keepers that were only asked to end leave srun a 0."""
    if status is None or status < 0:  # the launcher was ended itself
        return False
    return launcher == "mpirun" or (launcher == "srun" and status > 0)


def slurm_keeps_the_job() -> bool:
    """A job is no longer RUNNING when its signals arrive, unless preemption gives it grace."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return True
    command = ["scontrol", "--oneliner", "show", "job", job]
    try:
        said = subprocess.run(command, capture_output=True, timeout=_ANSWER_PATIENCE).stdout
    except FileNotFoundError:  # as in a container, where Slurm's signals reach us too
        return True
    except subprocess.TimeoutExpired:
        return False
    return b" JobState=RUNNING " in said and not re.search(rb" PreemptTime=\d", said)


def describe_abort(task: Task, status: int | None) -> str:
    return f"{task.launcher} exited with status {status}, as after MPI_Abort or a fatal MPI error"


def explain_abort(
    task: Task, overall: ProcessState, states: list[ProcessState], status: int | None, said: str
) -> Iterator[ev.Event]:
    """Which rank aborted is not known, so it is the fault of what the ranks were doing."""
    how = describe_abort(task, status)
    test = overall.test.test if overall.test else ""
    file = next((state.file for state in states if state.file), "")
    outputs = (_output_of_rank(task.log(rank), rank, test) for rank in range(task.ranks))
    failing = overall.failing if test else None
    parts = (failing.detail if failing else "", *outputs, said)
    detail = ev.clip("\n\n".join(filter(None, parts)))
    if test:
        reason = f"{failing.reason} (then {how})" if failing else how
        yield ev.Finished(test, "crashed", overall.seconds, reason, detail)
    elif file:
        yield ev.Finished(file, "crashed", 0, f"while this file was imported, {how}", detail)
    elif not (overall.restart and overall.has_failed):  # which explains a disorderly end
        yield ev.Problem("failure", f"outside any test, {how}", detail, after=overall.last_pass)


def _output_of_rank(log: Path, rank: int, test: str) -> str:
    """A killed keeper has not said where in its log the test's output is."""
    *_, text = re.split(r"(?m)^(?===> )", end_of(log))
    if test and text.startswith("==> "):
        heading, _, output = text.partition("\n")
        text = output if heading == f"==> {test}" else ""
    return text and f"rank {rank}:\n{text}"
