"""An attempt's logs, a page at a time. A request names a log, and never a path."""

import itertools
import os
import re
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from testyard.core.model.results import LogSpan, Result
from testyard.core.model.run import Attempt
from testyard.core.report.text import read_span
from testyard.worker.events import open_plain_file
from testyard.worker.output import STACKS_HEADING, without_own_frames

PAGE = 128 << 10
_LONGEST_LINE = 4 << 10  # a longer one may be cut between two pages
_CONTEXT = 2 << 10  # before a test's output


class Log(Struct, frozen=True):
    attempt: Attempt
    name: str
    size: int

    @property
    def path(self) -> Path:
        return self.attempt.folder / self.name

    @property
    def title(self) -> str:
        if found := re.fullmatch(r"output-(.+)\.log", self.name):
            return f"rank {found[1]}" if found[1].isdecimal() else found[1]
        return self.name.removesuffix(".log")

    @property
    def address(self) -> dict[str, object]:
        return {"shard": self.attempt.shard, "attempt": self.attempt.number, "file": self.name}

    def open(self) -> BinaryIO:
        return open(open_plain_file(self.path), "rb")

    def tail(self, lines: int) -> str:
        text = read_span(LogSpan(str(self.path), 0, self.size), _CONTEXT)
        return "\n".join(text.rstrip().split("\n")[-lines:])


class Output(Struct, frozen=True):
    """What one try of a test printed on one rank."""

    log: Log
    span: LogSpan
    try_number: int  # among those that printed to this log
    is_leading: bool

    @property
    def address(self) -> dict[str, object]:
        """Of the log's page on which it ends."""
        start, end = self.span.offset, self.span.offset + self.span.length
        offset = max(0, start - _CONTEXT, end - PAGE + _CONTEXT)
        return self.log.address | {"offset": offset, "start": start, "end": end}

    def text(self, limit: int) -> str:
        """Its end, without the stacks that the traceback shows."""
        text = read_span(self.span, limit).partition(STACKS_HEADING)[0]
        cut = "[...]\n" * (self.span.length > limit)
        return cut + without_own_frames(text).strip("\n")


class Window(Struct, frozen=True):
    offset: int  # as asked for, and `start` is that of the next line
    start: int
    end: int
    parts: tuple[str, str, str]  # before, within and after the marked bytes


def logs_of(attempt: Attempt) -> list[Log]:
    """The code under test can write here, so links are no logs."""
    try:
        entries = [] if attempt.folder.is_symlink() else list(os.scandir(attempt.folder))
        logs = [
            Log(attempt, one.name, one.stat(follow_symlinks=False).st_size)
            for one in entries
            if one.name.endswith(".log") and one.is_file(follow_symlinks=False)
        ]
    except OSError:
        return []
    return sorted(logs, key=lambda log: (log.name == "supervisor.log", len(log.name), log.name))


def outputs_of(result: Result, logs: list[Log]) -> list[Output]:
    by_path, leading = {str(log.path): log for log in logs}, result.leading_output
    tries = {path: itertools.count(1) for path in by_path}
    spans = (span for span in result.output if span.path in by_path)
    return [Output(by_path[s.path], s, next(tries[s.path]), s == leading) for s in spans]


def window(log: Log, offset: int | None, marked: tuple[int, int]) -> Window:
    """The page at `offset`, or else the last one. Neighbouring pages meet exactly."""
    at = max(0, log.size - PAGE) if offset is None else min(offset, log.size)
    with log.open() as file:
        start, end = (_line_start(file, min(one, log.size), log.size) for one in (at, at + PAGE))
        data = os.pread(file.fileno(), end - start, start)
    first, last = (max(0, one - start) for one in sorted(marked))
    before, within, after = (
        part.decode(errors="replace") for part in (data[:first], data[first:last], data[last:])
    )
    return Window(at, start, end, (before, within, after))


def _line_start(file: BinaryIO, offset: int, size: int) -> int:
    """The next one, or in a very long line the next character's."""
    if offset in (0, size):
        return offset
    data = os.pread(file.fileno(), min(_LONGEST_LINE, size - offset + 1), offset - 1)
    if (found := data.find(b"\n")) >= 0:
        return offset + found
    return offset + next((at for at, byte in enumerate(data[1:5]) if byte & 0xC0 != 0x80), 0)
