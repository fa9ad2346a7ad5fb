"""The program that lists a CTest folder, reports the collection, and runs what its shard owes."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from .. import events as ev
from ..ids import assign, digest_of
from ..job import CTestStep
from ..masking import Aliases, alias_of, holds_secret, job_secrets, prefixes
from ..task import Task, without_secrets
from . import moving
from .choice import Chooser, of_suite
from .listing import TEST_FILE, CTest, Test, Unusable, groups_of
from .locks import LISTING, Locks, Needs, needs_of
from .options import Options
from .running import Follower

_LOCK_FILE = "testyard.lock"


def main(folder: str, rank: str, node: str) -> int:
    task = Task.load(folder)
    task.place = int(rank), node
    events = task.events()
    signal.signal(signal.SIGINT, lambda *_: sys.exit(2))  # CTest ends with its parent.
    try:
        _Session(task, events).run()
    except Unusable as error:
        events.write(ev.Problem("misuse", *error.args))
    events.write(ev.SessionEnded(0, True))
    return 0


class _Session:
    def __init__(self, task: Task, events: ev.Writer) -> None:
        assert isinstance(task.step, CTestStep)
        self._task = task
        self._events = events
        self._suite = task.step.suite
        self._began = self._heard = time.monotonic()
        self._aliases = Aliases(job_secrets())
        self._ids: set[str] = set()

    def run(self) -> None:
        task, (name,) = self._task, self._suite.paths
        build = Path(os.path.normpath(os.path.join(task.job.tree, name)))
        if not (build / TEST_FILE).is_file():
            fix = "Build it first, with enable_testing() in the top CMakeLists.txt."
            if task.job.snapshot:
                fix += " This job has a private copy, so name it in a needed stage's artifacts."
            raise Unusable(f"there is no {name}/{TEST_FILE}", fix)
        locks = self._locks(build)
        with moving.usable(task, build, self._show_life) as self._place:
            ctest = CTest(self._place.build, Path(tempfile.mkdtemp()), Options.of(self._suite.args))
            with locks.first_free([LISTING]):
                self._began = time.monotonic()
                tests = of_suite(*ctest.tests(self._id_of), self._suite)
            chooser = Chooser(task, self._suite)
            batches = self._batches(self._own(tests), chooser)
            self._prepare([test for batch in batches.values() for test in batch])
            follower = Follower(task, ctest, self._events, chooser.marks)
            while batches:
                with locks.first_free(batches) as needs:
                    if not follower.run(batches.pop(needs)):
                        return

    def _locks(self, build: Path) -> Locks:
        """In the folder if that is shared, since the shards may belong to several commands."""
        if not self._task.job.snapshot:
            with contextlib.suppress(OSError):
                return Locks(build / "Testing" / _LOCK_FILE, self._show_life)
        return Locks(Path(self._task.shared_tmp, _LOCK_FILE), self._show_life)

    def _show_life(self) -> None:
        if time.monotonic() - self._heard > min(5, self._task.import_timeout / 4):
            self._heard = time.monotonic()
            self._events.write(ev.Took(self._task.step.name, []))

    def _id_of(self, name: str) -> str:
        """Folders may each have a test of one name. A name may hold a path that is this job's."""
        job = self._task.job
        for path in filter(None, (self._place.link, job.snapshot and str(self._task.attempt.copy))):
            name = name.replace(path, job.original or ".")
        if holds_secret(self._aliases.mask, name):
            name = alias_of(name, self._aliases.find(name, bytes), lambda _: False)
        test, copies = name, 1
        while test in self._ids:
            copies += 1
            test = f"{name}[#{copies}]"
        self._ids.add(test)
        return test

    def _own(self, tests: list[Test]) -> list[list[Test]]:
        """Reports the collection, and gives this shard's groups."""
        task, groups = self._task, groups_of(tests)
        ids = [test.id for group in groups for test in group]
        tied = [[test.id for test in group] for group in groups if len(group) > 1]
        owner = assign(ids, self._suite.owners, tied)
        own = [test for test in ids if owner[test] == task.job.index]
        digest, seconds = digest_of(ids), time.monotonic() - self._began
        if digest == task.announced:
            own, tied = [], []
        collected = ev.Collected(task.step.name, digest, len(ids), seconds, own, groups=tied)
        users = (test for test in tests if "FIXTURES_REQUIRED" in test.properties)
        collected.fixture_tests = sorted(
            {one.id for t in users for one in (*t.setups, *t.cleanups)}
        )
        self._events.write(collected)
        return [group for group in groups if owner[group[0].id] == task.job.index]

    def _batches(self, groups: list[list[Test]], chooser: Chooser) -> dict[Needs, list[Test]]:
        """By the locks that they need. A shard that runs alone keeps CTest's order throughout."""
        job, batches = self._task.job, defaultdict[Needs, list[Test]](list)
        for group in groups:
            running, settled = chooser.choose(group)
            for result in settled:
                self._events.write(result)
            if running:
                batches[needs_of(running)] += running
        if job.options.is_shared or job.peers or not batches:
            return batches
        tests = [test for batch in batches.values() for test in batch]
        return {needs_of(tests): tests}

    def _prepare(self, tests: list[Test]) -> None:
        """Reports the programs and libraries beyond the folder, on which a reused pass rests."""
        build, _, link = self._place
        for test in tests if link else ():
            place = Path(test.folder)
            if place.is_relative_to(build):  # Another CI may have dropped an empty folder.
                place.mkdir(parents=True, exist_ok=True)
        words = {word for test in tests for word in test.command if word.startswith("/")}
        programs = [word for word in words if os.path.isfile(word) and os.access(word, os.X_OK)]
        task = self._task
        ours = prefixes(str(build), str(task.attempt.path), task.scratch)
        # As they are named, since a link to a library may come to lead elsewhere.
        found = {os.path.realpath(path): path for path in (*programs, *_libraries_of(programs))}
        moving.check_not_old(task, self._place, found.values())
        files = {
            real if link else path: "" for real, path in found.items() if not real.startswith(ours)
        }
        loaded = ev.Loaded(task.file.stat().st_mtime_ns, files, has_children=True)
        self._events.write(without_secrets(loaded, task, self._aliases.mask))


def _libraries_of(programs: list[str]) -> list[str]:
    try:
        said = subprocess.run(["ldd", *programs], capture_output=True).stdout if programs else b""
    except FileNotFoundError:
        return []
    return [os.fsdecode(path) for path in re.findall(rb" => (/.*) \(0x", said)]
