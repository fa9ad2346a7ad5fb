"""Holds `RESOURCE_LOCK` and `RUN_SERIAL` between the shards that run side by side.

Each lock is a byte of one file, so the kernel frees those of a process that is killed.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, lockf
from pathlib import Path

from .listing import Test

Needs = frozenset[int]
_SERIAL = 0  # All tests share this byte, but for those that run alone.
LISTING: Needs = frozenset([1])  # A discovery that is put off until then writes into the folder.
_FIRST_NAMED = 2


def needs_of(tests: Iterable[Test]) -> Needs:
    needs: set[int] = set()
    for test in tests:
        # Each CTest believes that all of a resource specification is its own.
        names = test.values("RESOURCE_LOCK") + [""] * ("RESOURCE_GROUPS" in test.properties)
        needs.update(_FIRST_NAMED + zlib.crc32(name.encode(errors="replace")) for name in names)
        if test.properties.get("RUN_SERIAL"):
            needs.add(_SERIAL)
    return frozenset(needs)


class Locks:
    def __init__(self, file: Path, on_wait: Callable[[], None]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        self._on_wait = on_wait

    @contextlib.contextmanager
    def first_free(self, choices: Collection[Needs]) -> Iterator[Needs]:
        """Waits until it has all the locks of one choice. It holds none meanwhile."""
        while (taken := next(filter(self._take, choices), None)) is None:
            self._on_wait()
            time.sleep(0.05)
        try:
            yield taken
        finally:
            lockf(self._file, LOCK_UN)

    def _take(self, needs: Needs) -> bool:
        try:
            for byte in sorted(needs if needs == LISTING else {_SERIAL, *needs}):
                lockf(self._file, (LOCK_EX if byte in needs else LOCK_SH) | LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            lockf(self._file, LOCK_UN)
            return False
        return True
