"""The one stand-in for `nvidia-smi`. This file both sets it up and is the program.

A test uses GPU memory by writing `INDEX MIB` to a file in $GPU_STATE that is named after its pid.
"""

import json
import os
import sys
import time
import uuid
from pathlib import Path

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory.total": "81559",
    "driver_version": "580.65.06",
    "compute_cap": "9.0",
    "mig.mode.current": "Disabled",
    "ecc.errors.uncorrected.volatile.total": "0",
}
RELEASE_DELAY = 1  # the driver frees a dead process's memory late


class Machine:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        folder.mkdir()
        program = folder / "nvidia-smi"
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("GPU_STATE", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def has(self, *gpus, **faults):
        """Each GPU is given by how it differs from an H100. `faults` maps a node to an error."""
        rows = [
            H100 | {"index": str(index), "uuid": f"GPU-{uuid.uuid4()}"} | gpu
            for index, gpu in enumerate(gpus)
        ]
        (self._folder / "state.json").write_text(json.dumps({"gpus": rows, "faults": faults}))
        return rows

    def hide_pids(self):
        (self._folder / "in a container").touch()


def holders(folder):
    return [file.name for file in folder.glob("[0-9]*") if Path("/proc", file.name).exists()]


def used(folder, index):
    total = 0
    for file in folder.glob("[0-9]*"):
        if Path("/proc", file.name).exists():
            file.touch()
        if time.time() - file.stat().st_mtime < RELEASE_DELAY:
            gpu, mib = (file.read_text() or "- 0").split()
            total += int(mib) * (gpu == index)
    return str(total)


def main(arguments):
    folder = Path(os.environ["GPU_STATE"])
    state = json.loads((folder / "state.json").read_text())
    if fault := state["faults"].get(os.environ.get("SLURMD_NODENAME", "here")):
        print(fault)
        return 9
    if not state["gpus"]:
        print("No devices were found")
        return 6
    if arguments[0] == "--query-compute-apps=pid":
        # In a container it lists the host's numbers, which mean nothing there.
        offset = 1 << 23 if (folder / "in a container").exists() else 0
        print("".join(f"{int(pid) + offset}\n" for pid in holders(folder)), end="")
        return 0
    for gpu in state["gpus"]:
        gpu.setdefault("memory.used", used(folder, gpu["index"]))
        if arguments == ["-L"]:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
            for number, name in enumerate(gpu.get("instances", ())):
                print(f"  MIG 3g.40gb     Device  {number}: (UUID: {name})")
            continue
        assert arguments[1] == "--format=csv,noheader,nounits"
        fields = arguments[0].removeprefix("--query-gpu=").split(",")
        if unknown := [field for field in fields if gpu.get(field) is None]:
            print(f'Field "{unknown[0]}" is not a valid field to query.')
            return 2
        print(", ".join(gpu[field] for field in fields))
    if any(gpu.get("inforom") == "corrupt" for gpu in state["gpus"]):
        print("WARNING: infoROM is corrupted at gpu 0000:B3:00.0")
        return 14
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
