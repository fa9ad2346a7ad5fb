"""Places workers on GPUs. The ranks of one worker each take a GPU of their own."""

import itertools
from collections.abc import Sequence

from testyard.fit.demand import Worker

_MAX_STEPS = 20_000


def fullest(workers: Sequence[Worker], gpus: int) -> int:
    """The load of the fullest GPU, if the largest workers go first and to the emptiest GPUs."""
    loads = {0: gpus}  # how many GPUs carry each
    for worker in sorted(workers, key=lambda one: -one.bytes_per_gpu):
        size = worker.bytes_per_gpu
        for _ in range(worker.count):
            left, moves = worker.gpus, []
            for load in sorted(loads):
                moves.append((load, min(left, loads[load])))
                left -= moves[-1][1]
            for load, moved in moves:
                loads[load] -= moved
                loads[load + size] = loads.get(load + size, 0) + moved
            loads = {load: number for load, number in loads.items() if number}
    return max(loads)


def least_load(workers: Sequence[Worker], gpus: int) -> int:
    """What the fullest GPU carries at least, however the workers are placed."""
    sized = sorted(((one.bytes_per_gpu, one.count * one.gpus) for one in workers), reverse=True)
    least = -(-sum(size * ranks for size, ranks in sized) // gpus)
    as_large = 0
    for size, ranks in sized:
        as_large += ranks
        least = max(least, size * -(-as_large // gpus))
    return least


def can_place(workers: Sequence[Worker], gpus: int, memory: int) -> bool | None:
    """None if there are too many ways to try them all."""
    if any(worker.gpus > gpus for worker in workers) or least_load(workers, gpus) > memory:
        return False
    if fullest(workers, gpus) <= memory:
        return True
    states, steps = {(0,) * gpus}, 0
    for worker in sorted(workers, key=lambda one: -one.bytes_per_gpu):
        size = worker.bytes_per_gpu
        for _ in range(worker.count):
            reached = set()
            for loads in states:
                free = [at for at, load in enumerate(loads) if load + size <= memory]
                for chosen in itertools.combinations(free, worker.gpus):
                    if (steps := steps + 1 + gpus // 8) > _MAX_STEPS:
                        return None
                    after = list(loads)
                    for at in chosen:
                        after[at] += size
                    reached.add(tuple(sorted(after)))
            if not (states := reached):
                return False
    return True
