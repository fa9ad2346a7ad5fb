"""Runs several pytest processes of one job at once, for a stage with `processes`.

A *wave* is a number of *slots* that work side by side. Each slot is a fork of the supervisor, which
has imported nothing of the user's. It launches and watches pytests of its own, which pull from one
queue. What the waves leave, such as retries, the supervisor then runs alone.
"""

from __future__ import annotations

import os
import signal
import time
import traceback
from collections.abc import Callable

from . import processes
from .dispatcher import Stopped, TaskDispatcher
from .events import Problem, Wave
from .job import Unavailable
from .queue import Taker

_STOPPED = 3  # a slot's exit status, after it has said why


def run_waves(dispatcher: TaskDispatcher, work: Callable[[], None]) -> None:
    if dispatcher.job.waves and (gpu := dispatcher.sampler.exclusive):
        message = f"{gpu} is in exclusive compute mode, so the tests run in one process"
        dispatcher.emit(Problem("note", message))
        return
    first = 1
    for width in dispatcher.job.waves:
        dispatcher.await_gpu_memory()
        dispatcher.emit(Wave(width))
        takers = [Taker(dispatcher.job.index, first + at, width) for at in range(width)]
        _wait({_fork(dispatcher, taker, at, work) for at, taker in enumerate(takers)}, dispatcher)
        first += width
        dispatcher.has_had_wave = True


def _fork(dispatcher: TaskDispatcher, taker: Taker, place: int, work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        processes.adopt_orphans()
        processes.die_with_parent(signal.SIGTERM)
        with dispatcher.reporting_faults():
            dispatcher.become_slot(taker, place)
            work()
        status = 0
    except Stopped:
        status = _STOPPED
    except BaseException:
        traceback.print_exc()
    finally:
        processes.end(lambda: processes.descendants(os.getpid()))
        os._exit(status)  # The supervisor's own clean-up is not ours to do.


def _wait(slots: set[int], dispatcher: TaskDispatcher) -> None:
    """If one slot cannot go on, the attempt is lost, and so the others stop too."""
    faults: list[int] = []
    while slots:
        time.sleep(0.02)
        for pid in list(slots):
            if (child := os.waitpid(pid, os.WNOHANG))[0]:
                slots.remove(pid)
                faults += filter(None, [os.waitstatus_to_exitcode(child[1])])
            elif faults or dispatcher.signalled:
                processes.send(pid, signal.SIGTERM)
    dispatcher.catch_up()
    dispatcher.check_cancelled()
    if faults and faults[0] != _STOPPED:
        dispatcher.end_leftovers()
        raise Unavailable(f"the supervisor of a slot {processes.describe_status(faults[0])}")
    if faults:
        raise Stopped
