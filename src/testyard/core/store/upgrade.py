"""Fills in the fields that the events, plans and reports of earlier releases lack.

Those releases said these things only in words. `upgraded` reads the words, and is called wherever
such a value is decoded. Its patterns are formats: they must not follow a later change of wording.
"""

import re
from typing import TypeVar

from msgspec import structs

from testyard.core.model.errors import Source
from testyard.core.model.plan import LeftOut, Plan, StagePlan
from testyard.core.model.results import Outcome, Remark, RemarkKind, Result
from testyard.worker import events as ev

_Stored = TypeVar("_Stored", bound=ev.Event | Result | Remark | Plan | StagePlan | LeftOut)
_REASON = re.compile(
    r"rank (?P<rank>\d+): |passed in run (?P<run>\d+)$"
    r"|(?P<failed_before>failed before, and)|(?P<xfail_not_run>\[NOTRUN\])"
    r"|(?P<unexpected_pass>passed, though it is marked xfail)"
    r"|(?P<subtests_skipped>all its subtests skipped)"
)
_REMARKS = {
    r"^not a pass, but allow_failure$": RemarkKind.ALLOWED_FAILURE,
    r"^its .*logs and artifacts have been pruned$": RemarkKind.PRUNED,
    r"^not finished: .* attempts to the infrastructure$": RemarkKind.OUT_OF_ATTEMPTS,
    r"^not finished: ": RemarkKind.UNFINISHED,
    r"^attempt \d+ of .* was lost: ": RemarkKind.LOST_ATTEMPT,
}
_WAIVER = re.compile(r"(.*) \((.+):(\d+)\)")


def upgraded(value: _Stored) -> _Stored:
    """An event is changed in place, and any other value is copied."""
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
        case Remark():
            kinds = (kind for words, kind in _REMARKS.items() if re.search(words, value.message))
            fields = {"kind": kind} if (kind := next(kinds, None)) else {}
        case Plan():
            fields = {"stages": tuple(map(upgraded, value.stages))}
        case StagePlan():
            fields = {"left_out": tuple(map(upgraded, value.left_out))}
        case LeftOut(outcome=Outcome.WAIVED, waiver=None):
            if said := _WAIVER.fullmatch(value.reason):
                fields = {"waiver": (said[1], Source(said[2], int(said[3])))}
    if not fields:
        return value
    if isinstance(value, ev.Event):
        vars(value).update(fields)
        return value
    return structs.replace(value, **fields)
