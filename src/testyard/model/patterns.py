"""The two kinds of pattern that users write: for names and for changed paths."""

import glob
import re
from fnmatch import fnmatchcase
from functools import cache


def matches_name(pattern: str, name: str) -> bool:
    """The whole name must match, and only `*` is special."""
    return fnmatchcase(name, _only_stars(pattern))


@cache
def _only_stars(pattern: str) -> str:
    return "*".join(map(glob.escape, pattern.split("*")))


def matches_path(pattern: str, path: str) -> bool:
    """`*` and `?` stay within a folder and `**` does not. A folder's name stands for its files."""
    return _path_expression(pattern).fullmatch(path) is not None


@cache
def _path_expression(pattern: str) -> re.Pattern[str]:
    special = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    plain = pattern.removeprefix("./").strip("/")
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", plain)
    inside = "" if "*" in plain.rpartition("/")[2] else "(?:/.*)?"
    return re.compile(
        "".join(special.get(part) or re.escape(part) for part in parts) + inside, re.S
    )
