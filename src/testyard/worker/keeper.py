"""The parent of one pytest or command. It keeps the output and ends every descendant.

The dispatcher starts one for each rank. It reads its instructions from the task's folder, passes
the output to `output.Log`, and reports the exit as an event.
"""

from __future__ import annotations

import os
import select
import shlex
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable

from . import processes
from .events import Exited, KeeperBegan, Problem, Signalled, Writer, clip
from .footprint.keeping import Recording, is_recorded
from .masking import replaced_in
from .node.state import Node
from .output import STACKS_HEADING, Log, keep_tmp_paths, marker
from .ranks import launcher_socket, size_under
from .task import INTERRUPT, KILL, LEAVE, STACKS_SIGNAL, Task

_HELPER_GRACE = 0.5  # helpers such as multiprocessing's notice by themselves that pytest ended
_PEERS_PATIENCE = 45  # for the other ranks to be ended, and to report it
_TICK = 0.05
_CALM_TICK = 0.1  # while there is nothing to do but wait for the tests


def main(folder: str) -> int:
    task = Task.load(folder)
    size = size_under(task.launcher, os.environ) or task.ranks
    if size == task.ranks:
        _Keeper(task).keep()
    elif task.rank == 0:  # nobody would hear a further rank, and all would wait for a missing one
        ranks = f"{task.launcher} started {size} in all, and the stage has {task.ranks}"
        fix = "Give their number as the stage's ranks, and not in launcher_args."
        Writer(task.stream(0)).write(Problem("misuse", f"wrong number of ranks: {ranks}", fix))
    return 0


class Forked:
    """A keeper for a supervisor on the same host, which spares it an interpreter's start."""

    def __init__(self, task: Task) -> None:
        self._status: int | None = None
        self._lifeline, held = os.pipe()  # reads as ended once the keeper has
        self._pid = os.fork()
        if self._pid:
            os.close(held)
            return
        try:
            os.setsid()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            processes.die_with_parent(signal.SIGTERM)
            _Keeper(task).keep()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)  # the supervisor's own clean-up is not ours to do

    def poll(self) -> int | None:
        if self._status is None and (child := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(child[1])
            os.close(self._lifeline)
        return self._status

    def rest(self) -> None:
        """Each look takes processor time from the tests, so look seldom, but at once at the end."""
        if select.select([self._lifeline], [], [], _CALM_TICK)[0]:
            time.sleep(0.001)  # its files close just before it can be reaped


class _Keeper:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._events = task.events()
        self._log = Log(task.log(task.rank), task.token, self._events, task.auth_key())
        self._node = Node(task)
        self._recording = Recording(task, self._node) if is_recorded(task) else None
        self._parent = os.getppid()
        self._pipe, self._pipe_input = os.pipe()
        self._pipe_open = True
        self._status: int | None = None
        self._terminated = False

    def keep(self) -> None:
        processes.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._events.write(KeeperBegan())
        try:
            self._child = self._start()
        except OSError as error:
            message = f"cannot start {error.filename}: {error.strerror}"
            self._events.write(Problem("misuse", message))
            self._write_footprint()
            self._events.write(Exited(127, time.time()))
            return
        began = time.monotonic()
        instruction = self._wait_for_end()
        seconds = time.monotonic() - began
        ended, killed = time.time(), not self._has_exited()
        stacks = self._kill() if killed else ""
        if not self._has_exited():
            message = f"SIGKILL did not end the process {self._child.pid}"
            self._events.write(Problem("infrastructure", message))
        survivors = self._end_descendants()
        if stacks:
            self._log.feed(f"{STACKS_HEADING}\n{stacks}".encode())
        self._log.close()
        if self._task.role_launch:
            self._role.read_output(b"")
        for kept in keep_tmp_paths(self._task, self._node.folder):
            self._events.write(kept)
        if self._status == -signal.SIGTERM:
            time.sleep(0.5)  # Slurm signals a job's processes one by one, and we may be next
        # After a signal from outside, the tests are not to blame for how they ended.
        if self._status is None or self._terminated:
            self._write_footprint()  # The passes so far may be reused.
            return
        output = self._log.last_output
        exit = Exited(self._status, ended, killed, stacks, output, survivors, seconds)
        if instruction != INTERRUPT and (unstarted := _never_started(self._task, exit)):
            self._events.write(unstarted)
        self._write_footprint()
        self._events.write(exit)
        launch = self._task.role_launch
        has_neighbours = self._task.slot or (launch and not launch.gpus)  # who still hold memory
        if instruction != INTERRUPT and not has_neighbours and (self._status < 0 or survivors):
            for problem in self._node.wait_for_gpu_memory(lambda: self._terminated):
                self._events.write(problem)
        if self._task.ranks > 1 and not launch:
            self._wait_for_peers()

    def _write_footprint(self) -> None:
        if self._recording:
            self._events.write(self._recording.event())

    def _wait_for_peers(self) -> None:
        """An MPI launcher kills every keeper once one leaves whose rank did not finalize."""
        deadline = time.monotonic() + _PEERS_PATIENCE
        while not self._terminated and os.getppid() == self._parent and time.monotonic() < deadline:
            if self._task.instruction() == LEAVE or not self._task.path.exists():
                return
            time.sleep(0.02)

    def _on_signal(self, *_: object) -> None:
        self._terminated = True

    def _start(self) -> subprocess.Popen[bytes]:
        task, python = self._task, self._node.python
        env, role = self._node.environment_of_rank(), None
        heading = marker(task.token, task.step.name)
        if task.role_launch:
            from .serving.role import RoleProcess  # which imports an HTTP client

            role = self._role = RoleProcess(task, self._events)  # kept, as it holds the ports
            command, env = role.prepare(python, env)
            self._log.feed(heading + f"$ {shlex.join(command)}\n".encode())
        else:
            words = {"{python}": python, "{worker_python}": sys.executable, "{task}": task.folder}
            words["{worker}"] = str(task.attempt.worker)
            command = [words.get(word, word) for word in task.command]
            if task.step.reports_tests:
                command = _wrapped(task, [*command, str(task.rank), task.node])
                env |= replaced_in(env)
            else:
                self._log.feed(heading)
        cwd = os.path.join(task.job.tree, task.cwd) if task.cwd else task.job.tree
        env |= self._recording.variables(command, cwd, env) if self._recording else {}
        child = subprocess.Popen(
            command,
            cwd=cwd,
            env={**env, "PWD": os.path.normpath(cwd)},
            stdin=subprocess.DEVNULL,
            stdout=self._pipe_input,
            stderr=self._pipe_input,
            pass_fds=launcher_socket(env),
            start_new_session=True,  # a test that signals its own group must not reach us
            preexec_fn=processes.die_with_parent,
        )
        os.close(self._pipe_input)
        if role:
            role.report_health(lambda: self._status is None)
        return child

    def _wait_for_end(self) -> str:
        """Waits until the child has ended or must be killed. Returns the last instruction."""
        instruction = self._wait_for_instruction("")
        if instruction == INTERRUPT:
            self._events.write(Signalled())
            # Only pytest itself: a test whose servers died first would report a false failure.
            pid = _pytest_below(self._task, self._child.pid)
            processes.send(pid if self._task.step.reports_tests else -pid, signal.SIGINT)
            self._wait_for_instruction(INTERRUPT)
        return instruction

    def _kill(self) -> str:
        self._events.write(Signalled())
        stacks = self._take_stacks()
        processes.send(self._child.pid, signal.SIGKILL)
        self._pump_until(self._has_exited, 30)
        return stacks

    def _wait_for_instruction(self, followed: str) -> str:
        while not self._pump_until(self._has_exited, _CALM_TICK, _CALM_TICK):
            if self._terminated or os.getppid() != self._parent:
                self._terminated = True
                return KILL
            instruction = self._task.instruction()
            if instruction in (INTERRUPT, KILL) and instruction != followed:
                return instruction
        return followed

    def _take_stacks(self) -> str:
        file = self._task.stacks(self._task.rank)
        if self._terminated or not file.exists():
            return ""
        processes.send(_pytest_below(self._task, self._child.pid), STACKS_SIGNAL)
        self._pump_until(lambda: file.stat().st_size > 0, 2)
        self._pump_until(lambda: False, 0.1)  # the other threads follow the first
        return clip(file.read_text(errors="replace"))

    def _end_descendants(self) -> dict[str, str]:
        self._pump_until(lambda: not self._leaks(), _HELPER_GRACE)
        survivors = {
            str(one.pid): clip(processes.command_of(one.pid), 200)
            for one in self._leaks()
            if one.parent in (os.getpid(), self._child.pid)
        }
        if stuck := processes.end(self._leaks):
            pids = ", ".join(str(process.pid) for process in stuck)
            self._events.write(Problem("infrastructure", f"SIGKILL did not end the process {pids}"))
        self._pump_until(lambda: not self._pipe_open, 1)
        return survivors

    def _leaks(self) -> list[processes.LiveProcess]:
        self._has_exited()
        return [one for one in processes.descendants(os.getpid()) if one.pid != self._child.pid]

    def _has_exited(self) -> bool:
        if (status := processes.reap().get(self._child.pid)) is not None:
            self._status = self._child.returncode = status
        return self._status is not None

    def _pump_until(self, done: Callable[[], bool], seconds: float, tick: float = _TICK) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() >= deadline:
                return False
            if not self._pipe_open:
                time.sleep(0.005)
            elif select.select([self._pipe], [], [], tick)[0]:
                chunk = os.read(self._pipe, 1 << 16)
                self._log.feed(chunk)
                if self._task.role_launch:
                    self._role.read_output(chunk)
                self._pipe_open = bool(chunk)
                if len(chunk) < 1024:
                    time.sleep(0.005)  # lets quick tests share one wake-up
        return True


def _wrapped(task: Task, pytest: list[str]) -> list[str]:
    """A program that is named by a path is relative to the project, as the config's paths are."""
    if not task.wrapper:
        return pytest
    program, *words = task.wrapper
    return [os.path.join(task.job.tree, program) if "/" in program else program, *words, *pytest]


def _pytest_below(task: Task, child: int) -> int:
    """The process to signal, since a shell passes no signal on."""
    file = task.pid_file(task.rank)
    if not (task.wrapper and file.exists()):
        return child
    # A wrapper may give pytest a namespace in which that number means another process.
    ours = {str(one.pid): one.pid for one in processes.descendants(os.getpid())}
    return ours.get(file.read_text(), child)


def _never_started(task: Task, exit: Exited) -> Problem | None:
    if not task.wrapper or task.rank >= task.testing_ranks or task.pid_file(task.rank).exists():
        return None
    how = "was ended" if exit.killed else processes.describe_status(exit.status)
    message = f"the wrapper {task.wrapper[0]} {how} without having started pytest"
    if task.rank:
        message += ' on a rank above 0; if that is meant, set pytest_ranks = "first"'
    return Problem("failure", message, exit.last_output)
