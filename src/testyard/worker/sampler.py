"""Samples how much GPU memory each test uses, on the supervisor's node."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from . import gpus
from .events import GpuMemory, Writer

_INTERVAL = 0.2
_DUTY = 10  # pauses are this many times as long as a call, which is slow on a big node


class Sampler:
    def __init__(self, events: Writer) -> None:
        self._events = events
        self._gpus: list[gpus.Gpu] = []

    def calibrate(self) -> None:
        """Find the job's GPUs while they are idle. Until then nothing is sampled."""
        with contextlib.suppress(gpus.ProbeError):
            found = gpus.visible(gpus.probe(), os.environ).values()
            self._gpus = [gpu for gpu in found if gpu.used_mib is not None and gpu.memory_mib]

    @contextlib.contextmanager
    def sampling(self, current_test: Callable[[], str]) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._sample, args=(current_test, stop), daemon=True)
        if self._gpus:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            if self._gpus:
                thread.join()

    def _sample(self, current_test: Callable[[], str], stop: threading.Event) -> None:
        peak = GpuMemory("", 0, 0)
        pause = _INTERVAL
        while not stop.wait(pause):
            test, began = current_test(), time.monotonic()
            try:
                used = gpus.memory_used() if test else {}
            except (gpus.ProbeError, OSError):
                used = {}
            pause = max(_INTERVAL, _DUTY * (time.monotonic() - began))
            for gpu in self._gpus if used and test == current_test() else ():
                # What was in use before the job began, such as a desktop, is not the test's.
                mib = used.get(gpu.uuid, 0) - (gpu.used_mib or 0)
                if mib > (peak.mib if peak.test == test else 0):
                    peak = GpuMemory(test, mib, gpu.memory_mib or 0)
                    self._events.write(peak)
