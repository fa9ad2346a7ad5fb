"""Fills in the fields that events and reports of earlier releases lack.

Those releases said these things only in words. This is the one place that reads the words, and it
is called where events and reports are decoded. The patterns are formats: they must not follow a
later change of wording.
"""

import re
from typing import TypeVar

from msgspec import structs

from testyard.core.model.results import Outcome, Remark, RemarkKind, Result
from testyard.worker import events as ev

_Stored = TypeVar("_Stored", bound=ev.Event | Result | Remark)
_REASON = re.compile(
    r"rank (?P<rank>\d+): |passed in run (?P<run>\d+)$"
    r"|(?P<failed_before>failed before, and)|(?P<xfail_not_run>\[NOTRUN\])"
    r"|(?P<unexpected_pass>passed, though it is marked xfail)"
    r"|(?P<subtests_skipped>all its subtests skipped)"
)


def upgraded(value: _Stored) -> _Stored:
    """An event is changed in place, and a result or a remark is copied."""
    fields: dict[str, object] = {}
    match value:
        case ev.Finished() | Result() if found := _REASON.match(value.reason):
            if found["rank"]:
                fields = {"rank": int(found["rank"])}
            elif not found["run"]:
                fields = {"caveat": found.lastgroup}
            elif value.outcome == Outcome.REUSED:
                fields = {"reused_from": int(found["run"])}
        case ev.Failing(reason="KeyboardInterrupt"):
            fields = {"interrupted": True}
        case ev.Problem() if value.message.startswith("the tests' keeper process was lost"):
            fields = {"keeper_lost": True}
        case Remark(message="not a pass, but allow_failure"):
            fields = {"kind": RemarkKind.ALLOWED_FAILURE}
        case Remark() if value.message.endswith("logs and artifacts have been pruned"):
            fields = {"kind": RemarkKind.PRUNED}
        case Remark() if re.search(" was lost: |to the infrastructure", value.message):
            fields = {"kind": RemarkKind.INFRASTRUCTURE}
    if isinstance(value, ev.Event):
        vars(value).update(fields)
    elif fields:
        return structs.replace(value, **fields)
    return value
