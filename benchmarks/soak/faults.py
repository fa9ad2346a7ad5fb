"""What goes wrong. Each fault begins, lasts and is mended, and several may overlap."""

import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter

from testyard.worker import processes

PAUSE = (5, 15)  # seconds between the beginnings of two faults


def server_killed(world):
    world.yard.kill()
    yield


def node_stopped(world):
    """Its jobs die with it, as in a power cut."""
    node = next(filter(None, world.cluster.queue("%N")), "h100-1")
    world.cluster.script("stop-node", node)
    for process in set(world.processes()) & set(processes.carrying("SLURMD_NODENAME", node)):
        processes.send(process.pid, signal.SIGKILL)
    try:
        yield from itertools.repeat(None)
    finally:
        world.cluster.script("start-node", node)


def forge_down(world):
    world.is_forge_up = False
    world.gitea.script("down")
    try:
        yield from itertools.repeat(None)
    finally:
        world.gitea.script("up")
        world.is_forge_up = True


def disk_full(world):
    """Whatever is freed is taken again soon after, so that writes fail at all kinds of points."""
    state = world.yard.state
    assert os.path.ismount(state)
    ballast = os.open(state / "ballast", os.O_WRONLY | os.O_CREAT)
    try:
        while True:
            room = os.statvfs(state)
            with contextlib.suppress(OSError):
                os.posix_fallocate(ballast, os.fstat(ballast).st_size, room.f_bfree * room.f_bsize)
            yield
    finally:
        os.close(ballast)
        os.unlink(state / "ballast")


# The seconds that each lasts at most.
KINDS = {server_killed: 1, node_stopped: 25, forge_down: 15, disk_full: 20}


class Faults:
    def __init__(self, world, seed):
        self._world, self._chance = world, random.Random(seed)
        self._lasting = {}  # by kind: the fault, and when it ends
        self._round = []
        self._next = time.monotonic() + PAUSE[0]
        self.counts = Counter()

    def step(self, may_begin):
        if may_begin and time.monotonic() > self._next:
            self._begin()
        for kind, (fault, end) in list(self._lasting.items()):
            next(fault, None)
            if time.monotonic() > end:
                self._lasting.pop(kind)[0].close()

    def _begin(self):
        self._round = self._round or self._chance.sample(list(KINDS), len(KINDS))
        if (kind := self._round.pop()) not in self._lasting:
            end = time.monotonic() + KINDS[kind] * self._chance.uniform(0.3, 1)
            self._lasting[kind] = kind(self._world), end
            self.counts[kind.__name__.replace("_", " ")] += 1
        self._next = time.monotonic() + self._chance.uniform(*PAUSE)

    def mend(self):
        while self._lasting:
            self._lasting.popitem()[1][0].close()
