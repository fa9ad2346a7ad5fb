"""Turns off the options of pytest and xdist that one process cannot honour, and says so.

`session` calls it with the options as pytest has read them, from whatever source. Those that
testyard honours for the whole run were read before planning, in `cli/pytest_options.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..events import Problem
from ..job import PytestStep
from ..task import Task

_RUNS_NO_TEST = (
    "help",
    "version",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
    "collectonly",
    "setuponly",
    "setupplan",
)
_STEPWISE = "--sw is turned off; use -x and then -x --lf"
_ELSEWHERE = "has no effect, since xdist starts no workers here; use stages for other machines"
_SCHEDULING = "has no effect, since testyard starts the processes and shares the tests out"
# By pytest's name for an option's value: what it is set to, and the note if it was given.
_TURNED_OFF: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), (False, _STEPWISE)),
    "looponfail": (False, "--looponfail is turned off; run again with --lf"),
    "pastebin": (None, "--pastebin is turned off, since it would send output that is not masked"),
    "tx": ([], f"--tx {_ELSEWHERE}"),
    "px": ([], f"--px {_ELSEWHERE}"),
    "rsyncdir": ([], f"--rsyncdir {_ELSEWHERE}"),
    "rsyncignore": ([], f"--rsyncignore {_ELSEWHERE}"),
    "maxworkerrestart": (None, f"--max-worker-restart {_SCHEDULING}"),
    "maxschedchunk": (None, f"--maxschedchunk {_SCHEDULING}"),
    "ramp": (0, f"--ramp {_SCHEDULING}"),
}
_OF_ONE_PROCESS = {
    "log_file": "--log-file",
    "debug": "--debug",
    "session_timeout": "--session-timeout",
}


def take_over(option: Any, task: Task) -> list[Problem]:
    problems = [Problem("note", note) for note in dict.fromkeys(_notes(vars(option), task))]
    if any(getattr(option, name, False) for name in _RUNS_NO_TEST):
        fix = "Give such options to pytest itself, or see: testyard plan"
        problems.append(Problem("misuse", "with these options pytest runs no test", fix))
    vars(option).update({name: off for name, (off, _) in _TURNED_OFF.items() if name in option})
    # Each process would choose by what the one before it has just written to the cache.
    option.lf, option.maxfail = False, 0
    return problems


def _notes(given: dict[str, Any], task: Task) -> Iterator[str]:
    taken = task.job.options
    yield from (note for name, (_, note) in _TURNED_OFF.items() if given.get(name))
    if given.get("dist") == "each":
        yield "--dist each has no effect: each test runs once; use a stage for each environment"
    if given.get("maxfail") and not taken.maxfail:
        yield "-x and --maxfail are turned off here, so that one run shows all the failures"
    if given.get("lf") and not taken.last_failed:
        yield "--lf is turned off here; give it to testyard run itself"
    if given.get("numprocesses") not in (None, 0, 1) and not taken.processes:
        yield "-n is turned off here; use -j on this machine, or the stage's shards or processes"
    assert isinstance(task.step, PytestStep)
    if (given.get("failedfirst") or given.get("newfirst")) and (
        taken.is_shared or task.step.suite.ordered
    ):
        yield "--ff and --nf may not hold, since testyard orders these tests itself; see --lf"
    if taken.is_shared or task.announced:
        flags = (flag for name, flag in _OF_ONE_PROCESS.items() if given.get(name))
        yield from (f"{flag} holds for each of several pytest processes alone" for flag in flags)
