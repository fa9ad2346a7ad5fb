"""One launch of a step: what the supervisor asks of a keeper and its pytest."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .folder import AttemptFolder, write_whole
from .job import Step, load_step

# The supervisor's orders to a running task.
INTERRUPT = "interrupt"  # as Ctrl-C, so that fixtures are torn down
KILL = "kill"  # take the threads' stacks, then kill


@dataclass
class Task:
    folder: str
    step: Step
    tree: str
    python: str
    token: str = field(default_factory=lambda: os.urandom(8).hex())  # of its log's markers
    index: int = 0
    seed: int = 0
    survey: bool = False
    restart_after_leak: bool = True
    announced: str = ""  # digest of the collection whose tests are already named
    done: list[str] = field(default_factory=list)
    retry: list[str] = field(default_factory=list)
    broken_files: list[str] = field(default_factory=list)  # importing these kills pytest
    harmless: list[str] = field(default_factory=list)  # kinds of process that end with pytest

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def attempt(self) -> AttemptFolder:
        return AttemptFolder(self.path.parent)

    @property
    def stream(self) -> Path:
        return self.attempt.events

    @property
    def log(self) -> Path:
        return self.attempt.path / "output.log"

    @property
    def stacks(self) -> Path:
        return self.path / "stacks"

    def save(self) -> None:
        self.path.mkdir()
        self.order("")
        (self.path / "task.json").write_text(json.dumps({**vars(self), "step": asdict(self.step)}))

    @classmethod
    def load(cls, folder: str) -> Task:
        fields = json.loads(Path(folder, "task.json").read_text())
        return cls(**{**fields, "step": load_step(fields["step"])})

    def order(self, order: str) -> None:
        write_whole(self.path / "order", order.encode())

    def current_order(self) -> str:
        try:
            return (self.path / "order").read_text()
        except FileNotFoundError:
            return KILL  # the attempt's folder is gone, so nobody is listening
