"""Checks the keys that let a pass serve another tree, where a typo would hide a change.

`stages` checks their form. Planning and `testyard check` hold them against the project's files.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from testyard.core.config.files import Setting
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.patterns import flaw_of, matches_path
from testyard.core.model.stage import CONFIG

Settings = Mapping[str, Setting]


def check_reuse_keys(settings: Settings) -> None:
    made_from, inputs = settings.get("made_from"), settings.get("inputs")
    if made_from and made_from.value and not settings.keys() & {"command", "dockerfile"}:
        message = "made_from has no effect without command or dockerfile"
        fix = 'Move it to the build. For tests, use reuse = "affected".'
        raise UsageError(message, fix, made_from.source)
    for pattern, source in patterns_of(inputs):
        if fix := flaw_of([pattern], 0):
            fix = "Name only the files that are meant." if pattern.startswith("!") else fix
            raise UsageError(f"{pattern!r} cannot match as it is meant to", fix, source)
        if inputs and not inputs.value[pattern]:
            fix = "Name the tests that it matters to, or move it to inert."
            raise UsageError(f"{pattern!r} in inputs names no tests", fix, source)
    for test, source in _tests_of(inputs):
        path = test.partition("::")[0]
        if not path or posixpath.isabs(path) or ".." in path.split("/"):
            fix = f"Give a test id, a file or a folder, relative to {CONFIG}."
            raise UsageError(f"{test!r} in inputs cannot name tests", fix, source)


def missing_paths(settings: Settings, root: Path) -> Iterator[UsageError]:
    """Those whose absence would let a change go untested."""
    for test, source in _tests_of(settings.get("inputs")):
        if not os.path.exists(root / (path := test.partition("::")[0])):
            fix = f"Give a test id, a file or a folder, relative to {CONFIG}. It is no pattern."
            yield UsageError(f"inputs names {path!r}, which is no file or folder", fix, source)
    for pattern, source in patterns_of(settings.get("made_from")):
        if not pattern.startswith("!") and not names_a_file(root, pattern):
            fix = f"Write it relative to {CONFIG}, or remove it."
            yield UsageError(f"{pattern!r} in made_from matches no file", fix, source)


def patterns_of(setting: Setting | None) -> Iterator[tuple[str, Source]]:
    if setting:
        yield from zip(setting.value, setting.sources_of(setting.value), strict=True)


def _tests_of(inputs: Setting | None) -> Iterator[tuple[str, Source]]:
    if inputs:
        tests = [test for tests in inputs.value.values() for test in tests]
        yield from zip(tests, inputs.sources_of(tests), strict=True)


def names_a_file(root: Path, pattern: str) -> bool:
    fixed = re.split(r"[*?]", pattern.strip("/"))[0]
    if fixed == pattern.strip("/"):
        return os.path.lexists(root / fixed)
    found = (
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, names in os.walk(root / os.path.dirname(fixed))
        for name in names
    )
    return any(matches_path(pattern, path) for path in found)
