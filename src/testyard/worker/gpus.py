"""This machine's GPUs, as `nvidia-smi` reports them.

The local executor asks it which GPUs it can lend. On a node, `node.prepare` checks them before any
test, and `watch` and the plugin measure their memory.
"""

from __future__ import annotations

import csv
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .job import Hardware

VISIBLE = "CUDA_VISIBLE_DEVICES"
PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # so that CUDA numbers GPUs as nvidia-smi does
_PATIENCE = 60  # the first call initialises every GPU, unless the driver is kept loaded
_CORRUPT_INFOROM = 14  # a warning: the answer is whole, and the GPU computes as before
_CONTEXT_MIB = 64  # less than any context takes
_BASIC = ("index", "uuid", "name", "memory.total", "memory.used", "driver_version")
_ECC = "ecc.errors.uncorrected.volatile.total"
_NEWER = ("compute_cap", "mig.mode.current", _ECC, "compute_mode")
_BROKEN = re.compile(r"unknown error|gpu is lost|requires reset|ERR!", re.IGNORECASE)
# Beside a Grace CPU the operating system manages the GPU's memory, and keeps its page cache there.
_COHERENT = re.compile(r"\bG[HB]\d+\b")
_SMALLER = 0.9  # cards of one model differ a little, with ECC for instance


class ProbeError(Exception):
    """`nvidia-smi` is there, but cannot say what GPUs there are."""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory_mib: int | None = None  # None wherever the driver says [N/A]
    used_mib: int | None = None
    compute_capability: str | None = None
    driver: str | None = None
    mig: str | None = None  # the profile, if this is an instance of a divided GPU
    fault: str | None = None
    compute_mode: str | None = None

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.model})"

    @property
    def product(self) -> str:
        return self.name.removeprefix("NVIDIA ")

    @property
    def model(self) -> str:
        return f"{self.product} {self.mig or ''}".strip()

    @property
    def is_exclusive(self) -> bool:
        return self.compute_mode == "Exclusive_Process"

    @property
    def seems_closed(self) -> bool:
        """To a new process. Only CUDA knows, since a desktop or MPS holds memory too."""
        is_held = self.is_exclusive and (self.used_mib or 0) > _CONTEXT_MIB
        return is_held or self.compute_mode == "Prohibited"

    @property
    def is_busy(self) -> bool:
        """A desktop takes a little of the memory, and a forgotten server most of it."""
        return bool(self.memory_mib and (self.used_mib or 0) > self.memory_mib / 4)

    @property
    def size_mib(self) -> int | None:
        """An instance's is read from its profile, such as 1g.10gb, which rounds it up."""
        profile = re.search(r"(\d+)gb", self.mig or "")
        return int(profile[1]) << 10 if profile else self.memory_mib

    @property
    def is_for_display(self) -> bool:
        """A DGX Station lists the card of its monitor among the others."""
        return self.name.endswith("DGX Display")

    @property
    def token(self) -> str:
        """Its name in CUDA_VISIBLE_DEVICES, with CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        return self.uuid if self.mig else str(self.index)


def probe() -> list[Gpu]:
    """Empty if there is no NVIDIA driver or no GPU."""
    try:
        rows = _query_known(_BASIC + _NEWER)
    except FileNotFoundError:
        return []
    gpus = []
    used = _used(rows)
    for row in rows:
        gpu = _gpu(row, used.get(row["uuid"]))
        gpus += _instances(gpu) if row.get("mig.mode.current") == "Enabled" else [gpu]
    return gpus


def visible(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, Gpu]:
    """By the name that the environment gives each. As in CUDA, a wrong name ends the list."""
    if VISIBLE not in env:
        return {gpu.token: gpu for gpu in gpus}
    found: dict[str, Gpu] = {}
    for token in (part.strip() for part in env[VISIBLE].split(",")):
        is_uuid = token.startswith(("GPU-", "MIG-"))
        same = [g for g in gpus if (g.uuid.startswith(token) if is_uuid else str(g.index) == token)]
        if not same or same[0] in found.values():
            break
        found[token] = same[0]
    return found


def names_in(value: str) -> list[str]:
    """Those in a value of CUDA_VISIBLE_DEVICES that could name a GPU on some machine."""
    parts = (part.strip() for part in value.split(","))
    return list(takewhile(lambda one: one.isdecimal() or one.startswith(("GPU-", "MIG-")), parts))


def mismatch(gpu: Gpu, expected: Hardware) -> str | None:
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


def driver_version() -> str | None:
    """None if there is no driver, or it does not answer."""
    try:
        text = _run("--query-gpu=driver_version", "--format=csv,noheader")
    except (OSError, ProbeError):
        return None
    found = re.match(r"\s*(\d+(\.\d+)+)", text)
    return found[1] if found else None


def memory_used() -> dict[str, int]:
    """MiB by UUID, for the GPUs that tell."""
    return _used(_query(("uuid", "name", "memory.used")))


def compute_pids() -> set[int]:
    """The processes that hold GPU memory. In a container these may be the host's numbers."""
    text = _run("--query-compute-apps=pid", "--format=csv,noheader,nounits")
    return {int(line) for line in map(str.strip, text.splitlines()) if line.isdecimal()}


def _used(rows: Sequence[Mapping[str, str]]) -> dict[str, int]:
    told = [row for row in rows if row["memory.used"].isdecimal()]
    used = {row["uuid"]: int(row["memory.used"]) for row in told}
    # Elsewhere the card's own figure is the better one, since a container hides others' processes.
    if coherent := [row["uuid"] for row in told if _COHERENT.search(row["name"])]:
        text = _run("--query-compute-apps=gpu_uuid,used_memory", "--format=csv,noheader,nounits")
        holders = list(csv.reader(text.splitlines(), skipinitialspace=True))
        for uuid in coherent:
            held = [row[-1].strip() for row in holders if row[:1] == [uuid]]
            if all(mib.isdecimal() for mib in held):
                used[uuid] = sum(map(int, held))
    return used


def _run(*args: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *args],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"nvidia-smi did not answer within {_PATIENCE}s") from None
    except PermissionError as error:
        raise ProbeError(f"cannot start nvidia-smi: {error.strerror}") from None
    said = " ".join(f"{done.stdout} {done.stderr}".split())
    # It says so too when the only GPU has fallen off the bus.
    if "No devices were found" in said and not _BROKEN.search(said):
        return ""
    if done.returncode not in (0, _CORRUPT_INFOROM):
        raise ProbeError(f"nvidia-smi exited with status {done.returncode}: {said[:300]}")
    return done.stdout


def _query_known(fields: Sequence[str]) -> list[dict[str, str]]:
    """Drivers before 510 lack compute_cap, but still tell of MIG and of ECC errors."""
    try:
        return _query(fields)
    except ProbeError as error:
        if "not a valid field" not in str(error) or fields == _BASIC:
            raise
        known = tuple(one for one in fields if one in _BASIC or one not in str(error))
        return _query_known(known if known != fields else _BASIC)


def _query(fields: Sequence[str]) -> list[dict[str, str]]:
    text = _run(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    # Warnings, and a line for each GPU that has fallen off the bus, stand among the rows.
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    found = [dict(zip(fields, map(str.strip, row))) for row in rows if len(row) == len(fields)]
    found = [row for row in found if row.get("index", "0").isdecimal()]
    if text.strip() and not found:
        raise ProbeError(f"nvidia-smi answered: {' '.join(text.split())[:300]}")
    return found


def _gpu(row: Mapping[str, str], used_mib: int | None) -> Gpu:
    fault = next((f"nvidia-smi reports {v}" for v in row.values() if _BROKEN.search(v)), None)
    if errors := _number(row.get(_ECC, "")):
        fault = f"{errors} uncorrected ECC errors since the last reset"
    capability, driver = row.get("compute_cap", ""), row["driver_version"]
    return Gpu(
        index=int(row["index"]),
        uuid=row["uuid"],
        name=row["name"],
        memory_mib=_number(row["memory.total"]),
        used_mib=used_mib,
        compute_capability=capability if capability[:1].isdecimal() else None,
        driver=driver if driver[:1].isdecimal() else None,
        fault=fault,
        compute_mode=row.get("compute_mode"),
    )


def _instances(gpu: Gpu) -> list[Gpu]:
    """CUDA cannot use a GPU in MIG mode, only its instances. Just the listing names them."""
    instances, is_ours = [], False
    for line in _run("-L").splitlines():
        if line.startswith("GPU "):
            is_ours = gpu.uuid in line
        elif is_ours and (mig := re.match(r"\s+MIG (\S+)\s.*UUID: ([^)]+)\)", line)):
            instances.append(replace(gpu, uuid=mig[2], mig=mig[1], memory_mib=None, used_mib=None))
    return instances or [replace(gpu, fault="MIG is enabled, but it has no instance")]


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
