"""Reads a JUnit file as a stream, so that the output that it holds costs no memory."""

import math
import re
from datetime import datetime
from pathlib import Path
from xml.parsers import expat

from msgspec import Struct

from testyard.core.model.errors import Source, UsageError
from testyard.worker.events import MAX_TEXT

MAX_BYTES = 256 << 20
MAX_TAG = 16 << 20
MAX_DEPTH = 64
MAX_ELEMENTS = 2_000_000
MAX_NAME = 16_384

_CHUNK = 1 << 20
_ENDINGS = ("failure", "error", "skipped")
# Tries that failed before or after the one that counts: Surefire's, and a pytest plugin's.
_OTHER_TRIES = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_TIME_FIX = "Write seconds as in 1234.5."


class NotJunit(UsageError):
    """XML of another kind."""


class Ending(Struct):
    """An element that says how a try ended."""

    tag: str
    kind: str
    message: str
    seconds: float
    text: str = ""

    @property
    def is_other_try(self) -> bool:
        return self.tag in _OTHER_TRIES


class JunitCase(Struct):
    classname: str
    name: str
    seconds: float
    status: str  # CTest's and GoogleTest's
    marks: list[Ending] = []
    properties: dict[str, str] = {}


class JunitSuite(Struct):
    """With all that is nested in it."""

    name: str
    seconds: float
    began: float | None
    cases: list[JunitCase] = []


def read_junit(path: Path) -> list[JunitSuite]:
    try:
        if path.stat().st_size > MAX_BYTES:
            fix = "Leave the tests' output out of it, or split it."
            message = f"the file is larger than {MAX_BYTES >> 20} MiB"
            raise UsageError(message, fix, Source(str(path)))
        return _Reader(path).read()
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}", source=Source(str(path))) from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._suites: list[JunitSuite] = []
        self._open: list[str] = []
        self._elements = 0
        self._case: JunitCase | None = None
        self._mark: Ending | None = None
        self._is_surefire = False
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text

    def read(self) -> list[JunitSuite]:
        parser, size = self._parser, 0
        try:
            with self._path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    size += len(chunk)
                    parser.Parse(chunk)
                    if size - parser.CurrentByteIndex > MAX_TAG:
                        raise self._error(f"one tag is larger than {MAX_TAG >> 20} MiB")
        except (expat.ExpatError, LookupError, ValueError) as error:
            why = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else error
            fix = "Save it as UTF-8, with & and < escaped and nothing before its first line."
            raise self._error(f"not valid XML: {why}", fix) from None
        try:
            parser.Parse(b"", True)
        except expat.ExpatError:
            message = "the file is cut short" if size else "the file is empty"
            raise self._error(message, "Its job may have been killed.") from None
        return [suite for suite in self._suites if suite.cases]

    @property
    def _source(self) -> Source:
        return Source(str(self._path), self._parser.CurrentLineNumber)

    def _error(self, message: str, fix: str = "") -> UsageError:
        return UsageError(message, fix, self._source)

    def _doctype(self, name: str, system: object, public: object, has_declarations: int) -> None:
        if has_declarations:
            fix = "No test runner writes any. Remove the <!DOCTYPE ...>."
            raise self._error("it declares XML entities or a DTD of its own", fix)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        get, parents = attributes.get, self._open
        self._elements += 1
        if len(parents) >= MAX_DEPTH:
            raise self._error(f"elements are nested more than {MAX_DEPTH} deep")
        if self._elements > MAX_ELEMENTS:
            raise self._error(f"it has more than {MAX_ELEMENTS:,} elements", "Split it.")
        if not parents and tag not in ("testsuites", "testsuite"):
            message = f"not a JUnit report: it begins with <{tag[:80]}>, not <testsuite>"
            raise NotJunit(message, source=self._source)
        if self._case:
            self._start_in_case(self._case, tag, attributes)
        elif tag == "testsuite" and "testsuite" not in parents:
            self._is_surefire = "surefire" in get("xsi:noNamespaceSchemaLocation", "")
            began = _timestamp(get("timestamp", ""))
            self._suites.append(JunitSuite(get("name", ""), self._seconds(get("time", "")), began))
        elif tag == "testcase":
            classname, name = get("classname", "").strip(), get("name", "").strip()
            if len(classname) + len(name) > MAX_NAME:
                raise self._error(f"a test's name is longer than {MAX_NAME:,} characters")
            if not self._suites:  # Node's runner puts cases right under <testsuites>
                self._suites.append(JunitSuite("", 0, None))
            self._case = JunitCase(
                classname, name, self._seconds(get("time", "")), get("status", "")
            )
            if classname or name:  # pytest leaves one with neither when it is interrupted
                self._suites[-1].cases.append(self._case)
        parents.append(tag)

    def _start_in_case(self, case: JunitCase, tag: str, attributes: dict[str, str]) -> None:
        get = attributes.get
        if tag == "property":
            case.properties[get("name", "")] = get("value", "")
        elif tag in _ENDINGS or tag in _OTHER_TRIES:
            message = get("message", "")[:MAX_TEXT]
            self._mark = Ending(tag, get("type", ""), message, self._seconds(get("time", "")))
            case.marks.append(self._mark)

    def _end(self, tag: str) -> None:
        self._open.pop()
        if tag == "testcase" and tag not in self._open:
            self._case = self._mark = None
        elif self._mark and tag == self._mark.tag:
            self._mark = None

    def _text(self, text: str) -> None:
        if self._mark and not self._open[-1].startswith("system-"):
            self._mark.text = (self._mark.text + text)[-MAX_TEXT:]

    def _seconds(self, text: str) -> float:
        number = text.strip() or "0"
        if "," in number:
            number = self._without_commas(number)
        try:
            seconds = float(number)
        except ValueError:
            seconds = math.nan
        if not abs(seconds) < 1e9:
            raise self._error(f"the time {text[:80]!r} is no number of seconds", _TIME_FIX)
        return max(0.0, seconds)  # a clock can be set back

    def _without_commas(self, number: str) -> str:
        """Surefire groups thousands. Other runners follow their locale into a decimal comma."""
        if not _GROUPED.fullmatch(number):
            return number.replace(",", ".")
        if "." not in number and number.count(",") == 1 and not self._is_surefire:
            raise self._error(f"the comma of the time {number!r} could mean two things", _TIME_FIX)
        return number.replace(",", "")


def _timestamp(text: str) -> float | None:
    """One without a zone is local time."""
    try:
        seconds = datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        return None
    return seconds if seconds > 86400 else None  # GoogleTest writes 1970 for what never ran
