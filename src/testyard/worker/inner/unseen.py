"""Finds in a script's output what the pytests said that could not load our plugin.

Those that did load it have told where their own output lies, which may quote a nested pytest.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .sessions import Session

_OUTPUT_READ = 8 << 20  # more than the log keeps of one script
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# pytest's last line, with or without `-q`. A launcher may put a rank's label before it.
_SUMMARY = re.compile(
    r"(?:^|= )((?:\d+ [a-z ]+, )*\d+ [a-z ]+|no tests ran) in \d+\.\d\ds( \(.*\))?( =+)?\s*$"
)
# How faulthandler and pytest-timeout begin the stacks of a process that they see end.
_DEATH = re.compile(r"Fatal Python error: [A-Za-z -]+|\+ Timeout \+")
_PYTEST = re.compile(r"(^|[ /])pytest( |$)")


@dataclass
class Unseen:
    summaries: list[str]
    has_died: bool
    was_left: bool  # running when the script ended

    @property
    def fault(self) -> str:
        if failed := next(
            (one for one in self.summaries if re.search(r"\d (failed|error)", one)), ""
        ):
            return f"its pytest said: {failed}"
        if self.was_left:
            return "it ended without waiting for its pytest"
        return "its pytest died" if self.has_died else ""

    @property
    def has_passes(self) -> bool:
        return any(re.search(r"\d (x?passed|tests? collected)", one) for one in self.summaries)


def unseen_in(log: Path, start: int, sessions: Sequence[Session], left: Sequence[str]) -> Unseen:
    """The script's output begins at `start`. `left` has the commands that outlived the script."""
    output = b""
    with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(start)
        output = file.read(_OUTPUT_READ)
    summaries, deaths, is_dying = [], [], False
    for raw in output.splitlines(keepends=True):
        line = _COLOUR.sub("", raw.decode(errors="replace"))
        if found := _SUMMARY.search(line[-500:]):
            summaries.append((start, found[1]))
        elif is_dying and "/_pytest/" in line:
            deaths.append(start)
            is_dying = False
        is_dying = is_dying or bool(_DEATH.search(line))
        start += len(raw)
    spans = [(one.place.logged, _end_of(one, summaries, start)) for one in sessions]
    own = {one.summary.counts for one in sessions if one.summary}  # A script may print a log again.

    def is_unseen(at: int) -> bool:
        return not any(first <= at <= last for first, last in spans)

    others = [counts for at, counts in summaries if counts not in own and is_unseen(at)]
    # A child that a test has forked has the command line of its pytest.
    was_left = not (sessions or summaries) and any(map(_PYTEST.search, left))
    return Unseen(others, any(map(is_unseen, deaths)), was_left)


def _end_of(session: Session, summaries: list[tuple[int, str]], end: int) -> int:
    if not (own := session.summary):
        return end if session.status is None else -1
    places = (at for at, counts in summaries if counts == own.counts and at >= own.logged)
    return next(places, own.logged - 1)
