"""Reading the files that users write."""

import io
import os
import re
import unicodedata
from pathlib import Path

from testyard.core.model.errors import Source, UsageError

MAX_BYTES = 64 << 20
MAX_LINES = 2_000_000


def shown(path: Path, root: Path) -> str:
    """A path as messages give it."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def stays_inside(path: Path, root: Path) -> bool:
    """Wherever its links lead. git's own files are outside."""
    real, top = Path(os.path.realpath(path)), Path(os.path.realpath(root))
    return real.is_relative_to(top) and ".git" not in real.relative_to(top).parts


def confine(path: Path, name: str, root: Path) -> None:
    """Errors quote the lines of a file, and would put those of the server's in a comment."""
    if not stays_inside(path, root):
        fix = "The server follows no path or link out of the tested files."
        raise UsageError(f"{name!r} leads outside the repository", fix)


def read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            is_small = 0 < os.fstat(file.fileno()).st_size <= MAX_BYTES  # a pipe tells no size
            data = file.read() if is_small else file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"the file is larger than {MAX_BYTES >> 20} MiB", source=Source(name))
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fix = "Save it with the UTF-8 encoding."
        raise UsageError("the file is not UTF-8 text", fix, Source(name, line)) from None
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}", source=Source(name)) from None
    if text.count("\n") > MAX_LINES:
        raise UsageError(f"the file has more than {MAX_LINES:,} lines", "Split it.", Source(name))
    return text


def decode(data: bytes) -> str:
    """For a file that cannot be corrected, such as one of a commit: bad bytes are replaced."""
    return without_bom(data.decode(errors="replace"))


def without_bom(text: str) -> str:
    """Some editors begin a file with a byte order mark, which is no part of its text."""
    return text.removeprefix("\ufeff")


def odd_character(line: str) -> str:
    """A fix for what comes along with pasted text, and looks like what it is not."""
    found = re.search("[\xa0\u2000-\u200f\u2018-\u201f\u202f\u2060\u3000\ufeff]", line)
    if not found:
        return ""
    return f"It holds a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}). Retype it."


def expand(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The files that match, each once: in the patterns' order, then by name."""
    found = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return list(dict.fromkeys(path for path in found if path.is_file()))
