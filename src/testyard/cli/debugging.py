"""Lends the user's terminal to the debugger of a test, one at a time.

`runs.py` asks at each tick whether it is lent, and prints nothing meanwhile. The other end is
`worker/plugin/debugger.py`. A loan lasts as long as its connection, so a crash ends it too.
"""

import contextlib
import os
import signal
import socket
import struct
import sys
import termios
from collections.abc import Callable, Iterator
from typing import Any

from testyard.worker import processes
from testyard.worker.job import QUIT, TERMINAL_VARIABLE

_PEER = struct.Struct("3i")  # its process, user and group


def has_terminal() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()  # or it would take the keys from the shell
    except OSError:  # no job control
        return True


class TerminalLender:
    def __init__(self, listener: socket.socket | None) -> None:
        self._listener = listener
        self._borrower: socket.socket | None = None
        self._modes: list[Any] = []
        self._on_interrupt: Any = None
        self._has_quit = False

    def is_lent(self, clear_screen: Callable[[], None]) -> bool:
        if self._borrower:
            try:
                self._has_quit = self._borrower.recv(len(QUIT), socket.MSG_DONTWAIT) == QUIT
            except BlockingIOError:
                return True
            except OSError:
                pass
            self.take_back()
        if self._listener:
            with contextlib.suppress(OSError, termios.error):
                self._answer(self._listener.accept()[0], clear_screen)
        return self._borrower is not None

    def _answer(self, asker: socket.socket, clear_screen: Callable[[], None]) -> None:
        peer = asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        pid, user, _ = _PEER.unpack(peer)
        if self._has_quit or user != os.getuid() or not has_terminal():
            with asker:
                asker.sendall(QUIT if self._has_quit else b"\n")
            return
        clear_screen()
        self._modes = termios.tcgetattr(0)
        socket.send_fds(asker, [b"\n"], [0])
        self._borrower = asker
        # Ctrl-C reaches only us, and is meant for the debugger.
        self._on_interrupt = signal.signal(
            signal.SIGINT, lambda *_: processes.send(pid, signal.SIGINT)
        )

    def take_back(self) -> None:
        if self._borrower:
            self._borrower.close()
            self._borrower = None
            signal.signal(signal.SIGINT, self._on_interrupt)
            with contextlib.suppress(termios.error):  # A killed debugger leaves the echo off.
                termios.tcsetattr(0, termios.TCSANOW, self._modes)


@contextlib.contextmanager
def lending_terminal() -> Iterator[TerminalLender]:
    """The jobs that are launched meanwhile inherit its address."""
    os.environ.pop(TERMINAL_VARIABLE, None)
    if not has_terminal():
        yield TerminalLender(None)
        return
    with socket.socket(socket.AF_UNIX) as listener:
        os.environ[TERMINAL_VARIABLE] = address = f"testyard-terminal-{os.urandom(16).hex()}"
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        lender = TerminalLender(listener)
        try:
            yield lender
        finally:
            lender.take_back()
            del os.environ[TERMINAL_VARIABLE]
