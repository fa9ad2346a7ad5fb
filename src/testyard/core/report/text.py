"""Makes the tests' text safe to show."""

import os
import re
from pathlib import Path

from testyard.core.model.results import LogSpan

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without colours, and with control characters spelt out, which XML forbids too."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, width: int = 0) -> str:
    text = printable(text).replace("\n", "\\n")
    return f"{text[: width - 3]}..." if 0 < width < len(text) else text


def read_span(span: LogSpan, limit: int = 8 << 20) -> str:
    """At most the last `limit` bytes. A log that is gone reads as empty."""
    from testyard.worker.events import open_plain_file  # every command imports this module

    length = max(0, min(span.length, limit))
    try:
        with open(open_plain_file(Path(span.path)), "rb") as file:
            data = os.pread(file.fileno(), length, max(0, span.offset + span.length - length))
    except (OSError, OverflowError):
        return ""
    return data.decode(errors="replace")
