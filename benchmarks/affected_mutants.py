"""Holds testyard's choice of files against what plain pytest finds, for each mutant."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from affected_projects import Clone, Project, cached, file_of
from mutations import Mutant, draw
from real_suites import git

COUNTS = {"body": 55, "module": 35, "data": 10}
_REAL_RUN_EVERY = 25  # mutants
_PATIENCE = 45  # processor seconds for one run of pytest


def try_mutants(project: Project, chosen: argparse.Namespace) -> None:
    if names := " or ".join(project.no_judges):
        project = replace(project, args=(*project.args, "-k", f"not ({names})"))
    clone = Clone(project, "mutants", chosen)
    clone.check_out(project.last)
    entries = [*clone.files(), *project.readers]
    users = _lines_used(clone, entries)
    clone.clean()
    tracked = set(git(clone.folder, "ls-files").splitlines())
    users = {path: lines for path, lines in users.items() if path in tracked}
    data = sorted(path for path in users if not path.endswith(".py")) or ["pyproject.toml"]
    # With the data inert, only the record can select the tests that read it. Without groups,
    # no file runs just for its neighbour's sake.
    clone.configure(entries, inert=[*project.inert, *data], isolate="file")
    if not (clone.work / "saved").exists():
        if clone.testyard("run", "-j", "1")["verdict"] != "passed":
            raise SystemExit(f"{project.name} fails without a mutant: see {clone.log}")
        clone.save_state()
    clone.restore_state()
    if ran := set(map(file_of, entries)) - clone.reused_files():
        print(f"  Without a mutant, testyard would run {ran}", file=sys.stderr)
    with clone.forking(PYTHONDONTWRITEBYTECODE="1") as run:
        status, tests = run(entries, _PATIENCE)
        if status:
            raise SystemExit(f"{project.name} fails without a mutant: see {clone.log}")
        seconds = Counter[str]()
        for test, one in tests.items():
            seconds[file_of(test)] += one["seconds"]
        entries.sort(key=lambda entry: seconds[file_of(entry)])  # A failure comes soonest so.
        for number, mutant in enumerate(draw(clone.folder, users, data, COUNTS)[: chosen.mutants]):
            judge = partial(_judge, clone, run, entries, mutant, number % _REAL_RUN_EVERY == 0)
            cached(clone.work / f"mutant-{number}.json", judge)


def _lines_used(clone: Clone, entries: list[str]) -> dict[str, Any]:
    path = clone.work / "lines.json"
    if not path.exists():
        clone.pytest("-p", "lines_used", *entries, LINES_USED=str(path))
    return cached(path, dict)


def _judge(
    clone: Clone, run: Callable, entries: list[str], mutant: Mutant, is_sample: bool
) -> dict[str, Any]:
    with _applied(mutant, clone.folder / mutant.path):
        clone.clean()
        selected = set(map(file_of, entries)) - clone.reused_files()
        likely = [one for one in entries if file_of(one) in mutant.users] or entries[:1]
        left_out = [one for one in entries if file_of(one) not in selected and one not in likely]
        for part in filter(None, (likely[:1], likely[1:], left_out)):
            status, tests = run(part, _PATIENCE)
            if status:
                break
        failed = {file_of(test) for test, one in tests.items() if one["outcome"] == "failed"}
        # A broken config or conftest.py stops any pytest before its first test.
        is_shown = bool(failed & selected or (status in (3, 4) and not tests and selected))
        verdict, real = "caught" if status else "survived", None
        if status and (is_sample or not is_shown):
            clone.clean()
            real = clone.testyard("run", "--affected", "-j", "1", "-x")["verdict"]
            verdict = "MISSED" if real == "passed" else "caught"
            clone.restore_state()
    print(f"  {verdict}: {mutant.how} in {mutant.path} at {mutant.start}", file=sys.stderr)
    return {
        "mutant": mutant._asdict(),
        "verdict": verdict,
        "status": status,
        "failed": sorted(failed),
        "selected": sorted(selected),
        "real": real,
    }


@contextmanager
def _applied(mutant: Mutant, path: Path) -> Iterator[None]:
    old, stat = path.read_bytes(), path.stat()
    path.unlink() if mutant.text is None else path.write_bytes(mutant.applied_to(old))
    try:
        yield
    finally:
        path.write_bytes(old)
        path.chmod(stat.st_mode)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # Its bytecode holds again.


def report(project: Project, chosen: argparse.Namespace) -> None:
    found = [cached(one, dict) for one in Clone(project, "mutants", chosen).work.glob("mutant-*")]
    for kind in COUNTS if found else ():
        ones = [one for one in found if one["mutant"]["kind"] == kind]
        verdicts = Counter(one["verdict"] for one in ones)
        real = sum(one["real"] is not None for one in ones)
        spared = sum(not {*one["mutant"]["users"]} <= {*one["selected"], ""} for one in ones)
        print(
            f"mutants, {kind}: {verdicts['caught']} caught ({real} by a real run),"
            f" {verdicts['MISSED']} missed, {verdicts['survived']} survived;"
            f" for {spared}, a file that uses the changed code is left out"
        )
