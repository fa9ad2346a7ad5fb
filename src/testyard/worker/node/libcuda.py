"""Asks the driver's library for its devices, as a test's first CUDA call would.

`cuda` starts it as a child process, and reads the answer from its output.
"""

from __future__ import annotations

import ctypes
import json
from typing import Any

from .cuda import MARK

_CAPABILITY = (75, 76)  # the attributes that hold its major and its minor number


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
        _say(devices=_devices(driver, to_open))
    except _Refusal as refusal:
        _say(error=refusal.message, code=refusal.code)
        return 1
    return 0


def _say(**fields: object) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def _devices(driver: ctypes.CDLL, to_open: tuple[str, ...]) -> list[dict[str, object]]:
    count = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    return [_device(driver, ordinal, to_open) for ordinal in range(count.value)]


def _device(driver: ctypes.CDLL, ordinal: int, to_open: tuple[str, ...]) -> dict[str, object]:
    device, uuid, context = ctypes.c_int(), ctypes.create_string_buffer(16), ctypes.c_void_p()
    _call(driver, "cuDeviceGet", ctypes.byref(device), ordinal)
    numbers = ctypes.c_int(), ctypes.c_int()
    for number, attribute in zip(numbers, _CAPABILITY):
        _call(driver, "cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
    found: dict[str, object] = {"capability": ".".join(str(one.value) for one in numbers)}
    if not hasattr(driver, "cuDeviceGetUuid_v2"):  # drivers before 470
        return found
    _call(driver, "cuDeviceGetUuid_v2", uuid, device)
    found["uuid"] = uuid.raw.hex()
    # A card that is prohibited, or held in exclusive mode, is counted and refuses only this.
    if found["uuid"] in to_open:
        try:
            _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            _call(driver, "cuDevicePrimaryCtxRelease_v2", device)
        except _Refusal as refusal:
            found.update(error=refusal.message, code=refusal.code)
    return found


def _call(driver: ctypes.CDLL, function: str, *args: Any) -> None:
    if code := getattr(driver, function)(*args):
        text = ctypes.c_char_p()
        if hasattr(driver, "cuGetErrorString"):
            driver.cuGetErrorString(code, ctypes.byref(text))
        words = f" ({text.value.decode(errors='replace')})" if text.value else ""
        raise _Refusal(code, f"{function} failed with error {code}{words}")
