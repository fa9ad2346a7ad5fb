"""Tells whether CUDA starts for the tests, and on the GPUs that were checked.

`nvidia-smi` does not use CUDA, and answers well on a node where each GPU test would skip itself.
So `prepare`, `commands` and the plugin ask here, and this starts `libcuda` as a child process.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..gpus import VISIBLE, Gpu
from ..processes import describe_status

MARK = "testyard-cuda: "  # before the child's answers, since a preloaded library may print too
PATIENCE = 120  # without a persistent driver, the first call initialises every GPU
OUT_OF_MEMORY, UNAVAILABLE = 2, 46
_NO_SUCH_DEVICE = (100, 101)
_OF_THE_NODE = (3, 46, 802, 999)  # no choice of library or variable mends these
_ADVICE = {
    34: "LD_LIBRARY_PATH leads to the toolkit's stubs folder.",
    35: "The driver is too old for this CUDA.",
    46: "Another process holds the GPU in exclusive mode, or its compute mode is Prohibited.",
    802: "On a machine with NVSwitches, see whether Fabric Manager runs.",
    803: "The library is not that of the kernel's driver; look for a compat folder on its path.",
    804: "These GPUs cannot use a compat library; take its folder off the library path.",
}


class CudaError(Exception):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(f"CUDA cannot be used: {message}")
        self.is_the_nodes = code in _OF_THE_NODE
        self.advice = _ADVICE.get(code, "")


@dataclass
class Device:
    capability: str
    uuid: str = ""  # as bare digits, unless the driver is too old to tell
    error: str = ""  # with which it refused a context
    code: int = 0


class Cuda:
    """Each question goes to a new process, since the driver reads its environment only once."""

    def __init__(self, worker: Path, python: str) -> None:
        self._worker = worker
        self._python = python

    def find(
        self, given: Sequence[Gpu], env: Mapping[str, str]
    ) -> tuple[list[Device], dict[str, str]]:
        """Its devices, and the variables with which it takes only `given`.

        Numbers stay where they lead to the right GPUs, since vLLM and others cannot read UUIDs.
        """
        wanted, by_uuid = list(map(digits, given)), ",".join(gpu.uuid for gpu in given)
        seen = self.devices(env, wanted)
        is_right = [one.uuid for one in seen] in (wanted, [""] * len(wanted))
        if not given or is_right or env.get(VISIBLE) == by_uuid:
            return seen, {}
        return self.devices({**env, VISIBLE: by_uuid}, wanted), {VISIBLE: by_uuid}

    def devices(self, env: Mapping[str, str], to_open: Sequence[str] = ()) -> list[Device]:
        """Raises `CudaError` if it does not start."""
        # The tests' Python decides where libraries are found. It may lack ctypes, or be absent.
        for python in dict.fromkeys((self._python, sys.executable)):
            command = [python, "-I", "-S", str(self._worker), "ask-cuda", *to_open]
            answer, ending = _ask(command, env)
            if answer:
                break
        if answer.get("code") in _NO_SUCH_DEVICE:
            return []
        if "devices" not in answer:
            message = answer.get("error", f"the process that asked it {ending}")
            raise CudaError(message, answer.get("code", 0))
        return [Device(**one) for one in answer["devices"]]


def _ask(command: Sequence[str], env: Mapping[str, str]) -> tuple[dict[str, Any], str]:
    """What the child said last, and how it ended."""
    try:
        child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return {}, f"did not start: {error.strerror}"
    try:
        lines = child.communicate(timeout=PATIENCE)[0].splitlines()
    except subprocess.TimeoutExpired:
        child.kill()  # and no waiting, since a process that is stuck in the driver may never end
        raise CudaError(f"the driver did not answer within {PATIENCE}s") from None
    answers = [json.loads(line[len(MARK) :]) for line in lines if line.startswith(MARK)]
    others = [line for line in lines if line.strip() and not line.startswith(MARK)]
    ending = ": ".join([describe_status(child.returncode), *others[-1:]])
    return answers[-1] if answers else {}, ending[:300]


def digits(gpu: Gpu) -> str:
    return gpu.uuid.partition("-")[2].replace("-", "").lower()
