"""How test ids nest, and which shard owns each.

The planner, the plugin and the engine all use these rules, so that they agree on every test.
"""

from __future__ import annotations

import glob
import hashlib
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

EVERYTHING = "."
NOT_BUILT = "_NOT_BUILT"  # ends the name of CTest's placeholder for an unbuilt program's tests
_PATH = re.compile(r"::[^:\[]*[./]")  # No class or function has such a name.
_VARIANT = " (with "


def file_of(test: str) -> str:
    return test.partition("::")[0]


def inner_id(script: str, test: str) -> str:
    """Of a test that a script runs. `test` is relative to the project."""
    return f"{script}::{test}"


def without_script(test: str, script: str) -> str:
    return test.removeprefix(inner_id(script, ""))


def script_of(test: str, scripts: Container[str]) -> str:
    """That of these scripts with whose name the id begins, if the path of a file follows."""
    script = next((one for one in nodes_of(test)[1:] if one in scripts), "")
    return script if script and _PATH.match(test, len(script)) else ""


def with_variant(test: str, options: str) -> str:
    """The id of a test that one stage may run more than once, under different options."""
    return f"{test}{_VARIANT}{options})" if options else test


def without_variant(test: str) -> str:
    return test.rpartition(_VARIANT)[0] or test if test.endswith(")") else test


def nodes_of(test: str) -> list[str]:
    """The id, then each shorter one down to its file, cut only at `[` and `::`."""
    nodes = [test]
    if _VARIANT in test and (plain := without_variant(test)) != test:
        nodes.append(test := plain)
    if (file := test.find("::")) >= 0:
        if (end := test.find("[", file)) >= 0:
            nodes.append(test := test[:end])
        while (end := test.rfind("::", file + 2)) >= 0:
            nodes.append(test := test[:end])
        nodes.append(test[:file])
    return nodes


def scopes_of(test: str) -> list[str]:
    """Everything that holds the test, narrowest first: its nodes, its folders, `EVERYTHING`."""
    scopes = nodes_of(test)
    path = file_of(test)
    while "/" in path:
        scopes.append(path := path.rpartition("/")[0])
    scopes.append(EVERYTHING)
    return scopes


def narrowest_of(test: str, scopes: Container[str]) -> str | None:
    """Of these scopes, the narrowest that holds the test."""
    for scope in scopes_of(test):
        if scope in scopes:
            return scope
    return None


def reach_of(result: str) -> str:
    """The scope that a result under this id speaks for. A conftest's is its folder."""
    folder, _, name = result.rpartition("/")
    return folder or EVERYTHING if name == "conftest.py" else result


def is_within(test: str, scope: str) -> bool:
    return scope == EVERYTHING or (test.startswith(scope) and scope in scopes_of(test))


def matches_name(pattern: str, name: str) -> bool:
    """The whole name must match, and only `*` is special."""
    return fnmatchcase(name, _only_stars(pattern))


@cache
def _only_stars(pattern: str) -> str:
    return "*".join(map(glob.escape, pattern.split("*")))


def covers(pattern: str, scope: str) -> bool:
    """Whether the pattern names every test in the scope, itself or through what holds it."""
    names = scopes_of(scope)
    if pattern.endswith("*") and "::" not in scope:
        names.append(scope + ("::" if scope.endswith(".py") else "/"))
    return any(matches_name(pattern, name) for name in names)


def may_cover_part(pattern: str, scope: str) -> bool:
    """Whether a test within the scope could match. Only collecting tells if there is one."""
    if "::" in scope and scope.endswith("]"):
        return False
    fixed, star, _ = pattern.partition("*")
    return scope == EVERYTHING or any(
        fixed.startswith(start) or (bool(star) and start.startswith(fixed))
        for start in (f"{scope}::", f"{scope}[", f"{scope}/")
    )


def digest_of(tests: Iterable[str]) -> str:
    """Names a set of tests. Plugins shuffle, so order must not count."""
    digest = hashlib.sha256()
    for test in sorted(tests):
        digest.update(test.encode() + b"\0")
    return digest.hexdigest()[:24]


def assign(
    tests: Iterable[str], owners: Mapping[str, Sequence[int]], groups: Iterable[Sequence[str]] = ()
) -> dict[str, int]:
    """Give each test to one shard. The tests of a group stay together."""
    shard_of = _by_scope(tests, owners)
    for group in groups:
        shard_of.update(dict.fromkeys(group, shard_of[min(group)]))
    return shard_of


def _by_scope(tests: Iterable[str], owners: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """A test goes to the owner of its narrowest owned scope."""
    if len(owners) == 1:  # nothing is narrower than `EVERYTHING`
        return _divide(list(tests), owners[EVERYTHING])
    scoped = defaultdict(list)
    for test in tests:
        scoped[narrowest_of(test, owners) or EVERYTHING].append(test)
    shard_of: dict[str, int] = {}
    for scope, members in scoped.items():
        shard_of.update(_divide(members, owners[scope]))
    return shard_of


def _divide(tests: list[str], shards: Sequence[int]) -> dict[str, int]:
    """Share out tests of unknown cost by count, keeping files whole unless one is too large.

    Every shard computes this for itself, so the result depends on the set of tests alone.
    """
    if len(shards) == 1:
        return dict.fromkeys(tests, shards[0])
    files = defaultdict(list)
    for test in sorted(tests):
        files[file_of(test)].append(test)
    fair = max(1, len(tests) // len(shards))
    pieces = [ids[at : at + fair] for ids in files.values() for at in range(0, len(ids), fair)]
    load = dict.fromkeys(shards, 0)
    shard_of: dict[str, int] = {}
    for piece in sorted(pieces, key=len, reverse=True):
        lightest = min(load, key=load.__getitem__)
        load[lightest] += len(piece)
        shard_of.update(dict.fromkeys(piece, lightest))
    return shard_of
