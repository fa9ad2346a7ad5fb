import ast
import json
import math
import os
import sys
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import testyard.worker
from testyard.worker import output
from testyard.worker.events import Finished, Started, Tail, Writer, encode, parse

TOKEN = os.urandom(8).hex()


def test_the_worker_needs_only_python_3_9_and_its_standard_library():
    for path in Path(testyard.worker.__file__).parent.rglob("*.py"):
        allowed = sys.stdlib_module_names | (
            {"pytest", "_pytest"} if path.parent.name == "plugin" else set()
        )
        if path.name in ("covering.py", "combine.py"):  # They run only for pytest-cov.
            allowed |= {"coverage"}
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert {alias.name.split(".")[0] for alias in node.names} <= allowed, path
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.split(".")[0] in allowed, path


def logged(folder, chunks):
    log_file, events = folder / "output.log", folder / "events"
    for file in (log_file, events):
        file.unlink(missing_ok=True)
    log = output.Log(log_file, TOKEN, Writer(events))
    for chunk in chunks:
        log.feed(chunk)
    log.close()
    data, spans = log_file.read_bytes(), map(json.loads, Tail(events).lines())
    return {span["test"]: data[span["offset"] :][: span["length"]] for span in spans}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(texts=st.lists(st.binary(max_size=30), max_size=4), size=st.integers(1, 50))
def test_output_reaches_its_test_however_the_pipe_cuts_it(tmp_path, texts, size):
    printed = {f"t{number}": text + b"\n" for number, text in enumerate(texts)}
    stream = b"".join(output.marker(TOKEN, test) + text for test, text in printed.items())
    assert (
        logged(tmp_path, (stream[at : at + size] for at in range(0, len(stream), size))) == printed
    )


def test_many_chatty_tests_cannot_overflow_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_LOG", 100_000)
    logged(tmp_path, (output.marker(TOKEN, f"t{number}") + b"x" * 5000 for number in range(2000)))
    assert 90_000 < (tmp_path / "output.log").stat().st_size <= 100_000


def test_a_line_that_has_arrived_in_part_is_read_once_it_is_whole(tmp_path):
    tail = Tail(file := tmp_path / "events")
    assert list(tail.lines()) == []
    file.write_bytes(b"one\ntw")
    assert list(tail.lines()) == [b"one\n"]
    file.write_bytes(b"one\ntw\0\0three\n")
    assert list(tail.lines()) == []
    file.write_bytes(b"one\ntwo\nthree\n")
    assert list(tail.lines()) == [b"two\n", b"three\n"]


@given(st.text(), st.integers(0, 10**9), st.sampled_from([3600, 0.5, 1e-7, math.inf]))
def test_the_events_of_a_pass_read_back_as_they_were(test, microseconds, timeout):
    for event in (Started(test, timeout), Finished(test, "passed", microseconds / 1e6)):
        assert parse(encode(event)) == event
