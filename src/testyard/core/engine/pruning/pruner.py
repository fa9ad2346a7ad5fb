"""Chooses what goes, and removes it.

A run is marked before its files go, so that nothing resumes or reuses it. Its own folders go last:
while they are there, the next pruning finishes the job.
"""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from testyard.core.engine.pruning.holdings import Holdings, holdings_of, own_paths
from testyard.core.engine.pruning.removal import Remover, size_of
from testyard.core.model.retention import Retention
from testyard.core.model.run import Gone
from testyard.core.store.database import Database
from testyard.core.store.pruning import StoredRun, mark_pruned, stored_runs

_GRACE = 3600  # for a file whose run may be about to record it
_SKEW = 300  # between our clock and a file server's
_NAMES = {"artifacts": r"[0-9a-f]{64}|\.[0-9a-f]{32}", "snapshots": r"[0-9a-f]{32}\.tar"}


class Pruned(Struct, kw_only=True):
    runs: list[int] = []  # whose files went
    results: list[int] = []  # the runs whose results went
    paths: list[str] = []
    image_tags: list[str] = []
    freed_bytes: int = 0
    active: list[int] = []
    problems: list[str] = []


class Pruner:
    """For one pruning."""

    def __init__(
        self, database: Database, retention: Retention, remover: Remover, dry_run: bool = False
    ) -> None:
        self._database = database
        self._retention = retention
        self._remover = remover
        self._dry_run = dry_run
        self._began = time.time()
        self._kept, self._going = Holdings(), Holdings()
        self._last_used: dict[Path, float] = {}  # each going archive, by our runs
        self._kept_runs = self._kept_bytes = 0
        self._done = Pruned(problems=remover.problems)

    def prune(self) -> Pruned:
        if not (runs := self._stored()):  # then the files are those of another database
            return self._done
        for run in sorted(runs, key=lambda run: not run.is_active):
            self._decide(run)
        if self._going.images:
            self._keep_newly_used({run.id for run in runs if not run.is_active})
            self._remove_tags()
            self._remove_archives()
        # An active run may have taken up an artifact since its events were read.
        self._remove_unheld("artifacts", self._began - _GRACE * bool(self._done.active))
        self._remove_unheld("snapshots", self._began - _GRACE)
        self._remove(self._going.own)
        return self._done

    def _stored(self) -> list[StoredRun]:
        with self._database.read() as connection:
            return stored_runs(connection, self._database.home)

    def _keep_newly_used(self, ended: set[int]) -> None:
        """Deciding can take minutes, in which a build may have come to an old image again."""
        for run in self._stored():
            if run.is_active or run.id not in ended:
                self._kept.add(holdings_of(self._database, run))

    def _decide(self, run: StoredRun) -> None:
        """Active runs come first, and then the others from the latest on."""
        if run.is_active:
            self._done.active.append(run.id)
            self._keep(holdings_of(self._database, run))
            return
        has_files = bool(own_paths(run, self._database.home))
        holdings = holdings_of(self._database, run) if has_files else Holdings()
        age = self._began - run.ended
        is_ancient = age > self._retention.history and not run.is_baseline
        loses_results = is_ancient and run.pruned is not Gone.RESULTS
        if not loses_results and not has_files:
            return
        if not (loses_results or run.pruned) and self._has_room(age, holdings):
            self._kept_runs += 1
        elif self._mark(run, Gone.RESULTS if loses_results else Gone.FILES):
            self._going.add(holdings)
            for path in holdings.archives:
                self._last_used[path] = max(run.ended, self._last_used.get(path, 0))
            self._done.runs += [run.id] * has_files
            self._done.results += [run.id] * loses_results
        else:
            self._done.active.append(run.id)
            self._keep(holdings)

    def _has_room(self, age: float, holdings: Holdings) -> bool:
        """Keeps the holdings if so. Once the size is exceeded, no older run has room."""
        limits = self._retention
        if limits.max_age is not None and age > limits.max_age:
            return False
        if limits.keep is not None and self._kept_runs >= limits.keep:
            return False
        if limits.max_size is not None and self._kept_bytes <= limits.max_size:
            self._kept_bytes += self._added_size(holdings)
        if limits.max_size is not None and self._kept_bytes > limits.max_size:
            return False
        self._kept.add(holdings)
        return True

    def _keep(self, holdings: Holdings) -> None:
        if self._retention.max_size is not None:
            self._kept_bytes += self._added_size(holdings)
        self._kept.add(holdings)

    def _added_size(self, holdings: Holdings) -> int:
        return sum(map(size_of, holdings.paths - self._kept.artifacts - self._kept.archives))

    def _mark(self, run: StoredRun, gone: Gone) -> bool:
        if self._dry_run:
            return True
        with self._database.write() as connection:
            return mark_pruned(connection, run.id, gone)

    def _remove_archives(self) -> None:
        """One that was used later is another state's too, and goes when that state is pruned."""
        for path in sorted(self._going.archives - self._kept.archives):
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_mtime < self._last_used[path] + _SKEW:
                    self._remove([path])

    def _remove_unheld(self, folder: str, unused_since: float) -> None:
        held = self._kept.own | self._kept.artifacts | self._going.own
        for path in sorted(set((self._database.home / folder).glob("*")) - held):
            with contextlib.suppress(FileNotFoundError):
                if re.fullmatch(_NAMES[folder], path.name) and path.lstat().st_mtime < unused_since:
                    self._remove([path])

    def _remove(self, paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            size = size_of(path)
            if self._dry_run or self._remover.remove(path):
                self._done.paths.append(str(path))
                self._done.freed_bytes += size

    def _remove_tags(self) -> None:
        unused = (one for one in self._going.built_here if one[1] not in self._kept.images)
        for command, tag in sorted(filter(None, {self._remover.find_tag(*one) for one in unused})):
            if self._dry_run or self._remover.remove_tag(command, tag):
                self._done.image_tags.append(tag)
