"""Parses a test file without the bodies of its tests, which are most of it and bind no name."""

import ast
import re
import warnings

_TEST = re.compile(
    rb"""\n(?P<indent>[ \t]*+)(?:async\ )?def\ test\w*\([^()#'"]*\)(?:\ ->\ None)?:\n
    (?P<inner>(?P=indent)[ \t]++)(?P<body>.*(?:\n(?:(?P=indent)[ \t].*|(?=\n)))*+)""",
    re.VERBOSE,
)


def skim(source: bytes) -> tuple[ast.Module, bytes]:
    """The tree, with every line where it was, and the text that it came from."""
    short = _TEST.sub(_without_body, source)
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(short), short
        except SyntaxError:  # perhaps a body went on at a lesser indentation
            return ast.parse(source), source


def _without_body(test: re.Match[bytes]) -> bytes:
    body = test["body"]
    quotes = body.count(b'"""'), body.count(b"'''")
    # Indentation means nothing within a long string, so the match may start or end inside one.
    if any(number % 2 for number in quotes) or (any(quotes) and re.search(rb"def |class ", body)):
        return test[0]
    return test[0].removesuffix(body) + b"pass" + b"\n" * body.count(b"\n")
