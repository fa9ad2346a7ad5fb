"""Joins the coverage of a run's processes, writes the data file and the reports, and totals it.

The engine's `coverage` starts this program once, with a request in a file, and reads the answer
from another. `plugin/covering.py` has written the parts, which the code under test could change.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .events import Tail, open_plain_file
from .folder import write_whole
from .places import located, writable

DATA, SETTINGS, JOURNAL = "data", "settings.json", "journal.jsonl"  # in a part
SOURCES = "sources"  # beside the parts, by digest
NO_COVERAGE = 5  # the exit status under a Python that lacks coverage.py 7
# The attributes of coverage's config that bear on a report.
REPORT_KEYS = re.compile(
    r"(exclude|partial|partial_always)_list|(report|html|xml|json|lcov|show|skip)_\w+|precision"
    r"|sort|format|relative_files|source(_pkgs|_dirs)?|extra_css|plugins|plugin_options"
)
_OWN_JOBS_ONLY = ("extra_css", "plugins", "plugin_options")  # they name files to read or to import
_MOST_DATA, _MOST_TEXT = 4 << 30, 64 << 20


def main(folder: str) -> int:
    try:
        import coverage
    except ImportError:
        return NO_COVERAGE
    if coverage.version_info < (7,):
        return NO_COVERAGE
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000)  # Parsing the sources makes many objects and few cycles.
    request = json.loads(Path(folder, "request.json").read_text())
    answers: dict[str, dict[str, Any]] = {}
    written: set[str] = set()
    for subject, asked in request["subjects"].items():
        work = Path(folder, str(len(answers)))
        work.mkdir()
        try:
            answers[subject] = _Combiner(request, asked, work, written).answer()
        except Exception as error:
            answers[subject] = {"error": f"{error}" or type(error).__name__}
    write_whole(Path(folder, "answer.json"), json.dumps(answers).encode())
    return 0


class _Combiner:
    """For the parts that have measured one subject."""

    def __init__(
        self, request: dict[str, Any], asked: dict[str, Any], work: Path, written: set[str]
    ) -> None:
        self._request, self._asked, self._work, self._written = request, asked, work, written
        self._tree: str = request["tree"]
        self._sources: dict[str, Path | None] = {}  # by absolute path
        self._installed: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []  # for the user
        self._faults: list[str] = []  # for which the total is unknown
        self._unwritten: list[str] = []

    def answer(self) -> dict[str, Any]:
        from coverage.exceptions import NoDataError
        from coverage.results import should_fail_under

        parts = [Path(one) for one in self._asked["parts"]]
        every = [json.loads(_read(part / SETTINGS, _MOST_TEXT)) for part in parts]
        settings = every[0]
        self._cwd = self._tree
        if self._request["writes"]:
            cwd = located(settings["cwd"], self._tree)
            self._cwd = cwd if os.path.isdir(cwd) else self._tree
        os.chdir(self._cwd)
        cov = self._coverage(settings["config"])
        data = cov.get_data()
        if not sum(self._add(data, part) for part in parts):
            self._faults.append("no process of pytest came to its end")
        self._keep_data(data, every)
        if any(map(data.file_tracer, data.measured_files())):
            cov = self._coverage(settings["config"], with_plugins=True)
            cov.load()
        if self._request["has_failed"] and settings["not_on_fail"]:
            return {"unwritten": self._unwritten}
        self._read_kept_sources()
        reports = list(dict.fromkeys(tuple(report) for one in every for report in one["reports"]))
        if len(reports) > 1 and hasattr(cov, "_get_file_reporter"):  # each file is parsed once
            cov._get_file_reporter = functools.cache(cov._get_file_reporter)
        precision, threshold = settings["precision"], self._asked["threshold"]
        try:
            total = self._table(cov, dict(reports), precision) if reports or threshold else None
            for kind, to in reports if self._request["writes"] else ():
                self._write_report(cov, kind, to)
        except NoDataError:
            total = 0.0
            self._lines.append("No data was collected.")
        # pytest-cov passes over such a file, but the tests' own Python may well have parsed it.
        if self._asked["pythons"] != ["{}.{}".format(*sys.version_info)]:
            unparsed = [one for one in cov._warnings if "couldnt-parse" in one]
            self._faults += (one.partition(" (couldnt")[0] for one in unparsed[:1])
        return {
            "total": total,
            "precision": precision,
            "is_low": total is not None and should_fail_under(total, threshold, precision),
            "text": "\n".join(self._lines),
            "error": "; ".join(dict.fromkeys(self._faults)),
            "unwritten": self._unwritten,
        }

    def _coverage(self, config: dict[str, Any], with_plugins: bool = False) -> Any:
        import coverage

        cov = coverage.Coverage(str(self._work / DATA), config_file=False)
        for key, value in config.items():
            if key in _OWN_JOBS_ONLY and not self._request["is_own"]:
                continue
            if isinstance(value, list):
                value = [located(one, self._tree) for one in value]
            if REPORT_KEYS.fullmatch(key) and (with_plugins or key != "plugins"):
                setattr(
                    cov.config, key, located(value, self._tree) if type(value) is str else value
                )
        if with_plugins and self._request["is_own"]:
            sys.path.insert(0, self._cwd)  # as under `python -m pytest`
        elif with_plugins:
            raise ValueError("only the tests' own environment has its plugins of coverage.py")
        return cov

    def _add(self, data: Any, part: Path) -> bool:
        """Returns whether its process came to its end."""
        import coverage

        entries = [json.loads(line) for line in Tail(part / JOURNAL).lines()]
        is_whole = any(entry.get("whole") for entry in entries)
        if not is_whole and any("behind" in entry for entry in entries):
            self._faults.append("a process that died had not saved the lines of all its tests")
        names = {}
        for entry in entries[-1:] if is_whole else entries:
            for name, (portable, digest) in entry.get("files", {}).items():
                names[name] = self._meet(portable, digest, part.parent / SOURCES)
        files = sorted(part.glob(DATA if is_whole else f"{DATA}*"))
        if names and not files:
            raise OSError(f"the data in {part} is gone")
        for file in files:
            copy = self._work / f"part-{os.urandom(8).hex()}"
            with _opened(file, _MOST_DATA) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            (one := coverage.CoverageData(str(copy))).read()
            # Any other file was first met in the test that died, which has no pass from here.
            unknown = one.measured_files() - names.keys()
            self._sources.update((os.path.join(self._cwd, name), None) for name in unknown)
            if one.measured_files():
                data.update(one, map_path=lambda name: names.get(name, name))
            copy.unlink()
        return is_whole

    def _meet(self, portable: str, digest: str, sources: Path) -> str:
        """Returns the file's name in the combined data."""
        name = located(portable, self._tree)
        if not re.fullmatch("[0-9a-f]{64}", digest):
            self._sources.setdefault(os.path.join(self._cwd, name), None)
            return name
        if "/site-packages/" in name:  # each job may have installed it somewhere else
            name = self._installed.setdefault((name.rpartition("/site-packages/")[2], digest), name)
        path, source = os.path.join(self._cwd, name), sources / digest
        known = self._sources[path] = self._sources.get(path) or source
        if known.name != digest and _count_lines(known) != _count_lines(source):
            self._faults.append(f"the jobs had different sources for {name}")
        return name

    def _read_kept_sources(self) -> None:
        """The reports are of the code that was tested, which this machine may not have."""
        from coverage import python
        from coverage.exceptions import NoSource
        from coverage.phystokens import source_encoding

        def source_of(path: str) -> str:
            if kept := self._sources.get(path):
                try:
                    source = _read(kept, _MOST_TEXT)
                except OSError:
                    self._faults.append(f"the source of {path} is gone")
                    raise NoSource(path) from None
            elif path not in self._sources and self._request["writes"] and os.path.isfile(path):
                source = Path(path).read_bytes()  # of data that is appended to
            else:
                raise NoSource(path)
            source = source.replace(b"\f", b" ").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            text = source.decode(source_encoding(source), "replace")
            return text if text.endswith("\n") or not text else f"{text}\n"

        python.get_python_source = source_of  # type: ignore[assignment]

    def _keep_data(self, data: Any, every: list[dict[str, Any]]) -> None:
        import coverage

        names = {one["data_file"]: one["append"] for one in every if one["data_file"]}
        for name, appends in names.items() if self._request["writes"] else ():
            with self._writing(name):
                path = writable(name, self._tree, self._request["within"])
                if (appends or path in self._written) and os.path.exists(path):
                    (before := coverage.CoverageData(path)).read()
                    if appends:
                        data.update(before)
                    elif before.has_arcs() == data.has_arcs():  # another subject's, of this run
                        before.update(data)
                        continue
                if not appends:
                    self._claim(path)
                data.measured_contexts()  # which makes the file, if there was nothing to add
                write_whole(Path(path), Path(data.data_filename()).read_bytes())

    def _table(self, cov: Any, reports: dict[str, str], precision: int) -> float:
        table = io.StringIO()
        total: float = cov.report(
            file=table,
            ignore_errors=True,
            precision=precision,
            show_missing="term-missing" in reports or None,
            skip_covered="skip-covered" in reports.values() or None,
        )
        if {"term", "term-missing"} & reports.keys():
            self._lines.append(table.getvalue().rstrip())
        return total

    def _write_report(self, cov: Any, kind: str, to: str) -> None:
        if kind.startswith("term"):
            return
        with self._writing(to or kind):
            if not to and self._request["within"]:
                raise OSError("give it a folder in the project")
            path = to and writable(to, self._tree, self._request["within"])
            if kind in ("annotate", "html"):
                write = cov.annotate if kind == "annotate" else cov.html_report
                write(ignore_errors=True, directory=path or None)
            elif kind in ("markdown", "markdown-append"):
                with open(path, "w" if kind == "markdown" else "a") as file:
                    cov.report(ignore_errors=True, file=file, output_format="markdown")
            else:
                writers = {"xml": cov.xml_report, "json": cov.json_report, "lcov": cov.lcov_report}
                writers[kind](ignore_errors=True, outfile=path)
            if path and kind != "markdown-append":
                self._claim(path)
            where = os.path.relpath(path, self._tree) if path.startswith(self._tree) else path
            self._lines.append(f"Wrote {kind} to {where or 'the folders of the sources'}")

    def _claim(self, path: str) -> None:
        if path in self._written:
            self._lines.append(f"Other --cov options have written {path} too. Give each its own.")
        self._written.add(path)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._unwritten.append(f"{located(name, self._tree)}: {error.strerror or error}")


def _opened(path: Path, most: int) -> io.BufferedReader:
    """The engine has resolved the attempt's folder, so any link is the job's."""
    if os.path.realpath(path) != str(path):
        raise OSError(f"{path} is behind a link")
    file = open(open_plain_file(path), "rb")  # noqa: SIM115
    if os.fstat(file.fileno()).st_size > most:
        file.close()
        raise OSError(f"{path} is too large")
    return file


def _read(path: Path, most: int) -> bytes:
    with _opened(path, most) as file:
        return file.read(most)


def _count_lines(path: Path) -> int:
    """A generated file may differ in a date or a path, and yet have the same lines."""
    return _read(path, _MOST_TEXT).count(b"\n")
