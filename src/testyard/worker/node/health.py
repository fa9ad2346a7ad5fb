"""Whether a node's GPUs are fit to test on."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping

from .. import gpus
from ..job import Hardware

NOISE_MIB = 256
_BUSY_PATIENCE = 20  # the last job's memory may still be on its way back
_SMALLER = 0.9  # cards of one model differ a little, with ECC for instance


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def healthy_gpus(expected: Hardware) -> list[gpus.Gpu]:
    """Raises `ProbeError` unless this process has the GPUs that the plan expects."""
    deadline = time.monotonic() + _BUSY_PATIENCE
    while True:
        found = list(gpus.visible(gpus.probe(), os.environ).values())
        if len(found) < expected.gpus:
            raise gpus.ProbeError(f"the stage needs {expected.gpus} GPUs, and finds {len(found)}")
        for gpu in found:
            if fault := gpu.fault or _mismatch(gpu, expected):
                raise gpus.ProbeError(f"GPU {gpu.index} ({gpu.name}): {fault}")
        busy = [gpu for gpu in found if gpu.is_busy]
        if not busy:
            return found
        if time.monotonic() > deadline:
            gpu = busy[0]
            raise gpus.ProbeError(f"another process holds {gpu.used_mib} MiB of GPU {gpu.index}")
        time.sleep(0.5)


def _mismatch(gpu: gpus.Gpu, expected: Hardware) -> str | None:
    wanted, capability = expected.compute_capability, gpu.compute_capability
    if wanted and capability and wanted != capability:
        return f"its compute capability is {capability}, and the pool's is {wanted}"
    if expected.memory_mib and gpu.memory_mib and gpu.memory_mib < _SMALLER * expected.memory_mib:
        return f"it has {gpu.memory_mib} MiB, and the pool's have {expected.memory_mib}"
    return None


def memory_still_held(idle: Mapping[str, int], patience: float, give_up: Callable[[], bool]) -> str:
    """Waits for the GPUs' memory to be as it was. Returns what is wrong if it does not."""
    deadline = time.monotonic() + patience
    while idle and not give_up():
        try:
            used = gpus.memory_used()
        except (gpus.ProbeError, OSError) as error:
            return str(error)
        if lost := idle.keys() - used.keys():
            return f"{min(lost)} no longer answers"
        held = max(used[uuid] - mib for uuid, mib in idle.items())
        if held <= NOISE_MIB:
            break
        if time.monotonic() > deadline:
            return f"{held} MiB of GPU memory had not returned {patience:g}s after a test ended"
        time.sleep(0.2)
    return ""
