"""Hands this machine's GPUs to shards, so that no two hold the same one, even of two runs."""

import contextlib
import hashlib
import socket
import time
from collections.abc import Mapping

from msgspec import Struct

from testyard.executors.protocol import Launch
from testyard.model.stage import FoundGpus
from testyard.worker import gpus
from testyard.worker.folder import MARKER_VARIABLE

_PROBE_LIFE = 10


class Lease(Struct, frozen=True):
    """Held until the last copy of its sockets is closed, however their holders end."""

    env: dict[str, str] = {}
    sockets: list[socket.socket] = []

    def close(self) -> None:
        for one in self.sockets:
            one.close()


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
    found = list(usable_gpus(env).values())
    if not found:
        return None
    name = f"{found[0].name.removeprefix('NVIDIA ')} {found[0].mig or ''}"
    sizes = [gpu.memory_mib or 0 for gpu in found]
    memory = max(sizes) << 20 if all(sizes) else None
    capability, *others = {gpu.compute_capability for gpu in found}
    return FoundGpus(name.strip(), len(found), memory, None if others else capability)


class Devices:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._real: dict[str, str] = {}
        self._busy: set[str] = set()
        self._probed = -float("inf")

    def lease(self, launch: Launch) -> Lease | None:
        """All that a shard needs or none. None while other shards hold too many."""
        wanted = launch.stage.devices
        if not wanted:
            return Lease()
        is_simulated = launch.stage.pool.simulated
        names = self._simulated(launch) if is_simulated else self._probe()
        if len(names) < wanted:
            self._probed = -float("inf")
            return Lease()  # the worker's own check says what is wrong, as on any executor
        free = {token: lock for token, name in names.items() if (lock := self._lock(name))}
        # A full GPU that no shard holds is another program's, and would fail the health check.
        foreign = set() if is_simulated or not launch.stage.stage.gpus else self._busy & free.keys()
        if len(names) - len(foreign) < wanted:
            foreign = set()
        held = {token: free[token] for token in [t for t in free if t not in foreign][:wanted]}
        Lease({}, [free[token] for token in free.keys() - held.keys()]).close()
        env = {gpus.VISIBLE: ",".join(held)}
        if gpus.VISIBLE not in self._env and not is_simulated:
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that CUDA numbers them as nvidia-smi does
        lease = Lease(env, list(held.values()))
        if len(held) < wanted:
            lease.close()
            return None
        return lease

    def _probe(self) -> dict[str, str]:
        if time.monotonic() - self._probed > _PROBE_LIFE:
            self._real, self._probed = {}, time.monotonic()
            with contextlib.suppress(gpus.ProbeError):
                found = usable_gpus(self._env)
                self._real = {token: gpu.uuid for token, gpu in found.items()}
                self._busy = {token for token, gpu in found.items() if gpu.is_busy}
        return self._real

    def _simulated(self, launch: Launch) -> dict[str, str]:
        stage = launch.stage
        count = stage.pool.gpus_per_node or stage.devices * launch.slots
        own = [token for token in self._env.get(gpus.VISIBLE, "").split(",") if token]
        tokens = own[:count] if len(own) >= stage.devices else map(str, range(count))
        all_runs = launch.attempt.folder.parents[1]
        return {token: f"{all_runs} {stage.pool.name} {token}" for token in tokens}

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
