"""One runner for each kind of step. It launches its step until each test has a result.

The supervisor asks `runner_for` and knows no kind itself. A runner says which command a task runs
and when to launch another, and hands the task to the dispatcher.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from . import events as ev
from .ctest.googletest import NARROWING
from .dispatcher import Stopped, TaskDispatcher
from .endings import describe_abort
from .halt import Halt
from .job import (
    PYTHON_START,
    CommandStep,
    CTestStep,
    ImageStep,
    PytestStep,
    ServingStep,
    Step,
    SuiteStep,
    narrowing_variables,
)
from .queue import Queue, opened
from .task import Task, worker_command

_Kind = TypeVar("_Kind", bound=Step)


class StepRunner(ABC, Generic[_Kind]):
    def __init__(self, step: _Kind, dispatcher: TaskDispatcher) -> None:
        self.step = step
        self._dispatcher = dispatcher
        self._job = dispatcher.job
        self._progress = dispatcher.progress

    @abstractmethod
    def new_task(self) -> Task:
        """What a keeper is to run for one launch."""

    @abstractmethod
    def run(self) -> None:
        """Launches the step as often as its tests and their retries need."""

    @abstractmethod
    def _is_owed_a_trial(self) -> bool:
        """Whether one of its tests failed last time, and has not run yet."""

    @abstractmethod
    def _run_once(self, is_trial: bool) -> bool:
        """Returns whether the process got as far as its tests."""

    def narrowed_by(self) -> list[str]:
        """The inherited variables that may make the step run fewer tests."""
        return []

    def try_ahead(self) -> None:
        """What failed last time is likely to fail again, and the sooner that shows the better."""
        job, step = self._job, self.step
        if step.name not in job.first_steps or not self._is_owed_a_trial():
            return
        before = (one.name for one in job.steps[: job.steps.index(step)])
        if job.company_of(step.name) or any(name not in self._progress.reuse for name in before):
            self._progress.begin_step(step.name)
            self.launch(is_trial=True)

    def launch(self, is_trial: bool = False) -> bool:
        """Runs the step in a fresh process. False if another would bring it no further."""
        progress, halt = self._progress, Halt(self._job, self._dispatcher.folder)
        halt.mark(test for test in progress.failing if progress.is_final(test))
        if halt.is_due:
            return False
        if any(self._progress.unchecked.tests.values()):  # A failure may have broken the GPU.
            self._dispatcher.recheck_cuda()
        before = self._progress.mark
        return self._run_once(is_trial) and self._progress.mark > before


class SuiteRunner(StepRunner[SuiteStep]):
    """Runs a step whose process lists its tests, and reports on each."""

    def run(self) -> None:
        progress, dispatcher = self._progress, self._dispatcher
        with opened(dispatcher.queue, self.step.name, dispatcher.taker) as queue:
            while self._has_work(queue) and self.launch():
                pass
            taken = queue.own() if queue else None
        if dispatcher.taker.slot:
            return  # A retry runs alone.
        collected = progress.collected.tests if progress.collected else []
        while progress.begin_round(collected if taken is None else taken):
            while progress.round:
                if not self.launch():
                    return

    def _has_work(self, queue: Queue | None) -> bool:
        progress = self._progress
        if not queue:
            return not progress.is_through(self.step)
        start = progress.collected.seconds + PYTHON_START if progress.collected else 0
        return any(test not in progress.latest for test in queue.own()) or queue.has_work(start)

    def _run_once(self, is_trial: bool) -> bool:
        watch = self._dispatcher.run(self.new_task(), is_trial)
        return any(one.collected or one.file for one in watch.states)


class PytestRunner(SuiteRunner):
    def new_task(self) -> Task:
        job = self._job
        task = self._dispatcher.new_task(self.step, ("{python}", "{worker}", "pytest", "{task}"))
        task.cwd, task.import_timeout = self.step.suite.cwd, self.step.import_timeout
        task.wrapper = job.wrapper
        task.first_tests_alone = bool(job.launcher and job.launcher.first_tests_alone)
        return task

    def narrowed_by(self) -> list[str]:
        return [] if self._job.container else narrowing_variables(os.environ, self._job.env)

    def _is_owed_a_trial(self) -> bool:
        return bool(self._progress.owed_a_trial)


class CTestRunner(SuiteRunner):
    def new_task(self) -> Task:
        task = self._dispatcher.new_task(self.step, worker_command("ctest"))
        task.import_timeout = self.step.import_timeout
        return task

    def narrowed_by(self) -> list[str]:
        names = () if self._job.container else NARROWING
        return [name for name in names if os.environ.get(name) and name not in self._job.env]

    def _is_owed_a_trial(self) -> bool:
        return False


class OneTestRunner(StepRunner[_Kind]):
    """Runs a step that counts as one test, which passes if its process exits with status 0."""

    def run(self) -> None:
        job, progress, name = self._job, self._progress, self.step.name
        if name in progress.reuse and name not in progress.latest:
            for inner in (one for one in job.reused_inner if one.script == name):
                self._dispatcher.events.write(inner)
            self._dispatcher.emit(ev.reused(name, progress.reuse[name]))
        if name not in progress.latest:
            lacking = set(job.company_of(name)) - progress.commands_run - progress.failing
            for other in (one for one in job.company_steps if one.name in lacking):
                runner_for(other, self._dispatcher).launch()
        while name not in progress.latest or progress.may_retry(name):
            if not self.launch():
                return

    def _is_owed_a_trial(self) -> bool:
        return self.step.name in self._progress.owed_a_trial

    def _run_once(self, is_trial: bool) -> bool:
        self._dispatcher.events.write(ev.Started(self.step.name, self.step.timeout))
        self._progress.commands_run.update(() if is_trial else [self.step.name])
        self._execute(is_trial)
        return True

    def _execute(self, is_trial: bool) -> None:
        self._dispatcher.run(self.new_task(), is_trial)


class CommandRunner(OneTestRunner[CommandStep]):
    def new_task(self) -> Task:
        return self._dispatcher.new_task(self.step, self.step.command)


class ImageRunner(OneTestRunner[ImageStep]):
    def new_task(self) -> Task:
        return self._dispatcher.new_task(self.step, worker_command("build-image"))


class ServingRunner(OneTestRunner[ServingStep]):
    def new_task(self) -> Task:
        return self._dispatcher.new_task(self.step)  # Each role's keeper makes its own command.

    def _is_owed_a_trial(self) -> bool:
        return False

    def _execute(self, is_trial: bool) -> None:
        from .serving.benchmark import Benchmark, RoleLost

        dispatcher = self._dispatcher
        dispatcher.check_cancelled()
        try:
            events = list(Benchmark(self.step, dispatcher).run())
        except RoleLost as lost:
            task, status = lost.running.task, lost.running.status
            settling = lost.running.has_begun and dispatcher.settle_after_abort(task, status)
            if not settling:
                raise
            reason = f"{lost.running.role.name}: {describe_abort(task, status)}"
            dispatcher.emit(ev.Finished(self.step.name, "crashed", 0, reason))
            dispatcher.stop_after_fault(settling)
            return
        dispatcher.end_leftovers()
        dispatcher.check_cancelled()
        for event in events:
            dispatcher.emit(event)
        if any(isinstance(one, ev.Problem) and one.blame == "infrastructure" for one in events):
            raise Stopped


_RUNNERS: dict[type[Step], type[StepRunner[Any]]] = {
    PytestStep: PytestRunner,
    CTestStep: CTestRunner,
    CommandStep: CommandRunner,
    ServingStep: ServingRunner,
    ImageStep: ImageRunner,
}


def runner_for(step: Step, dispatcher: TaskDispatcher) -> StepRunner[Step]:
    return _RUNNERS[type(step)](step, dispatcher)
