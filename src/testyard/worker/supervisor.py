"""Carries out one job from its first event to its last.

An executor starts it. It claims the attempt's folder, lays out the files, prepares the nodes, lets
each step's runner run, and collects the artifacts. The `dispatcher` starts the processes.
"""

from __future__ import annotations

import errno
import json
import os
import shlex
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

from . import events as ev
from . import processes, queue
from .dispatcher import Stopped, TaskDispatcher
from .folder import (
    LOGIN_VARIABLE,
    MARKER_VARIABLE,
    AttemptFolder,
    artifact_stamps,
    collect_artifacts,
    empty,
    lay_out_tree,
)
from .heartbeat import beating
from .job import FORMAT, VERIFY, Job, Step, Unavailable, unit_of
from .masking import NAMES_VARIABLE, Mask, job_secrets
from .node import capacity
from .node.state import node_name
from .progress import JobProgress
from .remote.leader import Leader
from .remote.relay import lack_of_room
from .remote.wire import Member
from .runners import StepRunner, runner_for
from .slots import run_waves

_PREPARE_TIMEOUT = 4 * 3600  # it may pull an image, and build from source


def lead(path: str) -> int:
    """On the first of several nodes that no Slurm joins. The job's key stays out of any file."""
    return main(path, Member(**json.load(sys.stdin)))


def main(path: str, member: Member | None = None) -> int:
    folder = AttemptFolder(Path(path))
    me = processes.look_up(os.getpid())
    assert me
    if not folder.claim(host=socket.gethostname(), pid=me.pid, born=me.born):
        return 0  # launched twice
    processes.adopt_orphans()
    os.environ[MARKER_VARIABLE] = path
    try:
        job = folder.load_job()
        os.environ[NAMES_VARIABLE] = " ".join((*job.secrets, *filter(os.getenv, job.masked)))
        leader = Leader(member, job, folder) if member and job.hardware.nodes > 1 else None
        with beating(folder.heartbeat):
            Supervisor(folder, job, leader).supervise()
    except Stopped:
        # A full disk may have torn the event that says so. The log has room once the copy is gone.
        if lack_of_room(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        return 1
    finally:
        processes.end(lambda: processes.descendants(os.getpid()))
        Mask.of_job().file(folder.supervisor_log)
        for spent in (folder.copy, folder.inputs):
            shutil.rmtree(spent, ignore_errors=True)
    return 0


class Supervisor:
    def __init__(self, folder: AttemptFolder, job: Job, leader: Leader | None) -> None:
        self._folder = folder
        self._leader = leader
        self._job = job
        self._dispatcher = TaskDispatcher(folder, job, leader)
        self._events = self._dispatcher.events
        self._progress = self._dispatcher.progress
        self._runners = [runner_for(step, self._dispatcher) for step in job.steps]

    def supervise(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._dispatcher.on_signal)
        self._events.write(ev.Began(FORMAT, node_name(), time.time()))
        try:
            with self._dispatcher.reporting_faults():
                self._work()
        finally:
            if self._leader:
                self._leader.close()
            self._dispatcher.context.close()
            if self._job.output_dir and job_secrets():  # nothing in it is masked
                shutil.rmtree(self._job.output_dir, ignore_errors=True)

    def _work(self) -> None:
        job, progress, dispatcher = self._job, self._progress, self._dispatcher
        dispatcher.check_cancelled()
        for name in dict.fromkeys(name for one in self._runners for name in one.narrowed_by()):
            self._events.write(ev.Narrowed(name))
        if job.overridden:
            self._events.write(ev.Narrowed(job.overridden))
        lay_out_tree(job, self._folder)
        if job.output_dir:
            os.mkdir(job.output_dir)
        before = artifact_stamps(job)
        dispatcher.context.open()
        if self._leader:
            self._leader.join(dispatcher.context.scratch, before, dispatcher.check_cancelled)
        is_prepared = self._prepare()
        if is_prepared and self._check_reuse() and job.replay:
            for line in job.replay:
                self._events.write(ev.parse(line.encode()))
        elif is_prepared:
            if job.hardware.has_real_gpus:
                dispatcher.sampler.calibrate()
            elif job.shares_by_need:
                dispatcher.emit(ev.Capacity(capacity.cores(), capacity.memory_mib(), 0))
            for test in job.fatal:
                dispatcher.emit(ev.Finished(test, "crashed", 0, "it killed its parent process"))
            try:
                self._run_steps()
            except (Stopped, Unavailable):
                if not dispatcher.signalled:  # its passes may be reused, even after a cancel
                    dispatcher.recheck_cuda()
                if dispatcher.is_cancelled():
                    dispatcher.stamp_outside()
                raise
            dispatcher.recheck_cuda()
            dispatcher.stamp_outside()
            self._gather()
            is_build = not progress.failing and not any(step.reports_tests for step in job.steps)
            for event in collect_artifacts(job, self._folder, before, required=is_build):
                dispatcher.emit(event)
        self._events.write(ev.Ended(time.time()))
        if job.hold and (progress.failing or progress.problems):
            self._hold()

    def _run_steps(self) -> None:
        job = self._job
        if job.verify:
            self._run_rounds()
            self._gather()
            self._verify(job.verify)
        else:
            self._report_reused_units()
            for runner in () if job.queue else self._owed():  # whose order puts suspects first
                runner.try_ahead()
            run_waves(self._dispatcher, self._run_each)
            self._run_each()

    def _gather(self) -> None:
        for clash in self._leader.gather() if self._leader else ():
            self._dispatcher.emit(clash)

    def _owed(self) -> list[StepRunner[Step]]:
        return [one for one in self._runners if one.step.name not in self._progress.reused_units]

    def _report_reused_units(self) -> None:
        folder, taker = self._job.queue, self._dispatcher.taker
        for step, unit in self._progress.reused_units.items():
            if not folder or queue.begin(folder, step, taker) == taker.number:
                for event in unit.events():
                    if not (isinstance(event, ev.Finished) and event.test in self._progress.latest):
                        self._events.write(event)
        self._dispatcher.catch_up()

    def _run_each(self) -> None:
        """With a queue: first the steps that nobody has begun, then a part of the others."""
        folder, taker = self._dispatcher.queue, self._dispatcher.taker
        begun_by_others = {}
        for runner in (one for one in self._owed() if one.step.reports_tests or not taker.slot):
            first = queue.begin(folder, runner.step.name, taker) if folder else taker.number
            if first == taker.number:
                self._run(runner)
            elif runner.step.reports_tests:
                begun_by_others[runner] = first
        for runner, first in begun_by_others.items():
            # A unit has no part to spare. It is ours only if a process has given it up.
            is_left_to_us = not taker.slot and first // queue.MAX_SLOTS == taker.shard
            is_filled = folder and queue.is_filled(folder, runner.step.name)
            if is_left_to_us or is_filled or not unit_of(runner.step):
                self._run(runner)

    def _run(self, runner: StepRunner[Step]) -> None:
        name = runner.step.name
        if self._job.queue and not runner.step.reports_tests:
            self._events.write(ev.Took(name, [name]))
        self._progress.begin_step(name)
        runner.run()

    def _prepare(self) -> bool:
        job, dispatcher = self._job, self._dispatcher
        has_checks = (
            job.hardware.has_real_gpus or job.reuse_outside or (job.is_far and job.outside_key)
        )
        if not (job.changes_software or job.original or has_checks):
            return True
        watch = dispatcher.on_each_node("setup", "prepare", _PREPARE_TIMEOUT)
        dispatcher.stop_after_fault(watch)
        failed = [one.exit for one in watch.states if one.exit and one.exit.status]
        for exit in sorted(failed, key=lambda exit: exit.at)[:1]:
            output, _, reason = exit.last_output.rpartition("\n")
            dispatcher.emit(ev.Problem("failure", "setup hung" if exit.killed else reason, output))
        dispatcher.is_prepared = not failed and not self._progress.problems
        if dispatcher.is_prepared and job.hardware.has_real_gpus:
            dispatcher.emit(ev.CudaAnswered())
        return dispatcher.is_prepared

    def _check_reuse(self) -> bool:
        """Whether the inputs are equal that only a prepared node knows."""
        job, progress, change = self._job, self._progress, ""
        if job.reuse_driver is not None and job.reuse_driver != progress.driver:
            change = f"the driver is {progress.driver or 'unknown'}, not {job.reuse_driver}"
        elif job.packages and progress.resolved != {job.reuse_packages}:
            change = "its packages now resolve to another environment"
        elif job.reuse_outside:
            change = max(progress.changes, default="no node has compared what the tests used")
        if job.reuse_image and not change:
            (state,) = self._dispatcher.on_each_node("image", "find-image", _PREPARE_TIMEOUT).states
            if not state.exit or state.exit.status:
                said = state.exit.last_output.strip() if state.exit else ""
                change = said.rpartition("\n")[2] or "its image cannot be found"
        if (progress.reuse or progress.reused_units or job.replay) and change:
            progress.reuse, progress.reused_units = {}, {}
            self._dispatcher.emit(ev.Problem("note", f"nothing is reused, since {change}"))
        return not change

    def _run_rounds(self) -> None:
        """Runs all the tests, and all again for a retry, since `verify` judges whole rounds.

        A process may write its tests' output only when it ends, or replace that of the one before.
        """
        job, progress = self._job, self._progress
        assert job.output_dir
        for number in range(job.retries.count + 1):
            if number and not (progress.failing and _may_start_over(job, progress)):
                return
            if number:
                empty(Path(job.output_dir))
                if self._leader:
                    self._leader.ask("empty_output")
            if _may_start_over(job, progress):
                progress.start_over()
            for runner in self._runners:
                progress.begin_step(runner.step.name)
                while not progress.is_through(runner.step) and runner.launch():
                    pass

    def _verify(self, step: Step) -> None:
        if step.name in self._progress.failing:  # in an earlier attempt, and it has no retries
            return
        if why := _obstacle(self._job, self._progress):
            self._dispatcher.emit(ev.Finished(step.name, "not_run", reason=why))
        else:
            runner_for(step, self._dispatcher).launch()

    def _hold(self) -> None:
        task = self._runners[0].new_task()
        task.save()
        script = self._folder.path / "attach.sh"
        script.write_text(f"exec {shlex.join(self._dispatcher.context.attach_command(task))}\n")
        words = [*shlex.split(os.getenv(LOGIN_VARIABLE, "")), "sh", str(script)]
        self._events.write(ev.Holding(self._job.hold, shlex.join(words)))
        deadline = time.monotonic() + self._job.hold
        while time.monotonic() < deadline and not self._dispatcher.is_cancelled():
            time.sleep(0.1)


def _may_start_over(job: Job, progress: JobProgress) -> bool:
    """Whether another round could lift every failure. That of a file or of `verify` stays."""
    scripts = {step.name for step in job.steps}
    return all(
        ("::" in test or test in scripts) and test in progress.latest and progress.may_retry(test)
        for test in progress.failing
    )


def _obstacle(job: Job, progress: JobProgress) -> str:
    """Why the latest round's output may not be whole, if it may not."""
    if progress.failing - {VERIFY}:
        return "a test of its shard failed"
    if progress.problems or not all(map(progress.is_through, job.steps)):
        return "not all the tests of its shard ran"
    if restarts := [one.test for one in progress.latest.values() if one.restart]:
        return f"pytest had to be restarted after {restarts[0]}, which may have lost output"
    return ""
