"""A run as GitHub's annotations, each at its file and line where those are known."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from click import unstyle

from testyard.core.model.plan import Plan
from testyard.core.model.results import (
    Outcome,
    Remark,
    RemarkKind,
    Report,
    Result,
    Severity,
    Verdict,
)
from testyard.core.model.stage import Stage, in_project
from testyard.core.model.units import count
from testyard.core.report.terminal import last_line
from testyard.core.report.text import printable, read_span
from testyard.core.report.workflow_commands import Annotation
from testyard.worker.ids import without_variant

PARTIAL = "This run is partial, so it does not show that the whole suite passes."
_EACH_LEVEL = 10  # The runner drops a step's further annotations.
_LISTED = 10
_FRAME = re.compile(r'(?m)^(?:([^\n:]+):(\d{1,9}):|(?:E)? *File "([^\n"]+)", line (\d{1,9}))')
_STACK = re.compile(
    r"(?m)^(?!E ).*\(most recent call first\):\r?$"
)  # not one that a message quotes


def is_grave(remark: Remark) -> bool:
    """Some notes tell that a pass is worth less than it seems."""
    weakens = remark.partial or remark.kind in (RemarkKind.LOST_TESTS, RemarkKind.ALLOWED_FAILURE)
    return weakens or remark.severity is not Severity.NOTE


def annotations_of(plan: Plan, report: Report, root: Path, top: Path) -> Iterator[Annotation]:
    """`root` is the project's folder, and `top` the repository's."""
    stages = {stage.name: stage.config for stage in plan.stages}
    verdict = unstyle(last_line(plan, report))
    errors, warnings = list[Annotation](), list[Annotation]()
    if report.verdict is not Verdict.PASSED:
        errors.append(Annotation("error", "testyard", verdict))
    if plan.was_partial(report):
        warnings.append(Annotation("warning", "testyard: partial", f"{PARTIAL}\n{verdict}"))
    for remark in filter(is_grave, report.remarks):
        is_note = remark.severity is Severity.NOTE
        title = f"testyard: {remark.stage}" if remark.stage else "testyard"
        text = f"{remark.message}\n{remark.detail}".strip()
        (warnings if is_note else errors).append(
            Annotation("warning" if is_note else "error", title, text)
        )
    counted = [one for one in report.tests if not stages[one.stage].allow_failure]
    if unrun := [one for one in counted if one.outcome is Outcome.NOT_RUN]:
        text = "\n".join(f"{one.id}: {one.reason}" for one in unrun[:_LISTED])
        errors.insert(1, Annotation("error", f"{count(len(unrun), 'test')} did not run", text))

    def of_tests(are_errors: bool) -> Iterator[Annotation]:
        for one in report.tests:
            stage, has_failed = stages[one.stage], one.outcome.is_failure
            is_error = has_failed and not stage.allow_failure
            if (has_failed or one.outcome is Outcome.FLAKY) and is_error == are_errors:
                title = f"{one.outcome.replace('_', ' ')}: {one.id}"
                title += f" ({one.stage})" * (len(stages) > 1)
                text = f"{one.reason}\n\n{one.detail}".strip() or one.outcome
                place = _place(one, stage, root, top)
                yield Annotation("error" if is_error else "warning", title, text, *place)

    for of_run, are_errors in ((errors, True), (warnings, False)):
        # Neither the remarks nor the tests may crowd the others out.
        room = max(_EACH_LEVEL // 2, _EACH_LEVEL - len(of_run))
        tests = list(itertools.islice(of_tests(are_errors), room))
        yield from (*of_run[: _EACH_LEVEL - len(tests)], *tests)


def _place(result: Result, stage: Stage, root: Path, top: Path) -> tuple[str, int]:
    """The id of a test inside a script names two files, of which the second is the test's."""
    for part in reversed(without_variant(result.id).split("::")[:2]):
        path = root / in_project(part, "." if stage.is_command else stage.root_of_test(part))
        name = os.path.relpath(path, top)
        if os.path.isfile(path) and not name.startswith("../") and printable(name) == name:
            span = result.leading_output if result.outcome is Outcome.CRASHED else None
            return name, _line(result.detail or (read_span(span, 64 << 10) if span else ""), path)
    return "", 0


def _line(detail: str, file: Path) -> int:
    """Of the innermost frame in that file. A traceback ends with it, and a stack begins with it."""
    frames = ((one[1] or one[3], int(one[2] or one[4])) for one in _FRAME.finditer(detail))
    lines = [line for name, line in frames if _may_be(name, file)]
    return lines[0 if _STACK.search(detail) else -1] if lines else 0


def _may_be(name: str, file: Path) -> bool:
    """A frame's path starts at pytest's folder, or at the root of another machine."""
    parts = [part for part in Path(name).parts if part != ".."]
    if os.path.isabs(name):
        return parts[-1:] == [file.name] and "site-packages" not in parts
    return bool(parts) and list(file.parts[-len(parts) :]) == parts
