"""The one stand-in for `nvidia-smi`, which `Machine` sets up.

Its answers have the shape of published captures, from drivers 580 and 590. A test uses GPU memory
by writing `INDEX MIB` to a file in $GPU_STATE that is named after its pid.
"""

import json
import os
import sys
import time
from pathlib import Path

RELEASE_DELAY = 1  # the driver frees a dead process's memory late
FOREIGN_PID = 1 << 22  # above any that Linux gives


def allocations(folder, gpu):
    """The pid and MiB of each, and whether its process is alive."""
    for file in folder.glob("[0-9]*"):
        if is_alive := Path("/proc", file.name).exists():
            file.touch()
        index, mib = (file.read_text() or "- 0").split()
        # Where the operating system manages the memory, it keeps a dead process's pages.
        is_held = "page cache" in gpu or time.time() - file.stat().st_mtime < RELEASE_DELAY
        if index == gpu["index"] and is_held:
            yield int(file.name), int(mib), is_alive
    if "other program" in gpu:
        yield FOREIGN_PID, gpu["other program"], True


def compute_apps(folder, gpus):
    # In a container it lists the host's numbers, which mean nothing there.
    offset = 1 << 23 if (folder / "in a container").exists() else 0
    for gpu in gpus:
        for pid, mib, is_alive in allocations(folder, gpu):
            if is_alive:  # a process in a MIG instance is listed under the whole card
                size = gpu.get("used_memory", str(mib))
                yield {"pid": str(pid + offset), "gpu_uuid": gpu["uuid"], "used_memory": size}


def print_listing(gpus):
    for gpu in gpus:
        print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
        for number, (name, profile) in enumerate(gpu.get("instances", {}).items()):
            print(f"  MIG {profile:<11} Device {number:2}: (UUID: {name})")


def main(arguments):
    folder = Path(os.environ["GPU_STATE"])
    state = json.loads((folder / "state.json").read_text())
    gpus = state["gpus"]
    if fault := state["faults"].get(os.environ.get("SLURMD_NODENAME", "here")):
        print(fault)
        return 9
    if not gpus:
        print("No devices were found")
        return 6
    for gpu in gpus:
        used = sum(mib for _, mib, _ in allocations(folder, gpu))
        gpu.setdefault("memory.used", str(used + gpu.get("page cache", 0)))
    if arguments == ["-L"]:
        print_listing(gpus)
    else:
        assert arguments[1] == "--format=csv,noheader,nounits"
        query, _, fields = arguments[0].partition("=")
        rows = {"--query-gpu": gpus, "--query-compute-apps": compute_apps(folder, gpus)}[query]
        for row in rows:
            if unknown := [field for field in fields.split(",") if row.get(field) is None]:
                print(f'Field "{unknown[0]}" is not a valid field to query.')
                return 2
            print(", ".join(row[field] for field in fields.split(",")))
    if any(gpu.get("inforom") == "corrupt" for gpu in gpus):
        print("WARNING: infoROM is corrupted at gpu 0000:B3:00.0")
        return 14
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
