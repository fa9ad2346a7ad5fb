"""A run's logs, a page at a time, and its artifacts. A request names a log, and never a path."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote

from msgspec import Struct
from starlette.responses import Response, StreamingResponse

from testyard.core.engine.events import ShardEvents
from testyard.core.model.results import LogSpan, Result
from testyard.core.model.run import Attempt, Purpose
from testyard.core.report.text import read_span
from testyard.core.store.artifacts import Artifacts
from testyard.dashboard.page import Page, PageRequest, missing
from testyard.dashboard.run_view import RunView, view_of
from testyard.worker.events import Artifact, open_plain_file
from testyard.worker.output import STACKS_HEADING, without_own_frames

PAGE = 128 << 10
_LONGEST_LINE = 4 << 10  # a longer one may be cut between two pages
_CONTEXT = 2 << 10  # before a test's output
_CHUNK = 1 << 20
_ARTIFACTS_A_PAGE = 200


class LogFile(Struct, frozen=True):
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


class PrintedOutput(Struct, frozen=True):
    """What one try of a test printed on one rank."""

    log: LogFile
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


def logs_of(attempt: Attempt) -> list[LogFile]:
    """The code under test can write here, so links are no logs."""
    try:
        entries = [] if attempt.folder.is_symlink() else list(os.scandir(attempt.folder))
        logs = [
            LogFile(attempt, one.name, one.stat(follow_symlinks=False).st_size)
            for one in entries
            if one.name.endswith(".log") and one.is_file(follow_symlinks=False)
        ]
    except OSError:
        return []
    return sorted(logs, key=lambda log: (log.name == "supervisor.log", len(log.name), log.name))


def logs_of_shard(view: RunView, shard: str | None) -> list[LogFile]:
    return [log for one in view.attempts if one.shard == shard for log in logs_of(one)]


def outputs_of(result: Result, logs: list[LogFile]) -> list[PrintedOutput]:
    by_path, leading = {str(log.path): log for log in logs}, result.leading_output
    tries = {path: itertools.count(1) for path in by_path}
    spans = (span for span in result.output if span.path in by_path)
    return [PrintedOutput(by_path[s.path], s, next(tries[s.path]), s == leading) for s in spans]


def files(request: PageRequest) -> Page:
    view, store = view_of(request), Artifacts(request.database.home)
    shards = [s.name for one in view.planned.values() if one.config.artifacts for s in one.shards]
    made = [(shard, one) for shard in shards for one in _artifacts(view, shard).values()]
    shown = request.page_of(made, _ARTIFACTS_A_PAGE)
    attempts = sorted(view.attempts, key=lambda one: (one.stage, len(one.shard), one.shard))
    stages = () if view.row.provenance.purpose is Purpose.IMPORTED else view.plan.stages
    planned = [shard.name for stage in stages for shard in stage.shards]
    launched = {one.shard for one in attempts}
    return Page(
        "run_files.html",
        run=view,
        attempts=[(one, logs_of(one)) for one in attempts],
        unlaunched=[one for one in planned if one not in launched],
        artifacts=[(shard, one, store.size(one.digest)) for shard, one in shown],
        withheld=_near_secrets(view),
        total=len(made),
        size=_ARTIFACTS_A_PAGE,
        makes_artifacts=bool(shards),
    )


def _near_secrets(view: RunView) -> set[str]:
    """The shards whose artifacts may hold a secret. No search could tell, as many are packed."""
    return {
        shard.name
        for one in view.plan.stages
        if any(stage.config.secrets for stage in (one, *view.plan.needed_by(one)))
        for shard in one.shards
    }


def _artifacts(view: RunView, shard: str) -> dict[str, Artifact]:
    """Those of its last attempt."""
    events = ShardEvents("")
    for attempt in [one for one in view.attempts if one.shard == shard][-1:]:
        events.open(attempt.folder, attempt.events_end)
        events.read()
    return events.artifacts


def artifact(request: PageRequest) -> Response:
    params, view = request.params, view_of(request)
    found = _artifacts(view, params.shard or "").get(params.file or "")
    store = Artifacts(request.database.home)
    if not found or store.size(found.digest) is None:
        raise missing(f"such artifact in run {view.id}")
    if params.shard in _near_secrets(view):
        raise missing("way to download the artifacts of a stage with secrets")
    return _attachment(store.path(found.digest).open("rb"), PurePosixPath(found.path).name)


def log(request: PageRequest) -> Page:
    params, view = request.params, view_of(request)
    found, siblings = _named_log(request, view)
    try:
        window = _window(found, params.offset, (params.start, params.end))
    except OSError:
        raise missing("way to read this log") from None
    return Page("log.html", run=view, log=found, siblings=siblings, window=window, step=PAGE)


def raw_log(request: PageRequest) -> Response:
    found, _ = _named_log(request, view_of(request))
    try:
        return _attachment(found.open(), f"{found.attempt.folder.name}-{found.name}")
    except OSError:
        raise missing("way to read this log") from None


def _named_log(request: PageRequest, view: RunView) -> tuple[LogFile, list[LogFile]]:
    """And all of its shard's."""
    params = request.params
    own = logs_of_shard(view, params.shard)
    for log in own:
        if (log.attempt.number, log.name) == (params.attempt, params.file):
            return log, own
    raise missing(f"such log in run {view.id}. If there was one, `testyard prune` has removed it")


class _Window(Struct, frozen=True):
    offset: int  # as asked for, and `start` is that of the next line
    start: int
    end: int
    parts: tuple[str, str, str]  # before, within and after the marked bytes


def _window(log: LogFile, offset: int | None, marked: tuple[int, int]) -> _Window:
    """The page at `offset`, or else the last one. Neighbouring pages meet exactly."""
    at = max(0, log.size - PAGE) if offset is None else min(offset, log.size)
    with log.open() as file:
        start, end = (_line_start(file, min(one, log.size), log.size) for one in (at, at + PAGE))
        data = os.pread(file.fileno(), end - start, start)
    first, last = (max(0, one - start) for one in sorted(marked))
    before, within, after = (
        part.decode(errors="replace") for part in (data[:first], data[first:last], data[last:])
    )
    return _Window(at, start, end, (before, within, after))


def _line_start(file: BinaryIO, offset: int, size: int) -> int:
    """The next one, or in a very long line the next character's."""
    if offset in (0, size):
        return offset
    data = os.pread(file.fileno(), min(_LONGEST_LINE, size - offset + 1), offset - 1)
    if (found := data.find(b"\n")) >= 0:
        return offset + found
    return offset + next((at for at, byte in enumerate(data[1:5]) if byte & 0xC0 != 0x80), 0)


def _attachment(file: BinaryIO, name: str) -> Response:
    """Never shown, whatever it holds. A log that grows is sent as far as it reaches now."""
    size = os.fstat(file.fileno()).st_size

    def chunks() -> Iterator[bytes]:
        with file:
            for at in range(0, size, _CHUNK):
                yield file.read(min(_CHUNK, size - at))

    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, '', errors='replace')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Content-Length": str(size),
    }
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")
