"""Keeps the `<testcase>` that pytest makes of each test, as soon as the test has ended.

`outputs` starts it for `--junitxml`. The engine's `junitxml` writes the run's file from these
records and the verdict.
"""

from __future__ import annotations

import json
import os
from argparse import Namespace
from typing import Any
from xml.etree.ElementTree import Element

import pytest

from ..events import JunitAsked, clip
from . import Wrapper
from .outputs import Outputs

_MOST_TEXT = 1 << 20


def announce(outputs: Outputs, config: pytest.Config, options: Namespace) -> str:
    """Returns the file's destination."""
    path = outputs.destination(os.path.expanduser(os.path.expandvars(options.xmlpath)))
    asked = JunitAsked(
        path,
        outputs.name,
        config.getini("junit_suite_name"),
        options.junitprefix or "",
        os.path.relpath(outputs.namer.root, os.path.realpath(config.rootpath)),
        config.getini("junit_logging"),
        config.getini("junit_log_passing_tests"),
    )
    outputs.events.write(asked)
    return path


def keep_records(outputs: Outputs, config: pytest.Config) -> None:
    plugins = config.pluginmanager.get_plugins()
    log: Any = next((one for one in plugins if hasattr(one, "node_reporters_ordered")), None)
    if log and announce(outputs, config, config.option):
        if not outputs.are_read_in_job:
            log.logfile = config.option.xmlpath = str(outputs.task.path / f"{outputs.name}.xml")
        config.pluginmanager.register(_Recorder(outputs, log))


class _Recorder:
    def __init__(self, outputs: Outputs, log: Any) -> None:
        self._outputs, self._log = outputs, log
        (folder := outputs.task.attempt.junit).mkdir(exist_ok=True)
        self._file = open(folder / outputs.name, "ab", buffering=0)  # noqa: SIM115
        self._properties = 0  # of the suite, that are recorded

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        before = len(self._log.node_reporters_ordered)
        yield
        # pytest makes a second case of a rerun, or of an error in a failed test's teardown.
        cases = [one.to_xml() for one in self._log.node_reporters_ordered[before:]]
        if cases and (test := self._outputs.selector.ids.get(item)):
            self._write(test, cases)

    def pytest_sessionfinish(self) -> None:
        """A session's fixtures may be torn down after its last test."""
        if len(self._log.global_properties) > self._properties:
            self._write("", [])

    def _write(self, test: str, cases: list[Element]) -> None:
        found = (one for case in cases for one in case.iterfind("properties/property"))
        properties = dict.fromkeys((one.attrib["name"], one.attrib["value"]) for one in found)
        children = (one for case in cases for one in case if one.tag != "properties")
        seconds = sum(float(case.attrib["time"]) for case in cases)
        attributes = {name: value for case in cases for name, value in case.items()}
        of_suite = self._log.global_properties[self._properties :]
        self._properties += len(of_suite)
        record = {
            "test": test,
            "attributes": self._masked({**attributes, "time": f"{seconds:.3f}"}),
            "properties": [list(map(self._text, pair)) for pair in properties],
            "of_suite": [list(map(self._text, pair)) for pair in of_suite],
            "children": [[c.tag, self._masked(c.attrib), self._text(c.text)] for c in children],
        }
        self._file.write(json.dumps(record).encode() + b"\n")

    def _masked(self, attributes: dict[str, str]) -> dict[str, str]:
        return {self._text(name): self._text(value) for name, value in attributes.items()}

    def _text(self, text: str | None) -> str:
        mask = self._outputs.namer.mask
        return clip(mask.text(text or "") if mask else text or "", _MOST_TEXT)
