"""The child process that asks the driver's library, as a test's first CUDA call would."""

from __future__ import annotations

import ctypes
import json
from typing import Any

from .cuda import MARK


class _Refusal(Exception):
    def __init__(self, code: int, message: str) -> None:
        self.code, self.message = code, message


def main(*to_open: str) -> int:
    """Opens a context on those of the devices whose UUIDs, as bare digits, are `to_open`."""
    _say(began=True)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        _say(error=f"the driver's library does not load: {error}", code=0)
        return 1
    try:
        _say(uuids=_devices(driver, to_open))
    except _Refusal as refusal:
        _say(error=refusal.message, code=refusal.code)
        return 1
    return 0


def _say(**fields: object) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def _devices(driver: ctypes.CDLL, to_open: tuple[str, ...]) -> list[str]:
    count = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    if not hasattr(driver, "cuDeviceGetUuid_v2"):  # drivers before 470
        return [""] * count.value
    uuids = []
    for ordinal in range(count.value):
        device, uuid, context = ctypes.c_int(), ctypes.create_string_buffer(16), ctypes.c_void_p()
        _call(driver, "cuDeviceGet", ctypes.byref(device), ordinal)
        _call(driver, "cuDeviceGetUuid_v2", uuid, device)
        uuids.append(uuid.raw.hex())
        # A card that is prohibited, or held in exclusive mode, is counted and refuses only this.
        if uuids[-1] in to_open and hasattr(driver, "cuDevicePrimaryCtxRelease_v2"):
            _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            _call(driver, "cuDevicePrimaryCtxRelease_v2", device)
    return uuids


def _call(driver: ctypes.CDLL, function: str, *args: Any) -> None:
    if code := getattr(driver, function)(*args):
        text = ctypes.c_char_p()
        if hasattr(driver, "cuGetErrorString"):
            driver.cuGetErrorString(code, ctypes.byref(text))
        words = f" ({text.value.decode(errors='replace')})" if text.value else ""
        raise _Refusal(code, f"{function} failed with error {code}{words}")
