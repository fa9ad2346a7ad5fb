"""A run as JUnit XML: one case for each test, with its final outcome.

Commands write it for `--junit`. It is a module of its own, so that only they import junitparser.
"""

from pathlib import Path

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite

from testyard.core.model.plan import Plan
from testyard.core.model.results import Outcome, Remark, Report, Result, Severity
from testyard.core.report.text import printable, read_span

_KINDS = {
    Outcome.FAILED: Failure,
    Outcome.CRASHED: Error,
    Outcome.TIMED_OUT: Error,
    Outcome.NOT_RUN: Error,  # a reader that saw it as skipped would show a pass
    Outcome.SKIPPED: Skipped,
    Outcome.XFAILED: Skipped,
    Outcome.WAIVED: Skipped,
    Outcome.UNFIT: Skipped,
}
_OUTPUT_KEPT = 16 << 10


def write_junit(path: Path, plan: Plan, report: Report) -> None:
    cases: dict[str, list[TestCase]] = {stage.name: [] for stage in plan.stages}
    for result in report.tests:
        cases[result.stage].append(_case(result))
    # Without these, a run that is no pass for want of results would read as green.
    red = {one.stage for one in report.tests if _KINDS.get(one.outcome) in (Failure, Error)}
    for remark in report.remarks:
        if remark.severity is not Severity.NOTE and remark.stage not in red:
            cases.setdefault(remark.stage or "testyard", []).append(_remark_case(remark))
    xml = JUnitXml("testyard")
    for name, own in cases.items():
        suite = TestSuite(printable(name))
        suite.add_testcases(own)
        xml.append(suite)
    xml.update_statistics()
    xml.write(str(path))


def _case(result: Result) -> TestCase:
    """Named as pytest names it, so that a test keeps its history in whatever reads the file."""
    names, bracket, parameters = result.id.partition("[")
    file, *nodes = names.split("::")
    classname = ".".join([file.removesuffix(".py").replace("/", "."), *nodes[:-1]])
    name = nodes[-1] + bracket + parameters if nodes else result.id
    case = TestCase(printable(name), printable(classname if nodes else ""), result.seconds)
    properties = Properties()
    for key in ("id", "outcome", "attempts"):
        properties.add_property(Property(key, printable(str(getattr(result, key)))))
    case.append(properties)
    if kind := _KINDS.get(result.outcome):
        element = kind(printable(result.reason), result.outcome.value)
        element.text = printable(result.detail)
        case.result = [element]
    if result.outcome.is_failure and (span := result.leading_output):
        case.system_out = printable(read_span(span, _OUTPUT_KEPT))
    return case


def _remark_case(remark: Remark) -> TestCase:
    case = TestCase(printable(remark.message), "testyard")
    error = Error(printable(remark.message), remark.severity.value)
    error.text = printable(remark.detail)
    case.result = [error]
    return case
