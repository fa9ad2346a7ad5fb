"""The lines of output that GitHub's runner obeys: writes ours, and keeps other text from being one.

A line is a command if it starts with `::` after any blanks, or has `##[` anywhere. The runner reads
standard output and standard error apart, so `::stop-commands::` on one could not guard the other.
"""

import re
from typing import Any, Literal, TextIO

from msgspec import Struct

from testyard.core.report.text import clip, one_line, printable

AnnotationLevel = Literal["error", "warning", "notice"]

_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}
_OPENING = re.compile(r"(?<![^\r\n])[^\S\r\n]*:(?=:)|##(?=\[)")
_MAX_MESSAGE = 2000  # The runner cuts at 4,096 units of UTF-16, of which a character may take two.
_MAX_TITLE = 200


class Annotation(Struct, frozen=True):
    level: AnnotationLevel
    title: str
    message: str
    file: str = ""  # relative to the repository's top
    line: int = 0

    def __str__(self) -> str:
        title = clip(one_line(self.title), _MAX_TITLE)
        listed = ",".join(
            f"{key}={str(value).translate(str.maketrans(_IN_PROPERTY))}"
            for key, value in {"file": self.file, "line": self.line, "title": title}.items()
            if value
        )
        message = clip(as_text(printable(self.message)), _MAX_MESSAGE)
        return f"::{self.level} {listed}::{message.translate(str.maketrans(_IN_MESSAGE))}"


def as_text(text: str) -> str:
    return _OPENING.sub(r"\g<0>\\", text)


class TextOnly:
    """Stands in for a stream, and breaks up any command, also one that is written in pieces."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._line = ""  # stands for what the current line has so far

    def write(self, text: str) -> int:
        whole = as_text(self._line + text)
        self._stream.write(whole[len(self._line) :])
        line = whole[max(whole.rfind("\n"), whole.rfind("\r")) + 1 :].lstrip()
        self._line = line if len(line) < 3 else f"_{line[-2:]}"
        return len(text)

    def write_commands(self, lines: str) -> None:
        self._stream.write("\n" * bool(self._line) + lines)
        self._line = ""

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Given that, click might write past this object.
            raise AttributeError(name)
        return getattr(self._stream, name)
