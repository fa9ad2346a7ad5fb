"""Checks that a run tested its own sources: the working tree as it was, or else its private copy.

The reconciler watches for writes while the run lasts, and asks at its end what has changed. The
answers become remarks, and keep the run's passes from being reused or from lifting a failure.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from inotify_simple import INotify, flags
from msgspec import Struct

from testyard.core.engine.events import EventsByShard
from testyard.core.executors import executor_of
from testyard.core.model.results import Remark, Severity
from testyard.core.model.run import Attempt, AttemptState, Purpose, Run
from testyard.core.workspace import git
from testyard.core.workspace.project import Project
from testyard.core.workspace.snapshot import TestedFiles
from testyard.core.workspace.tree import TEST_FILE, digest_of_sources
from testyard.worker.folder import AttemptFolder, file_digest
from testyard.worker.heartbeat import INTERVAL
from testyard.worker.masking import is_installed

_PROGRAMS = (".py", ".sh", ".bash")
_OVERFLOW = -1  # in place of a watch's number
_MOVED = flags.MOVE_SELF | flags.DELETE_SELF | flags.DONT_FOLLOW | flags.ONESHOT
_FIX = "To edit while tests run, commit and use: testyard run --commit HEAD"


class TreeChanges(Struct, frozen=True):
    remarks: tuple[Remark, ...] = ()
    has_changed: bool = False  # the results may be of other sources than the run's
    was_written: bool = False  # that, or a tracked file was changed and changed back
    files: frozenset[str] = frozenset()  # all of the tree, by absolute path


class WriteWatch:
    """Watches the tracked programs, and the folders that hold them.

    A `cp -p` there and back leaves a file's content and time as they were. Afterwards it looks as
    it does after a `chmod` or an `ln`, so only the kernel can tell that it was written.
    """

    def __init__(self, top: Path) -> None:
        self._inotify: INotify | None = None
        self._watches: dict[str, tuple[int, int]] = {}  # its number, and the path's change time
        listed = git.git_list(top, "ls-files", "--recurse-submodules")
        programs = (one for one in listed if one.endswith(_PROGRAMS))
        names = [one for one in programs if os.path.lexists(f"{top}/{one}")]
        self._files = {f"{top}/{name}" for name in names}
        inner = map(Path, set(map(os.path.dirname, names)) - {""})
        folders = {f"{top}/{one}" for folder in inner for one in (folder, *folder.parents[:-1])}
        with contextlib.suppress(OSError):  # past the user's limit, each touch counts as a write
            self._inotify = INotify()
            for path in (*folders, *self._files):
                mask = _MOVED if path in folders else _MOVED | flags.MODIFY
                self._watches[path] = self._inotify.add_watch(path, mask), _touched_at(path)

    def end(self, since_ns: float) -> dict[str, int]:
        """What was written, or touched while nothing watched it, with its change time."""
        heard = {_OVERFLOW}
        if self._inotify and not self._inotify.closed:
            with self._inotify:
                heard = {event.wd for event in self._inotify.read(timeout=0)}
        seen = {path for path, (number, _) in self._watches.items() if number in heard}
        unwatched = (
            path
            for path in self._files
            if _OVERFLOW in heard or path not in self._watches or self._watches[path][1] > since_ns
        )
        return {path: at for path in (*seen, *unwatched) if (at := _touched_at(path)) > since_ns}


def watch_writes(run: Run) -> WriteWatch | None:
    top = git.top_folder(run.root) if _is_in_place(run) else None
    return WriteWatch(top) if top else None


def changes_during(
    run: Run, attempts: Sequence[Attempt], shard_events: EventsByShard, watch: WriteWatch | None
) -> TreeChanges:
    if not _is_in_place(run):
        return TreeChanges()
    project = Project(run.root)
    top, files = project.top or project.root, project.sources(run.plan.artifact_patterns)
    differs = digest_of_sources(files) != run.provenance.sources
    tracked = [f"{top}/{file.path}" for file in files if file.tracked and not file.is_submodule]
    if differs and project.top:
        tracked += (f"{top}/{path}" for path in git.git_list(top, "ls-files", "--deleted"))
    touched = {path: at for path in tracked if (at := _touched_at(path)) > run.created * 1e9}
    # `chmod` and `ln` touch a file too. `cp -p` writes one, and sets its time back.
    edited = _edited(project) if touched and differs else ()
    written = {p: at for p, at in touched.items() if p in edited or _modified_since(p, run.created)}
    programs = {path: at for path, at in written.items() if path.endswith(_PROGRAMS)}
    programs |= watch.end(run.created * 1e9) if watch else {}
    remarks = []
    if project.top and _has_moved(run, project.top, attempts):
        remarks.append(Remark(Severity.INCOMPLETE, "HEAD moved during the run", detail=_FIX))
    elif used := sorted(
        {
            *_loaded(touched, written, shard_events, differs),
            *_unseen(run, programs, attempts, shard_events),
            *(
                ()
                if differs or run.plan.request.targets or run.plan.request.last_failed
                else _missed(run, touched, shard_events)
            ),
        }
    ):
        names = "".join(f"{os.path.relpath(path, run.root)}\n" for path in used[:10])
        message = "sources that the tests use were written during the run"
        remarks.append(Remark(Severity.INCOMPLETE, message, detail=names + _FIX))
    has_changed = differs or bool(remarks)
    if differs:
        message = "the working tree changed during the run, which tests it in place"
        remarks.append(Remark(Severity.NOTE, message))
    paths = frozenset(f"{top}/{file.path}" for file in files)
    return TreeChanges(tuple(remarks), has_changed, has_changed or bool(touched or programs), paths)


def has_used_untracked(run: Run, shard_events: EventsByShard) -> bool:
    """Such a run has tested more than its commit, as one with edits has.

    Only the run can tell, since most untracked files have no bearing on any test.
    """
    origin = run.provenance
    is_of_tree = origin.purpose is Purpose.LOCAL and not run.plan.request.commit
    if origin.edited or not (is_of_tree and origin.commit and run.root.is_dir()):
        return False
    project = Project(run.root)
    listed = project.top and git.git(project.top, "ls-files", "-z", "-o", "--exclude-standard")
    if not (untracked := {name for name in (listed or "").split("\0") if name.endswith(".py")}):
        return False
    loaded = [name for name in _all_loaded(shard_events) if not is_installed(name)]
    copy = f"/{AttemptFolder(Path()).copy}/" if run.snapshot else f"{project.top}/"
    used = untracked.intersection(name.rpartition(copy)[2] for name in loaded if copy in name)
    # What the run itself has written, or a build is said to write, follows from the commit.
    own = {name for name in used if not _modified_since(f"{project.top}/{name}", run.created)}
    return bool(own) and any(f.path in own for f in project.sources(run.plan.artifact_patterns))


def borrowed_sources(run: Run, shard_events: EventsByShard) -> Iterator[Remark]:
    """An import hook, or a path behind the copy's, can lead its tests to the working tree."""
    near = (s for s in run.plan.stages if any(executor_of(pool).shares_disk for pool in s.pools))
    shards = {shard.name for stage in near for shard in stage.shards}
    yield from _of_other_copies(shard_events)
    if not (run.snapshot and (top := run.snapshot.original) and os.path.isdir(top)):
        return
    loaded = _all_loaded({name: one for name, one in shard_events.items() if name in shards})
    inside = {os.path.relpath(name, top) for name in loaded if name.startswith(f"{top}/")}
    if not (inside := {name for name in inside if "/site-packages/" not in name}):
        return
    with TestedFiles(run) as files:
        names = [
            one.path
            for one in Project(Path(top)).files()
            if one.path in inside
            if files.digest(os.path.relpath(f"{top}/{one.path}", run.root))
            != _digest(f"{top}/{one.path}")[:16]
        ]
    if names:
        message = "the tests imported files of the working tree that are not as in their copy"
        fix = 'Commit them, or give the stage install = "source".'
        yield Remark(Severity.INCOMPLETE, message, detail="\n".join([*names[:10], fix]))


def _of_other_copies(shard_events: EventsByShard) -> Iterator[Remark]:
    """A far node may have the project at any commit."""
    used = set()
    for events in (one for one in shard_events.values() if one.other_copies):
        read = (path for found in events.footprints.values() for one in found for path in one.read)
        for path in {*events.loaded, *(one for one in read if one.endswith((".py", ".so")))}:
            used |= {
                f"{node}:{path}"
                for copy, node in events.other_copies.items()
                if f"{path}/".startswith(f"{copy}/")
                if not is_installed(path.removeprefix(copy))  # A checkout may hold its venv.
            }
    if used:
        message = "the tests imported another copy of the project than the one that was sent"
        fix = 'Give the stage install = "source", or uninstall that copy.'
        yield Remark(Severity.INCOMPLETE, message, detail="\n".join([*sorted(used)[:10], fix]))


def _touched_at(path: str) -> int:
    """No program can set the change time back. A deleted file's is that of its folder."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.lstat(path).st_ctime_ns


def _is_in_place(run: Run) -> bool:
    return bool(run.provenance.sources) and not run.snapshot and run.root.is_dir()


def _edited(project: Project) -> set[str]:
    listing = ("-c", "core.fileMode=false", "diff", "-z", "--name-only")
    names = git.git(project.top, *listing) if project.top else None
    return {f"{project.top}/{name}" for name in (names or "").split("\0")}


def _modified_since(path: str, seconds: float) -> bool:
    return not os.path.lexists(path) or os.lstat(path).st_mtime > seconds


def _has_moved(run: Run, top: Path, attempts: Sequence[Attempt]) -> bool:
    """Also there and back, unless no job ran meanwhile."""
    commit = run.provenance.commit
    if git.commit_of(top) != commit:
        return True
    moves = [*git.moves_of_head(top, run.created), (time.time(), commit)]
    away = [(at, back + 1) for (at, to), (back, _) in pairwise(moves) if to != commit]
    # A job that was lost may have gone on until its next beat was due.
    spans = [
        (
            one.began,
            (one.ended or time.time()) + INTERVAL * (one.state is not AttemptState.FINISHED),
        )
        for one in attempts
        if one.began
    ]
    return any(began < back and left <= ended for left, back in away for began, ended in spans)


def _loaded(
    touched: dict[str, int], written: dict[str, int], shard_events: EventsByShard, differs: bool
) -> Iterator[str]:
    """One that was written before its last import, and is as it was, has done no harm."""
    for events in shard_events.values() if touched else ():
        for name, since in events.loaded_since.items():
            if "\0" not in name and (path := os.path.realpath(name)) in touched:
                is_harmless = path not in written or not (differs or written[path] > since)
                if not (is_harmless and events.loaded[name] <= {"", _digest(path)}):
                    yield path


def _missed(run: Run, touched: dict[str, int], shard_events: EventsByShard) -> set[str]:
    """A test file that is back as it was may have been away while pytest collected."""
    tests = filter(TEST_FILE.search, touched)
    files = {path for path in tests if _modified_since(os.path.dirname(path), run.created)}
    if not (files and any(events.collections for events in shard_events.values())):
        return set()
    return files.difference(map(os.path.realpath, _all_loaded(shard_events)))


def _all_loaded(shard_events: EventsByShard) -> set[str]:
    return {name for events in shard_events.values() for name in events.loaded if "\0" not in name}


def _unseen(
    run: Run, programs: dict[str, int], attempts: Sequence[Attempt], shard_events: EventsByShard
) -> Iterator[str]:
    """A command, or a program that a test starts, may have loaded any. A build may write them."""
    stages = {stage.name: stage for stage in run.plan.stages}
    for attempt in attempts if programs else ():
        stage = stages[attempt.stage]
        has_command = not all(step.reports_tests for step in stage.steps)
        config = stage.config
        is_command = (has_command and config.kind != "build") or config.verify or config.wrapper
        events = shard_events[attempt.shard]
        if attempt.began and (is_command or events.has_had_children or events.has_hidden_files):
            yield from (path for path, at in programs.items() if at > attempt.began * 1e9)


def _digest(path: str) -> str:
    with contextlib.suppress(OSError):
        return file_digest(Path(path))
    return ""
