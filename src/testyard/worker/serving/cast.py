"""A running role, as the supervisor sees it through its keepers' events."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from .. import events as ev
from ..task import Task


class Child(Protocol):
    def poll(self) -> int | None: ...


class Running:
    def __init__(self, task: Task, start: Callable[[Task], Child], auth_key: str) -> None:
        assert task.part
        self.task, self.role = task, task.part.role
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
        self._child = start(task)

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
