"""Compares two commits without a checkout: what changed in each image, and which faults are new.

`folder` is a bare repository or a folder of a working tree. An unknown revision is a `UsageError`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from testyard.core.config.files import Document, decode
from testyard.core.model.diagnostic import Diagnostic
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG
from testyard.core.workspace.tree import Revision
from testyard.stack.environment import Build, Kind
from testyard.stack.inventory import Inventory
from testyard.stack.pyproject import locked_versions
from testyard.stack.rules import check_stack
from testyard.stack.settings import StackSettings, read_stack

Contents = dict[tuple[Kind, str], str]
_Side = tuple[Inventory, Build | None]  # a commit, and the build in it if it has one


class ImageChange(Struct, frozen=True):
    kind: Kind
    name: str
    before: str | None  # None: it was not there
    after: str | None


class ImageDifference(Struct, frozen=True):
    dockerfile: str
    target: str | None  # None for a last stage without a name
    built_by_ci: bool
    built_by: tuple[str, ...]  # jobs, stages and make targets
    changes: tuple[ImageChange, ...]
    rebuilt_from: Source | None  # the first step that differs; the layers from there are built anew


def image_differences(folder: Path, before: str, after: str) -> list[ImageDifference]:
    """Only the builds that changed, those of CI first."""
    found: list[ImageDifference] = []
    with _inventory(folder, before) as was, _inventory(folder, after) as now:
        olds, news = _grouped(was), _grouped(now)
        for key in sorted(olds.keys() | news.keys()):
            shown: list[ImageDifference] = []
            for old, new in _paired(olds.get(key, []), news.get(key, [])):
                _add(shown, _difference(*key, (was, old), (now, new)))
            found += shown
    return sorted(found, key=lambda one: not one.built_by_ci)


def _grouped(inventory: Inventory) -> dict[tuple[str, str], list[Build]]:
    groups: dict[tuple[str, str], list[Build]] = {}
    for build in (one for one in inventory.builds if not one.request.is_guess):
        target = "" if build.target.isdecimal() else build.target
        groups.setdefault((build.request.dockerfile, target), []).append(build)
    return groups


def _paired(olds: list[Build], news: list[Build]) -> list[tuple[Build | None, Build | None]]:
    """A cell whose versions changed has another name, so the closest that is left is its past."""
    pairs: list[tuple[Build | None, Build | None]] = []
    scores = (
        (-len(_traits(old) & _traits(new)), a, b)
        for a, old in enumerate(olds)
        for b, new in enumerate(news)
        if bool(old.request.origin) == bool(new.request.origin)
    )
    left, right = dict(enumerate(olds)), dict(enumerate(news))
    for _, a, b in sorted(scores):
        if a in left and b in right:
            pairs.append((left.pop(a), right.pop(b)))
    # A build that CI begins or ceases to ask for is no new image if the defaults give the same.
    plain = [next((one for one in side if not one.request.origin), None) for side in (olds, news)]
    for old, new in zip_longest(left.values(), right.values()):
        pairs.append((old or plain[0], new or plain[1]))
    return sorted(pairs, key=lambda pair: not any(one and one.by_ci for one in pair))


def _traits(build: Build) -> set[object]:
    request = build.request
    return {request.origin, request.origin.partition(" (")[0], request.source.path, *request.args}


def _contents(inventory: Inventory, build: Build | None) -> Contents:
    contents: Contents = {}
    listed: set[tuple[tuple[Kind, str], str]] = set()  # stages inherit from each other
    for name, stage in build.stages.items() if build else ():
        locks = (locked_versions(inventory.repository.content(path)) for path in stage.locks)
        own: Contents = {("pip", k): version for lock in locks for k, version in lock.items()}
        own = stage.contents | own
        if not contents:
            contents, listed = own, set(own.items())
            continue
        for (kind, item), value in own.items():  # of a stage that the image copies from
            if ((kind, item), value) not in listed and kind != "env":
                listed.add(((kind, item), value))
                contents[kind, item if kind == "file" else f"{item} (stage {name})"] = value
    return contents


def _difference(path: str, target: str, before: _Side, after: _Side) -> ImageDifference:
    old, new = _contents(*before), _contents(*after)
    order = get_args(Kind)
    changes = tuple(
        ImageChange(kind, name, old.get((kind, name)), new.get((kind, name)))
        for kind, name in sorted(old | new, key=lambda item: (order.index(item[0]), item[1]))
        if old.get((kind, name)) != new.get((kind, name))
    )
    steps = [
        [step for stage in build.stages.values() for step in stage.steps] if build else []
        for build in (before[1], after[1])
    ]
    rebuilt = None
    for was, now in zip_longest(*steps):
        if (was and was[0]) != (now and now[0]):
            rebuilt = now[1] if now else None
            if not changes:  # nothing that is understood, but the image is not the same
                source = (now or was)[1]
                changes = (ImageChange("run", str(source), was and was[0], now and now[0]),)
            break
    builds = [build for build in (after[1], before[1]) if build]
    asked = next((build for build in builds if build.request.origin), builds[0])
    return ImageDifference(path, target or None, asked.by_ci, asked.built_by, changes, rebuilt)


def _add(shown: list[ImageDifference], new: ImageDifference) -> None:
    """Cells that changed alike are one entry, and the defaults appear only if they tell more."""
    names = {(change.kind, change.name) for one in shown for change in one.changes}
    tells_more = any((change.kind, change.name) not in names for change in new.changes)
    if not new.changes or not (new.built_by or tells_more):
        return
    for at, one in enumerate(shown):
        if one.changes == new.changes:
            shown[at] = replace(one, built_by=tuple(dict.fromkeys(one.built_by + new.built_by)))
            return
    shown.append(new)


def stack_diagnostics(folder: Path, revision: str) -> list[Diagnostic]:
    with _inventory(folder, revision) as inventory:
        return check_stack(inventory)


def added_diagnostics(folder: Path, before: str, after: str) -> list[Diagnostic]:
    """Those of `after` that `before` lacks, wherever their lines have moved."""

    def key(diagnostic: Diagnostic) -> object:
        return diagnostic.rule, diagnostic.severity, diagnostic.source.path, diagnostic.identity

    old, added = Counter(map(key, stack_diagnostics(folder, before))), []
    for diagnostic in stack_diagnostics(folder, after):
        old[key(diagnostic)] -= 1
        added += [diagnostic] if old[key(diagnostic)] < 0 else []
    return added


@contextmanager
def _inventory(folder: Path, revision: str) -> Iterator[Inventory]:
    with Revision(folder, revision) as tree:
        content = tree.read(CONFIG) if CONFIG in tree.paths else None
        try:
            config = Document(decode(content or b""), CONFIG)
            inventory = Inventory(tree, read_stack(config))
        except UsageError as error:  # a commit cannot be corrected, and its images still count
            inventory = Inventory(tree, StackSettings())
            inventory.repository.note(error.source or Source(CONFIG), error.message)
        yield inventory
