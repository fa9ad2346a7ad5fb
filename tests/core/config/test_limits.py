"""Tests that log without end, and a disk that fills."""

import errno
import os
import shutil

import pytest

from testyard.core.engine.jobs import Supplier
from testyard.core.store import database
from testyard.core.store.database import StoreError


def test_log_records_are_bounded_unless_a_test_reads_them(project):
    project.tests("""
        import logging, tracemalloc
        def talk(lines):
            for number in range(lines):
                logging.warning("line %d %s", number, f"{number:50000}")
        def test_talks():
            tracemalloc.start()
            talk(1000)
            assert tracemalloc.get_traced_memory()[1] < 50e6
        @pytest.mark.parametrize("n", range(8))
        def test_each_talks_a_little(n): talk(60)
        def test_nothing_is_left_of_that(): assert tracemalloc.get_traced_memory()[0] < 10e6
        def test_reads(caplog):
            talk(200)
            assert len(caplog.records) == caplog.text.count("line ") == 200
        def test_fails():
            talk(200)
            logging.error("the last word")
            assert False
    """)
    run = project.run()
    assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == ["test_fails"]
    detail = run.tests["test_a.py::test_fails"]["detail"]
    assert "line 0 " in detail and "the last word" in detail


def test_a_job_that_cannot_be_written_waits_for_room(project, monkeypatch):
    write, failures = Supplier.write, [OSError(errno.EDQUOT, "full"), OSError(errno.ENOSPC, "full")]

    def write_or_fail(*args):
        if failures:
            raise failures.pop()
        write(*args)

    monkeypatch.setattr(Supplier, "write", write_or_fail)
    project.config('[[stage]]\nname = "a"\ncommand = "true"')
    assert (project.run().outcomes, failures) == ({"a": "passed"}, [])


def test_only_a_full_disk_counts_as_an_outage(tmp_path, monkeypatch):
    with pytest.raises(StoreError, match="No space left"), database.full_disk_as_outage():
        os.write(full := os.open("/dev/full", os.O_WRONLY), b"x")
    os.close(full)
    with pytest.raises(FileNotFoundError), database.full_disk_as_outage():
        (tmp_path / "gone").read_text()
    database.require_room(tmp_path)
    monkeypatch.setattr(database, "LEAST_ROOM", shutil.disk_usage(tmp_path).total + 1)
    with pytest.raises(StoreError, match="is full"):
        database.require_room(tmp_path)
