"""The syntax tree of a script."""

import re
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Tree

from testyard.stack.files import Unreadable
from testyard.stack.text import HOLE, Text

_MAX_HEREDOC_BYTES = 900


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=1024)
def _tree(script: str) -> Tree:
    # One byte for each character, so that positions in the tree are positions in the text.
    plain = re.sub(HOLE + r"\{[^}]*\}", lambda hole: "_" * len(hole[0]), script)
    return _parser().parse(plain.encode("ascii", "replace") + b"\n")


def parse(script: Text) -> Node:
    # The parser keeps the names of open heredocs in a buffer of 1 KiB, which it checks loosely.
    if (
        sum(
            len(opener) + 6
            for opener in re.findall(r"""(?<!<)<<(?!<)-?\s*(?:"[^"\n]*|'[^'\n]*|\S*)""", script)
        )
        > _MAX_HEREDOC_BYTES
    ):
        raise Unreadable("it has too many heredocs", script.at(0))
    return _tree(str(script)).root_node


def first_error(node: Node) -> Node:
    inner = next((child for child in node.children if child.has_error), None)
    return first_error(inner) if inner and not node.is_error else node
