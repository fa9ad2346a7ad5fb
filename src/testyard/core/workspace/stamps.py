"""Sizes and times, which stand for the content of files beyond the tree."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

MAX_FILES = 100_000
_CACHES = re.compile(r"__pycache__|\.(git|hypothesis|testyard|\w+_cache)")


class TooMany(Exception):
    pass


def stamp_of(path: str) -> str:
    """Empty if there is no such file. Any other stamp ends in the time of the last write."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def stamp_of_all(top: Path, leave_out: Iterable[Path | None] = ()) -> str:
    """Of a file, or of a folder's files. Follows links, but enters no cache or environment."""
    digest, count, latest = hashlib.sha256(os.fsencode(top)), 0, 0
    seen = {str(path) for path in (top, *leave_out)}
    if not top.is_dir():
        digest.update(stamp_of(str(top)).encode())
    for folder, folders, files in os.walk(top, followlinks=True):
        if (count := count + len(files) + len(folders)) > MAX_FILES:
            raise TooMany
        for path in sorted(os.path.join(folder, name) for name in files):
            stamp = stamp_of(path)
            digest.update(os.fsencode(f"{path}\0{stamp}\0"))
            latest = max(latest, int(stamp.rpartition(" ")[2] or 0))
        real = {os.path.realpath(os.path.join(folder, name)): name for name in sorted(folders)}
        folders[:] = [real[path] for path in real if path not in seen and _matters(path)]
        seen.update(real)
    return f"{digest.hexdigest()} {latest}"


def _matters(folder: str) -> bool:
    is_cache = _CACHES.fullmatch(os.path.basename(folder))
    return not is_cache and not os.path.exists(os.path.join(folder, "pyvenv.cfg"))
