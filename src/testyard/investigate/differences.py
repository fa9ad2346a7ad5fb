"""What else than the code differs between two sides: image, packages, driver and node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import Connection

from testyard.checks.stack.revisions import image_differences
from testyard.model.slowdown import Difference
from testyard.store.series import Surroundings, surroundings
from testyard.workspace.git import git

_LINES_KEPT = 40
_NAMED = 4  # values of one side


def differences(
    connection: Connection, stage: str, before: Sequence[int], after: Sequence[int]
) -> tuple[Difference, ...]:
    """Between two sets of runs. A value that both have seen explains nothing."""
    old, new = (
        [one for run in runs for one in surroundings(connection, stage, run)]
        for runs in (before, after)
    )
    found = []
    for kind in ("image", "driver", "node"):
        sides = [{getattr(one, kind) for one in side} - {None, ""} for side in (old, new)]
        if all(sides) and not sides[0] & sides[1]:
            found.append(Difference(kind, kind, *map(_named, sides)))
    if (olds := _versions(old)) and (news := _versions(new)):
        found += (
            Difference("package", name, _named(olds[name]), _named(news[name]))
            for name in sorted({*olds, *news})
            if not olds[name] & news[name]
        )
    return tuple(found)


def _versions(side: list[Surroundings]) -> dict[str, set[str]]:
    versions = defaultdict(set)
    for one in side:
        for name, version in one.packages.items():
            versions[name].add(version)
    return versions


def _named(values: set[str]) -> str | None:
    return ", ".join(sorted(values)[:_NAMED]) + ", ..." * (len(values) > _NAMED) or None


def image_changes(folder: Path, before: str, after: str) -> tuple[str, ...]:
    """What the commits say changes in the images that CI builds."""
    lines = list(_image_lines(folder, before, after))
    rest = len(lines) - _LINES_KEPT
    more = [f"and {rest} more: testyard image-diff {before[:10]} {after[:10]}"] * (rest > 0)
    return (*lines[:_LINES_KEPT], *more)


def _image_lines(folder: Path, before: str, after: str) -> Iterator[str]:
    for build in (one for one in image_differences(folder, before, after) if one.built_by_ci):
        file = build.dockerfile
        for one in build.changes:
            old, new = (("(none)" if side is None else side) for side in (one.before, one.after))
            yield f"{file}: {one.kind} {one.name}: {old[:200]} -> {new[:200]}"
        if not build.changes:  # a step that pins nothing, so only its text can tell
            plainly = ("--unified=0", "--no-color", "--no-ext-diff")
            patch = git(folder, "diff", *plainly, before, after, "--", f":(literal){file}") or ""
            edits = [line for line in patch.split("\n")[4:] if line.startswith(("+", "-"))]
            yield from (f"{file}: {line[:200]}" for line in edits)
            if not edits:
                yield f"{file}: the layers from {build.rebuilt_from or 'the start'} are built anew"
