"""Keeps a unit's pytest to the unit's own files.

Its command line is that of the whole suite, so pytest's own rules still decide what is a test. A
file of another unit is never imported, and neither is a `conftest.py` off the way to its own.
"""

from __future__ import annotations

from pathlib import Path

import pytest

from ..ids import scopes_of
from ..job import Suite
from .naming import ItemNamer


class UnitFilter:
    def __init__(self, suite: Suite, namer: ItemNamer) -> None:
        self._namer = namer
        self._only, self._others = set(suite.only), set(suite.others)
        self._way = {scope for file in suite.only for scope in scopes_of(file)}
        self.searched: set[str] = set()  # the folders in which pytest has looked for tests
        self.passed_over: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if not self._only:
            self.searched.add(self._namer.file(collection_path.parent))
            return None
        name = self._namer.file(collection_path)
        # pytest 7 makes a package of `__init__.py`.
        is_package = collection_path.name == "__init__.py"
        is_on_way = (self._namer.file(collection_path.parent) if is_package else name) in self._way
        return None if is_on_way or set(name.split("/")) == {".."} else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> object:
        if not self.is_of_another(collector):
            return None
        self.passed_over.add(self._namer.file(collector.path))
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def is_of_another(self, collector: pytest.Collector) -> bool:
        if not isinstance(collector, pytest.File) or isinstance(collector, pytest.Package):
            return False
        file = self._namer.file(collector.path)
        return file not in self._only if self._only else file in self._others
