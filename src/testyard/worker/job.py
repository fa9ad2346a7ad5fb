"""The job format: what the engine asks of one attempt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1
FAILURES = ("failed", "crashed", "timed_out")


@dataclass(frozen=True)
class Mark:
    """What a line of a list or a waiver says about the tests in `scope`."""

    scope: str
    waived: str | None = None
    xfail: str | None = None
    unstable: str | None = None
    timeout: float | None = None
    isolate: bool = False


@dataclass(frozen=True)
class Suite:
    """One pytest command line. Each shard that runs it collects all of it and keeps its own."""

    root: str  # ids are relative to it, and it is relative to the tree
    cwd: str
    args: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # none: pytest decides
    scopes: tuple[str, ...] = ()  # only tests in these count; none: all do
    required: tuple[str, ...] = ()  # each must be collected
    narrowed: bool = False  # the user's arguments may deselect a required test on purpose
    ordered: bool = False  # run in the order of `scopes`
    marks: tuple[Mark, ...] = ()
    isolate: str | None = None
    owners: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """A suite, or a command that counts as one test whose id is `name`."""

    name: str
    timeout: float
    import_timeout: float = 0
    command: tuple[str, ...] = ()
    suite: Suite | None = None


@dataclass(frozen=True)
class Retries:
    count: int = 0
    under: float = 0

    def left(self, tries: int, outcome: str, seconds: float) -> int:
        """How many more tries a test gets, whose latest of `tries` ended so."""
        if outcome not in FAILURES or seconds >= self.under:
            return 0
        return max(0, self.count + 1 - tries)


@dataclass(frozen=True)
class Job:
    shard: str
    index: int
    tree: str
    python: str
    steps: tuple[Step, ...]
    env: dict[str, str] = field(default_factory=dict)
    seed: int = 0  # shared by a run's shards, so that they collect alike
    retries: Retries = Retries()
    restart_after_leak: bool = True
    survey: bool = False  # collect, report shared fixtures, and run nothing
    # What earlier attempts of this shard have done.
    tries: dict[str, int] = field(default_factory=dict)
    to_retry: tuple[str, ...] = ()
    format: int = FORMAT


def load_step(fields: dict[str, Any]) -> Step:
    suite = fields["suite"]
    if suite:
        suite = Suite(**{**suite, "marks": tuple(Mark(**mark) for mark in suite["marks"])})
    return Step(**{**fields, "suite": suite})


def load_job(fields: dict[str, Any]) -> Job:
    nested = {
        "steps": tuple(map(load_step, fields["steps"])),
        "retries": Retries(**fields["retries"]),
    }
    return Job(**{**fields, **nested})
