"""No stream of events that lacks anything is a pass."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testyard.cli.context import CommandContext
from testyard.core.engine.events import ShardEvents
from testyard.core.engine.verdict import judge
from testyard.core.model.results import Verdict
from testyard.worker.events import KINDS, MAX_STREAM

reusing_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def passed(project, tmp_path):
    """The streams of a real run that passed, and a judge for changed ones."""
    project.config("[tests]\nshards = 2\nretries = 1")
    project.tests("def test_1(): print('é')\ndef test_2(): pytest.skip()")
    project.tests("def test_3(): note('n'); assert noted('n') > 1\ndef test_4(): pass", "test_b.py")
    assert project.run().status == 0
    plan = CommandContext().stored_run(1).plan
    files = project.root.glob(".testyard/runs/*/*/events.jsonl")
    streams = {file.parent.name.removesuffix(".1"): file.read_bytes() for file in files}

    def verdict(**changed):
        shard_events = {}
        for shard, stream in (streams | changed).items():
            (tmp_path / "events.jsonl").unlink(missing_ok=True)  # quicker than truncating
            (tmp_path / "events.jsonl").write_bytes(stream)
            shard_events[shard] = ShardEvents("tests")
            shard_events[shard].open(tmp_path)
            shard_events[shard].read()
        return judge(plan, shard_events, {}).verdict

    assert verdict() == "passed"
    return streams, verdict


def test_a_stream_cut_at_any_byte_is_no_pass(passed):
    streams, verdict = passed
    for shard, stream in streams.items():
        # The middle of a long line, such as that of the imported files, is like its ends.
        for end in (e for e in range(len(stream)) if b"\n" in stream[max(0, e - 99) : e + 99]):
            assert verdict(**{shard: stream[:end]}) != "passed", stream[:end]


@reusing_fixture
@given(st.data())
def test_a_stream_that_lacks_a_result_or_its_collection_is_no_pass(passed, data):
    streams, verdict = passed
    shard = data.draw(st.sampled_from(sorted(streams)))
    events = [json.loads(line) for line in streams[shard].splitlines()]
    tests = sorted({event["test"] for event in events if event["event"] == "Finished"})
    lacking = data.draw(st.sampled_from([*tests, "Collected", "Ended"]))
    others = data.draw(st.sets(st.integers(0, len(events)), max_size=3))
    kept = [
        json.dumps(event).encode() + b"\n"
        for at, event in enumerate(events)
        if at not in others and lacking not in (event["event"], event.get("test"))
    ]
    assert verdict(**{shard: b"".join(kept)}) != "passed"


@reusing_fixture
@given(junk=st.binary(max_size=40), at=st.integers(0, 8))
def test_a_damaged_stream_is_no_pass_and_no_crash(passed, junk, at):
    streams, verdict = passed
    lines = streams["tests-1"].splitlines(keepends=True)
    lines.insert(at, junk + b"\n")
    assert verdict(**{"tests-1": b"".join(lines)}) != "passed"


def test_a_shard_speaks_only_for_its_own_tests(passed):
    streams, verdict = passed
    one, two = streams["tests-1"], streams["tests-2"]
    assert verdict(**{"tests-2": one}) != "passed"
    results = b"".join(line for line in two.splitlines(True) if b'"Finished"' in line)
    without = b"".join(line for line in two.splitlines(True) if b'"Finished"' not in line)
    assert verdict(**{"tests-1": results + one, "tests-2": without}) != "passed"


ODD = [None, True, -1, 0, 1e308, -1e308, 10**30, "", "..", "/", "\0", "\ud800", "a" * 3000, [], {}]


@reusing_fixture
@given(st.data())
def test_any_values_in_events_give_a_verdict_and_lift_no_failure(passed, data):
    streams, verdict = passed
    events = [json.loads(line) for line in streams["tests-1"].splitlines()]
    kinds = st.sampled_from(sorted(KINDS))
    for _ in range(data.draw(st.integers(1, 4))):
        event = data.draw(st.sampled_from(events))
        value = st.sampled_from(ODD) | st.sampled_from(list(event.values())) | kinds
        event[data.draw(st.sampled_from(sorted(event)))] = data.draw(value)
    changed = "".join(f"{json.dumps(event)}\n" for event in events).encode()
    assert isinstance(verdict(**{"tests-1": changed}), Verdict)
    failing = streams["tests-2"].replace(b'"passed"', b'"failed"')
    assert verdict(**{"tests-1": changed, "tests-2": failing}) != "passed"


def test_a_stream_past_its_limit_is_not_read(tmp_path):
    with (tmp_path / "events.jsonl").open("wb") as file:
        file.truncate(MAX_STREAM + 1)
    (events := ShardEvents("tests")).open(tmp_path)
    events.read()
    assert "larger than 2 GiB" in events.remarks[0].message
