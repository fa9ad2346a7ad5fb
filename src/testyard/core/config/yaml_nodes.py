"""The one reader of YAML. It gives nodes, which keep their lines, and errors that name the cause.

Test lists, serving configs and the stack's CI files each take what they need from these nodes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from testyard.core.config.files import MAX_BYTES, odd_character
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.units import format_size

MAX_NODES = 2_000_000
MAX_DEPTH = 100
MERGE_TAG, NULL_TAG = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def compose(text: str, name: str) -> yaml.Node | None:
    """The file's only document, which is of a bounded size even with its aliases expanded."""
    with _explained(text, name):
        if len(text) > MAX_NODES // 2 or "&" in text:  # else the library's limits suffice
            _measure(text, name)
        node: yaml.Node | None = yaml.compose(text, _Loader)
    return node


def compose_all(text: str, name: str) -> list[yaml.Node]:
    """Every document of the file. A caller that follows aliases must bound its own walk."""
    with _explained(text, name):
        return list(yaml.compose_all(text, _Loader))


def construct(node: yaml.Node, name: str) -> Any:
    """The Python values, as `yaml.safe_load` gives them."""
    try:
        return yaml.SafeLoader("").construct_document(node)
    except (yaml.YAMLError, ValueError) as error:  # such as a tag, or the date 2026-13-01
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        source = Source(name, mark.line + 1 if mark else 0)
        raise UsageError(f"not valid YAML: {problem}", "Put the value in quotes.", source) from None


@contextmanager
def _explained(text: str, name: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.split("\n")
        line = min(mark.line, len(lines) - 1) if mark else 0
        fix = "Check the indentation, and put patterns such as '*h100*' in quotes."
        if "\t" in lines[line]:
            fix = "YAML takes spaces here, not tabs."
        # YAML often stumbles only on the line after.
        fix = odd_character("\n".join(lines[max(0, line - 1) : line + 1])) or fix
        raise UsageError(f"not valid YAML: {error.problem}", fix, Source(name, line + 1)) from None
    except yaml.YAMLError as error:
        message = f"not valid YAML: {str(error).splitlines()[0]}"
        raise UsageError(message, source=Source(name)) from None


def _measure(text: str, name: str) -> None:
    """With each alias at its full size. Nothing is kept: a node takes hundreds of bytes."""
    nodes = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    around: list[tuple[str | None, int, int]] = []  # open collections, with the counts before each
    for event in yaml.parse(text, _Loader):
        problem = ""
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            around.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = around.pop()
            anchored[anchor] = nodes - nodes_before, characters - characters_before
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in around):
                problem = f"*{event.anchor} stands inside what it names, by << or as a value"
            size = anchored.get(event.anchor, (0, 0))
            nodes, characters = nodes + size[0], characters + size[1]
        if nodes > MAX_NODES or characters > MAX_BYTES:
            most = f"{MAX_NODES:,} values" if nodes > MAX_NODES else format_size(MAX_BYTES)
            problem = f"the file has more than {most}, counting those of aliases"
        elif len(around) > MAX_DEPTH:
            problem = f"its nesting depth is over {MAX_DEPTH}"
        if problem:
            line = event.start_mark.line + 1 if event.start_mark else 0
            raise UsageError(problem, source=Source(name, line))
