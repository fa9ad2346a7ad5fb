"""The `${{ ... }}` of GitHub Actions. What depends on the event stays unknown."""

import re
from collections.abc import Callable

from testyard.core.model.errors import Source
from testyard.stack.files import Unreadable
from testyard.stack.text import MAX_LENGTH, Text, joined
from testyard.stack.yaml_values import Node, read_yaml

Lookup = Callable[[list[str]], Node | None]

_TOKEN = r"'(?:[^']|'')*'|[\w.*-]+|&&|\|\||[=!<>]=|\S"
_PRECEDENCE = (("||",), ("&&",), ("==", "!=", "<", ">", "<=", ">="))


def evaluate(text: Text, lookup: Lookup) -> Node:
    """A text that is one expression may be a list or a mapping."""
    parts: list[Node] = []
    for piece in text.pieces(r"(?s)\$\{\{.*?(?:\}\}(?!\})|$)|(?:[^$]|\$(?!\{\{))+"):
        is_expression = piece.startswith("${{")
        parts.append(_Expression(piece.cut(3, -2), lookup).value() if is_expression else piece)
    if len(parts) == 1:
        return parts[0]
    whole = joined(part if isinstance(part, Text) else Text.unknown("value") for part in parts)
    return whole if len(whole) <= max(len(text), MAX_LENGTH) * 2 else Text.unknown("long")


def expand(text: Text, lookup: Lookup) -> Text:
    value = evaluate(text, lookup) if "${{" in text else text
    return value if isinstance(value, Text) else Text.unknown("value", text.at(0))


def truth(value: Node) -> bool | None:
    if not isinstance(value, Text):
        return True
    return value not in ("", "false", "0") if value.known else None


class _Expression:
    def __init__(self, text: Text, lookup: Lookup) -> None:
        self._tokens = text.pieces(_TOKEN)[::-1]
        self._lookup = lookup
        self._source: Source = text.at(0)
        self._unknown = Text.unknown(text.strip(), self._source)

    def value(self) -> Node:
        value = self._binary(0)
        return self._unknown if self._tokens else value

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in wanted else None

    def _boolean(self, answer: bool | None) -> Text:
        return self._unknown if answer is None else Text(str(answer).lower(), self._source)

    def _binary(self, level: int) -> Node:
        if level == len(_PRECEDENCE):
            return self._single()
        left = self._binary(level + 1)
        while operator := self._take(*_PRECEDENCE[level]):
            right = self._binary(level + 1)
            if operator in ("&&", "||"):
                is_true = truth(left)
                chosen = left if is_true == (operator == "||") else right
                is_open = is_true is None and (operator == "||" or truth(right) is not False)
                left = self._unknown if is_open else chosen
            elif operator in ("==", "!=") and (pair := _known(left, right)):
                left = self._boolean((pair[0].lower() == pair[1].lower()) == (operator == "=="))
            else:
                left = self._unknown
        return left

    def _single(self) -> Node:
        token = self._tokens.pop() if self._tokens else self._unknown
        if token == "!":
            is_true = truth(self._single())
            return self._boolean(None if is_true is None else not is_true)
        if token == "(":
            value = self._binary(0)
            self._take(")")
            return value
        if token.startswith("'"):
            return token.cut(1, -1)
        if self._take("("):
            args = [] if self._take(")") else [self._binary(0)]
            while self._take(","):
                args.append(self._binary(0))
            self._take(")")
            return self._function(token.lower(), args)
        if re.fullmatch(r"true|false|null|[\d.]+", token):
            return Text() if token == "null" else token
        found = self._lookup(token.split("."))
        return Text.unknown(token, self._source) if found is None else found

    def _function(self, name: str, args: list[Node]) -> Node:
        match name, _known(*args):
            case "fromjson", [text]:
                try:
                    return read_yaml(text)
                except Unreadable:
                    return self._unknown
            case "format", [template, *values]:
                named = {f"{{{at}}}": value for at, value in enumerate(values)}
                return joined(named.get(one, one) for one in template.pieces(r"\{\d\}|[^{]+|\{"))
            case "contains", [whole, part]:
                return self._boolean(part.lower() in whole.lower())
            case "startswith", [whole, part]:
                return self._boolean(whole.lower().startswith(part.lower()))
        return self._unknown


def _known(*values: Node) -> list[Text]:
    texts = [value for value in values if isinstance(value, Text) and value.known]
    return texts if len(texts) == len(values) else []
