"""Hands this machine's GPUs to shards, so that no two hold the same one, even of two runs."""

import contextlib
import hashlib
import socket
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from testyard.catalog.gpus import gpu_models
from testyard.executors.protocol import Launch
from testyard.model.plan import StagePlan
from testyard.model.stage import FoundGpus, Pool
from testyard.model.units import MIB
from testyard.worker import gpus
from testyard.worker.folder import MARKER_VARIABLE
from testyard.worker.job import Hardware
from testyard.worker.node.health import mismatch

_PROBE_LIFE = 10


class Lease(Struct, frozen=True):
    """Held until the last copy of its sockets is closed, however their holders end."""

    env: dict[str, str] = {}
    sockets: list[socket.socket] = []

    def close(self) -> None:
        for one in self.sockets:
            one.close()


def expected_hardware(stage: StagePlan) -> Hardware:
    pool = stage.pool
    return Hardware(
        nodes=stage.stage.nodes,
        gpus=stage.devices,
        mode="simulated" if pool.simulated else "checked" if stage.stage.gpus else "found",
        memory_mib=pool.gpu_memory and pool.gpu_memory // MIB,
        compute_capability=pool.compute_capability,
    )


def usable_gpus(env: Mapping[str, str]) -> dict[str, gpus.Gpu]:
    """Raises `ProbeError`. An empty CUDA_VISIBLE_DEVICES spares the probe."""
    found = gpus.visible(gpus.probe(), env) if env.get(gpus.VISIBLE) != "" else {}
    return {token: gpu for token, gpu in found.items() if not gpu.fault}


def why_no_gpu(env: Mapping[str, str]) -> str:
    """Empty unless the machine has GPUs that are meant to be used, and they are broken."""
    if env.get(gpus.VISIBLE) in ("", "-1"):
        return ""
    try:
        found = gpus.visible(present := gpus.probe(), env)
    except gpus.ProbeError as error:
        return str(error)
    if present and not found:
        return f"{gpus.VISIBLE}={env[gpus.VISIBLE]} names none of this machine's"
    return next((gpu.fault for gpu in found.values() if gpu.fault), "")


def found_gpus(env: Mapping[str, str]) -> FoundGpus | None:
    found = [gpu for gpu in usable_gpus(env).values() if not gpu.is_for_display]
    if not found:
        return None
    name = _model(max(found, key=lambda gpu: gpu.size_mib or 0))
    sizes = [gpu.memory_mib or 0 for gpu in found]
    memory = max(sizes) << 20 if all(sizes) else None
    capability, *others = {gpu.compute_capability for gpu in found}
    return FoundGpus(name, len(found), memory, None if others else capability)


def _model(gpu: gpus.Gpu) -> str:
    return f"{gpu.name.removeprefix('NVIDIA ')} {gpu.mig or ''}".strip()


def _is_the_pools_model(gpu: gpus.Gpu, pool: Pool) -> bool:
    if pool.found:
        return _model(gpu) == pool.found.name
    return any(one.name == pool.gpu and one.product == _model(gpu) for one in gpu_models())


class Devices:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._present: list[gpus.Gpu] = []
        self._probed = -float("inf")

    def lease(self, launch: Launch) -> Lease | None:
        """All that a shard needs or none. None while other shards hold too many."""
        stage = launch.stage
        if not stage.devices:
            return Lease()
        if stage.pool.simulated:
            free = self._lock_all(self._simulated(launch))
            return _keep(free, list(free), stage.devices, {})
        # Outside a container, a stage whose `env` names GPUs uses those, whichever it is given.
        names_own = gpus.VISIBLE in stage.stage.env and not stage.stage.image
        found = self._suitable(stage, stage.stage.env if names_own else self._env)
        wanted = len(found) if names_own else stage.devices
        if not 0 < wanted <= len(found):
            self._probed = -float("inf")
            return Lease()  # the worker's own check says what is wrong, as on any executor
        free = self._lock_all({token: gpu.uuid for token, gpu in found.items()})
        tokens = list(found)
        if stage.stage.gpus:
            # A full GPU that no shard holds is another program's, and would fail the health check.
            ours = [one for one in tokens if not (one in free and found[one].is_busy)]
            # A larger model passes that check too, but its times would go into the wrong history.
            alike = [one for one in ours if _is_the_pools_model(found[one], stage.pool)]
            tokens = next(some for some in (alike, ours, tokens) if len(some) >= wanted)
        return _keep(free, tokens, wanted, gpus.PCI_ORDER)

    def _suitable(self, stage: StagePlan, env: Mapping[str, str]) -> dict[str, gpus.Gpu]:
        expected = expected_hardware(stage)
        if env.get(gpus.VISIBLE) == "":
            return {}
        if time.monotonic() - self._probed > _PROBE_LIFE:
            self._present, self._probed = [], time.monotonic()
            with contextlib.suppress(gpus.ProbeError):
                self._present = gpus.probe()
        return {
            token: gpu
            for token, gpu in gpus.visible(self._present, env).items()
            if not (
                gpu.fault or (mismatch(gpu, expected) if stage.stage.gpus else gpu.is_for_display)
            )
        }

    def _simulated(self, launch: Launch) -> dict[str, str]:
        stage = launch.stage
        count = stage.pool.gpus_per_node or stage.devices * launch.slots
        own = [token for token in self._env.get(gpus.VISIBLE, "").split(",") if token]
        tokens = own[:count] if len(own) >= stage.devices else map(str, range(count))
        all_runs = launch.attempt.folder.parents[1]
        return {token: f"{all_runs} {stage.pool.name} {token}" for token in tokens}

    def _lock_all(self, names: Mapping[str, str]) -> dict[str, socket.socket]:
        return {token: lock for token, name in names.items() if (lock := self._lock(name))}

    def _lock(self, name: str) -> socket.socket | None:
        """An abstract socket is seen by every user, and leaves no file behind."""
        # A run inside a test shares out the GPUs that its own shard holds.
        key = hashlib.sha256(f"{self._env.get(MARKER_VARIABLE)} {name}".encode()).hexdigest()
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0testyard-gpu-{key}")
        except OSError:
            lock.close()
            return None
        return lock


def _keep(
    free: Mapping[str, socket.socket], tokens: Sequence[str], wanted: int, env: Mapping[str, str]
) -> Lease | None:
    """Keeps the first free ones of `tokens`, if there are enough, and unlocks the rest."""
    held = [token for token in tokens if token in free][:wanted]
    held = held if len(held) == wanted else []
    Lease({}, [lock for token, lock in free.items() if token not in held]).close()
    return (
        Lease({**env, gpus.VISIBLE: ",".join(held)}, [free[one] for one in held]) if held else None
    )
