"""The worker travels as one zip, and the tests notice no difference."""

import subprocess
import sys

from testyard.worker.folder import AttemptFolder, zipapp


def test_a_python_without_our_bytecode_caches_its_own_beside_the_zip(tmp_path):
    (worker := tmp_path / "worker.zip").write_bytes(zipapp())
    cache = tmp_path / "worker.zip.cache"

    def compiled(*flags):
        command = [sys.executable, "-I", *flags, worker, "supervise", tmp_path / "absent"]
        assert b"FileNotFoundError" in subprocess.run(command, capture_output=True).stderr
        return {file: file.stat().st_mtime_ns for file in cache.rglob("*.pyc")}

    assert not compiled()
    assert (first := compiled("-O")) and compiled("-O") == first


def test_an_older_attempt_keeps_the_worker_that_can_read_its_job(tmp_path):
    (older := tmp_path / "testyard_worker/__main__.py").parent.mkdir()
    older.touch()
    assert AttemptFolder(tmp_path).worker == older


def test_the_stacks_of_a_hung_test_show_none_of_our_frames(project):
    project.config("[tests]\ntimeout = '2s'\n")
    project.tests("def test_hangs(): __import__('time').sleep(60)")
    said = project.run().stdout
    assert "in test_hangs" in said and "runpy" not in said and "worker.zip" not in said


def test_a_test_can_spawn_and_read_the_stack(project):
    project.tests("""
        def test_a():
            import inspect, multiprocessing, sys
            assert inspect.stack() and not any("worker.zip" in one for one in sys.path)
            child = multiprocessing.get_context("spawn").Process(target=print)
            child.start()
            child.join()
            assert child.exitcode == 0
    """)
    assert project.run().status == 0
