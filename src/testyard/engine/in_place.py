"""Whether the working tree stayed as it was while a run tested it in place."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from testyard.engine.verdict import Ledgers
from testyard.model.results import Remark, Severity
from testyard.model.run import Attempt, Run
from testyard.workspace import git
from testyard.workspace.project import Project
from testyard.workspace.tree import digest_of_sources

_FIX = "To edit while tests run, commit and use: testyard run --commit HEAD"
_PROGRAMS = (".py", ".sh", ".bash")


class Disturbance(Struct, frozen=True):
    remarks: tuple[Remark, ...] = ()
    has_changed: bool = False  # the results may be of other sources than the run's
    was_written: bool = False  # that, or a tracked file was changed and changed back
    files: frozenset[str] = frozenset()  # all of the tree, by absolute path


def disturbance_of(run: Run, attempts: Sequence[Attempt], ledgers: Ledgers) -> Disturbance:
    project = Project(run.root)
    top, files = project.top or project.root, project.sources(run.plan.artifact_patterns)
    differs = digest_of_sources(files) != run.provenance.sources
    tracked = [f"{top}/{file.path}" for file in files if file.tracked and not file.is_submodule]
    tracked += (f"{top}/{path}" for path in _deleted(project) if differs)
    written = {path: at for path in tracked if (at := _written_at(path)) > run.created * 1e9}
    remarks = []
    if project.top and _has_moved(run, project.top, attempts):
        remarks.append(Remark(Severity.INCOMPLETE, "HEAD moved during the run", detail=_FIX))
    elif used := sorted(
        {*_loaded(written, ledgers, differs), *_unseen(run, written, attempts, ledgers)}
    ):
        names = "".join(f"{os.path.relpath(path, run.root)}\n" for path in used[:10])
        message = "sources that the tests use were written during the run"
        remarks.append(Remark(Severity.INCOMPLETE, message, detail=names + _FIX))
    has_changed = differs or bool(remarks)
    if differs:
        message = "the working tree changed during the run, which tests it in place"
        remarks.append(Remark(Severity.NOTE, message))
    paths = frozenset(f"{top}/{file.path}" for file in files)
    return Disturbance(tuple(remarks), has_changed, has_changed or bool(written), paths)


def _deleted(project: Project) -> list[str]:
    return git.git_list(project.top, "ls-files", "--deleted") if project.top else []


def _written_at(path: str) -> int:
    """No program can set the change time back. A deleted file's is that of its folder."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.lstat(path).st_ctime_ns


def _has_moved(run: Run, top: Path, attempts: Sequence[Attempt]) -> bool:
    """Also there and back, unless no job ran meanwhile."""
    commit = run.provenance.commit
    if git.commit_of(top) != commit:
        return True
    moves = [*git.moves_of_head(top, run.created), (time.time(), commit)]
    away = [(at, back + 1) for (at, to), (back, _) in pairwise(moves) if to != commit]
    spans = [(one.began, one.ended or time.time()) for one in attempts if one.began]
    return any(began < back and left <= ended for left, back in away for began, ended in spans)


def _loaded(written: dict[str, int], ledgers: Ledgers, differs: bool) -> Iterator[str]:
    """One that was written before its last import, and is as it was, has done no harm."""
    for ledger in ledgers.values() if written else ():
        for name, since in ledger.loaded_since.items():
            if "\0" not in name and (path := os.path.realpath(name)) in written:
                is_as_loaded = not differs and ledger.loaded[name] == {_digest(path)}
                if written[path] > since or not is_as_loaded:
                    yield path


def _unseen(
    run: Run, written: dict[str, int], attempts: Sequence[Attempt], ledgers: Ledgers
) -> Iterator[str]:
    """A command, or a program that a test starts, may have loaded any. A build may write them."""
    stages = {stage.name: stage for stage in run.plan.stages}
    for attempt in attempts if written else ():
        stage = stages[attempt.stage]
        is_command = stage.stage.kind != "build" and not all(step.suite for step in stage.steps)
        if attempt.began and (is_command or ledgers[attempt.shard].has_had_children):
            began = attempt.began * 1e9
            yield from (p for p, at in written.items() if p.endswith(_PROGRAMS) and at > began)


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
