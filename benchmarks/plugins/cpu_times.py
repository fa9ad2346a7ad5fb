"""A pytest plugin that writes each test's outcome and processor time to the file $CPU_TIMES.

Wall times would mostly measure what else the machine is doing.
"""

import json
import os
import time

import pytest

_tests: dict[str, dict] = {}
_REPORT = os.environ["CPU_TIMES"]
_clock, _times = time.process_time, os.times  # Tests may mock these.


def _used() -> float:
    return _clock() + sum(_times()[2:4])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    test = _tests[item.nodeid] = {"outcome": "passed"}
    began = _used()
    try:
        return (yield)
    finally:
        test["seconds"] = _used() - began


def pytest_runtest_logreport(report):
    test = _tests[report.nodeid]
    if report.failed:
        test["outcome"] = "failed"
    elif hasattr(report, "wasxfail"):
        test["outcome"] = "xfailed" if report.skipped else "xpassed"
    elif report.skipped and test["outcome"] == "passed" and not hasattr(report, "context"):
        test["outcome"] = "skipped"  # Only the report of a subtest has a context.


def pytest_collectreport(report):
    if not report.passed:
        _tests[report.nodeid] = {"outcome": report.outcome, "seconds": 0}


def pytest_unconfigure():
    with open(_REPORT, "w") as file:
        json.dump(_tests, file)
