"""What a suite that was written for pytest-xdist relies on, whether that is installed or not.

Processes that run side by side are told apart in the same ways, and tests that xdist would keep in
one process stay in one. xdist itself is turned off.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import pytest

from ..ids import file_of
from ..job import WORKER_VARIABLE, Peers
from ..masking import is_installed
from ..task import Task
from . import Wrapper

_KEPT_TOGETHER: dict[str, Callable[[str], str]] = {
    "loadfile": file_of,
    "loadscope": lambda test: test.partition("[")[0].rpartition("::")[0],
}


class AsUnderXdist:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._peers = task.job.peers
        self._worker = task.env[WORKER_VARIABLE] if self._peers else "master"

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if self._peers and not config.option.basetemp:
            # Suites make a thing once for all processes in the folder above `getbasetemp()`.
            name = f"popen-{self._worker}-{self._task.rank}"
            config.option.basetemp = os.path.join(self._task.shared_tmp, name)
        if not hasattr(config.option, "numprocesses"):
            config.addinivalue_line("markers", "xdist_group(name): run these tests in one process")
            config.pluginmanager.register(_Fixtures(self._worker, self._task))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        """Only the tests see `workerinput`. Plugins would leave their work to a controller."""
        if not self._peers:
            yield
            return
        node = _Node(session.config, self._worker, self._peers)
        # This process has done a controller's part of `pytest_configure`, so it goes on as one.
        node.call("pytest_configure_node")
        with node.as_worker():
            yield
        if node.workeroutput:  # Without any, a hook may look for what only a worker's hooks put in.
            node.call("pytest_testnodedown", error=None)
        # A loop that was cut short leaves its fixtures to `pytest_sessionfinish`.
        state: Any = session._setupstate
        state.teardown_exact = node.as_worker()(state.teardown_exact)


class _Node:
    """What a controller's hooks are given for a worker."""

    def __init__(self, config: pytest.Config, worker: str, peers: Peers) -> None:
        self.config = config
        self.gateway = SimpleNamespace(id=worker)
        given = {"workerid": worker, "workercount": peers.count, "testrunuid": peers.uid}
        self.workerinput = {**given, "mainargv": sys.argv}
        self.workeroutput: dict[str, object] = {}

    def call(self, name: str, **arguments: object) -> None:
        """Only the project's own hooks. Installed plugins know that xdist is turned off."""
        if hook := getattr(self.config.hook, name, None):
            hooks = hook.get_hookimpls()
            installed = [one.plugin for one in hooks if is_installed(inspect.getfile(one.function))]
            self.config.pluginmanager.subset_hook_caller(name, installed)(node=self, **arguments)

    @contextlib.contextmanager
    def as_worker(self) -> Iterator[None]:
        shown = {"workerinput": self.workerinput, "workeroutput": self.workeroutput}
        vars(self.config).update(shown)
        try:
            yield
        finally:
            for name in shown:
                vars(self.config).pop(name, None)


class _Fixtures:
    def __init__(self, worker: str, task: Task) -> None:
        self._worker = worker
        self._uid = task.job.peers.uid if task.job.peers else os.urandom(16).hex()

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        """`gw0`, `gw1` and so on for processes that run side by side, and else `master`."""
        return self._worker

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        """The same in all processes of a run."""
        return self._uid


def ties_of_mode(dist: str, tests: list[str]) -> list[list[str]]:
    """The tests that the project's `--dist` keeps together."""
    ties = defaultdict(list)
    for test in tests if dist in _KEPT_TOGETHER else ():
        ties[_KEPT_TOGETHER[dist](test)].append(test)
    return list(ties.values())


def marked_groups(items: Mapping[str, pytest.Item]) -> list[list[str]]:
    """The tests of each `xdist_group`."""
    groups = defaultdict(list)
    for test, item in items.items():
        for mark in item.iter_markers("xdist_group"):
            name = mark.args[0] if mark.args else mark.kwargs.get("name", "default")
            groups[str(name)].append(test)
    return list(groups.values())
