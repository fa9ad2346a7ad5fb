"""Starts a case's roles in order, watches all of them at once, and stops them.

`ServingRunner` calls it in the supervisor. Each role is a task with keepers of its own, and
`readings` turns the figures that they report into metrics.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import events as ev
from ..dispatcher import TaskDispatcher
from ..job import ServingStep, Unavailable
from ..processes import describe_status
from ..task import INTERRUPT, KEEPER_GRACE, KILL, Task
from .readings import KNOWN, Unusable, read_metrics, read_step_times
from .spec import Role, RoleLaunch

_TICK = 0.05
_DEATH_GRACE = 1.5  # a client fails before the keeper of the server that died has said so
_STOP_GRACE, _PROFILE_GRACE = 10, 600
_LOG_LINES = 40


class _Failed(Exception):
    def __init__(self, one: RunningRole, what: str, outcome: ev.Ending = "failed", rank: int = 0):
        self.culprit, self.rank, self.outcome = one, rank, outcome
        self.name = one.role.name + f" (rank {rank})" * (one.task.ranks > 1)
        self.reason = f"{self.name} {what}"


class _Cancelled(Exception):
    pass


class RoleLost(Unavailable):
    def __init__(self, running: RunningRole) -> None:
        super().__init__(f"{running.role.name} could not be launched, or its keeper was lost")
        self.running = running


class Benchmark:
    def __init__(self, step: ServingStep, dispatcher: TaskDispatcher) -> None:
        self._step, self._serving = step, step.serving
        self._dispatcher = dispatcher
        self._uses_srun = dispatcher.job.launcher is not None
        self._is_alone = dispatcher.job.hardware.nodes == 1
        self._auth_key = os.urandom(32).hex() if step.serving.auth_option else ""
        self._started: list[RunningRole] = []
        self._measured: list[ev.Measured] = []

    def run(self) -> Iterator[ev.Event]:
        """Without a result if the job was cancelled."""
        self._began = time.monotonic()
        failure = None
        try:
            self._run_roles()
        except _Failed as error:
            failure = error
        except _Cancelled:
            return
        finally:
            self._stop(KILL, KEEPER_GRACE)
            for one in self._started:
                one.task.auth_file.unlink(missing_ok=True)
        # The last output is the one that a report shows.
        lead = (failure.culprit, failure.rank) if failure else (self._started[-1], 0)
        spans = [((one, r), span) for one in self._started for r, span in one.outputs.items()]
        yield from (span for _, span in sorted(spans, key=lambda pair: pair[0] == lead))
        yield from (p for one in self._started for p in one.problems if p.blame != "misuse")
        yield from () if failure else self._measured
        yield self._result(failure)

    def _run_roles(self) -> None:
        roles = self._serving.roles
        self._bring_up([role for role in roles if role.ranks], {})
        self._bring_up([role for role in roles if role.kind == "front"], self._addresses())
        address = self._started[-1].address
        assert address
        for role in (role for role in roles if role.is_client):
            self._measure(self._start(role, {"host": address.host, "port": address.port}))
        is_profiled = any(role.values.get("profile") for role in roles)
        self._stop(INTERRUPT, _PROFILE_GRACE if is_profiled else _STOP_GRACE)
        if self._serving.times_steps:
            self._stop(KILL, KEEPER_GRACE)
            self._time_steps()

    def _bring_up(self, roles: list[Role], values: dict[str, Any]) -> None:
        started = [self._start(role, values) for role in roles]
        self._wait(lambda: next((r for r in started if not r.address), None), "was not healthy")

    def _addresses(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for kind in ("ctx", "gen"):
            found = [one.address for one in self._started if one.role.kind == kind and one.address]
            values[f"{kind}_hosts"] = [one.host for one in found]
            values[f"{kind}_ports"] = [one.port for one in found]
            values[f"{kind}_urls"] = [f"{one.host}:{one.port}" for one in found]
        return values

    def _start(self, role: Role, values: dict[str, Any]) -> RunningRole:
        serving, task = self._serving, self._dispatcher.new_task(self._step)
        launch = RoleLaunch(role, values, is_alone=self._is_alone)
        task.launcher, task.ranks, task.bind = "", 1, False
        if role.ranks and self._uses_srun:
            gpus = min(role.ranks, serving.gpus_per_node)
            launch = dataclasses.replace(launch, nodes=role.nodes, gpus=gpus)
            task.launcher, task.ranks = "srun", role.ranks if serving.task_per_rank else role.nodes
        elif role.ranks:  # side by side on one machine
            taken = sum(one.role.ranks for one in self._started)
            launch = dataclasses.replace(launch, first_gpu=taken, gpus=role.ranks)
        task.role_launch = launch
        auth_key = "" if role.is_client else self._auth_key
        self._started.append(RunningRole(task, self._dispatcher, auth_key))
        return self._started[-1]

    def _measure(self, client: RunningRole) -> None:
        self._wait(lambda: None if client.exits else client, "had not finished")
        try:
            if client.exits[0].status:
                raise Unusable(_how_it_ended(client, 0))
            requests = client.role.values["requests"]
            self._keep(client, read_metrics(client.figures, self._serving.metrics, requests))
        except Unusable as error:
            until = time.monotonic() + _DEATH_GRACE
            while time.monotonic() < until:
                time.sleep(_TICK)
                self._look()
            raise _Failed(client, str(error)) from None

    def _time_steps(self) -> None:
        workers = [one for one in self._started if one.role.kind == "gen"]
        try:
            self._keep(self._started[-1], read_step_times(one.figures for one in workers))
        except Unusable as error:
            raise _Failed(workers[0], str(error)) from None

    def _keep(self, client: RunningRole, values: dict[str, float]) -> None:
        for name, value in values.items():
            _, unit, better = KNOWN[name]
            name = client.role.prefix + name
            self._measured.append(ev.Measured(self._step.name, name, value, unit, better))

    def _wait(self, awaited: Callable[[], RunningRole | None], state: str) -> None:
        since, patience, timeout = time.monotonic(), self._serving.patience, self._step.timeout
        self._look()
        while late := awaited():
            if time.monotonic() - since > patience:
                raise _Failed(late, f"{state} after {patience:g}s (slurm.timeout)", "timed_out")
            if time.monotonic() - self._began > timeout:
                raise _Failed(late, f"{state} when the case's {timeout:g}s were up", "timed_out")
            time.sleep(_TICK)
            self._look()

    def _look(self) -> None:
        """Raises if the case cannot go on."""
        for one in self._started:
            one.poll()
        if self._dispatcher.is_cancelled():
            raise _Cancelled
        if lost := next((one for one in self._started if one.is_lost), None):
            raise RoleLost(lost)
        servers = (one for one in self._started if not one.role.is_client)
        deaths = [(exit.at, one, rank) for one in servers for rank, exit in one.exits.items()]
        if deaths:  # the first is the likely cause of the others
            _, one, rank = min(deaths, key=lambda death: death[0])
            outcome: ev.Ending = "crashed" if one.exits[rank].status < 0 else "failed"
            raise _Failed(one, _how_it_ended(one, rank), outcome, rank)

    def _stop(self, instruction: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for one in self._started:
            one.task.instruct(instruction)
        while not all(one.is_gone for one in self._started) and time.monotonic() < deadline:
            time.sleep(_TICK)
            for one in self._started:
                one.poll()

    def _result(self, failure: _Failed | None) -> ev.Finished:
        name, seconds = self._step.name, time.monotonic() - self._began
        if failure is None:
            return ev.Finished(name, "passed", seconds)
        exit = failure.culprit.exits.get(failure.rank)
        end = "\n".join((exit.last_output if exit else "").splitlines()[-_LOG_LINES:])
        detail = f"The end of the log of {failure.name}:\n{end}" if end else ""
        return ev.Finished(name, failure.outcome, seconds, failure.reason, detail)


def _how_it_ended(one: RunningRole, rank: int) -> str:
    refusal = next((p.message for p in one.problems if p.blame == "misuse"), None)
    return f"failed: {refusal}" if refusal else describe_status(one.exits[rank].status)


class RunningRole:
    """A role as the supervisor sees it through its keepers' events."""

    def __init__(self, task: Task, dispatcher: TaskDispatcher, auth_key: str) -> None:
        assert task.role_launch
        self.task, self.role = task, task.role_launch.role
        self.address: ev.Healthy | None = None
        self.exits: dict[int, ev.Exited] = {}  # by rank
        self.outputs: dict[int, ev.Output] = {}
        self.problems: list[ev.Problem] = []
        self._figures: list[str] = []
        self._keepers = 0
        self.status: int | None = None  # of its launcher
        task.save()
        if auth_key:  # a file reaches other nodes and containers, and shows in no list of processes
            task.auth_file.touch(mode=0o600)
            task.auth_file.write_text(auth_key)
        self._tails = [ev.Tail(task.stream(rank)) for rank in range(task.ranks)]
        self._child = dispatcher.start(task)

    def poll(self) -> None:
        self.status = self._child.poll()  # first, so that its last events are read
        for rank, tail in enumerate(self._tails):
            for event in map(ev.parse, tail.lines()):
                if isinstance(event, ev.Healthy):
                    self.address = event
                elif isinstance(event, ev.KeeperBegan):
                    self._keepers += 1
                elif isinstance(event, ev.Exited):
                    self.exits[rank] = event
                elif isinstance(event, ev.Output):
                    self.outputs[rank] = event
                elif isinstance(event, ev.Figures):
                    self._figures.append(event.text)
                elif isinstance(event, ev.Problem):
                    self.problems.append(event)

    @property
    def has_begun(self) -> bool:
        return self._keepers == self.task.ranks

    @property
    def is_gone(self) -> bool:
        return self.status is not None

    @property
    def is_lost(self) -> bool:
        """Its keepers went without a word."""
        return self.is_gone and not self.exits

    @property
    def figures(self) -> str:
        """That its rank 0 has printed. They are whole only once the role has ended."""
        return "".join(self._figures)
