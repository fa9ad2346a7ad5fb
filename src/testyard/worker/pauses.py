"""The times for which a job stood still, as when Slurm suspends it. They are no test's."""

from __future__ import annotations

import time
from pathlib import Path

_SHORTEST = 2  # the supervisor looks ten times a second


def note_pause(file: Path, gap: float) -> float:
    """Goes by the gap between two looks, since a frozen cgroup gets no signal. 0 if it is none."""
    if gap < _SHORTEST:
        return 0
    with file.open("a") as pauses:
        pauses.write(f"{time.time()} {gap}\n")
    return gap


def paused_since(file: Path, start: float) -> float:
    """For a process on any node, so `start` is by the wall clock."""
    pauses = (map(float, line.split()) for line in file.read_text().split("\n")[:-1])
    return sum(max(0, min(length, end - start)) for end, length in pauses)
