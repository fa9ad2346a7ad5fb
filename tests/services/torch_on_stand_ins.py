"""As much of torch as `make gpu-test` uses, on the stand-in GPU. A test copies it as `torch.py`."""

import ctypes
import json
import os
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

uint8 = "uint8"
version = SimpleNamespace(cuda="13.0", hip=None)
_STATE = Path(os.environ["GPU_STATE"])
_CONTEXT_MIB = 520


class _Cuda:
    is_spinning = False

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
        memory = (int(card["memory.total"]) - 479) << 20  # the driver keeps some for itself
        return SimpleNamespace(name=card["name"], major=major, minor=minor, total_memory=memory)

    def _sleep(self, _):
        self.is_spinning = True

    def synchronize(self):
        self._driver()
        while self.is_spinning:
            time.sleep(1)


cuda = _Cuda()


def ones(size, device, dtype=None):
    card, mib = cuda.card(), size >> 20
    if mib > int(card["memory.total"]):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {mib >> 10}.00 GiB.")
    (_STATE / str(os.getpid())).write_text(f"{card['index']} {mib + _CONTEXT_MIB}")
    return SimpleNamespace(sum=lambda: SimpleNamespace(item=lambda: size))
