"""Notices the processes that a test leaves behind, and tells `reporter` if a restart is due.

Killing one here could break later tests: it may belong to a pool or to a cached server. The keeper
ends whatever outlives pytest.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from time import sleep

from .. import gpus, processes
from ..events import Spawned, Writer
from ..masking import Mask
from ..node.state import NOISE_MIB, Node
from ..task import Task

_PAUSES = (0.01, 0.04, 0.15, 0.3)  # for a process that was told to end and not waited for


class LeakWatch:
    def __init__(self, task: Task, events: Writer, mask: Mask) -> None:
        self._mask = mask
        self._task = task
        self._events = events
        self._me, self._keeper = os.getpid(), os.getppid()
        self._waitid, self._getrusage = os.waitid, resource.getrusage
        self._usage: object = None
        self._foreign: set[int] = set()
        self._any_alive = self._has_spawned = False
        self._idle_mib = Node(task).idle_mib if task.has_gpus and not task.slot else {}
        self._usage_at_first_test: object = None
        self._test = ""
        self._known: set[int] = set()
        self._held: dict[str, set[int]] = {}  # by a shared fixture

    def begin(self, test: str) -> None:
        if not self._test:
            self._known = self._roots()  # started while importing
            self._usage_at_first_test = self._usage
        self._test = test

    def end(self) -> bool:
        """True if the test left something that later tests should not have to live with."""
        if not (suspects := self._new_roots()):
            return False
        suspects -= {pid for pid in suspects if self._is_harmless(pid)}
        if not self._task.job.restart_after_leak:
            suspects = self._holding_gpu_memory(suspects)
        for pause in _PAUSES:
            if not suspects:
                break
            sleep(pause)
            suspects &= self._roots()
        self._announce(self._new_roots())
        return bool(suspects)

    @property
    def has_had_children(self) -> bool:
        """Whether a test has started a process."""
        return bool(self._test) and (self._has_spawned or self._usage != self._usage_at_first_test)

    def _holding_gpu_memory(self, roots: set[int]) -> set[int]:
        if not (roots and self._task.has_gpus):
            return set()
        with contextlib.suppress(gpus.ProbeError, OSError):
            holders = gpus.compute_pids()
            families = {pid: {pid, *(p.pid for p in processes.descendants(pid))} for pid in roots}
            if holders & processes.all_pids():
                return {pid for pid in roots if families[pid] & holders}
        # In a container nvidia-smi cannot name our processes. A fork of pytest, such as a
        # DataLoader's worker, cannot use CUDA once pytest has.
        with contextlib.suppress(gpus.ProbeError, OSError):
            used = gpus.memory_used()
            if any(used.get(uuid, 0) - idle > NOISE_MIB for uuid, idle in self._idle_mib.items()):
                own = processes.command_of(self._me)
                return {pid for pid in roots if processes.command_of(pid) != own}
        return set()

    @contextlib.contextmanager
    def holding(self, fixture: str) -> Iterator[None]:
        before = self._roots()
        yield
        self._held[fixture] = self._new_roots() - before
        self._announce(self._held[fixture])

    def release(self, fixture: str) -> None:
        self._known -= self._held.pop(fixture, set())

    def _new_roots(self) -> set[int]:
        return self._roots() - self._known

    def _announce(self, pids: set[int]) -> None:
        self._known |= pids
        for pid in pids:
            self._has_spawned = True
            self._events.write(Spawned(self._test, pid, self._kind(pid)))

    def _is_harmless(self, pid: int) -> bool:
        is_helper = processes.is_library_helper(processes.command_of(pid))
        return is_helper or self._kind(pid) in self._task.harmless

    def _roots(self) -> set[int]:
        """Our children, and the orphans that the keeper has adopted."""
        if not self._may_have_descendants():
            return set()
        pids = processes.all_pids()
        family = processes.descendants(self._keeper, pids - self._foreign)
        self._foreign = pids - {process.pid for process in family}
        roots = {p.pid for p in family if p.parent in (self._me, self._keeper)} - {self._me}
        self._any_alive = bool(roots)
        return roots

    def _may_have_descendants(self) -> bool:
        """Two system calls spare most tests a walk through /proc."""
        # An orphan means that some child has ended, and reaping that changed these figures.
        usage, self._usage = self._usage, self._getrusage(resource.RUSAGE_CHILDREN)
        try:
            self._waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return self._any_alive or usage != self._usage
        return True

    def _kind(self, pid: int) -> str:
        """The command without its numbers. A secret without its digits would go unrecognised."""
        return re.sub(r"\d+", "", self._mask.text(processes.command_of(pid)))[:200]
