"""The patterns that users write for paths.

The config checks them. The planner matches changed paths against them, and the workspace and the
engine match artifacts.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache


def matches_path(pattern: str, path: str) -> bool:
    """`*` and `?` stay within a folder and `**` does not. A folder's name stands for its files."""
    return _path_expression(pattern).fullmatch(path) is not None


def matches_paths(patterns: Sequence[str], path: str, in_doubt: bool) -> bool:
    """The last pattern that matches decides, and one that starts with `!` says no.

    A path that ends in a slash stands for files that are not known, and so may leave doubt.
    """
    for pattern in reversed(patterns):
        plain, says = pattern.removeprefix("!"), not pattern.startswith("!")
        if matches_path(plain, path.removesuffix("/")):
            return says
        if says == in_doubt and path.endswith("/") and _reaches_into(plain, path):
            return says
    return False


def _reaches_into(pattern: str, folder: str) -> bool:
    parts = pattern.removeprefix("./").strip("/").split("/")
    for part, name in zip(parts, folder.strip("/").split("/"), strict=False):
        if "**" in part:
            return matches_path(f"{part.partition('**')[0]}*", name)
        if not matches_path(part, name):
            return False
    return len(parts) > folder.count("/")


def flaw_of(patterns: Sequence[str], at: int) -> str:
    """Why the pattern at this place can never work, if it cannot."""
    plain = patterns[at].removeprefix("!")
    if patterns[at].startswith("!") and all(one.startswith("!") for one in patterns[:at]):
        return 'A "!" only takes paths out of the patterns before it. Begin with "**" for all.'
    if not plain.strip("./ ") or plain != plain.strip() or re.search(r"//|[^.]/\.\.?(/|$)", plain):
        return "Write it as git prints paths, relative to testyard.toml."
    if re.search(r"\\|^[!^]|\$$|\{.*,.*\}|\[.+\]|\(.*\|.*\)|, ", plain):
        return "Only *, ** and ? are special, and a leading !. Give each alternative on its own."
    return ""


def likely_meanings(pattern: str, paths: Iterable[str]) -> Iterable[tuple[str, str]]:
    """Other readings of the pattern, each with one of the paths that it would match."""
    plain = pattern.removeprefix("./").strip("/")
    deep = re.sub(r"\*+", "**", plain)
    readings = (f"{plain}*", f"{plain}**", f"**/{plain}", deep, plain.replace(".*", "**"))
    for path in paths:
        yield from ((reading, path) for reading in readings if matches_path(reading, path))
        if matches_path(plain.lower(), path.lower()):
            yield f"the letter case of {path}", path


@cache
def _path_expression(pattern: str) -> re.Pattern[str]:
    special = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    plain = pattern.removeprefix("./").strip("/")
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", plain)
    inside = "" if "*" in plain.rpartition("/")[2] and not pattern.endswith("/") else "(?:/.*)?"
    expression = "".join(special.get(part) or re.escape(part) for part in parts)
    return re.compile(expression + inside, re.S)
