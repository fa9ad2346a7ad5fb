"""Sees writes that leave a file's content and time as they were, as with `cp -p` there and back.

Afterwards such a file looks as it does after a `chmod` or an `ln`, so the kernel must tell.
"""

import contextlib
import os
from pathlib import Path

from inotify_simple import INotify, flags

from testyard.core.workspace.git import git_list

PROGRAMS = (".py", ".sh", ".bash")
_OVERFLOW = -1  # in place of a watch's number
_MOVED = flags.MOVE_SELF | flags.DELETE_SELF | flags.DONT_FOLLOW | flags.ONESHOT


class WriteWatch:
    """Of the tracked programs, and the folders that hold them."""

    def __init__(self, top: Path) -> None:
        self._inotify: INotify | None = None
        self._watches: dict[str, tuple[int, int]] = {}  # its number, and the path's change time
        listed = git_list(top, "ls-files", "--recurse-submodules")
        names = [one for one in listed if one.endswith(PROGRAMS) if os.path.lexists(f"{top}/{one}")]
        self._files = {f"{top}/{name}" for name in names}
        inner = map(Path, set(map(os.path.dirname, names)) - {""})
        folders = {f"{top}/{one}" for folder in inner for one in (folder, *folder.parents[:-1])}
        with contextlib.suppress(OSError):  # past the user's limit, each touch counts as a write
            self._inotify = INotify()
            for path in (*folders, *self._files):
                mask = _MOVED if path in folders else _MOVED | flags.MODIFY
                self._watches[path] = self._inotify.add_watch(path, mask), touched_at(path)

    def end(self, since_ns: float) -> dict[str, int]:
        """What was written, or touched while nothing watched it, with its change time."""
        heard = {_OVERFLOW}
        if self._inotify and not self._inotify.closed:
            with self._inotify:
                heard = {event.wd for event in self._inotify.read(timeout=0)}
        seen = {path for path, (number, _) in self._watches.items() if number in heard}
        unwatched = (
            path
            for path in self._files
            if _OVERFLOW in heard or path not in self._watches or self._watches[path][1] > since_ns
        )
        return {path: at for path in (*seen, *unwatched) if (at := touched_at(path)) > since_ns}


def touched_at(path: str) -> int:
    """No program can set the change time back. A deleted file's is that of its folder."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.lstat(path).st_ctime_ns
