"""The two kinds of pattern that users write: for names and for changed paths."""

import re
from functools import cache

from testyard.worker.ids import matches_name as matches_name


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
