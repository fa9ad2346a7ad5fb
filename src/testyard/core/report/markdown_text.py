"""Makes users' text safe in a comment.

All of it is set as code, the one place where forges neither mention people, link issues nor
render HTML. Escaping would not do: they look for mentions after they have undone the escapes.
"""

import re

from testyard.core.report.text import printable

# Other line breaks, and the marks that reorder the text around them.
_MISLEADING = re.compile("[\u2028-\u202e\u2066-\u2069]")
# GitHub's parser does not match very long delimiters, so no text may call for one.
_LONG_RUN = re.compile("`{16}(?=`)")


def clip(text: str, limit: int) -> str:
    """At most `limit` characters: the start and the end, where ids and errors differ most.

    This is for raw text. Cutting Markdown could leave what was code outside it.
    """
    if len(text) <= limit:
        return text
    kept = limit - len("...")
    if kept < 2:
        return text[: max(limit, 0)]
    return f"{text[: kept - kept // 2]}...{text[-(kept // 2) :]}"


def inline_code(text: str, limit: int = 200) -> str:
    """One line. Set it off from other code and from a backslash by a space."""
    line = clip(_tame(text).replace("\n", " ").replace("\t", " ").strip(), limit)
    if not line:
        return ""
    ticks = "`" * (_longest_run(line) + 1)
    gap = " " if "`" in (line[0], line[-1]) else ""
    return f"{ticks}{gap}{line}{gap}{ticks}"


def table_cell(text: str, limit: int = 200) -> str:
    """Inline code for a table, where a bar ends the cell even inside code."""
    return inline_code(text, limit).replace("|", "\\|")


def code_block(text: str, limit: int = 4000) -> str:
    """Whole lines, to stand between blank ones and outside any list or quote."""
    text = clip(_tame(text).strip("\n"), limit)
    fence = "`" * max(3, _longest_run(text) + 1)
    # Markdown takes the indent off again. It is for bots that obey any line starting with a slash.
    return "\n".join(f" {line}" for line in (f"{fence}text", *text.split("\n"), fence))


def _tame(text: str) -> str:
    text = _MISLEADING.sub(lambda found: ascii(found[0])[1:-1], printable(text))
    return _LONG_RUN.sub(r"\g<0> ", text)


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
