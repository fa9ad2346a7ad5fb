"""Sees to it that the GPUs which a node's tests get are those that were locked and checked."""

from __future__ import annotations

import contextlib
import os

from .. import gpus
from ..gpus import PCI_ORDER, VISIBLE
from ..job import Job
from ..task import Task
from .cuda import Cuda, CudaError
from .health import healthy_gpus
from .install import Failed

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
        self.env = dict(os.environ)  # for `setup` to start from
        if not job.hardware.has_real_gpus:
            return
        if self._is_checked:
            self._present, self.given = healthy_gpus(job.hardware)
        else:
            with contextlib.suppress(gpus.ProbeError):
                self._present = gpus.probe()
                self.given = self._named_in(self.env)
        self.env.update(PCI_ORDER)
        # A container is handed UUIDs, since only from inside can we see how it numbers its GPUs.
        is_unnumbered = job.container and VISIBLE in task.env
        if self.given and (is_unnumbered or self.given != self._named_in(self.env)):
            self.env[VISIBLE] = ",".join(gpu.token for gpu in self.given)

    def confirm(self, python: str, env: dict[str, str]) -> dict[str, str]:
        """Asks CUDA in the environment that `setup` left. Returns what must change in it."""
        if not self._job.hardware.has_real_gpus:
            return {}
        given = self._kept_by_setup(env)
        if not self._is_checked and env.get(VISIBLE) in ("", "-1"):
            return {}
        try:
            return self._ask(python, given, env)
        except CudaError as error:
            error.advice = f"{error.advice} {'' if self._is_checked else _WITHOUT_GPU}".strip()
            if self._job.setup and not self.fault_before_setup():
                raise SetupBrokeCuda(f"after setup, {error}", error.advice) from None
            raise

    def fault_before_setup(self) -> CudaError | None:
        try:
            if self._job.hardware.has_real_gpus:
                self._ask(self._job.python, self.given, self.env)
        except CudaError as error:
            return error
        return None

    def _ask(self, python: str, given: list[gpus.Gpu], env: dict[str, str]) -> dict[str, str]:
        # A GPU that merely happened to be there may be shared, and too full for a context.
        cuda = Cuda(self._worker, python, opens_contexts=self._is_checked)
        launcher = self._job.launcher
        if launcher and launcher.bind and any(gpu.mig for gpu in given):
            # Before driver 570 a process sees only one instance, which is all that a rank needs.
            for gpu in given:
                cuda.confirm([gpu], 1, {**env, VISIBLE: gpu.uuid})
            return {VISIBLE: ",".join(gpu.uuid for gpu in given)}
        return cuda.confirm(given, self._job.hardware.gpus if self._is_checked else 1, env)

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
