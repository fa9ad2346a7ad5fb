"""Installs the folders among a stage's packages, such as `.[test]`, as they are in this run.

A build backend writes into the folder that it builds, and trusts what it finds there. So it only
ever sees copies: a kept one, in which uv reads the metadata, and a fresh one for each build. What
was built is kept for as long as the files and the environment stay the same, and each job gets a
copy of it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...folder import file_digest, repository_top, write_whole
from ...gpus import VISIBLE
from ...job import Job
from ...task import Task
from ..interpreter import copy_script
from .kept import locked
from .trees import Listing, all_files, copy_files, digest_of, git, listing_of, sources
from .uv import Uv

_FINDER = "import _testyard_layer; _testyard_layer.lay_over([], [], {!a}, [])\n"


@dataclass(frozen=True)
class _Copy:
    top: Path  # of the repository that it is of
    folder: Path
    listing: Listing


class Projects:
    def __init__(
        self, task: Task, store: Path, scratch: Path, python: object, held: contextlib.ExitStack
    ) -> None:
        job = self._job = task.job
        assert job.packages
        self._scratch, self._held = scratch, held
        self._tree = Path(os.path.realpath(job.tree))
        # A project may need files beside its own folder, such as a README.
        self._top = (
            Path(os.path.realpath(task.attempt.copy))
            if job.snapshot
            else repository_top(self._tree)
        )
        env = build_variables(job)
        # The dot keeps pytest and reuse from finding test files there.
        self._folder = Path(os.path.realpath(store), f".projects-{digest_of(python, env)}")
        self._copies: dict[Path, _Copy] = {}
        self.since = task.file.stat().st_ctime_ns
        self.used: dict[str, str] = {}  # the digests of the working tree's installed modules
        self.outside: list[str] = []  # digests of the folders that are no part of the tested tree

    def copy_of(self, folder: str) -> Path:
        copy, inside = self._locate(Path(folder))
        return copy.folder / inside

    def install(
        self, folders: dict[str, bool], kept: str, digest: str, uv: Uv, python: str
    ) -> None:
        """Into the environment of `python`. It lies over that of `kept`, which has `digest`."""
        wanted = []
        for folder, is_editable in folders.items():
            copy, inside = self._locate(Path(os.path.realpath(folder)))
            inputs = (copy.folder.name, str(inside), is_editable, digest, kept)
            wanted.append(built := self._folder / f"built-{digest_of(*inputs)}")
            if not (built / "ready").exists():
                self._build(copy, inside, is_editable, built, kept, uv)
            self._deliver(built, copy, kept, python)
        if self._copies:
            wanted += (copy.folder for copy in self._copies.values())
            for older in set(self._folder.iterdir()).difference(wanted):
                shutil.rmtree(older, ignore_errors=True)
            self._folder.touch()

    def _locate(self, folder: Path) -> tuple[_Copy, Path]:
        for copy in self._copies.values():
            if folder.is_relative_to(copy.folder):
                return copy, folder.relative_to(copy.folder)
        for top in (self._top, repository_top(folder), folder):  # git may ignore the folder
            if folder.is_relative_to(top):
                copy, inside = self._copies.get(top) or self._copy(top), folder.relative_to(top)
                if (copy.folder / inside).exists():
                    break
        return copy, inside

    def _copy(self, top: Path) -> _Copy:
        if not self._copies:
            self._held.enter_context(locked(self._folder))
        is_tested = top == self._top
        names = set(all_files(top) if is_tested and self._job.snapshot else sources(top))
        if is_tested:
            names.update(os.path.relpath(self._tree / one.path, top) for one in self._job.inputs)
        version = git(
            top, "describe", "--tags", "--always"
        )  # from which a backend may take its own
        listing = listing_of(top, names)
        if not (self._folder / f"source-{digest_of(listing, version)}").exists():
            draft = self._folder / "draft"
            copy_files(top, listing, draft)
            listing = listing_of(draft, listing)  # which tells the truth if a file was just edited
            with contextlib.suppress(OSError):
                draft.rename(self._folder / f"source-{digest_of(listing, version)}")
        copy = _Copy(top, self._folder / f"source-{digest_of(listing, version)}", listing)
        _lend_history(top, copy.folder)
        self.outside += [] if is_tested else [copy.folder.name]
        self._copies[top] = copy
        return copy

    def _build(
        self, copy: _Copy, inside: Path, is_editable: bool, built: Path, kept: str, uv: Uv
    ) -> None:
        name = os.path.relpath(copy.top / inside, self._tree)
        print(f"Building the project in {name!r}.", flush=True)
        source = self._scratch / built.name
        copy_files(copy.folder, copy.listing, source)
        _lend_history(copy.top, source)
        shutil.rmtree(built, ignore_errors=True)

        def install(prefix: Path, *how: str) -> None:
            flags = [] if uv.asked.isolates_projects else ["--no-build-isolation"]
            args = [f"--prefix={prefix}", "--no-deps", *flags, *how, str(source / inside)]
            uv.install(kept, args, f"the project in {name!r} cannot be built")

        install(prefix := built / "whole")
        (site,) = prefix.glob("lib/*/site-packages")
        files = {
            one: file_digest(site / one) for one in all_files(site) if ".dist-info/" not in one
        }
        known = {facts.split()[0] for facts in copy.listing.values()}
        made = {re.split("[./]", one)[0] for one, digest in files.items() if digest not in known}
        # What a build makes, such as an extension, belongs to one cell and so not in the tree.
        if is_editable and not made:
            before = set(all_files(source))
            install(built / "editable", "--editable")
            prefix = built / "editable" if set(all_files(source)) <= before else prefix
        if made:  # pytest puts the tree first on `sys.path`, where these modules lack a part
            (site / f"_testyard_{built.name}.pth").write_text(_FINDER.format(sorted(made)))
        modules = {digest for one, digest in files.items() if one.endswith(".py")}
        used = [one for one, facts in copy.listing.items() if facts.split()[0] in modules]
        write_whole(built / "ready", json.dumps([prefix.name, str(source), used]).encode())
        shutil.rmtree(source, ignore_errors=True)

    def _deliver(self, built: Path, copy: _Copy, kept: str, python: str) -> None:
        kind, source, used = json.loads((built / "ready").read_text())
        root = Path(python).parent.parent
        for name in all_files(built / kind):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built / kind / name, root / name)
            if name.startswith("bin/"):
                copy_script(built / kind / name, root / name, kept, python)
            elif name.endswith("/direct_url.json"):
                _replace(root / name, Path(source).as_uri(), copy.top.as_uri())
            elif kind == "editable":
                _replace(root / name, source, str(copy.top))
        if copy.top == self._top and not self._job.snapshot:
            self.used |= {str(copy.top / name): copy.listing[name].split()[0] for name in used}


def build_variables(job: Job) -> dict[str, str]:
    """A setup.py may ask any of these, and uv would remember its first answer."""
    return {name: to for name, to in job.env.items() if not name.startswith(("TESTYARD_", VISIBLE))}


def _lend_history(top: Path, copy: Path) -> None:
    """setuptools-scm and its like ask git for the version."""
    if found := git(top, "rev-parse", "--absolute-git-dir"):
        (copy / ".git").write_bytes(os.fsencode(f"gitdir: {found}"))


def _replace(file: Path, old: str, new: str) -> None:
    data = file.read_bytes()
    if os.fsencode(old) in data:
        file.write_bytes(data.replace(os.fsencode(old), os.fsencode(new)))
