"""The `[stack]` table, and the stages that build an image."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import Struct, structs

from testyard.core.config.files import Document, Table, key_types
from testyard.core.config.stages import MAX_EXTENDS
from testyard.core.model.errors import Source, UsageError
from testyard.stack.model import (
    Coupling,
    CudaRelease,
    DeclaredBuild,
    KnownImage,
    Place,
    StackSettings,
    TorchRelease,
)

S = TypeVar("S", bound=Struct)

_PATTERNS = ("exclude", "staging")
_TABLES = ("coupling", "torch", "image", "cuda")
_VERSION = re.compile(r"\d{1,9}(\.\d{1,9})*((a|b|rc)\d{1,9})?")


def read_stack(config: Document) -> StackSettings:
    table = config.top.table("stack")
    types = dict.fromkeys(_PATTERNS, tuple[str, ...]) | dict.fromkeys(_TABLES, Any)
    settings = table.settings(types, "[stack]")
    return StackSettings(
        **{key: settings[key].value for key in _PATTERNS if key in settings},
        couplings=tuple(map(_coupling, table.array("coupling"))),
        torch=tuple(_fact(one, TorchRelease, "torch") for one in table.array("torch")),
        images=tuple(_fact(one, KnownImage, "image") for one in table.array("image")),
        cuda=tuple(_fact(one, CudaRelease, "cuda") for one in table.array("cuda")),
        builds=tuple(_builds(config)),
    )


def _read(table: Table, kind: type[S], name: str, **given: Any) -> S:
    types = {key: one for key, one in key_types(kind).items() if key not in given}
    values = {key: one.value for key, one in table.settings(types, f"[[stack.{name}]]").items()}
    for field in structs.fields(kind):
        if field.required and field.name not in given and not values.get(field.name):
            raise UsageError(f"[[stack.{name}]] needs {field.name}", source=table.source)
    return kind(**values, **given)


def _fact(table: Table, kind: type[S], name: str) -> S:
    fact = _read(table, kind, name)
    for key, value in structs.asdict(fact).items():
        for version in value if isinstance(value, tuple) else [value]:
            if version and key != "name" and not _VERSION.fullmatch(version):
                fix = 'Write it with digits and dots, as in "13.0".'
                raise UsageError(f"{key}: {version!r} is no version", fix, table.source)
    return fact


def _coupling(table: Table) -> Coupling:
    coupling = _read(table, Coupling, "coupling", source=table.source)
    for place in (coupling.leader, *coupling.followers):
        _check_place(place, table.source)
    return coupling


def _check_place(place: Place, source: Source) -> None:
    if not re.search(r"\{(word)?\}", place.text):
        fix = 'Put {} where the version stands, as in "ARG BASE_TAG={}-py3".'
        raise UsageError(f"the text {place.text!r} marks no value", fix, source)


def _extended(own: dict[str, Any], unused: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    names, values = own.get("extends", []), dict[str, Any]()
    if depth == MAX_EXTENDS:  # which reading the stages refuses
        return own
    for name in map(str, names if isinstance(names, list) else [names]):
        values = _merged(values, _extended(unused.pop(name, {}), unused, depth + 1))
    return _merged(values, own)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    tables = (key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict))
    return base | own | {key: base[key] | own[key] for key in tables}


def _builds(config: Document) -> Iterator[DeclaredBuild]:
    """From the bare tables: a revision's pools and lists need not be at hand."""
    templates = {
        name: config.values["template"][name] for name in config.top.named_tables("template")
    }
    for at, _ in enumerate(config.top.array("stage")):
        values = _extended(config.values["stage"][at], dict(templates))
        dockerfile, given = values.get("dockerfile"), values.get("build_args", {})
        if isinstance(dockerfile, str) and isinstance(given, dict):
            args = tuple(
                (name, str(value), config.source(("stage", at, "build_args", name)))
                for name, value in given.items()
            )
            source = config.source(("stage", at, "dockerfile"))
            yield DeclaredBuild(
                values.get("name", ""), dockerfile, values.get("target"), args, source
            )
