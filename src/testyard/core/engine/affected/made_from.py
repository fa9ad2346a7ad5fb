"""Lets a build with `made_from` serve other trees, unless what it made is plainly out of date.

A wheel that is said to be made from `csrc` would otherwise bring old Python files to the tests.
"""

import posixpath
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property

from testyard.core.engine.affected.products import ARCHIVE, stored_id
from testyard.core.engine.affected.trees import Files, load_tree, tree_of
from testyard.core.engine.affected.wheels import members_of
from testyard.core.engine.reuse.inputs import Unseen, digest_of, prefix_of
from testyard.core.model.patterns import matches_paths
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Run
from testyard.core.store.artifacts import Artifacts
from testyard.core.store.database import Database
from testyard.worker.contents import manifest
from testyard.worker.contents.wheel import EMPTY, FAULTS
from testyard.worker.events import Artifact
from testyard.worker.image import ignore_files

Packed = tuple[str, str, str]  # what holds a file, the file's path in it, and its id


class MadeFrom:
    def __init__(self, database: Database, run: Run, store: Artifacts) -> None:
        self._database, self._run, self._store = database, run, store

    @cached_property
    def _files(self) -> Files:
        return tree_of(self._database, self._run) or {}

    def digest(self, stage: StagePlan) -> str:
        """Of the files that the stage is made from. Empty if the whole tree must be equal."""
        config, run = stage.config, self._run
        # Nobody can tell whether what it has left in the working tree holds copies of sources.
        is_hidden = not (run.snapshot or config.artifacts or config.dockerfile)
        if not config.made_from or (is_hidden and run.plan.is_needed(stage)) or not self._files:
            return ""
        return digest_of(sorted(map(ascii, self._declared(stage).items())))

    def check(
        self,
        stage: StagePlan,
        tree: str | None,
        artifacts: Mapping[str, Iterable[Artifact]],
        image: str | None,
    ) -> None:
        """Raises `Unseen` unless what the stage made for that tree fits this one too."""
        if tree in (None, self._run.provenance.tree):
            return
        with self._database.read() as connection:
            if not (old := load_tree(connection, tree)):
                raise Unseen("the files that it was built from are no longer known")
        made = (one for found in artifacts.values() for one in found)
        packed = _packed_in(self._store, made, image if stage.config.dockerfile else None)
        if why := outdated(packed, old, self._files, self._declared(stage)):
            raise Unseen(why)

    def _declared(self, stage: StagePlan) -> Files:
        patterns, dockerfile = stage.config.made_from, stage.config.dockerfile
        prefix, named = f"/{prefix_of(self._run)}", {}
        for path, identity in self._files.items():
            is_closed = " " not in identity or path.endswith("/")  # a submodule, or behind a link
            named[posixpath.relpath(f"/{path}", prefix) + "/" * is_closed] = path
        for one in (one for one in patterns if not one.startswith("!")):
            if not any(matches_paths([one], name, in_doubt=True) for name in named):
                raise Unseen(f"{one} in made_from matches only files that git ignores")
        own = (
            {*map(posixpath.normpath, (dockerfile, *ignore_files(dockerfile)))}
            if dockerfile
            else ()
        )
        found = (n for n in named if n in own or matches_paths(patterns, n, in_doubt=True))
        return {named[name]: self._files[named[name]] for name in found}


def _packed_in(
    store: Artifacts, artifacts: Iterable[Artifact], image: str | None
) -> Iterator[Packed]:
    has_manifest = False
    for one in artifacts:
        path = store.path(one.digest)
        try:
            if one.path == manifest.PATH:
                has_manifest = True
                yield from (("its image", *file) for file in manifest.load(path).files.items())
                continue
            yield f"its artifact {one.path}", one.path, stored_id(path)
            members = members_of(path) if ARCHIVE.search(one.path) else {}
            yield from ((f"its artifact {one.path}", *file) for file in members.items())
        except FAULTS as error:
            raise Unseen(
                f"{one.path} may hold files that have changed, and cannot be read: {error}"
            ) from None
    if image and not has_manifest:
        raise Unseen("its image may hold files that have changed")


def outdated(packed: Iterable[Packed], old: Files, new: Files, declared: Container[str]) -> str:
    """Completes "nothing is reused, since", or is empty. `declared` holds the files of the key."""
    by_id, by_name = defaultdict(list), defaultdict(list)
    for path in (path for path in old if path not in declared):
        by_id[old[path].rpartition(" ")[2]].append(path)
        by_name[_end(path)].append(path)
    folders = {}
    for holder, inside, content in packed:
        content = content.rpartition(" ")[2]
        # A file that was rewritten on its way, or is too large for an id, is known by its name.
        alike = by_name.get(_end(inside), ())
        for source in (*(by_id.get(content, ()) if content != EMPTY else ()), *alike):
            if old[source] != new.get(source):
                return f"{holder} holds {source}, which has changed and is not in made_from"
            if ".dist-info/" not in inside:
                folders[posixpath.dirname(source)] = holder
    for path in sorted(new.keys() - old.keys()):
        above = (path.rsplit("/", depth)[0] for depth in range(1, path.count("/") + 1))
        if holder := next(filter(None, map(folders.get, (*above, ""))), ""):
            return f"{holder} may lack {path}, which is new and is not in made_from"
    return ""


def _end(path: str) -> str:
    return "/".join(path.split("/")[-2:])
