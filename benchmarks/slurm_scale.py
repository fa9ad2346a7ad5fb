"""Drives 14 and then 224 shards through a Slurm on loopback: memory, and calls to squeue."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLUSTER = Path(__file__).parent.parent / "tests" / "services" / "local-slurm.sh"
CONFIG = """
[pool.h100]
executor = "slurm"
gpu = "H100"
gres = "gpu:h100"
simulated = true

[[stage]]
name = "tests"
pool = "h100"
shards = {shards}
"""
TESTS_PER_SHARD = 10


def measure(work: Path, shards: int) -> None:
    project, calls = work / f"project-{shards}", work / "calls"
    project.mkdir()
    calls.write_text("")
    (project / "testyard.toml").write_text(CONFIG.format(shards=shards))
    total = shards * TESTS_PER_SHARD
    test = f"import pytest\n@pytest.mark.parametrize('n', range({total}))\ndef test_n(n): pass"
    (project / "test_many.py").write_text(test)
    env = os.environ | {
        "PATH": f"{work / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "SLURM_CONF": str(work / "slurm" / "slurm.conf"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "testyard", "run", "--json", "--python", sys.executable]
    began = time.monotonic()
    with (work / "report.json").open("w+") as report:
        run = subprocess.Popen(
            command, cwd=project, env=env, stdout=report, stderr=subprocess.DEVNULL
        )
        usage = os.wait4(run.pid, 0)[2]  # the jobs are Slurm's children, so this is the controller
        report.seek(0)
        counts = json.load(report)["counts"]
    seconds, polls = time.monotonic() - began, len(calls.read_text().splitlines())
    print(
        f"{shards} shards: {counts} in {seconds:.0f} s; controller {usage.ru_maxrss / 1024:.0f} MB "
        f"(target 300); {polls} calls to squeue, {polls / seconds:.2f} a second"
    )


def main() -> None:
    if not (squeue := shutil.which("squeue")):
        sys.exit("This benchmark needs Slurm: see docs/internals/contributing.md.")
    with tempfile.TemporaryDirectory(prefix="scale-", dir="/tmp") as folder:
        work = Path(folder)
        work.chmod(0o755)  # or munge refuses its socket
        counter = work / "bin" / "squeue"
        counter.parent.mkdir()
        counter.write_text(f'#!/bin/sh\necho >> {work}/calls\nexec {squeue} "$@"\n')
        counter.chmod(0o755)
        subprocess.run([CLUSTER, "up", work / "slurm"], check=True, stdout=subprocess.DEVNULL)
        try:
            for shards in (14, 224):
                measure(work, shards)
        finally:
            subprocess.run([CLUSTER, "down", work / "slurm"], check=True)


if __name__ == "__main__":
    main()
