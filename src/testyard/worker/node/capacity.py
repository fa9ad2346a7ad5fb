"""How many cores and how much memory a job may count on, which bounds its processes.

The machine's own figures are too high under Slurm, and in a container with a quota.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> float:
    limits = [float(len(os.sched_getaffinity(0))), *_numbers(os.getenv("SLURM_CPUS_ON_NODE", ""))]
    for folder in _groups():
        first = _text(folder / "cpu/cpu.cfs_quota_us") + _text(folder / "cpu/cpu.cfs_period_us")
        quota = _numbers(_text(folder / "cpu.max") or first)
        limits += [quota[0] / quota[1]] if len(quota) == 2 else []
    return min(limits)


def memory_mib() -> int:
    available = re.findall(r"MemAvailable: *(\d+)", _text(Path("/proc/meminfo")))
    limits = [int(kib) / 1024 for kib in available] + _numbers(os.getenv("SLURM_MEM_PER_NODE", ""))
    for folder in _groups():
        limit = _text(folder / "memory.max") or _text(folder / "memory/memory.limit_in_bytes")
        limits += (size / (1 << 20) for size in _numbers(limit))
    return int(min(limits, default=0))


def _groups() -> Iterator[Path]:
    """This process's control group, and those above it. Of version 1 only the top is read."""
    for own in re.findall(r"(?m)^0::/(.+)", _text(Path("/proc/self/cgroup"))):
        yield from (_CGROUPS / one for one in (Path(own), *list(Path(own).parents)[:-1]))
    yield _CGROUPS


def _numbers(text: str) -> list[float]:
    """Without the ways to say that there is no limit: `max`, -1 and 0."""
    return [float(word) for word in text.split() if word.isdecimal() and int(word)]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""
