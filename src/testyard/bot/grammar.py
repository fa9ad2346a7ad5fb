"""Reads a comment. Its first line may be a command; the rest is for people."""

import re
from collections.abc import Iterator

from testyard.bot.commands import Command, Help, Kill, Mistake, OkToTest, ReusePipeline, Run, Skip
from testyard.bot.flags import DASHES, QUOTES, USAGE, nearest, parse_selection
from testyard.core.model.errors import UsageError
from testyard.core.report.markdown_text import inline_code

__all__ = ["HELP", "parse_comment", "parse_selection"]

HELP = f"""\
Put a command on the first line of a new comment.

| Command | Effect |
|---|---|
| `/bot run [FLAGS]` | Cancels this pull request's running pipeline and starts a new one. |
| `/bot kill` | Cancels everything of this pull request. |
| `/bot skip --comment "REASON"` | Passes the gate without testing, in your name. |
| `/bot reuse-pipeline` | Passes the gate on the strength of an earlier full pass. |
| `/ok to test SHA` | Approves that commit and starts a plain run. |
| `/ok to test SHA --with-secrets` | Also gives that commit of a fork its stages' secrets. |

Flags of `run`: {", ".join(f"`{usage}`" for usage in USAGE.values())}.
"""

_SPELLINGS = {
    "run": "/bot run",
    "kill": "/bot kill",
    "skip": '/bot skip --comment "REASON"',
    "reuse-pipeline": "/bot reuse-pipeline",
    "help": "/bot --help",
}
_SYNONYMS = {"cancel": "kill", "stop": "kill", "abort": "kill", "test": "run", "retry": "run"}

_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")  # they come along with pasted text
_BOT = re.compile(r"/bot(?:\s+|$|(?=run\b|kill\b|skip\b))(\S*)\s*(.*)", re.IGNORECASE)
_OK = re.compile(r"/ok[\s-]+to[\s-]+test(?:\s+|$)(.*)", re.IGNORECASE)
_ASKS_HELP = re.compile(f"(?:{DASHES}help|-h)", re.IGNORECASE)
_REASON = re.compile(rf"{DASHES}comment(?:[\s=]+|$|(?=[{''.join(QUOTES)}]))(.*)", re.IGNORECASE)
_WITH_SECRETS = re.compile(rf"\s+{DASHES}with-secrets$", re.IGNORECASE)
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*$)|~{3,})")


def parse_comment(text: str) -> Command | Mistake | None:
    """None if the comment is not meant for the bot."""
    first, *later = re.split(r"\r\n|\r|\n", _INVISIBLE.sub("", text).strip())
    line = first.strip()
    if found := _OK.fullmatch(line):
        return _ok_to_test(found[1])
    if found := _BOT.fullmatch(line):
        return _bot(found[1], found[2], later)
    for line in _own_lines([first, *later]):
        if _BOT.fullmatch(line) or _OK.fullmatch(line):
            return Mistake(f"To use {inline_code(line, 80)}, put it on a comment's first line.")
    return None


def _bot(word: str, rest: str, later: list[str]) -> Command | Mistake:
    verb = word.lower()
    if verb in ("", "help") or _ASKS_HELP.fullmatch(verb) or _ASKS_HELP.fullmatch(rest):
        return Help()
    if verb == "run":
        return _run(rest, later)
    if verb == "skip":
        return _skip(rest, later)
    if verb in ("kill", "reuse-pipeline"):
        if rest:
            return Mistake(f"Write `/bot {verb}` alone, and put remarks on a later line.")
        return Kill() if verb == "kill" else ReusePipeline()
    near = _SYNONYMS.get(verb) or nearest(verb, _SPELLINGS)
    if re.match(DASHES, verb) and not near:
        near = "run"
    fix = f"Did you mean `{_SPELLINGS[near]}`?" if near else "See `/bot --help`."
    return Mistake(f"{inline_code(word, 60) or 'That'} is no command. {fix}")


def _run(flags: str, later: list[str]) -> Run | Mistake:
    # Dropping these as prose would start a larger run than was meant.
    if later and re.match(rf"\s*{DASHES}[a-z]", later[0]):
        return Mistake("Put all the flags on the same line as `/bot run`.")
    try:
        return Run(parse_selection(flags))
    except UsageError as error:
        return Mistake(f"{error.message} {error.fix}")


def _skip(rest: str, later: list[str]) -> Skip | Mistake:
    found = _REASON.fullmatch(rest)
    reason = " ".join(_unquote(found[1], later).split()) if found else ""
    if not reason:
        return Mistake(f"A skip needs its reason. Write `{_SPELLINGS['skip']}`.")
    return Skip(reason)


def _unquote(text: str, later: list[str]) -> str:
    """A reason is the rest of its line, or goes on to the line that closes its quote."""
    marks = next((marks for marks in QUOTES if text and text[0] in marks), None)
    if not marks:
        return text
    lines = [text[1:], *later]
    for index, line in enumerate(lines):
        if any(mark in line for mark in marks):
            if line.rstrip()[-1] in marks:
                return " ".join(lines[: index + 1]).rstrip()[:-1]
            return text if index == 0 else lines[0]
    return lines[0]


def _ok_to_test(rest: str) -> OkToTest | Mistake:
    rest, with_secrets = _WITH_SECRETS.subn("", rest.rstrip("."))
    sha = rest.strip("".join(QUOTES)).lower()
    if re.fullmatch("[0-9a-f]{7,64}", sha):
        return OkToTest(sha, bool(with_secrets))
    return Mistake(
        "Write `/ok to test SHA`, with seven or more digits of the commit that you have reviewed. "
        "Only `--with-secrets` may follow it."
    )


def _own_lines(lines: list[str]) -> Iterator[str]:
    """Those that are not quoted, fenced or hidden in an HTML comment."""
    fence, quoted, hidden = "", False, False
    for line in lines:
        text, opening = line.strip(), _FENCE.match(line)
        if fence:
            if opening and opening[1].startswith(fence) and text == opening[1]:
                fence = ""
        elif hidden or text.startswith("<!--"):
            hidden = "-->" not in text
        elif opening:
            fence, quoted = opening[1], False
        else:
            quoted = text.startswith(">") or (quoted and bool(text))  # up to a blank line
            if not quoted and not line.startswith(("    ", "\t")):
                yield text
