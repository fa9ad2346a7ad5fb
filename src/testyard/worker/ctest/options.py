"""The options of ctest that a stage may have. The config checks them, and the worker sorts them.

Any other is refused, since an older ctest passes over a misspelt one and then runs every test.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

_SELECTING = (
    *("-R", "--tests-regex", "-E", "--exclude-regex", "-I", "--tests-information"),
    *("-L", "--label-regex", "-LE", "--label-exclude"),
    *("-FA", "--fixture-exclude-any", "-FS", "--fixture-exclude-setup"),
    *("-FC", "--fixture-exclude-cleanup"),
)
_RUNNING = ("-C", "--build-config", "--timeout", "--resource-spec-file")
# testyard keeps each test's output in any case, and never passes without tests.
_IMPLIED = (
    *("--output-on-failure", "-V", "--verbose", "-VV", "--extra-verbose", "--progress"),
    "--no-tests=error",
)
FIX = "ctest can be given -R, -E, -L, -LE, -I, -FA, -FS, -FC, -C, --timeout, --resource-spec-file."


@dataclass
class Options:
    selecting: list[str] = field(default_factory=list)
    running: dict[str, str] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, args: Iterable[str]) -> Options:
        options, words = cls(), iter(args)
        for word in words:
            flag, attached, value = word.partition("=")
            if flag in (*_SELECTING, *_RUNNING) and not attached:
                value = next(words, "")
            if flag in _SELECTING and value:
                options.selecting += [flag, value]
            elif flag in _RUNNING and value and (flag != "--timeout" or _is_time(value)):
                options.running[flag] = value
            elif word not in _IMPLIED:
                options.others.append(word)
        return options

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.selecting, *(word for pair in self.running.items() for word in pair))


def _is_time(text: str) -> bool:
    return text.isascii() and text.replace(".", "", 1).isdecimal() and 0 < float(text) < 1e8
