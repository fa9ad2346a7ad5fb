"""Carries out a job: starts its steps afresh until each test has a result, then retries."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from . import abort, processes, verify
from . import events as ev
from .folder import MARKER_VARIABLE, AttemptFolder
from .job import FORMAT, Job, Step
from .keeper import Forked
from .masking import NAMES_VARIABLE, Mask, job_secrets
from .narrowing import narrowing_variables
from .node.cuda import PATIENCE
from .node.health import node_name
from .output import end_of
from .progress import Progress
from .sampler import Sampler
from .site import Unavailable, files
from .site.commands import Site
from .task import Task
from .watch import Watch

_PREPARE_TIMEOUT = 4 * 3600  # it may pull an image, and build from source
_SETTLE_TIMEOUT = 180  # GPU memory has a minute to return


class Stopped(Exception):
    """The job cannot go on. It writes no `Ended`, so its shard is not finished."""


def main(path: str) -> int:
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
        Supervisor(folder, job).supervise()
    except Stopped:
        return 1
    finally:
        processes.end(lambda: processes.descendants(os.getpid()))
        Mask.of_job().file(folder.supervisor_log)
        for spent in (folder.copy, folder.inputs):
            shutil.rmtree(spent, ignore_errors=True)
    return 0


def _short_rest() -> None:
    time.sleep(0.02)


class _KeeperLost(Unavailable):
    pass


def _loss(task: Task, watch: Watch) -> Unavailable:
    if all(account.has_begun for account in watch.accounts):
        return _KeeperLost(ev.NO_KEEPER + (f" under {task.launcher}" if task.launcher else ""))
    return Unavailable(f"{task.launcher or 'the job'} did not start all of the tests' processes")


class Supervisor:
    def __init__(self, folder: AttemptFolder, job: Job) -> None:
        self._folder = folder
        self._job = job
        self._events = ev.Writer(folder.events)
        self._tail = ev.Tail(folder.events)
        self._site = Site(job, folder, self._events)
        self._progress = Progress(job)
        self._sampler = Sampler(self._events)
        self._reuse = job.reuse
        self._commands_run: set[str] = set()
        self._is_prepared = False
        self._launches = 0
        self._signalled = False

    def supervise(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        self._events.write(ev.Began(FORMAT, node_name(), time.time()))
        try:
            self._work()
        except (Unavailable, OSError) as error:
            said = end_of(self._folder.supervisor_log)  # by srun, a launcher or a container runtime
            lost = isinstance(error, _KeeperLost)
            self._events.write(ev.Problem("infrastructure", str(error), said, keeper_lost=lost))
            raise Stopped from None
        finally:
            self._site.close()
            if self._job.output_dir and job_secrets():  # nothing in it is masked
                shutil.rmtree(self._job.output_dir, ignore_errors=True)

    def _work(self) -> None:
        job, progress = self._job, self._progress
        self._check_cancelled()
        if not job.container and any(step.suite for step in job.steps):
            for name in narrowing_variables(os.environ, job.env):
                self._events.write(ev.Narrowed(name))
        if job.overridden:
            self._events.write(ev.Narrowed(job.overridden))
        files.lay_out(job, self._folder)
        if job.output_dir:
            os.mkdir(job.output_dir)
        stamps = files.stamps(job)
        self._site.open()
        if self._prepare():
            if job.hardware.has_real_gpus:
                self._sampler.calibrate()
            self._check_driver()
            for test in job.fatal:
                self._emit(ev.Finished(test, "crashed", 0, "it killed its parent process"))
            try:
                self._run_steps()
            except (Stopped, Unavailable):
                if not self._signalled:  # its passes may be reused, even after a cancel
                    self._recheck_cuda()
                raise
            self._recheck_cuda()
            is_build = not progress.failing and all(step.suite is None for step in job.steps)
            for event in files.collect(job, self._folder, stamps, required=is_build):
                self._emit(event)
        self._events.write(ev.Ended(time.time()))
        if job.hold and (progress.failing or progress.has_problem):
            self._hold()

    def _run_steps(self) -> None:
        job = self._job
        if job.verify:
            self._run_rounds()
            self._verify(job.verify)
        else:
            for step in job.steps:
                self._try_ahead(step)
            for step in job.steps:
                self._run_step(step)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def _is_cancelled(self) -> bool:
        return self._signalled or self._folder.cancel.exists()

    def _check_cancelled(self) -> None:
        if self._is_cancelled():
            raise Stopped

    def _emit(self, event: ev.Event) -> None:
        self._events.write(event)
        for line in self._tail.lines():
            self._progress.record(ev.parse(line))

    def _prepare(self) -> bool:
        job = self._job
        if not (job.setup or job.install or job.original or job.hardware.has_real_gpus):
            return True
        watch = self._on_each_node("setup", "prepare", _PREPARE_TIMEOUT)
        self._stop_after_fault(watch)
        failed = [one.exit for one in watch.accounts if one.exit and one.exit.status]
        for exit in sorted(failed, key=lambda exit: exit.at)[:1]:
            output, _, reason = exit.last_output.rpartition("\n")
            self._emit(ev.Problem("failure", "setup hung" if exit.killed else reason, output))
        self._is_prepared = not failed and not self._progress.has_problem
        if self._is_prepared and job.hardware.has_real_gpus:
            self._emit(ev.CudaAnswered())
        return self._is_prepared

    def _on_each_node(self, name: str, role: str, timeout: float) -> Watch:
        task = self._task_of_each_node(name, role, timeout)
        if (watch := self._watch(task)).is_unexplained:
            raise _loss(task, watch)
        return watch

    def _task_of_each_node(self, name: str, role: str, timeout: float) -> Task:
        command = ("{worker_python}", "-I", "{worker}", role, "{task}")
        task = self._new_task(Step(name, timeout, command=command))
        task.ranks, task.bind = self._job.hardware.nodes, False
        task.launcher, task.launcher_args = "srun" if task.ranks > 1 else "", ()
        return task

    def _recheck_cuda(self) -> None:
        """A test that finds no CUDA may pass on the CPU, or skip itself."""
        tests, self._progress.unchecked = list(self._progress.unchecked), {}
        if not (tests and self._job.hardware.has_real_gpus):
            return
        task = self._task_of_each_node("(cuda)", "recheck", 3 * PATIENCE)
        watch = self._follow(task, lambda: self._signalled)
        if self._signalled:
            return
        if watch.is_unexplained:
            raise _loss(task, watch)
        accounts = watch.accounts
        if any(one.exit and one.exit.status for one in accounts):
            nodes = [problem.node for one in accounts for problem in one.problems if problem.node]
            self._emit(ev.CudaLost(min(nodes, default=node_name()), tests))
            if not nodes:
                raise Unavailable("CUDA could not be asked again after tests had run")
            raise Stopped
        self._emit(ev.CudaAnswered())

    def _check_driver(self) -> None:
        before, now = self._job.reuse_driver, self._progress.driver
        if self._reuse and before is not None and before != now:
            self._reuse = {}
            message = f"nothing is reused, since the driver is {now or 'unknown'}, not {before}"
            self._emit(ev.Problem("note", message))

    def _run_rounds(self) -> None:
        """For `verify`: neither a retry nor a later attempt runs only some of the tests."""
        job, progress = self._job, self._progress
        assert job.output_dir
        for number in range(job.retries.count + 1):
            if number and not (progress.failing and verify.may_start_over(job, progress)):
                return
            if number:
                verify.empty(Path(job.output_dir))
            if verify.may_start_over(job, progress):
                progress.start_over()
            for step in job.steps:
                progress.begin_step(step.name)
                while not progress.is_through(step) and self._launch(step):
                    pass

    def _verify(self, step: Step) -> None:
        if step.name in self._progress.failing:  # in an earlier attempt, and it has no retries
            return
        if why := verify.obstacle(self._job, self._progress):
            self._emit(ev.Finished(step.name, "not_run", reason=why))
        else:
            self._launch(step)

    def _try_ahead(self, step: Step) -> None:
        """What failed last time is likely to fail again, and the sooner that shows the better."""
        job, progress = self._job, self._progress
        owed = progress.owed_a_trial if step.suite else step.name in progress.owed_a_trial
        if step.name not in job.first_steps or not owed or step.serving:
            return
        before = (one.name for one in job.steps[: job.steps.index(step)])
        if job.company_of(step.name) or any(name not in self._reuse for name in before):
            progress.begin_step(step.name)
            self._launch(step, is_trial=True)

    def _run_step(self, step: Step) -> None:
        self._progress.begin_step(step.name)
        if step.suite:
            self._run_suite(step)
        else:
            self._run_command(step)

    def _run_suite(self, step: Step) -> None:
        progress = self._progress
        while progress.has_untried_tests and self._launch(step):
            if self._job.survey and progress.collected:
                return
        while not self._job.survey and progress.begin_round():
            while progress.round:
                if not self._launch(step):
                    return

    def _run_command(self, step: Step) -> None:
        job, progress, name = self._job, self._progress, step.name
        if name in self._reuse and name not in progress.latest:
            self._emit(ev.reused(name, self._reuse[name]))
        if name not in progress.latest:
            lacking = set(job.company_of(name)) - self._commands_run - progress.failing
            for other in (one for one in job.company_steps if one.name in lacking):
                self._launch(other)
        while name not in progress.latest or progress.may_retry(name):
            if not self._launch(step):
                return

    def _launch(self, step: Step, is_trial: bool = False) -> bool:
        """Run the step in a fresh process. False if another would bring it no further."""
        progress = self._progress
        if any(progress.unchecked.values()):  # what made a test fail may have broken the GPU
            self._recheck_cuda()
        before = progress.mark
        if step.suite is None:
            self._events.write(ev.Started(step.name, step.timeout))
            self._commands_run.update(() if is_trial else [step.name])
        if step.serving:
            self._benchmark(step)
            return progress.mark > before
        task = self._new_task(step)
        task.is_ahead, problems = is_trial, progress.problems
        if task.wrapper:
            self._emit(ev.WrapperBegan())
        log = self._folder.supervisor_log
        logged = log.stat().st_size if log.exists() else 0
        watch = self._watch(task)
        settling = None
        if not watch.is_unexplained:
            conclusions = list(watch.conclusions())
        else:
            conclusions = list(watch.conclusions_of_abort(end_of(log, logged)))
            has_begun = all(account.has_begun for account in watch.accounts)
            if not (has_begun and (settling := self._settle_after_abort(task, watch.status))):
                raise _loss(task, watch)
        importing = {account.file for account in watch.accounts}
        is_trial = is_trial or any(account.is_trial for account in watch.accounts)
        for event in conclusions:
            if isinstance(event, ev.Finished) and event.test in importing:
                progress.broken_files.append(event.test)
                if event.test in progress.latest:  # an earlier attempt has said so
                    continue
            elif isinstance(event, ev.Finished):
                event.trial = is_trial
            self._emit(event)
        self._stop_after_fault(settling or watch)
        if task.wrapper:
            self._emit(ev.WrapperEnded(watch.has_ended_cleanly or progress.problems > problems))
        for account in watch.accounts:
            survivors = account.exit.survivors if account.exit else {}
            progress.harmless.update(s.kind for s in account.spawned if str(s.pid) not in survivors)
        got_going = step.suite is None or any(a.collected or a.file for a in watch.accounts)
        return got_going and progress.mark > before

    def _settle_after_abort(self, task: Task, status: int | None) -> Watch | None:
        """The ranks have ended themselves only if the job and all its nodes are still there."""
        if not (abort.may_have_aborted(task.launcher, status) and abort.slurm_keeps_the_job()):
            time.sleep(0.5)  # Slurm signals a job's processes one by one, and we may be next
            self._check_cancelled()
            return None
        return self._on_each_node("(after an abort)", "settle", _SETTLE_TIMEOUT)

    def _benchmark(self, step: Step) -> None:
        from .serving.conductor import Conductor, RoleLost

        self._check_cancelled()
        conductor = Conductor(self._job, step, self._new_task, self._start, self._is_cancelled)
        try:
            events = list(conductor.run())
        except RoleLost as lost:
            task, status = lost.running.task, lost.running.status
            settling = lost.running.has_begun and self._settle_after_abort(task, status)
            if not settling:
                raise
            reason = f"{lost.running.role.name}: {abort.describe(task, status)}"
            self._emit(ev.Finished(step.name, "crashed", 0, reason))
            self._stop_after_fault(settling)
            return
        self._end_leftovers()
        self._check_cancelled()
        for event in events:
            self._emit(event)
        if any(isinstance(one, ev.Problem) and one.blame == "infrastructure" for one in events):
            raise Stopped

    def _end_leftovers(self) -> None:
        if not self._site.container:  # whose own processes must stay
            processes.end(lambda: processes.descendants(os.getpid()))
            processes.reap()

    def _new_task(self, step: Step) -> Task:
        job, progress = self._job, self._progress
        launcher = None if step is job.verify else job.launcher
        self._launches += 1
        return Task(
            folder=str(self._folder.path / f"task-{self._launches}"),
            step=step,
            tree=job.tree,
            python=job.python,
            scratch=self._site.scratch,
            env=self._site.env,
            prepared=self._is_prepared,
            launcher=launcher.name if launcher else "",
            launcher_args=launcher.args if launcher else (),
            ranks=launcher.ranks if launcher else 1,
            bind=launcher.bind if launcher else False,
            wrapper=job.wrapper if step.suite else (),
            first_tests_alone=bool(step.suite and launcher and launcher.first_tests_alone),
            index=job.index,
            seed=job.seed,
            survey=job.survey,
            restart_after_leak=job.restart_after_leak,
            is_verified=job.verify is not None,
            in_place=not job.snapshot,
            original=job.original,
            keeps_files=not job_secrets(),  # a file may hold one, and would not be masked
            has_gpus=job.hardware.has_real_gpus,
            expects_cuda=job.hardware.has_real_gpus and job.hardware.mode == "checked",
            announced=progress.collected.digest if progress.collected else "",
            done={test: latest.outcome for test, latest in progress.latest.items()},
            retry=sorted(progress.round),
            reuse=self._reuse,
            failed_before=list(job.failed_before),
            suspects=job.suspects,
            companies=job.companies,
            first=sorted(progress.owed_a_trial),
            loaded=sorted(progress.loaded),
            broken_files=progress.broken_files,
            harmless=sorted(progress.harmless),
        )

    def _watch(self, task: Task) -> Watch:
        self._check_cancelled()
        watch = self._follow(task, self._is_cancelled)
        self._check_cancelled()
        return watch

    def _follow(self, task: Task, is_cancelled: Callable[[], bool]) -> Watch:
        task.save()
        watch = Watch(task, self._tail, self._events, self._progress.record)
        child = self._start(task)
        try:
            with self._sampler.sampling(watch.current_test):
                # A sample of GPU memory must know promptly which test it belongs to.
                is_calm = not self._job.hardware.has_real_gpus
                rest = child.rest if is_calm and isinstance(child, Forked) else _short_rest
                watch.follow(child.poll, is_cancelled, rest)
        finally:
            if not self._site.container:  # whose own processes must stay
                processes.end(lambda: processes.descendants(os.getpid()))
                child.poll()
                processes.reap()
            shutil.rmtree(task.path, ignore_errors=True)
        return watch

    def _start(self, task: Task) -> Forked | subprocess.Popen[bytes]:
        if not task.launcher and not self._job.container:
            return Forked(task)
        return subprocess.Popen(
            self._site.command(task),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: processes.die_with_parent(signal.SIGTERM),
        )

    def _stop_after_fault(self, watch: Watch) -> None:
        if any(p.blame == "infrastructure" for one in watch.accounts for p in one.problems):
            raise Stopped

    def _hold(self) -> None:
        task = self._new_task(self._job.steps[0])
        task.save()
        script = self._folder.path / "attach.sh"
        script.write_text(f"exec {shlex.join(self._site.attach_command(task))}\n")
        self._events.write(ev.Holding(self._job.hold, shlex.join(["sh", str(script)])))
        deadline = time.monotonic() + self._job.hold
        while time.monotonic() < deadline and not self._is_cancelled():
            time.sleep(0.1)
