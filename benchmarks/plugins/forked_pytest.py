"""Imports the libraries that are named once, and then forks a pytest for each line of input.

That makes hundreds of short runs affordable. No timed run goes through here.
"""

import importlib
import json
import os
import resource
import signal
import sys

import pytest


def _too_long(*_):
    pytest.fail("out of processor time")


def _run(args: list[str], seconds: int, log: str) -> int:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    # A mutant may loop or allocate for ever.
    signal.signal(signal.SIGXCPU, _too_long)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    importlib.invalidate_caches()
    return pytest.main(args)


for name in sys.argv[1:]:
    importlib.import_module(name)
for line in sys.stdin:
    if not (child := os.fork()):
        status = 99
        try:
            status = _run(**json.loads(line))
            sys.stdout.flush()
        finally:
            os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
