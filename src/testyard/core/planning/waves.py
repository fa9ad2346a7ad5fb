"""Decides which tests share a GPU under `processes = "auto"`, and how many at a time.

It is a pure function of history. `queueing` hands its answer to a job, and the end of a run asks it
what sharing would have saved.

An allocator keeps each process at its largest peak so far. So a wave is safe only if every one of
its processes may hold the largest of its tests at once, each with a CUDA context of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from testyard.core.model.history import History, Need, Room, Timing
from testyard.worker.job import PYTHON_START

WIDEST = 16  # processes take turns on a GPU, so more would only wait
_MOST_PROCESSES = 256
_FILLED = 0.85  # of the GPU's and the host's memory
_FRAGMENTATION = 1.25  # what torch reserves, for each byte of tensors
_HOST_MIB_EACH = 2048  # for a process of which nothing is known
_LEAST_GAIN = 0.9  # a wave must bring its tests' time down to this


class Waves(Struct, frozen=True):
    widths: dict[str, int]  # of the tests that share; the others run alone
    saved: float = 0  # seconds


class _Load:
    """The work of some tests."""

    def __init__(self) -> None:
        self.tests: list[str] = []
        self.seconds = self.cpu = self.longest = 0.0
        self.fixtures: dict[str, float] = {}

    def __add__(self, other: "_Load") -> "_Load":
        both = _Load()
        both.tests, both.fixtures = self.tests + other.tests, self.fixtures | other.fixtures
        both.seconds, both.cpu = self.seconds + other.seconds, self.cpu + other.cpu
        both.longest = max(self.longest, other.longest)
        return both

    def time(self, width: int, start: float, cores: float) -> float:
        """Starting and setting up are taken to keep a core busy."""
        if not self.tests:
            return 0
        each = start + sum(s for key, s in self.fixtures.items() if "@session" in key)
        once = start + sum(self.fixtures.values()) - each
        testing = max((self.seconds + once) / width, (self.cpu + once) / cores, self.longest)
        return each * max(1, width / cores) + testing


def plan_waves(tests: Iterable[str], history: History, room: Room, collecting: float) -> Waves:
    """Each process costs `collecting` seconds, and a little more, before its first test."""
    start = collecting + PYTHON_START
    loads: dict[int, _Load] = defaultdict(_Load)  # by the widest wave that its tests fit
    for test in tests:
        timing, need = history.tests.get(test, Timing()), history.needs.get(test)
        seconds = timing.seconds or timing.hint or 0
        load = loads[widest(need, room)]
        load.tests.append(test)
        load.seconds += seconds
        load.cpu += min(need.cpu, seconds * room.cores) if need else 0
        load.longest = max(load.longest, seconds)
        for key in timing.fixtures:
            if key not in load.fixtures:
                load.fixtures[key] = history.fixtures.get(key, Timing()).seconds or 0
    cores = max(1, room.cores)
    seconds, waves = _quickest(sorted(loads.items()), start, cores)
    widths = {test: width for width, load in waves if width > 1 for test in load.tests}
    return Waves(widths, sum(loads.values(), _Load()).time(1, start, cores) - seconds)


def width_without_gpus(room: Room, jobs: int) -> int:
    """For each of so many jobs that have the room between them."""
    return max(1, int(min(room.cores, room.host_mib / _HOST_MIB_EACH, _MOST_PROCESSES) / jobs))


def widest(need: Need | None, room: Room) -> int:
    """How many processes fit if each needs as much."""
    if need is None or need.outside_mib is None or need.alone:
        return 1
    on_gpu = _FILLED * room.gpu_mib / max(1, need.outside_mib + _FRAGMENTATION * need.tensors_mib)
    on_host = _FILLED * room.host_mib / max(1, need.host_mib)
    return max(1, int(min(on_gpu, on_host, WIDEST)))


_Plan = tuple[float, list[tuple[int, _Load]]]  # its seconds, and each wave with its width


def _quickest(loads: Sequence[tuple[int, _Load]], start: float, cores: float) -> _Plan:
    """Cuts the loads, narrowest first, into waves. A test may join a narrower wave than it fits."""
    best: list[_Plan] = [(0, [])]  # for the first so many loads
    weights = [0.0]
    for end in range(len(loads)):
        load, options = _Load(), []
        for at in range(end, -1, -1):
            limit, load = loads[at][0], loads[at][1] + load
            times = [load.time(width, start, cores) for width in range(1, limit + 1)]
            # Sharing has its risks, so it must win clearly, and no process is started for a trifle.
            weighed = [times[0], *(time / _LEAST_GAIN for time in times[1:])]
            enough = min(weighed) * 1.02
            width = next(width for width, one in enumerate(weighed, 1) if one <= enough)
            plan = best[at][0] + times[width - 1], [*best[at][1], (width, load)]
            options.append((weights[at] + weighed[width - 1], plan))
        weight, plan = min(options, key=lambda option: option[0])
        weights.append(weight)
        best.append(plan)
    return best[-1]
