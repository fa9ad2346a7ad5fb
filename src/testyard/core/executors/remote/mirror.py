"""Brings what a remote job writes into its attempt's folder here, where the engine reads it.

The sizes of the files here are the offsets to ask for, so this process may die at any point. The
job chooses the names and the bytes: only results are taken, as plain files, and only so many.
"""

import contextlib
import errno
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from testyard.core.executors.remote.link import Link, printable
from testyard.core.executors.remote.parcel import far_folder
from testyard.worker.events import MAX_LINE, MAX_STREAM, Event, encode
from testyard.worker.folder import AttemptFolder, write_whole
from testyard.worker.heartbeat import beat
from testyard.worker.remote import relay

MOST_FILES = 50_000
# By kind. With one byte too many, the engine sees that the events are cut short.
MOST_BYTES = {relay.EVENTS: MAX_STREAM + 1, "artifacts": 100 << 30, "": 8 << 30}
_ROOM, _LEAST_ROOM = 4 << 20, 16 << 10  # bytes in one answer, and for each attempt
_MOST_AT_ONCE = 250
_NO_MORE = 1 << 62  # as the size of a file, it has the relay pass over the rest
_LAST_SLOT = b',"slot":9999}\n'  # which no process has, so what it was doing has no bearing
_IN_TOUCH = 5  # seconds
_LATENCY = 10  # seconds, up to which an answer may just be late
_Size = Annotated[int, Meta(ge=0)]


class News(Struct, frozen=True):
    pieces: list[tuple[str, _Size, _Size]]  # each file's name, offset and length
    has_more: bool
    is_alive: bool  # its guard, just before the files were read
    said: str
    now: Annotated[float, Meta(ge=0, le=1e10)] | None = None  # by its clock
    beat: str = ""  # the job's last, as the job wrote it


def is_result(name: str) -> bool:
    top, *rest = parts = name.split("/")
    if "\0" in name or len(name) > 1000 or {"", ".", ".."}.intersection(parts):
        return False
    if rest:
        return top in relay.FOLDERS_AT_END
    return bool(relay.LIVE.fullmatch(name) or relay.AT_END.fullmatch(name))


def _kind(name: str) -> str:
    return top if (top := name.partition("/")[0]) in MOST_BYTES else ""


class Mirror:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
        self._have = {n: p.stat().st_size for n, p in found.items() if is_result(n) and p.is_file()}
        self._taken, self._lock = Counter[str](), threading.Lock()
        for name, size in self._have.items():
            self._taken[_kind(name)] += size
        self._heard, self._renewed = -float("inf"), time.monotonic()
        self.stops = False  # Tell the job to stop.
        self.is_over = False  # The job has ended, so all of its files are wanted.
        self.is_whole = False  # Since then they have all come.
        self.is_alive = True
        self.has_more = False
        self.said = ""  # by its guard, of why it ended

    @property
    def has_begun(self) -> bool:
        return relay.EVENTS in self._have

    @property
    def unrenewed(self) -> float:
        """For how long its lease has not been renewed, once it was told to stop."""
        return time.monotonic() - self._renewed if self.stops else 0

    def request(self, room: int) -> dict[str, object]:
        # A job whose answers never get through must not be kept alive: it will be taken for lost.
        renews = time.monotonic() - self._heard < _IN_TOUCH
        self._renewed = self._renewed if self.stops else time.monotonic()
        wishes = {"is_over": self.is_over, "stops": self.stops, "renews": renews}
        return {"folder": far_folder(self._folder), "have": self._have, "room": room, **wishes}

    def take(self, news: News, data: memoryview, was_over: bool) -> None:
        before = len(self._have), self._taken.total()
        skew = news.now - time.time() if news.now else 0
        if news.pieces and not self.has_begun and abs(skew) > _LATENCY:
            write_whole(AttemptFolder(self._folder).skew, f"{skew:.3f}".encode())
        for name, offset, length in news.pieces:
            with self._lock:
                if offset == self._have.get(name, 0) and len(self._have) < MOST_FILES:
                    self._have[name] = self._append(name, offset, data[:length])
            data = data[length:]
        if self.has_begun:  # Only then is its skew known.
            with contextlib.suppress(ValueError):
                beat(AttemptFolder(self._folder).heartbeat, float(news.beat))
        self.has_more = news.has_more and (len(self._have), self._taken.total()) != before
        self.is_alive, self.said = news.is_alive, printable(news.said)
        self.is_whole = was_over and not self.has_more
        self._heard = time.monotonic()

    def close(self, missing: Callable[[int], Iterable[Event]]) -> None:
        """No more events can come. It adds those that are `missing` beyond so many bytes, once."""
        with self._lock:
            size = self._have.get(relay.EVENTS, 0)
            if not (lines := [encode(one)[:-2] + _LAST_SLOT for one in missing(size)]):
                return
            with AttemptFolder(self._folder).events.open("a+b") as file:
                file.seek(start := max(0, size - MAX_LINE))
                if not (tail := file.read()).endswith(_LAST_SLOT):  # by an earlier owner
                    file.truncate(start + tail.rfind(b"\n") + 1)
                    file.write(b"".join(lines))
            self._have[relay.EVENTS] = _NO_MORE

    def _append(self, name: str, offset: int, piece: memoryview) -> int:
        """Returns the offset to go on from. Two owners of a run would write the same bytes."""
        room = MOST_BYTES[_kind(name)] - self._taken[_kind(name)]
        if not is_result(name) or room <= 0 or offset == _NO_MORE:
            return _NO_MORE
        try:
            (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
                file.seek(offset)
                written = file.write(piece[:room])
        except (OSError, ValueError) as error:
            if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                raise
            return _NO_MORE
        self._taken[_kind(name)] += written
        return offset + written


def sync(link: Link, mirrors: Sequence[Mirror]) -> None:
    """One call serves many attempts. Raises `OSError` while the disk here is full."""
    for start in range(0, len(mirrors), _MOST_AT_ONCE):
        some = mirrors[start : start + _MOST_AT_ONCE]
        share = max(_LEAST_ROOM, _ROOM // max(1, sum(one.has_more for one in some)))
        requests = [
            one.request(share if one.has_more else max(_LEAST_ROOM, _ROOM // len(some)))
            for one in some
        ]
        answers, data = link.fetch(list[News], "sync", attempts=requests)
        sizes = [sum(length for *_, length in one.pieces) for one in answers]
        if len(answers) != len(some) or sum(sizes) != len(data):
            raise link.cut("its answer makes no sense")
        rest = memoryview(data)
        for mirror, request, news, size in zip(some, requests, answers, sizes, strict=True):
            mirror.take(news, rest[:size], bool(request["is_over"]))
            rest = rest[size:]
