"""What the small programs print that scripts use to shape a version."""

import re
from collections.abc import Callable

from testyard.stack.shell.conditions import search
from testyard.stack.shell.options import Options
from testyard.stack.text import Text, joined
from testyard.stack.yaml_values import select_json

Read = Callable[[Text], Text | None]


def output_of(name: str, args: list[Text], stdin: Text | None, read: Read) -> Text | None:
    """None if it cannot be told."""
    if name == "echo":
        start = 1 if args[:1] in (["-n"], ["-e"]) else 0
        line = joined(args[start:], " ")
        return line if args[:1] == ["-n"] else _ended([line])
    if name == "printf" and args[:1] in (["%s\\n"], ["%s"]):
        return joined(args[1:]) if args[0] == "%s" else _ended(args[1:])
    if name == "dirname" and len(args) == 1:
        return args[0].cut(0, args[0].rfind("/")) if "/" in args[0] else Text(".")
    if name in ("realpath", "readlink") and args:
        return args[-1]
    if name not in _FILTERS:
        return None
    valued, own_operands, function = _FILTERS[name]
    options = Options(args, valued)
    files = [] if own_operands is None else options.operands[own_operands:]
    inputs = [read(file) for file in files] or [stdin]
    if any(one is None for one in inputs) or not all(word.known for word in args):
        return None
    text = joined(one for one in inputs if one)
    return function(options, text) if text.known or name in ("cat", "tee") else None


def _ended(lines: list[Text]) -> Text:
    return joined(part for line in lines for part in (line, Text("\n")))


def _grep(options: Options, text: Text) -> Text | None:
    flags = "".join(name[1:] for name, _ in options.given)
    if not options.operands or set(flags) - set("Ev"):
        return None
    pattern = options.operands[0]
    if "E" not in flags and re.search(r"[(){}|+?]", pattern):
        return None
    answers = [(line, search(pattern, line)) for line in text.lines()]
    if any(answer is None for _, answer in answers):
        return None
    return _ended([line for line, answer in answers if answer != ("v" in flags)])


def _cut(options: Options, text: Text) -> Text | None:
    delimiter, ranges = options.last("-d"), options.last("-f") or ""
    if not delimiter or not re.fullmatch(r"[1-9](-[1-9]?)?(,[1-9](-[1-9]?)?)*", ranges):
        return None
    spans = [(int(r[0]), 999 if r[-1] == "-" else int(r[-1])) for r in ranges.split(",")]
    lines = []
    for line in text.lines():
        edges = [-1, *(at for at, one in enumerate(line) if one == delimiter), len(line)]
        kept = [n for n in range(1, len(edges)) if any(a <= n <= b for a, b in spans)]
        fields = [line.cut(edges[n - 1] + 1, edges[n]) for n in kept]
        lines.append(joined(fields, delimiter) if delimiter in line else line)
    return _ended(lines)


def _tr(options: Options, text: Text) -> Text | None:
    unwanted = options.last("-d")
    if unwanted == "[:space:]":
        return joined(text.pieces())
    if unwanted is None or re.search(r"\[|.-.|\\[^n]", unwanted):
        return None
    return joined(text.pieces("[^{}]+".format(re.escape(unwanted.replace("\\n", "\n") or "\0"))))


def _jq(options: Options, text: Text) -> Text | None:
    path = options.operands[0] if options.operands else ""
    if not re.fullmatch(r"\.|(\.\w+)+", path):
        return None
    found = select_json(text, [key for key in path.split(".") if key])
    return found.trimmed('"') if found and options.has("-r") else found


# The options that take a value; how many operands stand before the files; the program.
_FILTERS: dict[str, tuple[str, int | None, Callable[[Options, Text], Text | None]]] = {
    "cat": ("", 0, lambda _, text: text),
    "tee": ("", None, lambda _, text: text),
    "grep": ("", 1, _grep),
    "cut": ("-d -f", 0, _cut),
    "tr": ("-d", None, _tr),
    "jq": ("", 1, _jq),
}
