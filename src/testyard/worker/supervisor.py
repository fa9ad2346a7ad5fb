"""Carries out a job: starts its steps afresh until each test has a result, then retries."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from . import events as ev
from . import processes
from .blame import conclude
from .folder import MARKER_VARIABLE, AttemptFolder
from .job import FORMAT, Job, Step, load_job
from .surroundings import surroundings
from .task import Task
from .watch import Account, Watch


class Stopped(Exception):
    """The job cannot go on. It writes no `Ended`, so its shard is not finished."""


def main(path: str) -> int:
    folder = AttemptFolder(Path(path))
    me = processes.look_up(os.getpid())
    assert me
    if not folder.claim(host=socket.gethostname(), pid=me.pid, born=me.born):
        return 0  # launched twice, or cancelled before it began
    processes.adopt_orphans()
    os.environ[MARKER_VARIABLE] = path
    job = load_job(json.loads(folder.job.read_bytes()))
    with contextlib.suppress(Stopped):
        Supervisor(folder, job).supervise()
    return 0


class Supervisor:
    def __init__(self, folder: AttemptFolder, job: Job) -> None:
        self._folder = folder
        self._job = job
        self._events = ev.Writer(folder.events)
        self._tail = ev.Tail(folder.events)
        self._tries = dict(job.tries)
        self._to_retry = set(job.to_retry)
        self._results = 0
        self._harmless: set[str] = set()
        self._launches = 0
        self._signalled = False
        # Of the current step.
        self._collected: ev.Collected | None = None
        self._broken_files: list[str] = []
        self._round: set[str] = set()

    def supervise(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        self._events.write(ev.Began(FORMAT, socket.gethostname(), time.time()))
        with surroundings(self._job) as self._env:
            for step in self._job.steps:
                self._run_step(step)
        self._events.write(ev.Ended(time.time()))

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def _is_cancelled(self) -> bool:
        return self._signalled or self._folder.cancel.exists()

    def _run_step(self, step: Step) -> None:
        self._collected, self._broken_files, self._round = None, [], set()
        if step.suite is None:
            while step.name not in self._tries or step.name in self._to_retry:
                self._launch(step)
            return
        while self._launch(step) and self._has_untried_tests():
            pass
        while self._collected and not self._job.survey:
            self._round = self._to_retry.intersection(self._collected.tests)
            if not self._round:
                return
            while self._round:
                if not self._launch(step):
                    return

    def _has_untried_tests(self) -> bool:
        if self._collected is None:
            return bool(self._broken_files)
        untried = any(test not in self._tries for test in self._collected.tests)
        return untried and not self._job.survey

    def _launch(self, step: Step) -> bool:
        """Run the step in a fresh process. False if that brought it no further."""
        if self._is_cancelled():
            raise Stopped
        before = self._results + len(self._broken_files)
        task = self._new_task(step)
        if step.suite is None:
            self._events.write(ev.Started(step.name, step.timeout))
        account = self._watch(task)
        if self._is_cancelled():
            raise Stopped
        if account.exit is None:
            self._events.write(ev.Problem("infrastructure", "the tests' keeper process was lost"))
            raise Stopped
        if account.file:
            self._broken_files.append(account.file)
        for event in conclude(step, account, account.exit):
            if not (isinstance(event, ev.Finished) and account.file in self._tries):
                self._events.write(event)
        for line in self._tail.lines():
            self._record(ev.parse(line))
        survivors = account.exit.survivors
        self._harmless.update(one.kind for one in account.spawned if str(one.pid) not in survivors)
        gave_up = not (account.collected or account.file)
        return not gave_up and self._results + len(self._broken_files) > before

    def _new_task(self, step: Step) -> Task:
        job = self._job
        self._launches += 1
        task = Task(
            folder=str(self._folder.path / f"task-{self._launches}"),
            step=step,
            tree=job.tree,
            python=job.python,
            index=job.index,
            seed=job.seed,
            survey=job.survey,
            restart_after_leak=job.restart_after_leak,
            announced=self._collected.digest if self._collected else "",
            done=list(self._tries),
            retry=sorted(self._round),
            broken_files=self._broken_files,
            harmless=sorted(self._harmless),
        )
        task.save()
        return task

    def _watch(self, task: Task) -> Account:
        command = [sys.executable, "-I", str(self._folder.worker), "keep", task.folder]
        keeper = subprocess.Popen(command, env=self._env, start_new_session=True)
        try:
            watch = Watch(task, self._tail, self._record)
            return watch.follow(lambda: keeper.poll() is None, self._is_cancelled)
        finally:
            processes.end(lambda: processes.descendants(os.getpid()))
            keeper.poll()
            processes.reap()
            shutil.rmtree(task.path, ignore_errors=True)

    def _record(self, event: ev.Event) -> None:
        if isinstance(event, ev.Collected):
            self._collected = self._collected or event
        elif isinstance(event, ev.Finished):
            self._results += 1
            tries = self._tries[event.test] = self._tries.get(event.test, 0) + 1
            self._round.discard(event.test)
            self._to_retry.discard(event.test)
            if self._job.retries.left(tries, event.outcome, event.seconds):
                self._to_retry.add(event.test)
