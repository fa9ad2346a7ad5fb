"""Measures the processor time and the bytes that recording takes."""

import argparse
import os
import shutil
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial

from affected_projects import Clone, Project, cached
from measuring import show_ratio
from usage import adopt_orphans

# The recorder has no switch, so each variant is a copy of the source with one edit in this file.
_FILE = "testyard/worker/footprint/keeping.py"
_VARIANTS = {
    "all": ("", ""),
    "no functions": ('"is_unit": ', '"is_unit": False and '),
}


def measure_recording(project: Project, chosen: argparse.Namespace) -> None:
    """The variants run at once on one core, so that they meet the same machine."""
    with ProcessPoolExecutor(len(_VARIANTS)) as pool:
        list(pool.map(partial(_measure, project, chosen), _VARIANTS))


def _measure(project: Project, chosen: argparse.Namespace, variant: str) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    adopt_orphans()
    clone = _clone(project, chosen, variant)
    src, (old, new) = clone.work / "src", _VARIANTS[variant]
    shutil.copytree(chosen.src, src, dirs_exist_ok=True)
    if old not in (text := (src / _FILE).read_text()):
        raise SystemExit(f"{_FILE} no longer has {old}")
    (src / _FILE).write_text(text.replace(old, new))

    def run() -> float:
        clone.check_out(project.last)
        clone.configure(clone.files()[::3])
        clone.pytest("--collect-only", *clone.files()[::3])  # This writes the bytecode.
        shutil.rmtree(clone.work / "home", ignore_errors=True)
        usage, _ = clone.timed_testyard("run", "-j", "1", src=src)
        if usage.status:
            raise SystemExit(f"{project.name} has failed: see {clone.log}")
        return usage.processor

    cached(clone.work / "processor.json", run)


def _clone(project: Project, chosen: argparse.Namespace, variant: str) -> Clone:
    python = max(chosen.env.glob("lib/python3.*"), key=lambda one: len(one.name)).name
    return Clone(project, f"recording-{python}-{variant.replace(' ', '-')}", chosen)


def report(project: Project, chosen: argparse.Namespace) -> None:
    paths = {one: _clone(project, chosen, one).work / "processor.json" for one in _VARIANTS}
    if all(path.exists() for path in paths.values()):
        seconds = {variant: cached(path, float) for variant, path in paths.items()}
        name = f"recording functions ({seconds['all']:.1f} s), to not doing so"
        show_ratio(name, seconds["all"] / seconds["no functions"], 1.15)
    for file in Clone(project, "mutants", chosen).work.glob("saved/*.db"):
        with closing(sqlite3.connect(file)) as database:
            records, trees, tests = database.execute(
                "SELECT (SELECT sum(length(summary) + length(record)) FROM unit_records),"
                " (SELECT sum(length(files)) FROM trees), (SELECT count(*) FROM results)"
            ).fetchone()
        print(f"stored for {tests} tests: {records} bytes of records, and {trees} for the tree")
        show_ratio("  kB a test", (records + trees) / tests / 1000, 2)
