"""As much of torch as `make gpu-test` uses, on the stand-in GPU. A test copies it as `torch.py`.

Like the real one, it takes a context for each process, keeps what tensors have freed, and is
refused what the processes together cannot have.
"""

import ctypes
import fcntl
import json
import os
import time
import uuid
import weakref
from pathlib import Path
from types import SimpleNamespace

uint8 = "uint8"
version = SimpleNamespace(cuda="13.0", hip=None)
_STATE = Path(os.environ["GPU_STATE"])
_CONTEXT_MIB = 520
_DRIVER_MIB = 479  # which the driver keeps for itself


class OutOfMemoryError(RuntimeError):
    pass


def _held_by_others(card):
    files = (one for one in _STATE.glob("[0-9]*") if one.name != str(os.getpid()))
    held = (one.read_text().split() for one in files if Path("/proc", one.name).exists())
    ours = sum(int(one[1]) for one in held if one[:1] == [card["index"]])
    return ours + card.get("other program", 0) + _DRIVER_MIB


class _Allocator:
    def __init__(self):
        self.live = {"current": 0, "peak": 0, "allocated": 0}
        self.reserved = dict(self.live)
        self.refusals = 0
        self.has_context = False

    def allocate(self, size):
        wanted = self.live["current"] + size
        if wanted > self.reserved["current"] or not self.has_context:
            self.reserve(wanted)
        self._raise(self.live, wanted)

    def free(self, size):
        self.live["current"] -= size

    def reserve(self, size):
        card, mib = cuda.card(), (size >> 20) + _CONTEXT_MIB
        with open(_STATE / "state.json") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if mib + _held_by_others(card) > int(card["memory.total"]):
                self.refusals += 1
                raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size >> 20} MiB.")
            (_STATE / str(os.getpid())).write_text(f"{card['index']} {mib}")
        self.has_context = True
        self._raise(self.reserved, size)

    def _raise(self, counter, size):
        counter["allocated"] += max(0, size - counter["current"])
        counter.update(current=size, peak=max(size, counter["peak"]))


_allocator = _Allocator()


class _Cuda:
    is_spinning = False

    def is_initialized(self):
        return _allocator.has_context or bool(_allocator.refusals)

    def memory_stats_as_nested_dict(self, device):
        own = _Allocator() if device else _allocator
        sizes = {"allocated_bytes": {"all": own.live}, "reserved_bytes": {"all": own.reserved}}
        return sizes | {"num_ooms": own.refusals}

    def max_memory_allocated(self):
        return _allocator.live["peak"]

    def reset_peak_memory_stats(self, device=0):
        for counter in () if device else (_allocator.live, _allocator.reserved):
            counter["peak"] = counter["current"]

    def empty_cache(self):
        _allocator.reserve(_allocator.live["current"])

    def mem_get_info(self):
        card = self.card()
        used = _held_by_others(card) + _CONTEXT_MIB + (_allocator.reserved["current"] >> 20)
        total = int(card["memory.total"])
        return (total - used) << 20, (total - _DRIVER_MIB) << 20

    def _driver(self):
        driver = ctypes.CDLL("libcuda.so.1")
        if error := driver.cuInit(0) or driver.cuCtxSynchronize():
            driver.cuGetErrorString(error, ctypes.byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown error').decode()}")
        return driver

    def card(self):
        self._driver().cuDeviceGetUuid_v2(name := ctypes.create_string_buffer(16), 0)
        cards = json.loads((_STATE / "state.json").read_text())["gpus"]
        return next(one for one in cards if str(uuid.UUID(bytes=name.raw)) in str(one))

    def device_count(self):
        self._driver().cuDeviceGetCount(ctypes.byref(count := ctypes.c_int()))
        return count.value

    def get_device_properties(self, _):
        card = self.card()
        major, minor = card["compute_cap"].split(".")
        memory = (int(card["memory.total"]) - _DRIVER_MIB) << 20
        return SimpleNamespace(name=card["name"], major=major, minor=minor, total_memory=memory)

    def _sleep(self, _):
        self.is_spinning = True

    def synchronize(self):
        self._driver()
        while self.is_spinning:
            time.sleep(1)


cuda = _Cuda()


class _Tensor:
    def __init__(self, size):
        cuda._driver()
        _allocator.allocate(size)
        weakref.finalize(self, _allocator.free, size)
        self._size = size

    def sum(self):
        return SimpleNamespace(item=lambda size=self._size: size)


def ones(size, device, dtype=None):
    return _Tensor(size)
