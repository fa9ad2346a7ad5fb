"""Bounds what pytest keeps of `logging`: every record of a test, and their text to the end."""

from __future__ import annotations

import io
import logging
from typing import Any

import pytest

from ..events import MAX_TEXT, clip
from .hooks import Wrapper

MAX_RECORDS = 10_000  # of one phase of a test
MAX_CHARACTERS = 4 << 20
_KEPT_OF_A_PASS = 4 << 10


class RecordLimit:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None
        self._reports: list[pytest.TestReport] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if plugin := session.config.pluginmanager.get_plugin("logging-plugin"):
            self._bound(plugin.report_handler, serves_caplog=False)
            self._bound(plugin.caplog_handler, serves_caplog=True)

    def _bound(self, handler: Any, serves_caplog: bool) -> None:
        def make_room(_: logging.LogRecord) -> bool:
            is_full = len(handler.records) > MAX_RECORDS or handler.stream.tell() > MAX_CHARACTERS
            if is_full and not (serves_caplog and self._uses_caplog()):
                with handler.lock:
                    del handler.records[:-100]
                    kept = clip(handler.stream.getvalue(), 4 * MAX_TEXT)
                    handler.stream = io.StringIO()
                    handler.stream.write(kept)
            return True

        handler.addFilter(make_room)

    def _uses_caplog(self) -> bool:
        """Such a test may assert that some record is absent, so it must see them all."""
        request = getattr(self._item, "_request", None) or self._item
        return "caplog" in getattr(request, "fixturenames", ())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.sections:
            self._reports.append(report)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        self._item, self._reports = item, []
        yield
        # Only now, when every plugin has had the whole of it.
        for report in self._reports:
            limit = MAX_TEXT if report.failed else _KEPT_OF_A_PASS
            report.sections = [
                (title, clip(text, limit) if title.startswith("Captured log") else text)
                for title, text in report.sections
            ]
        item._report_sections[:] = [one for one in item._report_sections if one[1] != "log"]
