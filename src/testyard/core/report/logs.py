"""Prints attempts' logs as they grow."""

import codecs
from collections.abc import Callable, Iterable
from pathlib import Path

from testyard.core.model.run import Attempt
from testyard.core.report.text import printable
from testyard.worker.events import open_plain_file
from testyard.worker.folder import AttemptFolder


class LogPrinter:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._read: dict[Path, tuple[int, codecs.IncrementalDecoder]] = {}
        self._last: Path | None = None

    def print(self, attempts: Iterable[Attempt]) -> None:
        """Whatever was added since the last call, under a heading for each file."""
        for attempt in attempts:
            folder = AttemptFolder(attempt.folder)
            for log in (*folder.logs(), folder.supervisor_log):
                self._print(log, f"{attempt.shard}, attempt {attempt.number}: {log.name}")

    def _print(self, log: Path, title: str) -> None:
        offset, decoder = self._read.get(log) or (
            0,
            codecs.getincrementaldecoder("utf-8")("replace"),
        )
        try:
            descriptor = open_plain_file(log)
        except OSError:
            return
        with open(descriptor, "rb") as file:
            file.seek(offset)
            while chunk := file.read(1 << 20):
                if self._last != log:
                    self._last = log
                    self._write(f"\n######## {title}\n")
                self._write(printable(decoder.decode(chunk)))
            self._read[log] = file.tell(), decoder
