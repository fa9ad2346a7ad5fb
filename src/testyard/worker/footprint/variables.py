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
    seen: set[object] = {"PYTEST_CURRENT_TEST"}
    copying: list[tuple[int, int]] = []  # where the latest copy was made, which asks for each name
    encoding = sys.getfilesystemencoding()

    def caller() -> tuple[str, tuple[int, int]]:
        """The module, and the very line, that has turned to `os.environ`."""
        frame = outside()
        while frame:
            module = callers.about(frame.f_code.co_filename)[0]
            if module not in ("os", "_collections_abc"):
                return module, (id(frame.f_code), frame.f_lineno)
            frame = frame.f_back
        return "", (0, 0)

    def is_asked() -> bool:
        return callers.who(VARIABLE) == USER and not (copying and caller()[1] == copying[0])

    def note(key: Any) -> None:
        raw = key.encode(encoding, "surrogateescape") if isinstance(key, str) else key
        # Another value is the process's own. An equal one may have been saved and put back.
        if current.get(raw) == inherited.get(raw) and is_asked():
            seen.add(key)
            if name := as_text(key):
                journal.add(VARIABLE, name)

    def note_all() -> None:
        module, place = caller()
        copying[:] = [place]
        if module == "urllib.request":  # It looks for these alone.
            for name in (f"{one}_proxy" for one in ("http", "https", "all", "no")):
                journal.add(VARIABLE, name)
                journal.add(VARIABLE, name.upper())
        # torch imports tqdm, which looks for `TQDM_*` alone. Those always count.
        elif module not in ("subprocess", "tqdm.utils") and callers.who(VARIABLE) == USER:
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
    for function in (tell, tell_all, __getitem__, __iter__):  # It must not pass over these.
        function.__code__ = function.__code__.replace(co_filename="<testyard>")
    kind.__getitem__, kind.__iter__ = __getitem__, __iter__
