"""The queue from which several processes pull the tests of one step.

The first process to collect fills it with groups, longest first. A process takes a whole group, but
claims its tests one by one. So when no group is left, an idle process can take over the end of
another's, if that saves more time than setting it up again costs.

The queue is a journal that only grows, and that each process replays under a lock. A claim is one
write, so `kill -9` loses none and doubles none. Each process holds a second lock for as long as
it lives, by which the others see when its group is free again.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf
from functools import partial
from pathlib import Path
from time import CLOCK_MONOTONIC, clock_gettime
from typing import Any

MAX_SLOTS = 1024  # of one job, over all its waves
_LEAST_GAIN = 0.25  # in seconds. The tests of one file may lean on each other.
_GAIN_PER_SETUP = 0.25  # A setup that is repeated costs GPU time too.
_QUICK_SETUP = 1.0
_LONGEST_WAIT = 20.0  # for a setup that is overdue
_CHANGING_OVER = ""  # in place of a fixture
_encode, _decode = json.JSONEncoder(separators=(",", ":")).encode, json.JSONDecoder().decode


@dataclass
class Group:
    """Tests that share their setup. Those of one unit must not be parted."""

    units: list[list[str]]
    seconds: list[float]  # of each unit, as far as is known
    setups: dict[str, float] = field(default_factory=dict)  # the seconds of its shared fixtures
    width: int = 1  # the wave in which it may run
    isolated: bool = False  # It needs a fresh process.


@dataclass(frozen=True)
class Taker:
    """Who pulls. A job's own supervisor has the slot 0, and takes what its waves have left."""

    shard: int
    slot: int = 0
    width: int = 1

    @property
    def number(self) -> int:
        return self.shard * MAX_SLOTS + self.slot


class _Share:
    """The units of a group that are yet to be claimed, and how their holder has fared so far."""

    def __init__(self, group: int, start: int, end: int, setups: dict[str, float]) -> None:
        self.group, self.next, self.end = group, start, end
        self.first = start
        self.setups = dict(setups)
        self.holder: int | None = None
        self.began = 0.0  # moves on by the time spent in shared fixtures
        self.worked_before = 0.0  # when it claimed its latest unit
        self.setting_up: tuple[str, float] | None = None  # a fixture, and since when

    def worked(self, now: float) -> float:
        return (self.setting_up[1] if self.setting_up else now) - self.began


def path_of(folder: str, step: str) -> Path:
    return Path(folder, hashlib.sha256(step.encode()).hexdigest()[:16])


def begin(folder: str, step: str, taker: Taker) -> int:
    """The number of the first to begin the step, now or in an earlier attempt."""
    with path_of(folder, step).with_suffix(".begun").open("a+") as mark:
        lockf(mark, LOCK_EX)
        mark.seek(0)
        if not (first := mark.read()):
            mark.write(first := str(taker.number))
    return int(first)


def is_filled(folder: str, step: str) -> bool:
    path = path_of(folder, step)
    return path.exists() and path.stat().st_size > 0


class Queue:
    """Open it once in a process: closing any file of the journal gives up the process's locks."""

    def __init__(self, folder: str, step: str, taker: Taker) -> None:
        self._file = os.open(path_of(folder, step), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o644)
        # Bound now, since tests patch these. pyfakefs does so even among a module's imports.
        self._lockf, self._fstat = partial(lockf, self._file), partial(os.fstat, self._file)
        self._write, self._pread = partial(os.write, self._file), partial(os.pread, self._file)
        self._ftruncate = partial(os.ftruncate, self._file)
        self._taker, self._me = taker, taker.number
        self._offset = 0
        self.digest = ""  # of the collection with which it was filled
        self._groups: list[Group] = []
        self._sums: list[list[float]] = []  # by group: the seconds before each unit
        self._shares: list[list[_Share]] = []  # by group
        self._untouched: dict[int, _Share] = {}  # by group
        self._held: dict[int, _Share] = {}  # by holder
        self._own: list[str] = []

    def close(self) -> None:
        os.close(self._file)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._lockf(LOCK_EX, 1, 0)
        try:
            self._replay()
            yield
        finally:
            self._lockf(LOCK_UN, 1, 0)

    def fill(self, digest: str, groups: list[Group]) -> None:
        """Call it while the queue is `locked`, and only if it has no digest."""
        self._append("fill", digest, [vars(group) for group in groups])

    def join(self) -> None:
        """From now until this process ends, the others leave its group to it."""
        with self.locked(), contextlib.suppress(BlockingIOError, PermissionError):
            self._lockf(LOCK_EX | LOCK_NB, 1, 1 + self._me)

    def own(self) -> list[str]:
        """All that this taker has claimed. For a supervisor, all that its shard has."""
        with self.locked():
            return list(self._own)

    def take(self, set_up: Container[str] = (), is_fresh: bool = False) -> list[str]:
        """Claims a unit, if one is to be had now. The process has the fixtures in `set_up`."""
        with self.locked():
            if not (found := self._choose(set_up, is_fresh, start=0)):
                return []
            share, at = found
            self._append("take", self._me, share.group, at, _now())
            return self._groups[share.group].units[at]

    def has_work(self, start: float) -> bool:
        """Whether a fresh process would find any, if it takes so many seconds to start."""
        with self.locked():
            return not self.digest or self._choose((), True, start) is not None

    def is_worth_waiting(self, set_up: Container[str]) -> bool:
        """Whether a share of another's may yet be worth taking, should its tests prove slow."""
        if any(self._suits(share, is_fresh=True) for share in self._untouched.values()):
            return False  # There is work for a fresh process.
        return any(
            _is_worth_waiting_for(share, set_up)
            for share in self._held.values()
            if self._suits(share, is_fresh=False)
        )

    def guess(self) -> str | None:
        """The test that this process is likely to take next."""
        own = self._held.get(self._me)
        for share in itertools.chain([own] if own else [], self._untouched.values()):
            if self._suits(share, is_fresh=False):
                return self._groups[share.group].units[share.next][0]
        return None

    def note_setup(self, fixture: str, has_ended: bool) -> None:
        """Tells the others what it would cost them to take some of this process's group."""
        with self.locked():
            self._append("ready" if has_ended else "setup", self._me, fixture, _now())

    def note_start(self) -> None:
        """Until a group's first test starts, the time goes to the teardown of the group before."""
        own = self._held.get(self._me)
        if own and own.setting_up and own.setting_up[0] == _CHANGING_OVER:
            self.note_setup(_CHANGING_OVER, has_ended=True)

    def _suits(self, share: _Share, is_fresh: bool) -> bool:
        group, taker = self._groups[share.group], self._taker
        is_allowed = (is_fresh or not group.isolated) and (
            not taker.slot or group.width == taker.width
        )
        return share.next < share.end and is_allowed

    def _choose(
        self, set_up: Container[str], is_fresh: bool, start: float
    ) -> tuple[_Share, int] | None:
        if (own := self._held.get(self._me)) and self._suits(own, is_fresh):
            return own, own.next
        held = {who: one for who, one in self._held.items() if self._suits(one, is_fresh)}
        abandoned = (share for holder, share in held.items() if not self._is_alive(holder))
        for share in itertools.chain(abandoned, self._untouched.values()):
            if self._suits(share, is_fresh):
                return share, share.next
        best, found = 0.0, None
        for share in held.values():
            setup = start + _setup_of(share, set_up)
            gain, at = self._best_cut(share, setup)
            if gain > max(best, _LEAST_GAIN, _GAIN_PER_SETUP * setup):
                best, found = gain, (share, at)
        return found

    def _best_cut(self, share: _Share, setup: float) -> tuple[float, int]:
        """How much sooner the share would be through if another took it from some unit on."""
        now, sums, busy = _now(), self._sums[share.group], 0.0
        if share.setting_up:
            fixture, since = share.setting_up
            if fixture not in share.setups:
                return 0, share.next  # Nobody knows yet what it costs.
            busy = max(0, share.setups[fixture] - (now - since))
        worked = share.worked(now)
        # The tests to come are taken to overrun as those so far have, on average.
        overrun = max(0, worked - sums[share.next] + sums[share.first]) / (share.next - share.first)
        # A test that is overdue is taken to need as long again.
        busy += abs(sums[share.next] - sums[share.next - 1] - (worked - share.worked_before))

        def ends(at: int) -> tuple[float, float]:
            kept = sums[at] - sums[share.next] + (at - share.next) * overrun
            return busy + kept, setup + sums[share.end] - sums[at] + (share.end - at) * overrun

        low, high = share.next, share.end - 1
        while high - low > 1:
            holder, taker = ends(middle := (low + high) // 2)
            low, high = (middle, high) if holder < taker else (low, middle)
        at = min(high, low, key=lambda at: max(ends(at)))
        return ends(share.end)[0] - max(ends(at)), at

    def _is_alive(self, holder: int) -> bool:
        try:
            self._lockf(LOCK_EX | LOCK_NB, 1, 1 + holder)
        except (BlockingIOError, PermissionError):
            return True
        self._lockf(LOCK_UN, 1, 1 + holder)
        return False

    def _append(self, *entry: Any) -> None:
        line = _encode(entry).encode() + b"\n"
        if self._write(line) != len(line):
            raise OSError("no space left for the queue of tests")
        self._offset += len(line)
        self._apply(*entry)

    def _replay(self) -> None:
        if not (size := self._fstat().st_size - self._offset):
            return
        *lines, torn = self._pread(size, self._offset).split(b"\n")
        self._offset += size - len(torn)
        if torn:  # Its writer was killed, and so has not acted on it.
            self._ftruncate(self._offset)
        for line in lines:
            self._apply(*_decode(line.decode()))

    def _apply(self, kind: str, *fields: Any) -> None:
        if kind == "take":
            self._apply_claim(*fields)
        elif kind == "fill":
            self.digest, self._groups = fields[0], [Group(**one) for one in fields[1]]
            for at, group in enumerate(self._groups):
                self._sums.append([0, *itertools.accumulate(group.seconds)])
                self._untouched[at] = _Share(at, 0, len(group.units), group.setups)
                self._shares.append([self._untouched[at]])
        elif share := self._held.get(fields[0]):
            _, fixture, now = fields
            if share.setting_up:
                before, since = share.setting_up
                share.began += now - since
                share.setups |= {} if before == _CHANGING_OVER else {before: now - since}
            share.setting_up = (fixture, now) if kind == "setup" else None

    def _apply_claim(self, holder: int, group: int, at: int, now: float) -> None:
        share = next(one for one in self._shares[group] if one.next <= at < one.end)
        if share.holder != holder:
            rest, share = share, _Share(group, at, share.end, share.setups)
            rest.end, share.holder, share.began = at, holder, now
            self._shares[group].append(share)
            self._untouched.pop(group, None)
            self._held[holder] = share
        share.setting_up = (_CHANGING_OVER, now) if at == share.first else None
        share.next, share.worked_before = at + 1, share.worked(now)
        is_of_shard = holder // MAX_SLOTS == self._taker.shard
        if holder == self._me or (is_of_shard and not self._taker.slot):
            self._own += self._groups[group].units[at]


@contextlib.contextmanager
def opened(folder: str | None, step: str, taker: Taker) -> Iterator[Queue | None]:
    if not folder:
        yield None
        return
    with contextlib.closing(Queue(folder, step, taker)) as queue:
        yield queue


def _is_worth_waiting_for(share: _Share, set_up: Container[str]) -> bool:
    if not share.setting_up:
        return _setup_of(share, set_up) < _QUICK_SETUP
    # The setup may itself be waiting, for a lock that one of our session's fixtures holds.
    fixture, since = share.setting_up
    overdue = _now() - since - share.setups.get(fixture, 0)
    return overdue < (_QUICK_SETUP if fixture in set_up else _LONGEST_WAIT)


def _setup_of(share: _Share, set_up: Container[str]) -> float:
    """The costliest fixture stands for all, since no one test need use them all."""
    return max((one for key, one in share.setups.items() if key not in set_up), default=0)


def _now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)
