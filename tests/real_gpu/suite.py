"""The tests that `make gpu-test` gives to testyard. They misuse a real GPU on purpose."""

import ctypes
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch

GIB = 1 << 30
# torch checks its own indices, and few machines have nvcc. The driver compiles this itself.
WILD_STORE = b"""
.version 6.0
.target sm_60
.address_size 64
.visible .entry wild_store()
{
    .reg .u64 address;
    mov.u64 address, 8;
    st.global.u64 [address], address;
    ret;
}
"""
SERVER = f"""
import time, torch
held = torch.ones({GIB}, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
print("ready", flush=True)
time.sleep(300)
"""


def compute():
    assert torch.ones(8, device="cuda").sum().item() == 8


def driver(function, *args):
    error = getattr(ctypes.CDLL("libcuda.so.1"), function)(*args)
    assert error == 0, f"{function} failed with error {error}"


# While importing, so that starting CUDA counts against no test's time limit.
BEGAN = time.time()
compute()
_BORN = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
STARTED = time.clock_gettime(time.CLOCK_BOOTTIME) - _BORN / os.sysconf("SC_CLK_TCK")  # in seconds


@pytest.fixture(autouse=True)
def facts(request):
    """What a test saw, for the checks to read."""
    seen = {"pid": os.getpid()}
    yield seen
    Path(os.environ["GPU_TEST_FACTS"], request.node.name).write_text(json.dumps(seen))


@pytest.mark.parametrize("shard", range(2))
def test_device(facts, shard):
    device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver("cuDeviceGet", ctypes.byref(device), 0)
    driver("cuDeviceGetUuid_v2", name, device)
    card = torch.cuda.get_device_properties(0)
    facts.update(
        uuid=str(uuid.UUID(bytes=name.raw)),
        name=card.name,
        capability=f"{card.major}.{card.minor}",
        mib=card.total_memory >> 20,
        count=torch.cuda.device_count(),
        variable=os.environ["CUDA_VISIBLE_DEVICES"],
    )
    time.sleep(1)  # so that two shards on one GPU would overlap
    facts.update(began=BEGAN, ended=time.time())


def test_peak():
    held = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    events, deadline = Path(os.environ["TESTYARD_ATTEMPT"], "events.jsonl"), time.time() + 20
    while time.time() < deadline:
        samples = [json.loads(one) for one in events.read_text().split("\n")[:-1] if '"mib"' in one]
        if any("test_peak" in str(one) and one["mib"] >= 1024 for one in samples):
            break
        time.sleep(0.1)
    del held


def test_illegal_access():
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    driver("cuModuleLoadData", ctypes.byref(module), WILD_STORE)
    driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"wild_store")
    driver("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    torch.cuda.synchronize()


def test_out_of_memory():
    torch.ones(1 << 46, dtype=torch.uint8, device="cuda")


def test_leak(facts):
    server = subprocess.Popen(
        [sys.executable, "-c", SERVER], stdout=subprocess.PIPE, start_new_session=True
    )
    facts["server"] = server.pid
    assert b"ready\n" in iter(server.stdout.readline, b"")


def test_hung_kernel():
    torch.cuda._sleep(10**12)  # clock cycles, which take minutes
    torch.cuda.synchronize()


@pytest.mark.parametrize("number", range(8))
def test_small(facts, number):
    facts["began"] = time.time()
    held = torch.ones(GIB // 8, dtype=torch.uint8, device="cuda")
    time.sleep(max(0.5, STARTED / 2))  # so that a second process pays for its start
    facts["ended"] = time.time()
    del held


def test_quick():
    compute()


def most_of_the_gpu():
    size = torch.cuda.get_device_properties(0).total_memory * 6 // 10
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def test_large():
    most_of_the_gpu()


@pytest.mark.parametrize("number", range(2))
def test_greedy(number):
    """Each holds its memory until the other has asked too, so that one is refused."""
    asked = [Path(f"{os.environ['GPU_TEST_FACTS']}-asked-{one}") for one in range(2)]
    try:
        held = most_of_the_gpu()
    finally:
        asked[number].touch()
    while not asked[1 - number].exists():
        time.sleep(0.05)
    del held


def test_next(facts):
    leak = Path(os.environ["GPU_TEST_FACTS"], "test_leak")
    if leak.exists():
        facts["server_lives"] = Path("/proc", str(json.loads(leak.read_text())["server"])).exists()
    compute()
