"""`make gpu-test` itself, as far as the stand-ins can take it."""

import shutil
import subprocess
import sys
import venv

import pytest
from harness import REPOSITORY
from services.machine import DGX_STATION, HERE


def gpu_test(python):
    command = [sys.executable, REPOSITORY / "tests/real_gpu", python]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def python(tmp_path, monkeypatch):
    """One that has torch and nothing else, not even pytest."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    shutil.copy(HERE / "torch_on_stand_ins.py", packages / "torch.py")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "env/bin/python"


def test_all_holds_on_the_stand_ins(machine, python):
    machine.has(*DGX_STATION)
    done = gpu_test(python)
    assert (done.returncode, done.stdout.count("held  ")) == (0, 10), done.stdout + done.stderr


def test_without_a_gpu_or_torch_it_says_so_and_fails(machine, python):
    machine.has()
    done = gpu_test(python)
    assert (done.returncode, "this machine has no NVIDIA GPU" in done.stderr) == (1, True)
    machine.has({})
    next(python.parents[1].rglob("torch.py")).unlink()
    done = gpu_test(python)
    assert (done.returncode, "No module named 'torch'" in done.stderr) == (1, True)
