"""What else than the code differs between two sides: settings, image, packages, driver, node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import Connection

from testyard.core.workspace.git import git
from testyard.slowdowns.model import Difference
from testyard.slowdowns.queries import Surroundings, surroundings, thresholds
from testyard.stack.revisions import image_differences

_LINES_KEPT = 40
_NAMED = 4  # values of one side
_Digests = dict[tuple[str, str], set[str]]  # of settings, by benchmark and metric


def differences(
    connection: Connection, stage: str, before: Sequence[int], after: Sequence[int]
) -> tuple[Difference, ...]:
    """Between two sets of runs. A value that both have seen explains nothing."""
    old, new = (
        [one for run in runs for one in surroundings(connection, stage, run)]
        for runs in (before, after)
    )
    found = _of_settings(*(_settings(connection, stage, runs) for runs in (before, after)))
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


def _settings(connection: Connection, stage: str, runs: Sequence[int]) -> _Digests:
    digests = defaultdict(set)
    for run in runs:
        for case, own in thresholds(connection, run).get(stage, {}).items():
            for limit in own.limits:
                digests[case, limit.metric].add(limit.settings[:8])
    return digests


def _of_settings(old: _Digests, new: _Digests) -> list[Difference]:
    """With other settings a benchmark does other work, so its step may be no slowdown."""
    changed = {key[0]: key for key in old if key in new and not old[key] & new[key]}
    return [
        Difference("settings", f"settings of {case}", _named(old[key]), _named(new[key]))
        for case, key in changed.items()
    ]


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
