"""The JSON Schema of `testyard.toml`, from the types with which its tables are read."""

import json
from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from msgspec import Struct, structs

from testyard.core.config import pools, stages, triggers
from testyard.core.config.toml import key_types
from testyard.core.model.stage import Checkout, Pool, Stage, Strings
from testyard.core.model.units import Bytes, Seconds
from testyard.fit import requirements
from testyard.serving.model import Engine
from testyard.serving.settings import Perf, Rule
from testyard.stack.model import Coupling, CudaRelease, KnownImage, Place, TorchRelease

Schema = dict[str, Any]

_NUMBER = r"\s*[0-9]+(\.[0-9]+)?\s*"
_WITH_UNITS = {
    Seconds: (rf"^({_NUMBER}([mM][sS]|[smhdSMHD]))+\s*$", "A duration, as in 90s or 1h30m."),
    Bytes: (rf"^{_NUMBER}([kmgtKMGT][iI]?)?[bB]\s*$", "A size, as in 38GiB or 500MB."),
}


def schema_text() -> str:
    """As it is shipped in `testyard.schema.json`."""
    place = _of_struct(Place)
    stack = {
        "exclude": Strings,
        "staging": Strings,
        "coupling": _array(_of_struct(Coupling, leader=place, followers=_array(place))),
        "torch": _array(_of_struct(TorchRelease)),
        "image": _array(_of_struct(KnownImage)),
        "cuda": _array(_of_struct(CudaRelease)),
    }
    workers = _array(_table(requirements.WORKER_KEYS))
    share = {"type": "string", "pattern": r"^[0-9]{1,3}(\.[0-9]+)? ?%$"}
    limits = _array(_of_struct(Rule, before_merge=share, after_merge=share))
    tables = {
        "tests": _table(stages.TESTS_KEYS, Stage),
        "pool": _named(_table(pools.KEYS, Pool)),
        "template": _named(_table(stages.TEMPLATE_KEYS, Stage)),
        "stage": _array(_table(stages.STAGE_KEYS, Stage, "name")),
        "checkout": _of_struct(Checkout),
        "requirement": _array(_table(requirements.KEYS | {"workers": workers}, None, "tests")),
        "fit": _table(requirements.FIT_KEYS),
        "stack": _table(stack),
        "trigger": _array(_of_struct(triggers.Trigger)),
        "perf": _of_struct(Perf, limit=limits),
        "engine": _named(_of_struct(Engine, extends=str)),
    }
    # Draft 7, which editors know best.
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "testyard.toml"}
    return json.dumps(head | _table(tables), indent=2) + "\n"


def _of_struct(struct: type[Struct], **own: Any) -> Schema:
    keys = {key: kind for key, kind in key_types(struct).items() if key != "source"}
    required = (one.name for one in structs.fields(struct) if one.required and one.name in keys)
    return _table(keys | own, struct, *required)


def _table(keys: Mapping[str, Any], defaults: type[Struct] | None = None, *required: str) -> Schema:
    """Each key has a type, or else its schema already."""
    properties = {key: kind if isinstance(kind, dict) else _of(kind) for key, kind in keys.items()}
    for field in structs.fields(defaults) if defaults else ():
        if field.name in properties and isinstance(field.default, str | int):
            is_duration = field.type is Seconds
            default = f"{field.default}s" if is_duration else field.default
            properties[field.name] = properties[field.name] | {"default": default}
    table = {"type": "object", "properties": properties, "additionalProperties": False}
    return table | ({"required": required} if required else {})


def _of(kind: Any) -> Schema:
    for unit, (pattern, description) in _WITH_UNITS.items():
        if unit in (kind, *get_args(kind)):
            return {"type": "string", "pattern": pattern, "description": description}
    schema = msgspec.json.schema(kind)
    choices = [one for one in schema.get("anyOf", [schema]) if one != {"type": "null"}]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}  # TOML has no null


def _array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _named(table: Schema) -> Schema:
    return {"type": "object", "additionalProperties": table}


if __name__ == "__main__":
    print(schema_text(), end="")
