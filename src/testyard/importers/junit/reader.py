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
MAX_LABEL = 500  # what is kept of a suite's name, or of a source file's

# The name of the case that stands for a suite's own failure. Jenkins calls it the same.
WHOLE_SUITE = "<init>"
NAMELESS = "<unnamed>"

_CHUNK = 1 << 20
_SUITES = ("testsuites", "testsuite")
_FAILED = ("fail", "failed", "failure", "error", "errored", "broken", "crashed", "timeout")
_FAILURES = ("failure", "error")
_ENDINGS = (*_FAILURES, "skipped")
# Tries that failed before or after the one that counts: Surefire's, and a pytest plugin's.
_OTHER_TRIES = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_POSITIVE = re.compile(r"\s*[1-9]\d*\s*")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_TIME_FIX = "Write seconds as in 1234.5."


class NotJunit(UsageError):
    """XML of another kind."""


class Malformed(UsageError):
    """An empty, cut or invalid file, which Jenkins counts as a failed test."""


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

    @property
    def is_failure(self) -> bool:
        return self.tag in _FAILURES


class Place(Struct, frozen=True):
    """Where in its report a case stands."""

    suites: tuple[str, ...] = ()  # the names of those around it, outermost first
    file: str = ""  # of its source, if the report says


class JunitCase(Struct):
    classname: str
    name: str
    seconds: float
    status: str  # CTest's and GoogleTest's
    marks: list[Ending] = []
    properties: dict[str, str] = {}
    result: str = ""  # which some runners write in place of a status, or beside it
    place: Place = Place()
    suite: int = 0  # numbers the innermost, since siblings can share a name

    @property
    def has_failed(self) -> bool:
        says_so = self.status.lower() in _FAILED or self.result.lower() in _FAILED
        return says_so or any(mark.is_failure for mark in self.marks)


class JunitSuite(Struct):
    """With all that is nested in it."""

    name: str
    seconds: float
    began: float | None
    cases: list[JunitCase] = []
    counted: str = ""  # how many tests it says that it has


class _OpenSuite(Struct):
    place: Place
    number: int
    claims_failures: bool
    shows_failures: bool = False
    own_case: JunitCase | None = None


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
        self._around = [_OpenSuite(Place(), 0, False)]
        self._not_junit: NotJunit | None = None  # until a suite shows under a foreign root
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
        try:
            self._parse()
        except UsageError as error:
            raise self._not_junit or error from None
        if self._not_junit:
            raise self._not_junit
        return [suite for suite in self._suites if suite.cases]

    def _parse(self) -> None:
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
            raise Malformed(f"not valid XML: {why}", fix, self._source) from None
        try:
            parser.Parse(b"", True)
        except expat.ExpatError:
            message = "the file is cut short" if size else "the file is empty"
            raise Malformed(message, "Its job may have been killed.", self._source) from None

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
        tag, parents = tag.rpartition(":")[2], self._open
        self._elements += 1
        if len(parents) >= MAX_DEPTH:
            raise self._error(f"elements are nested more than {MAX_DEPTH} deep")
        if self._elements > MAX_ELEMENTS:
            raise self._error(f"it has more than {MAX_ELEMENTS:,} elements", "Split it.")
        is_junit = tag in (*_SUITES, "testcase")
        if not parents and not is_junit:
            message = f"not a JUnit report: it begins with <{tag[:80]}>, not <testsuite>"
            self._not_junit = NotJunit(message, source=self._source)
        elif len(parents) == 1 and is_junit:
            self._not_junit = None
        if self._not_junit:
            pass
        elif self._case:
            self._start_in_case(self._case, tag, attributes)
        elif tag in _SUITES:
            self._start_suite(tag, attributes)
        elif tag == "testcase":
            self._start_case(attributes)
        elif tag in _FAILURES and (len(parents) == 1 or parents[-1] in _SUITES):
            self._start_mark(self._own_case(), tag, attributes)
            self._around[-1].shows_failures = True
        parents.append(tag)

    def _start_suite(self, tag: str, attributes: dict[str, str]) -> None:
        get, place = attributes.get, self._around[-1].place
        if tag == "testsuite":
            if tag not in self._open:
                self._is_surefire = "surefire" in get("xsi:noNamespaceSchemaLocation", "")
                seconds, began = self._seconds(get("time", "")), _timestamp(get("timestamp", ""))
                counted = get("tests", "")
                self._suites.append(JunitSuite(get("name", ""), seconds, began, counted=counted))
            name = ".".join(filter(None, (get("package", "").strip(), get("name", "").strip())))
            names = (*place.suites, name[:MAX_LABEL]) if name else place.suites
            place = Place(names, get("file", place.file)[-MAX_LABEL:])
        claims = any(_POSITIVE.fullmatch(get(key, "")) for key in ("failures", "errors"))
        self._around.append(_OpenSuite(place, self._elements, claims))

    def _start_case(self, attributes: dict[str, str]) -> None:
        get, suite = attributes.get, self._around[-1]
        classname, name = get("classname", "").strip(), get("name", "").strip()
        if len(classname) + len(name) > MAX_NAME:
            raise self._error(f"a test's name is longer than {MAX_NAME:,} characters")
        self._case = JunitCase(
            classname,
            name,
            self._seconds(get("time", "")),
            get("status", ""),
            result=get("result", ""),
            place=Place(suite.place.suites, get("file", suite.place.file)[-MAX_LABEL:]),
            suite=suite.number,
        )

    def _start_in_case(self, case: JunitCase, tag: str, attributes: dict[str, str]) -> None:
        if tag == "property":
            case.properties[attributes.get("name", "")] = attributes.get("value", "")
        elif tag in _ENDINGS or tag in _OTHER_TRIES:
            self._start_mark(case, tag, attributes)

    def _start_mark(self, case: JunitCase, tag: str, attributes: dict[str, str]) -> None:
        get = attributes.get
        message = get("message", "")[:MAX_TEXT]
        self._mark = Ending(tag, get("type", ""), message, self._seconds(get("time", "")))
        case.marks.append(self._mark)

    def _own_case(self) -> JunitCase:
        suite = self._around[-1]
        if not suite.own_case:
            name = suite.place.suites[-1] if suite.place.suites else ""
            suite.own_case = JunitCase(name, WHOLE_SUITE, 0, "", place=suite.place)
            self._add(suite.own_case)
        return suite.own_case

    def _add(self, case: JunitCase) -> None:
        if not self._suites:  # Node's runner puts cases right under <testsuites>
            self._suites.append(JunitSuite("", 0, None))
        self._suites[-1].cases.append(case)

    def _end(self, _: str) -> None:
        tag = self._open.pop()
        if self._case and tag == "testcase" and tag not in self._open:
            self._end_case(self._case)
        elif self._mark and tag == self._mark.tag:
            self._mark = None
        elif tag in _SUITES and not self._case and not self._not_junit:
            self._end_suite()

    def _end_case(self, case: JunitCase) -> None:
        self._case = self._mark = None
        if not case.classname and not case.name:
            case.name = NAMELESS
            if not case.has_failed and not case.marks:
                # pytest leaves such a case for the test in which it was stopped.
                case.status = "notrun"
                case.marks.append(Ending("skipped", "", "the runner was stopped in this test", 0))
        self._add(case)
        if case.has_failed or any(mark.is_other_try for mark in case.marks):
            self._around[-1].shows_failures = True

    def _end_suite(self) -> None:
        suite = self._around[-1]
        if suite.claims_failures and not suite.shows_failures:
            # This is how CTest writes a test that should have run and did not.
            case = self._own_case()
            case.status = "notrun"
            case.marks.append(Ending("skipped", "", "it counts failures, but shows none", 0))
        self._around.pop()
        self._around[-1].shows_failures |= suite.claims_failures or suite.shows_failures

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
