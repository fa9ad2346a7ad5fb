"""The GPU time of small tests on one GPU, with and without `processes = "auto"`.

The GPU and torch are the tests' stand-ins, and a sleep imitates each test's work.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from measuring import TESTYARD, fresh_folder, output, show_ratio

SERVICES = Path(__file__).absolute().parent.parent / "tests/services"
UUID = "GPU-6f3c1d52-8a47-4e0b-9c15-2b7d90e4a613"
CARD = {
    "index": "0",
    "uuid": UUID,
    "name": "NVIDIA L4",
    "memory.total": "23034",
    "driver_version": "580.65.06",
    "compute_cap": "8.9",
    "mig.mode.current": "[N/A]",
    "ecc.errors.uncorrected.volatile.total": "0",
    "compute_mode": "Default",
}
SMALL = """\
import time, pytest, torch

@pytest.mark.parametrize("n", range(20))
def test_kernel(n):
    held = torch.ones((50 + 25 * n) << 20, device="cuda")
    time.sleep(0.05 + 0.01 * n)
"""
LARGE = """\
import time, pytest, torch

@pytest.mark.parametrize("n", range(2))
def test_model(n):
    held = torch.ones(20 << 30, device="cuda")
    time.sleep(0.15)
"""
STAGE = '[[stage]]\nname = "unit"\ngpus = 1\n'
FILES, TESTS = 12, 242


def stand_in_gpu(folder: Path) -> dict[str, str]:
    """Returns the variables under which the machine has it."""
    folder.mkdir()
    library = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", SERVICES / "libcuda.c"]
    subprocess.run([*map(str, library), "-ldl"], check=True)
    program = folder / "nvidia-smi"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{SERVICES}/nvidia_smi.py" "$@"\n')
    program.chmod(0o755)
    (folder / "state.json").write_text(json.dumps({"gpus": [CARD], "faults": {}}))
    for order in ("PCI_BUS_ID", "FASTEST_FIRST"):
        (folder / f"cuda-{order}").write_text(f"{UUID} {UUID} 0 0 8.9\n")
    shutil.copy(SERVICES / "torch_on_stand_ins.py", folder / "torch.py")
    found = dict.fromkeys(("LD_LIBRARY_PATH", "GPU_STATE", "PYTHONPATH"), str(folder))
    return found | {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}


def main() -> None:
    # The large tests come first, so that the small ones run with their memory cached.
    files = {f"test_small_{file}.py": SMALL for file in range(FILES)} | {"test_large.py": LARGE}
    folder = fresh_folder("sharing", files)
    env = stand_in_gpu(folder / ".gpu")

    def stage_costs() -> Mapping[str, float]:
        costs: Mapping[str, float]
        (costs,) = json.loads(output(folder, [TESTYARD, "costs", "--json"], 0, **env))["stages"]
        return costs

    def run(keys: str) -> Mapping[str, float]:
        (folder / "testyard.toml").write_text(STAGE + keys)
        report = json.loads(output(folder, [TESTYARD, "run", "--json"], 0, **env))
        assert report["counts"] == {"passed": TESTS} and not report["remarks"], report["remarks"]
        widths = [test["shared"] for test in report["tests"]]
        print(f"  {TESTS} passed: {widths.count(0)} alone, the others {max(widths)} at a time")
        return stage_costs()

    first = run("")
    alone = first["seconds"]
    shared = run('processes = "auto"\n')["seconds"] - alone
    promised = 1 - first["sharing_gpu_hours"] / first["gpu_hours"]
    print(f"{'GPU time with one process (imitated)':52} {alone:8.2f} s")
    print(f"{'GPU time with processes = auto (imitated)':52} {shared:8.2f} s")
    print(f"{'the ratio that costs had estimated':52} {promised:8.3f}")
    show_ratio("auto, to one process", shared / alone, 0.35)


if __name__ == "__main__":
    main()
