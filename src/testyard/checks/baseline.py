"""An error fails only the change that brought it."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from testyard.checks.export import export
from testyard.checks.groups import run_checks
from testyard.checks.subject import Subject
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG


def against_base(
    findings: list[Diagnostic], subject: Subject, groups: Sequence[str], base: str
) -> list[Diagnostic]:
    """The findings, with each error that the base commit has too made a warning."""
    if not any(one.severity is Level.ERROR for one in findings):
        return findings
    with tempfile.TemporaryDirectory(prefix="testyard-base-") as folder:
        top = Path(folder).resolve()
        export(subject.top, base, top)
        root = top / subject.root.relative_to(subject.top)
        try:
            before = run_checks(dataclasses.replace(subject, root=root, top=top), groups)
        except UsageError as error:
            message = f"cannot tell which errors the base has too: there, {error.message}"
            return [*findings, Diagnostic("cannot-tell", Level.NOTE, Source(CONFIG), message)]
    return _demoted(findings, [one for one in before if one.severity is Level.ERROR])


def _demoted(findings: list[Diagnostic], before: list[Diagnostic]) -> list[Diagnostic]:
    """Each old error excuses one new one: in its own file if it can, else where it has moved."""
    result = list(findings)
    in_all = Counter((one.rule, one.subject) for one in before)
    in_file = Counter((one.rule, one.subject, one.source.path) for one in before)
    for has_moved in (False, True):
        for at, one in enumerate(result):
            key = one.rule, one.subject
            place = (*key, one.source.path)
            if one.severity is Level.ERROR and in_all[key] and (has_moved or in_file[place]):
                in_all[key] -= 1
                in_file[place] -= 1
                message = f"{one.message} (the base has this too)"
                result[at] = structs.replace(one, severity=Level.WARNING, message=message)
    return result
