"""Writes an imported `testyard.toml` for people to read, and proves that it loads.

No key, value or comment can leave its place in the text.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from testyard.core.config.files import Document
from testyard.core.config.pools import read_pools
from testyard.core.config.stages import read_defaults, read_stages, stages_by_todo
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import CONFIG, Pool, Stage

Value = str | int | bool | Sequence[str] | Mapping[str, str | Sequence[str]]
Values = Mapping[str, Value | None]  # a key whose value is None is left out
SITE_NOTE = (
    "Pools run on this machine until a site file (--site FILE) sets their executor and partition."
)
NO_COMMAND_YET = "false"  # so that removing the todo alone makes no pass

_WIDTH = 100


class TomlTable(Struct, frozen=True):
    path: tuple[str, ...]  # ("pool", "h100"); ("stage",) is one of an array; () is only a comment
    values: Values
    comment: str = ""
    is_offer: bool = False  # It is written as comments.


def _table(table: TomlTable) -> list[str]:
    header = ".".join(map(_key, table.path))
    lines = ["[[stage]]" if table.path == ("stage",) else f"[{header}]"] if header else []
    for key, value in table.values.items():
        lines += () if value is None else _assignment(key, value)
    return _comment(table.comment) + ["# " * table.is_offer + line for line in lines]


def _comment(text: str) -> list[str]:
    plain = "".join(char if char.isprintable() else " " for char in text)
    lines = textwrap.wrap(plain, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _assignment(key: str, value: Value) -> Iterator[str]:
    line = f"{_key(key)} = {_value(value)}"
    if len(line) <= _WIDTH or isinstance(value, str | int | Mapping):
        yield line
    else:
        yield f"{_key(key)} = ["
        yield from (f"    {_value(one)}," for one in value)
        yield "]"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Value) -> str:
    if isinstance(value, str | int):
        # JSON's escapes are TOML's, but it leaves DEL as it is.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(to)}" for key, to in value.items()) + " }"
    return "[" + ", ".join(map(_value, value)) + "]"


class ImportedConfig(Struct, frozen=True):
    text: str
    stages: tuple[Stage, ...]
    pools: dict[str, Pool]  # those that a stage uses
    notes: tuple[str, ...] = ()


def load(heading: str, tables: Iterable[TomlTable]) -> ImportedConfig:
    """Reads the text back as every other command will, before anything is written."""
    text = "\n\n".join(map("\n".join, (_comment(heading), *map(_table, tables)))) + "\n"
    fix = "Nothing was written. Correct the name or the value where it comes from."
    try:
        text.encode()
        config = Document(text, CONFIG)
        pools = read_pools(config, None)
        definitions = read_stages(config, read_defaults(config), pools)
    except UnicodeEncodeError as error:
        line = text.split("\n")[text.count("\n", 0, error.start)]
        raise UsageError(f"a name is not UTF-8 text: {line!a}", fix) from None
    except UsageError as error:
        raise UsageError(f"the imported config would not load: {error.message}", fix) from None
    stages = tuple(one.stage for one in definitions)
    notes = tuple(
        f"{source}: {some_of(names, 2)} cannot run until this is done: {todo}"
        for (todo, source), names in stages_by_todo(definitions).items()
    )
    return ImportedConfig(text, stages, {stage.pool: pools[stage.pool] for stage in stages}, notes)


def not_imported(todos: list[str]) -> TomlTable:
    """Nothing tells when those tests would run, so this stage is in every plain run."""
    values = {
        "name": "Not_imported",
        "command": NO_COMMAND_YET,
        "skip_when_only": (),
        "todo": todos,
    }
    return TomlTable(("stage",), values, "Remove this stage with its last item.")


def some_of(names: Sequence[str], limit: int = 5) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
