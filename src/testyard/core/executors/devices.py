"""Hands this machine's GPUs to shards, so that no two hold the same one, even of two runs.

The local executor takes its locks here. Planning and the verdict ask what GPUs there are.
"""

import contextlib
import hashlib
import socket
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from testyard.core.executors.base import Launch
from testyard.core.model.gpus import gpu_models
from testyard.core.model.plan import Resources, StagePlan
from testyard.core.model.stage import FoundGpus, Pool
from testyard.core.model.units import MIB
from testyard.worker import gpus
from testyard.worker.folder import MARKER_VARIABLE
from testyard.worker.job import Hardware

_PROBE_LIFE = 10


class GpuLocks(Struct, frozen=True):
    """Held until the last copy of its sockets is closed, however their holders end."""

    env: dict[str, str] = {}
    sockets: list[socket.socket] = []

    def close(self) -> None:
        for one in self.sockets:
            one.close()


def expected_hardware(pool: Pool, resources: Resources) -> Hardware:
    return Hardware(
        nodes=resources.nodes,
        gpus=resources.devices,
        mode="simulated" if pool.simulated else "checked" if resources.gpus else "found",
        memory_mib=pool.gpu_memory and pool.gpu_memory // MIB,
        compute_capability=pool.compute_capability,
        models=_models(pool),
    )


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


def passed_over(env: Mapping[str, str]) -> Iterator[str]:
    """Why a stage that takes whatever GPUs it finds has fewer than it was meant to."""
    with contextlib.suppress(gpus.ProbeError):  # of which planning has warned
        present = gpus.probe() if env.get(gpus.VISIBLE) != "" else []
        found = gpus.visible(present, env)
        yield from (f"the tests do not get {g}: {g.fault}" for g in found.values() if g.fault)
        value = env.get(gpus.VISIBLE, "")
        if present and len(found) < len([one for one in value.split(",") if one not in ("", "-1")]):
            yield f"{gpus.VISIBLE}={value} names {len(found)} of this machine's {len(present)} GPUs"


def takes_what_it_finds(stage: StagePlan) -> bool:
    """For a stage on this machine: whether it names no number of GPUs, and gets those there are."""
    config = stage.config
    is_unsaid = config.gpus is None and not config.is_command
    return is_unsaid and not stage.pool.simulated and not _names_own(stage)


def _names_own(stage: StagePlan) -> bool:
    """Outside a container, a stage whose `env` names GPUs uses those, whichever it is given."""
    return gpus.VISIBLE in stage.config.env and not (stage.config.image or stage.config.dockerfile)


def found_gpus(env: Mapping[str, str]) -> FoundGpus | None:
    """Raises `ProbeError`. An empty CUDA_VISIBLE_DEVICES spares the probe."""
    visible = gpus.visible(gpus.probe(), env) if env.get(gpus.VISIBLE) != "" else {}
    found = [gpu for gpu in visible.values() if not (gpu.fault or gpu.is_for_display)]
    if not found:
        return None
    name = max(found, key=lambda gpu: gpu.size_mib or 0).model
    sizes = [gpu.memory_mib or 0 for gpu in found]
    memory = max(sizes) << 20 if all(sizes) else None
    capability, *others = {gpu.compute_capability for gpu in found}
    return FoundGpus(name, len(found), memory, None if others else capability)


def _models(pool: Pool) -> tuple[str, ...]:
    if pool.found:
        return (pool.found.name,)
    return tuple(one.product for one in gpu_models() if one.name == pool.gpu)


class Devices:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._present: list[gpus.Gpu] = []
        self._probed = -float("inf")

    def lock(self, launch: Launch) -> GpuLocks | None:
        """All that a shard needs or none. None while other shards hold too many."""
        stage, resources = launch.stage, launch.resources
        names_own = _names_own(stage) and not stage.pool.simulated
        if not (resources.devices or names_own):
            return GpuLocks(self._without_faulty() if takes_what_it_finds(stage) else {})
        if stage.pool.simulated:
            free = self._lock_all(self._simulated(launch))
            return _keep(free, list(free), resources.devices, {})
        found = self._suitable(launch, stage.config.env if names_own else self._env)
        wanted = len(found) if names_own else resources.devices
        if not 0 < wanted <= len(found):
            self._probed = -float("inf")
            return GpuLocks()  # the worker's own check says what is wrong, as on any executor
        free = self._lock_all({token: gpu.uuid for token, gpu in found.items()})
        tokens = list(found)
        # A closed or full GPU that no shard holds is another program's, and would fail the checks.
        ours = alike = [one for one in tokens if not (one in free and found[one].seems_closed)]
        if resources.gpus:
            ours = [one for one in ours if not (one in free and found[one].is_busy)]
            # A larger model passes them too, but its times would go into the wrong history.
            alike = [one for one in ours if found[one].model in _models(stage.pool)]
        tokens = next(some for some in (alike, ours, tokens) if len(some) >= wanted)
        return _keep(free, tokens, wanted, gpus.PCI_ORDER)

    def _without_faulty(self) -> dict[str, str]:
        """Planning has found no sound GPU, but CUDA would still give the tests a faulty one."""
        has_faulty = any(gpu.fault for gpu in self._visible(self._env).values())
        return {gpus.VISIBLE: ""} if has_faulty else {}

    def _suitable(self, launch: Launch, env: Mapping[str, str]) -> dict[str, gpus.Gpu]:
        resources = launch.resources
        expected = expected_hardware(launch.stage.pool, resources)
        sound = {token: gpu for token, gpu in self._visible(env).items() if not gpu.fault}
        if resources.gpus:
            return {token: gpu for token, gpu in sound.items() if not gpus.mismatch(gpu, expected)}
        return {token: gpu for token, gpu in sound.items() if not gpu.is_for_display}

    def _visible(self, env: Mapping[str, str]) -> dict[str, gpus.Gpu]:
        if env.get(gpus.VISIBLE) == "":
            return {}
        if time.monotonic() - self._probed > _PROBE_LIFE:
            self._present = []
            with contextlib.suppress(gpus.ProbeError):
                self._present = gpus.probe()
            self._probed = time.monotonic()  # afterwards, since a broken driver is slow to answer
        return gpus.visible(self._present, env)

    def _simulated(self, launch: Launch) -> dict[str, str]:
        stage, resources = launch.stage, launch.resources
        count = stage.pool.gpus_per_node or resources.devices * launch.slots
        own = [token for token in self._env.get(gpus.VISIBLE, "").split(",") if token]
        tokens = own[:count] if len(own) >= resources.devices else map(str, range(count))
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
) -> GpuLocks | None:
    """Keeps the first free ones of `tokens`, if there are enough, and unlocks the rest."""
    held = [token for token in tokens if token in free][:wanted]
    held = held if len(held) == wanted else []
    GpuLocks({}, [lock for token, lock in free.items() if token not in held]).close()
    kept = GpuLocks({**env, gpus.VISIBLE: ",".join(held)}, [free[one] for one in held])
    return kept if held else None
