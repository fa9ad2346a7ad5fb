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


def healthy_gpus(expected: Hardware) -> tuple[list[gpus.Gpu], list[gpus.Gpu]]:
    """All the node's GPUs, and this job's. Raises `ProbeError` unless those are as planned."""
    deadline = time.monotonic() + _BUSY_PATIENCE
    while True:
        present = gpus.probe()
        visible = list(gpus.visible(present, os.environ).values())
        if len(visible) < expected.gpus:
            raise gpus.ProbeError(f"the stage needs {expected.gpus} GPUs, and finds {len(visible)}")
        found = [gpu for gpu in visible if not mismatch(gpu, expected)]
        for gpu in found if len(found) >= expected.gpus else visible:
            if fault := gpu.fault or mismatch(gpu, expected):
                raise gpus.ProbeError(f"{gpu}: {fault}")
        busy = [gpu for gpu in found if gpu.is_busy]
        if not busy:
            return present, found
        if time.monotonic() > deadline:
            gpu = busy[0]
            raise gpus.ProbeError(f"another process holds {gpu.used_mib} MiB of GPU {gpu.index}")
        time.sleep(0.5)


def mismatch(gpu: gpus.Gpu, expected: Hardware) -> str | None:
    """Why a GPU cannot count as one of those that a stage asks for."""
    wanted, capability = expected.compute_capability, gpu.compute_capability
    if wanted and capability and wanted != capability:
        return f"its compute capability is {capability}, and the pool's is {wanted}"
    if expected.memory_mib and gpu.size_mib and gpu.size_mib < _SMALLER * expected.memory_mib:
        size = f"is the MIG instance {gpu.mig}" if gpu.mig else f"has {gpu.size_mib} MiB"
        return f"it {size}, and the pool's have {expected.memory_mib} MiB"
    if not expected.memory_mib and gpu.is_for_display:
        return "it is meant for a monitor"
    if not expected.memory_mib and gpu.mig and expected.gpus > 1:
        # Instances cannot reach each other as GPUs do, so only a pool's own word makes them count.
        return f"it is the MIG instance {gpu.mig}; to count several, give the pool their gpu_memory"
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
