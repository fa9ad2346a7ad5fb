"""A machine with GPUs: the stand-ins for `nvidia-smi` and the driver's library, which agree."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from harness import missing

HERE = Path(__file__).parent
ECC = "ecc.errors.uncorrected.volatile.total"
HANG, CRASH = -1, -2  # in place of an error of cuInit

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory.total": "81559",
    "driver_version": "580.65.06",
    "compute_cap": "9.0",
    "mig.mode.current": "Disabled",
    ECC: "0",
    "compute_mode": "Default",
}
H200 = {"name": "NVIDIA H200", "memory.total": "143771"}
A100 = {"name": "NVIDIA A100-SXM4-80GB", "memory.total": "81920", "compute_cap": "8.0"}
GH200 = {"name": "NVIDIA GH200 480GB", "memory.total": "97871", "page cache": 60_000}
GB200 = GH200 | {"name": "NVIDIA GB200", "memory.total": "189471", "compute_cap": "10.0"}
GB300 = GB200 | {"name": "NVIDIA GB300", "memory.total": "284208", "compute_cap": "10.3"}
GB300["page cache"] = 100_000
_PLAIN = {"mig.mode.current": "[N/A]", ECC: "[N/A]"}
GB10 = _PLAIN | {"name": "NVIDIA GB10", "compute_cap": "12.1"}
GB10 |= {"memory.total": "[N/A]", "memory.used": "[N/A]"}
DISPLAY = _PLAIN | {"name": "NVIDIA DGX Display", "memory.total": "3911", "compute_cap": "7.5"}
DGX_STATION = (A100, A100, A100, DISPLAY, A100)
EXCLUSIVE = {"compute_mode": "Exclusive_Process"}
HELD = EXCLUSIVE | {"other program": 500, "context error": 46}


def divided(*profiles):
    """A card in MIG mode, which still reports its whole memory and its own name."""
    instances = {f"MIG-{uuid.uuid4()}": profile for profile in profiles}
    return {"mig.mode.current": "Enabled", "memory.used": "59", "instances": instances}


class Machine:
    def __init__(self, folder, library, monkeypatch):
        self.folder = folder
        folder.mkdir()
        program = folder / "nvidia-smi"
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE}/nvidia_smi.py" "$@"\n')
        program.chmod(0o755)
        self.library = Path(shutil.copy(library, folder))
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("GPU_STATE", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def has(self, *gpus, **faults):
        """Each GPU is given by how it differs from an H100. `faults` maps a node to an error.

        Besides the fields of `nvidia-smi`, a GPU may have a "page cache" and an "other program",
        in MiB, a "context error", and "unknown to CUDA".
        """
        rows = [
            H100 | {"index": str(index), "uuid": f"GPU-{uuid.uuid4()}"} | gpu
            for index, gpu in enumerate(gpus)
        ]
        (self.folder / "state.json").write_text(json.dumps({"gpus": rows, "faults": faults}))
        by_bus = [row for row in rows if not row.get("unknown to CUDA")]
        by_speed = sorted(by_bus, key=lambda row: -float(_capability(row)))
        for order, cards in (("PCI_BUS_ID", by_bus), ("FASTEST_FIRST", by_speed)):
            lines = (line for number, card in enumerate(cards) for line in _devices(number, card))
            (self.folder / f"cuda-{order}").write_text("".join(lines))
        return rows

    def cuda_fails(self, error, node="here"):
        (self.folder / f"cuda-error-{node}").write_text(str(error))

    def hide_pids(self):
        (self.folder / "in a container").touch()


def _devices(number, card):
    """A process sees one compute instance of each GPU instance, and before driver 570 just one."""
    for name, profile in card.get("instances", {card["uuid"]: ""}).items():
        group = card["uuid"] if "c." in profile else name
        group = "MIG" if profile and card["driver_version"] < "570" else group
        yield f"{name} {group} {number} {card.get('context error', 0)} {_capability(card)}\n"


def _capability(card):
    """CUDA knows it even where `nvidia-smi` is too old to tell."""
    return card["compute_cap"] or (A100 if "A100" in card["name"] else H100)["compute_cap"]


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if not shutil.which("cc"):
        missing("a C compiler")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, HERE / "libcuda.c", "-ldl"], check=True
    )
    return library


@pytest.fixture
def machine(tmp_path, libcuda, monkeypatch):
    return Machine(tmp_path / "gpus", libcuda, monkeypatch)
