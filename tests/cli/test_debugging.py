"""`--pdb`, `--trace` and `breakpoint()`, on a real terminal and without one."""

import fcntl
import os
import pty
import select
import subprocess
import sys
import termios

import pytest
from harness import wait_for


class Terminal:
    def __init__(self, *args):
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "testyard", "run", *args],
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            env={**os.environ, "TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self._slave, self._unread = slave, ""

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            self._unread += os.read(self._master, 1 << 16).decode(errors="replace")
        return self._unread

    def prompt(self):
        """What was shown before the next prompt."""
        wait_for(lambda: "(Pdb) " in self._read())
        shown, _, self._unread = self._unread.partition("(Pdb) ")
        return shown

    def type(self, keys):
        os.write(self._master, keys.encode())

    def status(self):
        wait_for(lambda: (self._read(), self.process.poll() is not None)[1])
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)


@pytest.fixture
def terminal(project):
    opened = []
    yield lambda *args: opened.append(Terminal(*args)) or opened[-1]
    for one in opened:
        one.close()


def test_pdb_opens_at_each_failure_and_quit_ends_the_run(project, terminal, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    project.config('[[stage]]\nname = "A"\nsecrets = ["TOKEN"]\nretries = 1')
    project.tests("""
        def test_a(): token = os.environ["TOKEN"]; print("said", token); assert False
        def test_b(): assert 1 == 2
        def test_c(): pass
    """)
    user = terminal("--pdb")
    assert "assert False" in user.prompt()
    user.type("p token\n")
    assert "hunter2hunter2" in user.prompt()
    user.type("\x03")
    assert "KeyboardInterrupt" in user.prompt()
    user.type("continue\n")
    assert "assert 1 == 2" in user.prompt()
    user.type("quit\n")
    assert user.status() == 1
    run = project("show", "--json")
    assert run.outcomes == {"test_a": "failed", "test_b": "failed", "test_c": "not_run"}
    assert "said ***" in project("logs").stdout
    files = (one for one in (project.root / ".testyard").rglob("*") if one.is_file())
    assert not any(b"hunter2hunter2" in one.read_bytes() for one in files)


def test_breakpoints_take_turns_and_no_timeout_fires(project, terminal):
    project.config('[[stage]]\nname = "A"\nshards = 2\ntimeout = "2s"')
    source = """
        def test_{0}(capfd):
            note("reached")
            breakpoint()
            print("captured")
            assert capfd.readouterr().out == "captured\\n"
    """
    for name in "ab":
        project.tests(source.format(name), f"test_{name}.py")
    user = terminal("-j", "2")
    user.prompt()
    wait_for(lambda: len(project.notes("reached")) == 2)
    user.type("p time.sleep(2.5)\n")
    assert user.prompt().split() == ["p", "time.sleep(2.5)", "None"]
    user.type("c\n")
    user.prompt()
    user.type("c\n")
    assert user.status() == 0
    run = project("show", "--json")
    assert (set(run.outcomes.values()), run.json["partial"]) == ({"passed"}, True)


@pytest.mark.parametrize("keys", ["q\n", "\x04"])
def test_a_test_that_is_quit_has_not_run(project, terminal, keys):
    project.tests("def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass")
    user = terminal("--trace")
    user.prompt()
    user.type("c\n")
    assert "test_b" in user.prompt()
    user.type(keys)
    assert user.status() == 3
    assert list(project("show", "--json").outcomes.values()) == ["passed", "not_run", "not_run"]


def test_without_a_terminal_a_breakpoint_fails_its_test(project):
    project.tests("""
        import io
        def test_plain(): breakpoint()
        @pytest.mark.xfail
        def test_xfail(): breakpoint()
        def test_caught():
            try: breakpoint()
            except BaseException: pass
        def test_types_itself(monkeypatch):
            monkeypatch.setattr(sys, "stdin", io.StringIO("continue\\n"))
            breakpoint()
    """)
    run = project.run()
    assert list(run.outcomes.values()) == ["failed", "failed", "failed", "passed"]
    assert "needs a terminal" in run.tests["test_a.py::test_caught"]["reason"]


def test_quit_stops_the_other_processes_of_its_shard(project, terminal):
    project.config("[tests]\nprocesses = 2")
    project.tests("def test_a():\n    while not noted('b'): time.sleep(0.02)\n    breakpoint()")
    project.tests("def test_b(): hold('b')", "test_b.py")
    user = terminal()
    user.prompt()
    user.type("q\n")
    assert user.status() == 3


def test_a_debugger_stays_open_when_another_process_of_its_shard_ends(project, terminal):
    project.config("[tests]\nprocesses = 2")
    project.tests("def test_a():\n    while not noted('b'): time.sleep(0.02)\n    breakpoint()")
    project.tests("def test_b(): hold('b'); os._exit(1)", "test_b.py")
    user = terminal("-x")
    user.prompt()
    project.release("b")
    user.type("p time.sleep(4)\n")
    assert user.prompt().split() == ["p", "time.sleep(4)", "None"]
    user.type("c\n")
    assert user.status() == 1
    assert project("show", "--json").outcomes == {"test_a": "passed", "test_b": "crashed"}
