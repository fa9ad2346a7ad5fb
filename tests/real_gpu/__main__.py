"""`make gpu-test`: tries testyard on this machine's GPU, with the torch of the given Python."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from checks import Checks, NotHere
from trial import Broken, Trial, require

SECONDS = 450  # which leaves time to cancel a run within eight minutes
HAS_CUDA = "import torch; assert torch.version.cuda, 'it is built without CUDA'"


def idle_gpus(trial):
    answer = trial.testyard("gpus")
    require(not answer["error"], answer["error"])
    require(answer["gpus"], "this machine has no NVIDIA GPU")
    idle = [
        gpu
        for gpu in answer["gpus"]
        if gpu["visible"] and not gpu["fault"] and not gpu["name"].endswith("DGX Display")
        if (gpu["used_mib"] or 0) <= (gpu["memory_mib"] or 0) / 4
    ]
    require(idle, "each GPU is hidden, faulty or busy; see: testyard gpus")
    return idle


def require_torch(python):
    done = subprocess.run([python, "-c", HAS_CUDA], capture_output=True, text=True)
    why = done.stderr.strip().rpartition("\n")[2]
    fix = "Name a Python that has: make gpu-test TORCH_PYTHON=PATH"
    require(not done.returncode, f"{python} has no torch for CUDA ({why}). {fix}")


def report(checks):
    """Prints a line for each check. Returns how many did not hold."""
    broken = 0
    for name, check in checks.items():
        try:
            word, text = "held", check()
        except NotHere as why:
            word, text = "not tried", why
        except Broken as why:
            word, text, broken = "FAILED", why, broken + 1
        print(f"{word:<10} {name}: {' '.join(str(text).split())[:600]}", flush=True)
    return broken


def main(name):
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="testyard-gpu-test-"))
    try:
        require(python := shutil.which(name), f"there is no Python {name}")
        trial = Trial(folder, str(Path(python).absolute()), began + SECONDS)
        gpus = idle_gpus(trial)
        require_torch(python)
    except Broken as why:
        shutil.rmtree(folder)
        return f"Nothing was tried: {why}"
    if broken := report(Checks(trial, gpus).in_order()):
        return f"{broken} did not hold. For the logs, run `testyard logs` in a project in {folder}"
    shutil.rmtree(folder)
    print(f"Nothing failed, in {time.monotonic() - began:.0f}s.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
