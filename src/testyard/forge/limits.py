"""GitHub's limits on text. Gitea has none, and is held to them so that the two behave alike."""

import re

COMMENT_LIMIT = 65_536
DESCRIPTION_LIMIT = 140

_SURROGATE = re.compile("[\ud800-\udfff]")
_FOUR_BYTES = re.compile("[\U00010000-\U0010ffff]")


def fit_comment(body: str) -> str:
    """Keeps the start. A last resort, since the cut knows nothing of Markdown."""
    return _cut(body, COMMENT_LIMIT)


def fit_description(text: str) -> str:
    """One line, without the characters (most emoji) that GitHub refuses in a status."""
    return _cut(_FOUR_BYTES.sub("\ufffd", " ".join(text.split())), DESCRIPTION_LIMIT)


def _cut(text: str, limit: int) -> str:
    text = _SURROGATE.sub("\ufffd", text)  # undecodable bytes of a path or log; UTF-8 has none
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
