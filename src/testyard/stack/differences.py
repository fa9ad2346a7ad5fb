"""What changed in each image between two revisions."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import get_args

from testyard.core.model.errors import Source
from testyard.stack.environment import Build, Kind
from testyard.stack.pyproject import locked_versions
from testyard.stack.survey import Survey

Contents = dict[tuple[Kind, str], str]


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    before: str | None  # None: it was not there
    after: str | None


@dataclass(frozen=True)
class ImageDifference:
    dockerfile: str
    target: str | None  # None for a last stage without a name
    built_by_ci: bool
    built_by: tuple[str, ...]  # jobs, stages and make targets
    changes: tuple[Change, ...]
    rebuilt_from: Source | None  # the first step that differs; the layers from there are built anew


def differences(before: Survey, after: Survey) -> list[ImageDifference]:
    """Only the builds that changed, those of CI first."""
    olds, news = _grouped(before), _grouped(after)
    found: list[ImageDifference] = []
    for key in sorted(olds.keys() | news.keys()):
        shown: list[ImageDifference] = []
        for old, new in _paired(olds.get(key, []), news.get(key, [])):
            _add(shown, _difference(key, (before, old), (after, new)))
        found += shown
    return sorted(found, key=lambda one: not one.built_by_ci)


def _grouped(survey: Survey) -> dict[tuple[str, str], list[Build]]:
    groups: dict[tuple[str, str], list[Build]] = {}
    for build in (one for one in survey.builds if not one.request.is_guess):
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
    )
    left, right = dict(enumerate(olds)), dict(enumerate(news))
    for _, a, b in sorted(scores):
        if (
            a in left
            and b in right
            and bool(olds[a].request.origin) == bool(news[b].request.origin)
        ):
            pairs.append((left.pop(a), right.pop(b)))
    # A build that CI begins or ceases to ask for is no new image if the defaults give the same.
    plain = [next((one for one in side if not one.request.origin), None) for side in (olds, news)]
    for old, new in zip_longest(left.values(), right.values()):
        pairs.append((old or plain[0], new or plain[1]))
    return sorted(pairs, key=lambda pair: not any(one and one.by_ci for one in pair))


def _traits(build: Build) -> set[object]:
    request = build.request
    return {request.origin, request.origin.partition(" (")[0], request.source.path, *request.args}


def _contents(survey: Survey, build: Build | None) -> Contents:
    contents: Contents = {}
    listed: set[tuple[tuple[Kind, str], str]] = set()  # stages inherit from each other
    for name, stage in build.stages.items() if build else ():
        own: Contents = {}
        for lock in stage.locks:
            own |= {
                ("pip", k): v for k, v in locked_versions(survey.repository.content(lock)).items()
            }
        own = stage.contents | own
        if not contents:
            contents, listed = own, set(own.items())
            continue
        for (kind, item), value in own.items():  # of a stage that the image copies from
            if ((kind, item), value) not in listed and kind != "env":
                listed.add(((kind, item), value))
                contents[kind, item if kind == "file" else f"{item} (stage {name})"] = value
    return contents


def _difference(
    key: tuple[str, str], before: tuple[Survey, Build | None], after: tuple[Survey, Build | None]
) -> ImageDifference:
    old, new = _contents(*before), _contents(*after)
    order = get_args(Kind)
    changes = [
        Change(kind, name, old.get((kind, name)), new.get((kind, name)))
        for kind, name in sorted(old | new, key=lambda item: (order.index(item[0]), item[1]))
        if old.get((kind, name)) != new.get((kind, name))
    ]
    steps = [
        [step for stage in build.stages.values() for step in stage.steps] if build else []
        for build in (before[1], after[1])
    ]
    rebuilt = None
    for was, now in zip_longest(*steps):
        if (was and was[0]) != (now and now[0]):
            rebuilt = now[1] if now else None
            if not changes:  # nothing that is understood, but the image is not the same
                changes.append(Change("run", str((now or was)[1]), was and was[0], now and now[0]))
            break
    builds = [build for build in (after[1], before[1]) if build]
    asked = next((build for build in builds if build.request.origin), builds[0])
    built_by = tuple(dict.fromkeys(one.origin for one in asked.origins if one.origin))
    return ImageDifference(key[0], key[1] or None, asked.by_ci, built_by, tuple(changes), rebuilt)


def _add(shown: list[ImageDifference], new: ImageDifference) -> None:
    """Cells that changed alike are one entry, and the defaults appear only if they tell more."""
    names = {(change.kind, change.name) for one in shown for change in one.changes}
    if not new.changes or (
        not new.built_by and all((c.kind, c.name) in names for c in new.changes)
    ):
        return
    for at, one in enumerate(shown):
        if one.changes == new.changes:
            shown[at] = replace(one, built_by=tuple(dict.fromkeys(one.built_by + new.built_by)))
            return
    shown.append(new)
