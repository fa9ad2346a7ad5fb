"""Events and reports that say only in words what is a field today."""

import json

import pytest

from testyard.core.engine.events import decode_event
from testyard.core.model.errors import Source
from testyard.core.model.plan import LeftOut
from testyard.core.model.results import Outcome, RemarkKind, Result
from testyard.core.store.results import decode_remarks
from testyard.core.store.upgrade import upgraded


@pytest.mark.parametrize(
    ("outcome", "reason", "fields"),
    [
        ("reused", "passed in run 12", ("", None, 12)),
        ("failed", "passed in run 12", ("", None, 0)),
        ("failed", "rank 0: boom", ("", 0, 0)),
        ("failed", "failed before, and skipped now that others are", ("failed_before", None, 0)),
        ("passed", "passed, though it is marked xfail", ("unexpected_pass", None, 0)),
        ("passed", "all its subtests skipped: no GPU", ("subtests_skipped", None, 0)),
        ("xfailed", "[NOTRUN] it crashes", ("xfail_not_run", None, 0)),
    ],
)
def test_a_reason_gives_the_fields_of_an_event_and_of_a_result(outcome, reason, fields):
    line = json.dumps({"event": "Finished", "test": "t", "outcome": outcome, "reason": reason})
    for one in (
        decode_event(line.encode())[0],
        upgraded(Result("t", "s", Outcome(outcome), reason=reason)),
    ):
        assert (one.caveat, one.rank, one.reused_from) == fields


def test_an_interrupt_and_a_lost_keeper_are_recognized():
    failing = {"event": "Failing", "reason": "KeyboardInterrupt", "detail": "", "at": 0}
    message = "the tests' keeper process was lost under mpirun"
    problem = {"event": "Problem", "blame": "infrastructure", "message": message}
    assert decode_event(json.dumps(failing).encode())[0].interrupted
    assert decode_event(json.dumps(problem).encode())[0].keeper_lost


def test_a_remarks_message_gives_its_kind():
    kinds = {
        "not a pass, but allow_failure": RemarkKind.ALLOWED_FAILURE,
        "attempt 1 of a was lost: NODE_FAIL": RemarkKind.LOST_ATTEMPT,
        "not finished: a lost all 3 attempts to the infrastructure": RemarkKind.OUT_OF_ATTEMPTS,
        "not finished: its job was refused": RemarkKind.UNFINISHED,
        "its logs and artifacts have been pruned": RemarkKind.PRUNED,
        "no tests found": RemarkKind.OTHER,
    }
    stored = json.dumps([{"severity": "note", "message": message} for message in kinds])
    assert {one.message: one.kind for one in decode_remarks(stored)} == kinds


def test_a_waived_entrys_reason_gives_its_line():
    stored = LeftOut("t", Outcome.WAIVED, "a bug (again) (lists/a.txt:3)")
    assert upgraded(stored).waiver == ("a bug (again)", Source("lists/a.txt", 3))
