"""Notes the names of the variables that a process reads."""

from __future__ import annotations

import os
import sys

from .callers import USER, Callers, outside
from .journal import ALL_VARIABLES, VARIABLE, Journal
from .paths import as_text
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_variables(journal: Journal, callers: Callers, standins: StandIns) -> None:
    environ: Any = os.environ
    kind, safely, current = type(environ), standins.safely, environ._data
    get, iterate, inherited = kind.__getitem__, kind.__iter__, dict(current)
    seen: set[object] = set()
    encoding = sys.getfilesystemencoding()

    def note(key: Any) -> None:
        raw = key.encode(encoding, "surrogateescape") if isinstance(key, str) else key
        # Another value is the process's own. An equal one may have been saved and put back.
        if current.get(raw) == inherited.get(raw) and callers.who() == USER:
            seen.add(key)
            if name := as_text(key):
                journal.add(VARIABLE, name)

    def note_all() -> None:
        frame = outside()
        while frame and callers.about(frame.f_code.co_filename)[0] in ("os", "_collections_abc"):
            frame = frame.f_back
        module = callers.about(frame.f_code.co_filename)[0] if frame else ""
        if module == "urllib.request":  # It looks for these alone.
            for name in (f"{one}_proxy" for one in ("http", "https", "all", "no")):
                journal.add(VARIABLE, name)
                journal.add(VARIABLE, name.upper())
        elif module != "subprocess" and callers.who() == USER:
            journal.add(ALL_VARIABLES)

    def tell(key: Any) -> None:
        if isinstance(key, (str, bytes)) and key not in seen:
            safely(note, key)

    def tell_all() -> None:
        safely(note_all)

    def __getitem__(self: Any, key: Any) -> Any:
        tell(key)
        return get(self, key)

    def __iter__(self: Any) -> Any:
        tell_all()
        return iterate(self)

    # torch.compile calls such a function while it traces, and does not look inside.
    vars(tell)["_dynamo_marked_constant"] = vars(tell_all)["_dynamo_marked_constant"] = True
    kind.__getitem__, kind.__iter__ = __getitem__, __iter__
