"""Writes the file that the project's `--junitxml` asks for, with each result of the run once.

The verdict says which tests there are and how they ended. The worker's `plugin/junitxml.py` has
kept what pytest made of each: its names, properties and texts. The engine's own `--junit` is in
`core/report`.
"""

import contextlib
import os
import platform
import posixpath
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import msgspec
from msgspec import Struct

from testyard.core.engine.events import EventsByShard
from testyard.core.engine.outputs import Rights
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity, Verdict
from testyard.core.model.run import Run
from testyard.worker.events import JunitAsked, Tail, open_plain_file
from testyard.worker.folder import AttemptFolder
from testyard.worker.places import located, writable

_TAGS = {
    Outcome.FAILED: "failure",
    **dict.fromkeys((Outcome.CRASHED, Outcome.TIMED_OUT, Outcome.NOT_RUN), "error"),
    **dict.fromkeys((Outcome.SKIPPED, Outcome.XFAILED, Outcome.WAIVED, Outcome.UNFIT), "skipped"),
}
_ENDINGS = ("failure", "error", "skipped")
_STREAMS = {"system-out": "system-out", "system-err": "system-err"}
_STREAMS |= dict.fromkeys(("out-err", "all"), "system-out")  # by `junit_logging`
_ILLEGAL = re.compile("[^\t\n\r\x20-\x7e\x80-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_MOST_OUTPUT = 1 << 20


class _Record(Struct, gc=False):
    test: str
    attributes: dict[str, str]
    properties: list[tuple[str, str]]
    of_suite: list[tuple[str, str]]
    children: list[tuple[str, dict[str, str], str]]

    @property
    def ending(self) -> str:
        """pytest tells an error in a fixture from a failure, which the verdict does not."""
        tags = {tag for tag, _, _ in self.children}
        return "failure" if tags & {"failure", "error"} else "skipped" * ("skipped" in tags)


_DECODER = msgspec.json.Decoder(_Record)


class JunitFiles:
    def __init__(self, run: Run, shard_events: EventsByShard, rights: Rights) -> None:
        self._run, self._rights = run, rights
        self._asked: dict[str, JunitAsked] = {}  # by shard
        self._of_stage: dict[str, JunitAsked] = {}
        self._records: dict[tuple[str, str], dict[str, tuple[JunitAsked, _Record]]] = {}
        self._of_suite: dict[str, dict[tuple[str, str], None]] = defaultdict(dict)  # by stage
        self._paths: dict[str, str] = {}  # by the name that the jobs gave
        self._remarks: list[Remark] = []
        for stage in run.plan.stages if rights.writes else ():
            for shard in (one for one in stage.shards if one.name in shard_events):
                for (folder, _), asked in shard_events[shard.name].junits.items():
                    if asked.path and self._may_write(asked.path):
                        self._asked[shard.name] = self._of_stage[stage.name] = asked
                        self._read(stage.name, folder, asked)

    def _may_write(self, name: str) -> bool:
        """Empties the file, so that an earlier run's is gone and the verdict knows of a fault."""
        if name not in self._paths:
            root = str(self._run.root)
            try:
                self._paths[name] = writable(name, root, self._rights.within)
                Path(self._paths[name]).write_bytes(b"")
            except (OSError, ValueError) as error:
                self._paths[name] = ""
                why = getattr(error, "strerror", None) or error
                message = f"cannot write --junitxml to {located(name, root)}: {why}"
                self._remarks.append(Remark(Severity.INCOMPLETE, message))
        return bool(self._paths[name])

    def _read(self, stage: str, folder: Path, asked: JunitAsked) -> None:
        """Without its record, a test still gets a case."""
        records = AttemptFolder(folder).junit
        if not _NAME.fullmatch(asked.records) or records.is_symlink():
            return
        with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
            for record in map(_DECODER.decode, Tail(records / asked.records).lines()):
                self._records.setdefault((stage, record.test), {})[record.ending] = asked, record
                self._of_suite[stage].update(dict.fromkeys(record.of_suite))

    def remarks(self) -> list[Remark]:
        return self._remarks

    def write(self, report: Report) -> None:
        if not self._asked:
            return
        first = next(iter(self._asked.values()))
        cases: dict[str, dict[str, list[Element]]] = {one.path: {} for one in self._asked.values()}
        for result in report.tests:
            asked = self._asked.get(result.shard) or self._of_stage.get(result.stage, first)
            known = self._records.get((result.stage, result.id), {})
            ending = _TAGS.get(result.outcome, "")
            asked, record = known.get(ending) or next(iter(known.values()), (asked, None))
            case = _case(result, asked, record)
            cases.setdefault(asked.path, {}).setdefault(result.stage, []).append(case)
        for name, by_stage in cases.items():
            root = Element("testsuites", name="pytest tests")
            by_stage = by_stage or {"": []}
            if not any(_tag_of(case) in _ENDINGS[:2] for own in by_stage.values() for case in own):
                next(reversed(by_stage.values())).extend(_cases_of_run(report))
            for stage, own in by_stage.items():
                title = self._of_stage.get(stage, first).suite + f" ({stage})" * (len(by_stage) > 1)
                root.append(_suite(title, self._of_suite[stage], own, report.seconds))
            ElementTree(root).write(self._paths[name], "utf-8", xml_declaration=True)


def _suite(
    name: str, properties: Iterable[tuple[str, str]], cases: list[Element], seconds: float
) -> Element:
    counts = Counter(map(_tag_of, cases))
    began = datetime.fromtimestamp(time.time() - seconds).astimezone().isoformat()
    attributes = {"errors": counts["error"], "failures": counts["failure"]}
    attributes |= {"skipped": counts["skipped"], "tests": len(cases)}
    suite = _element("testsuite", {"name": name} | {k: str(v) for k, v in attributes.items()})
    suite.attrib |= {"time": f"{seconds:.3f}", "timestamp": began, "hostname": platform.node()}
    _add_properties(suite, properties)
    suite.extend(cases)
    return suite


def _tag_of(case: Element) -> str:
    return next((tag for tag in _ENDINGS if case.find(tag) is not None), "")


def _case(result: Result, asked: JunitAsked, record: _Record | None) -> Element:
    # pytest gives no names to the case of a test that was interrupted.
    attributes = _names(result.id, asked) | (record.attributes if record else {})
    case = _element("testcase", {"time": f"{result.seconds:.3f}"} | attributes)
    _add_properties(case, record.properties if record else ())
    tag = _TAGS.get(result.outcome, "")
    is_as_recorded = record is not None and record.ending == tag
    if tag and not is_as_recorded:
        is_of_file = result.outcome is Outcome.FAILED and "::" not in result.id
        kind = {"message": result.reason, "type": result.outcome.value}
        case.append(_element("error" if is_of_file else tag, kind, result.detail))
    for child in record.children if record and is_as_recorded else ():
        if child[0] in (*_ENDINGS, *_STREAMS.values()):
            case.append(_element(*child))
    # pytest captures nothing under testyard, where both streams go to one log.
    if (stream := _STREAMS.get(asked.logging)) and (asked.logs_passes or result.outcome.is_failure):
        found = case.findall(stream) or [SubElement(case, stream)]
        found[-1].text = (found[-1].text or "") + _legal(_output_of(result))
    return case


def _names(test: str, asked: JunitAsked) -> dict[str, str]:
    """As pytest names a case, by its path from the rootdir."""
    names, bracket, parameters = test.partition("[")
    file, *nodes = names.split("::")
    file = posixpath.normpath(posixpath.join(asked.root, file)) if ".py" in file else file
    *outer, name = file.removesuffix(".py").replace("/", "."), *nodes
    classname = ".".join(filter(None, (asked.prefix, *outer)))
    return {"classname": classname, "name": name + bracket + parameters}


def _output_of(result: Result) -> str:
    if span := result.leading_output:
        with contextlib.suppress(OSError, ValueError, OverflowError):
            with open(open_plain_file(Path(span.path)), "rb") as log:
                length = max(0, min(span.length, _MOST_OUTPUT))
                data = os.pread(log.fileno(), length, span.offset + span.length - length)
            return data.decode(errors="replace")
    return ""


def _cases_of_run(report: Report) -> Iterator[Element]:
    """For a file that would be green, though the run is no pass."""
    if report.verdict is not Verdict.PASSED:
        faults = {r.message: r.detail for r in report.remarks if r.severity is not Severity.NOTE}
        for message, detail in (faults or {f"the run is {report.verdict}": ""}).items():
            case = _element("testcase", {"classname": "testyard", "name": message, "time": "0"})
            case.append(_element("error", {"message": message}, detail))
            yield case


def _add_properties(parent: Element, properties: Iterable[tuple[str, str]]) -> None:
    if found := [_element("property", {"name": k, "value": v}) for k, v in properties]:
        SubElement(parent, "properties").extend(found)


def _element(tag: str, attributes: dict[str, str], text: str = "") -> Element:
    element = Element(tag, {k: _legal(v) for k, v in attributes.items() if _NAME.fullmatch(k)})
    element.text = _legal(text) or None
    return element


def _legal(text: str) -> str:
    return _ILLEGAL.sub(lambda found: f"#x{ord(found[0]):02X}", text)
