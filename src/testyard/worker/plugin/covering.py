"""Lets pytest-cov measure this process into a folder of its own, and report and judge nothing.

`outputs` starts it. The folder is a *part*: coverage's data files, the settings, and a journal that
names the source of each measured file. `combine` joins the parts of a run, on any machine, so the
attempt keeps those sources too.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import shutil
from argparse import Namespace
from collections.abc import Iterable
from hashlib import sha256
from io import FileIO
from pathlib import Path
from typing import Any

import coverage
import pytest

from ..combine import DATA, JOURNAL, REPORT_KEYS, SETTINGS, SOURCES
from ..events import Covering
from ..folder import write_whole
from ..masking import holds_secret, prefixes
from . import Wrapper
from .outputs import Outputs

_DEFAULTS = {"html": "html_dir", "xml": "xml_output", "json": "json_output", "lcov": "lcov_output"}
_OF_A_CHILD = re.compile(r"\.(pid)?\d+\.\w+(\.H\w+h)?$")  # how coverage ends a parallel file's name


class CoverageKeeper:
    """Make it before pytest-cov starts, and `attach` it before any of the user's code runs."""

    def __init__(self, outputs: Outputs, options: Namespace) -> None:
        self._outputs, self._mask = outputs, outputs.namer.mask
        self._part = outputs.task.attempt.coverage / outputs.name
        self._part.mkdir(parents=True, exist_ok=True)
        self._data_file = ""  # that the project names
        self._cwd = os.getcwd()
        self._saved: dict[str, set[object]] = {}  # lines or arcs, by file
        self._sizes: dict[str, int] = {}
        self._digests: dict[str, str] = {}
        self._seen: set[str] = set()  # the data files of children
        self._is_open = False
        vars(options).update(numprocesses=0, distload=False, dist="no")  # or it awaits xdist
        self._init = coverage.Coverage.__init__
        worker = [f"{one}*" for one in prefixes(str(outputs.task.attempt.worker))]

        # pytest-cov makes its objects and erases their data file in one step.
        def redirected(cov: Any, *args: Any, **keywords: Any) -> None:
            self._init(cov, *args, **keywords)
            self._data_file = self._data_file or os.path.abspath(cov.config.data_file)
            cov.config.data_file = str(self._part / DATA)
            cov.config.run_omit = [*(cov.config.run_omit or ()), *worker]

        coverage.Coverage.__init__ = redirected  # type: ignore[method-assign,assignment]

    def attach(self, config: pytest.Config) -> None:
        coverage.Coverage.__init__ = self._init  # type: ignore[method-assign]
        plugin: Any = config.pluginmanager.get_plugin("_cov")
        self._plugin, self._controller = plugin, plugin.cov_controller
        cov = self._cov = self._controller.cov
        # These children read the config anew. Others must not inherit our file: they may erase it.
        if "multiprocessing" in (cov.config.concurrency or ()):
            os.environ["COVERAGE_FILE"] = cov.config.data_file
        if self._mask:
            switch = cov.switch_context
            cov.switch_context = lambda context: switch(self._mask.text(context))
        cov._warn_unimported_source = cov._warn_no_data = False  # another process may have some
        config.pluginmanager.register(self)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Wrapper:
        self._open()
        outcome = yield
        if not outcome.excinfo:
            self._close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self) -> Wrapper:
        """A session that has stopped early tears its fixtures down only now."""
        yield
        self._close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Wrapper:
        """A test that has its result never runs again, so its lines must outlive a crash."""
        yield
        try:
            self._save_news()
        except Exception as error:  # A fixture may have patched anything.
            self._note({"behind": type(error).__name__})

    def _open(self) -> None:
        """Only now, since a conftest may change the options."""
        options, outputs = self._plugin.options, self._outputs
        settings = self._settings(options, self._cov.config)
        write_whole(self._part / SETTINGS, json.dumps(settings).encode())
        self._journal = FileIO(self._part / JOURNAL, "a")
        (self._part.parent / SOURCES).mkdir(exist_ok=True)
        threshold = float(options.cov_fail_under or 0)
        outputs.events.write(Covering(self._subject(self._cov.config), outputs.name, threshold))
        options.cov_fail_under = None
        if not outputs.are_read_in_job:
            options.cov_report = {}
        has_paths = self._cov.config.paths and hasattr(self._cov, "_make_aliases")
        self._aliases = self._cov._make_aliases() if has_paths else None
        # It writes as the real collector does, but takes nothing away from the tests' threads.
        self._writer = copy.copy(self._cov._collector)
        self._writer.tracers, self._writer._activity = [], lambda: True
        self._is_open = True

    def _subject(self, config: Any) -> str:
        """The same for all the processes that measure the same code in the same way."""
        names = (*(config.source or ()), *getattr(config, "source_pkgs", ()))
        paths = (os.path.join(self._cwd, name) for name in names)
        sources = {os.path.normpath(p) if os.path.isdir(p) else n for p, n in zip(paths, names)}
        places = (*sources, config.config_file or "", self._cwd if config.relative_files else "")
        facts = [sorted(map(self._outputs.portable, places)), bool(config.branch)]
        return sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def _settings(self, options: Namespace, config: Any) -> dict[str, Any]:
        """As they are after plugins and variables have had their say."""
        outputs, asked = self._outputs, options.cov_report

        def destination(path: str) -> str:
            return outputs.destination(os.path.join(self._cwd, path))

        def portable(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(portable, value))
            return outputs.portable(value) if isinstance(value, str) else value

        reports = []
        for kind, to in (asked if isinstance(asked, dict) else dict.fromkeys(asked)).items():
            to = to or (getattr(config, _DEFAULTS[kind]) if kind in _DEFAULTS else "")
            if kind.startswith("term") or not to:
                reports.append([kind, to])
            elif path := destination(to):
                reports.append([kind, path])
        precision = getattr(options, "cov_precision", None)
        return {
            "cwd": outputs.portable(self._cwd),
            "data_file": destination(self._data_file),
            "append": options.cov_append,
            "not_on_fail": options.no_cov_on_fail,
            "precision": config.precision if precision is None else precision,
            "reports": reports,
            "config": {k: portable(v) for k, v in vars(config).items() if REPORT_KEYS.fullmatch(k)},
        }

    def _save_news(self) -> None:
        news = {}
        for file, seen in self._cov._collector.data.copy().items():
            if len(seen) != self._sizes.get(file, 0):
                now, saved = set(seen), self._saved.setdefault(file, set())
                news[file], self._sizes[file] = now - saved, len(now)
                saved |= now
        names = set(map(self._cov._file_mapper, news))
        if news:
            self._writer.data = news
            self._writer.flush_data()
        own = self._cov._data.data_filename()
        for file in {str(one) for one in self._part.glob(f"{DATA}.*")} - self._seen - {own}:
            with contextlib.suppress(coverage.CoverageException):  # it is being written
                names |= (measured := _measured_in(file))
                self._seen.update([file] if measured else ())
        if names := names - self._digests.keys():
            self._note({"files": self._keep_sources(names, self._aliases)})

    def _close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if self._controller.cov is self._cov:  # pytest-cov finishes only a loop that has ended
            self._controller.finish()
        combined = self._controller.cov
        if strays := self._strays():
            combined.combine(strays)
            combined.save()
        files = self._keep_sources(combined.get_data().measured_files(), None)
        self._note({"files": files, "whole": True})
        if self._outputs.are_read_in_job:
            self._leave_in_place()

    def _strays(self) -> list[str]:
        """Claims the data of children that have started coverage by the project's own config."""
        named, claimed = Path(self._data_file), []
        began = self._outputs.task.attempt.job.stat().st_mtime
        for file in named.parent.glob(f"{named.name}.*"):
            with contextlib.suppress(OSError):  # another process has claimed it
                if _OF_A_CHILD.search(file.name) and file.stat().st_mtime >= began:
                    claimed.append(str(shutil.move(file, self._part / f"stray{file.name}")))
        return claimed

    def _leave_in_place(self) -> None:
        """The data of the attempt so far, for `verify` or as an artifact."""
        draft = coverage.CoverageData(str(self._part / "draft"))
        files = list(self._part.parent.glob(f"*/{DATA}"))
        files += [Path(self._data_file)] if self._controller.cov_append else []
        for file in filter(Path.exists, files):
            with contextlib.suppress(coverage.CoverageException):  # of another kind
                (data := coverage.CoverageData(str(file))).read()
                draft.update(data)
        if (made := self._part / "draft").exists():
            os.makedirs(os.path.dirname(self._data_file), exist_ok=True)
            write_whole(Path(self._data_file), made.read_bytes())
            made.unlink()

    def _keep_sources(self, names: Iterable[str], aliases: Any) -> dict[str, tuple[str, str]]:
        """By its name in the data: each file's portable name, and the digest of its source."""
        files = {}
        for name in names:
            mapped = name
            if aliases:
                with self._controller.ensure_topdir():
                    mapped = aliases.map(name)
            path = os.path.join(self._cwd, mapped)
            if not (self._digests.get(name) and os.path.exists(path)):
                self._digests[name] = self._keep(path)
            files[name] = self._outputs.portable(mapped), self._digests[name]
        return files

    def _keep(self, path: str) -> str:
        try:
            with FileIO(path) as file:
                source = bytearray(file.readall())
        except OSError:
            return ""
        if self._mask and holds_secret(self._mask, source.decode(errors="replace")):
            for start, end in self._mask.spans(bytes(source)):  # so that it still parses
                source[start:end] = re.sub(rb"[\w\x80-\xff]", b"x", source[start:end])
        digest = sha256(source).hexdigest()
        if not (kept := self._part.parent / SOURCES / digest).exists():
            write_whole(kept, bytes(source))
        return digest

    def _note(self, entry: dict[str, Any]) -> None:
        self._journal.write(json.dumps(entry).encode() + b"\n")


def _measured_in(file: str) -> set[str]:
    (data := coverage.CoverageData(file)).read()
    return data.measured_files()
