"""What GoogleTest's names and output mean, where CTest takes them at face value."""

from __future__ import annotations

import re

# With these a program passes without having run all its cases.
NARROWING = ("GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_FLAGFILE", "TESTBRIDGE_TEST_ONLY")

_FILTER = re.compile(r"--gtest_filter=.*(\.\w+/)(\w+)")
# A value that has no printer is shown as its bytes, with their pointers and padding.
_UNSTEADY = re.compile(r"\d+-byte object <[0-9A-F .-]*>?|\b0x[0-9a-f]{6,}")
_SAYS = re.compile(rb"(?:.*/)?(.+:\d+): (?:Failure|Skipped)\n")
_PASSED = re.compile(rb"\[  PASSED  \] (?:\x1b\[m)?(\d+) tests?\.\s*$")


def steady_name(name: str, command: list[str]) -> str:
    """CMake names a case after its parameter's value, which may differ with each build."""
    pieces = list(_UNSTEADY.finditer(name))
    case = next(filter(None, map(_FILTER.fullmatch, command)), None) if pieces else None
    if not case or case[1] not in name[: pieces[0].start()]:
        return name
    suffix = re.split(r'[)}">]|\.\.\.', name[pieces[-1].end() :])[-1]  # of `TEST_SUFFIX`
    return name.partition(case[1])[0] + case[1] + case[2] + suffix


class Output:
    """Reads the lines that one test prints."""

    def __init__(self) -> None:
        self.hint = ""  # where and why it first failed or skipped
        self._passed: list[int] = []

    @property
    def is_hollow(self) -> bool:
        """Its filter matched no case, or each case skipped. The program succeeds all the same."""
        return bool(self._passed) and not any(self._passed)

    def read(self, line: bytes) -> None:
        if total := _PASSED.search(line[-60:]):
            self._passed.append(int(total[1]))
        if not self.hint and line.endswith((b": Failure\n", b": Skipped\n")):
            place = _SAYS.fullmatch(line[-500:])
            self.hint = f"{place[1].decode(errors='replace')}: " if place else ""
        elif self.hint.endswith(": "):
            why = "" if line.startswith(b"[") else line[:200].decode(errors="replace").strip()
            self.hint = (self.hint + why).rstrip(": ")
