"""Sees to it that the GPUs which a node's tests get are those that were locked and checked."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from .. import gpus
from ..gpus import PCI_ORDER, VISIBLE
from ..job import Job
from ..task import Task
from .cuda import OUT_OF_MEMORY, Cuda, CudaError, Device, digits
from .health import healthy_gpus, mismatch
from .install import Failed
from .state import Confirmed

_WITHOUT_GPU = "For tests that need no GPU, set gpus = 0."


class SetupBrokeCuda(Exception):
    """No test can be judged, but the node is sound and is not to be avoided."""


class NodeDevices:
    def __init__(self, task: Task, job: Job) -> None:
        """Raises `ProbeError` if the stage asks for GPUs that this node does not have."""
        self._job, self._worker = job, task.attempt.worker
        self._is_checked = job.hardware.mode == "checked"
        self._present: list[gpus.Gpu] = []
        self.given: list[gpus.Gpu] = []
        self.hidden: dict[gpus.Gpu, str] = {}  # why, in a stage that takes what it finds
        self.confirmed = Confirmed()
        self.env = dict(os.environ)  # for `setup` to start from
        if not job.hardware.has_real_gpus:
            return
        if self._is_checked:
            self._present, self.given = healthy_gpus(job.hardware)
        else:
            with contextlib.suppress(gpus.ProbeError):
                self._present = gpus.probe()
            named = self._named_in(self.env)
            self.hidden = {gpu: gpu.fault for gpu in named if gpu.fault}
            self.given = [gpu for gpu in named if not gpu.fault]
            if named and not self.given:
                raise gpus.ProbeError(f"{named[0]}: {named[0].fault}")
        self.env.update(PCI_ORDER)
        # A container is handed UUIDs, since only from inside can we see how it numbers its GPUs.
        is_unnumbered = job.container and VISIBLE in task.env
        if self.given and (is_unnumbered or self.given != self._named_in(self.env)):
            self.env[VISIBLE] = ",".join(gpu.token for gpu in self.given)

    @property
    def other_models(self) -> list[gpus.Gpu]:
        """They pass the checks, but are not what the pool names."""
        models = set(self._job.hardware.models if self._is_checked else ())
        return [gpu for gpu in self.given if models and not models & {gpu.product, gpu.model}]

    def confirm(self, python: str, env: dict[str, str]) -> dict[str, str]:
        """Asks CUDA in the environment that `setup` left. Returns what must change in it."""
        if not self._job.hardware.has_real_gpus:
            return {}
        given = self._kept_by_setup(env)
        if not self._is_checked and env.get(VISIBLE) in ("", "-1"):
            return {}
        try:
            count, changes = self._ask(python, given, env)
        except CudaError as error:
            error.advice = f"{error.advice} {'' if self._is_checked else _WITHOUT_GPU}".strip()
            if self._job.setup and not self.fault_before_setup():
                raise SetupBrokeCuda(f"after setup, {error}", error.advice) from None
            raise
        env = {**env, **changes}
        uuids = {name: digits(gpu) for name, gpu in gpus.visible(self._present, env).items()}
        variables = {name: env.get(name) for name in (VISIBLE, *PCI_ORDER)}
        self.confirmed = Confirmed(count, uuids, variables)
        return changes

    def fault_before_setup(self) -> CudaError | None:
        try:
            if self._job.hardware.has_real_gpus:
                self._ask(self._job.python, self.given, self.env)
        except CudaError as error:
            return error
        return None

    def _ask(
        self, python: str, given: list[gpus.Gpu], env: dict[str, str]
    ) -> tuple[int, dict[str, str]]:
        """How many devices a process gets, and the variables that must change for that."""
        cuda, launcher = Cuda(self._worker, python), self._job.launcher
        if launcher and launcher.bind and any(gpu.mig for gpu in given):
            # Before driver 570 a process sees only one instance, which is all that a rank needs.
            for gpu in given:
                self._usable([gpu], cuda.find([gpu], {**env, VISIBLE: gpu.uuid})[0], 1)
            return 1, {VISIBLE: ",".join(gpu.uuid for gpu in given)}
        seen, changes = cuda.find(given, env)
        usable = self._usable(given, seen, self._job.hardware.gpus if self._is_checked else 1)
        if len(usable) < len(seen):
            left = (gpu for gpu in given if gpu not in self.hidden)
            changes = {VISIBLE: ",".join(gpu.uuid if changes else gpu.token for gpu in left)}
        return len(usable), changes

    def _usable(self, given: list[gpus.Gpu], seen: list[Device], needed: int) -> list[Device]:
        # A GPU that merely happened to be there may be shared, and too full for a context.
        usable = [d for d in seen if d.code in (0, 0 if self._is_checked else OUT_OF_MEMORY)]
        by_uuid = {one.uuid: one for one in seen}
        for at, gpu in enumerate(given):
            device = seen[at] if "" in by_uuid and at < len(seen) else by_uuid.get(digits(gpu))
            if not device:
                self.hidden[gpu] = "CUDA does not find it"
            elif device not in usable:
                if self._is_checked or not usable:
                    raise CudaError(f"{gpu}: {device.error}", device.code)
                self.hidden[gpu] = device.error
            elif self._is_checked:  # an old driver's nvidia-smi does not tell the capability
                told = replace(gpu, compute_capability=device.capability)
                if fault := mismatch(told, self._job.hardware):
                    raise gpus.ProbeError(f"{gpu}: {fault}")
        if len(usable) < needed:
            where = f"where nvidia-smi shows {len(given)}, and the stage needs {needed}"
            raise CudaError(f"it finds {len(usable)} GPUs {where}")
        return usable

    def _kept_by_setup(self, env: dict[str, str]) -> list[gpus.Gpu]:
        if env.get(VISIBLE) == self.env.get(VISIBLE) or not self.given:
            return self.given
        kept = self._named_in(env)
        is_short = self._is_checked and len(kept) < self._job.hardware.gpus
        if is_short or not set(kept) <= set(self.given):
            now = f"set {VISIBLE}={env[VISIBLE]}" if VISIBLE in env else f"unset {VISIBLE}"
            tokens = ",".join(gpu.token for gpu in self.given)
            raise Failed(f"setup {now}, but the shard's GPUs are {tokens}; leave it as it is")
        return kept

    def _named_in(self, env: dict[str, str]) -> list[gpus.Gpu]:
        return list(gpus.visible(self._present, env).values())
