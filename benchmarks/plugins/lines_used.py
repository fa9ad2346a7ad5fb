"""A pytest plugin that writes to $LINES_USED which lines each test file runs, and what it opens.

Mutants are drawn from these. It shares no code with testyard's recorder, whose check it serves.
"""

import json
import os
import sys
from collections import defaultdict

import pytest

_ROOT, _TOOL = os.getcwd() + os.sep, sys.monitoring.COVERAGE_ID
_users: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
_current = ""  # This stands for what runs before the first test.


def _line(code, number):
    if code.co_filename.startswith(_ROOT):
        _users[code.co_filename.removeprefix(_ROOT)][number].add(_current)
    return sys.monitoring.DISABLE


def _audit(event, args):
    if event == "open" and isinstance(args[0], str | os.PathLike):
        path = os.path.abspath(args[0])
        if path.startswith(_ROOT):
            _users[path.removeprefix(_ROOT)][0].add(_current)


sys.monitoring.use_tool_id(_TOOL, __name__)
sys.monitoring.register_callback(_TOOL, sys.monitoring.events.LINE, _line)
sys.monitoring.set_events(_TOOL, sys.monitoring.events.LINE)
sys.addaudithook(_audit)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    global _current
    if _current != (file := item.nodeid.partition("::")[0]):
        _current = file
        sys.monitoring.restart_events()


def pytest_unconfigure():
    sys.monitoring.set_events(_TOOL, 0)
    with open(os.environ["LINES_USED"], "w") as file:
        json.dump(_users, file, default=sorted)
