"""The `[stack]` table and the stages that build an image, as values and as they are read."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import Struct, structs

from testyard.core.config.files import Document, Table, key_types
from testyard.core.config.stages import MAX_EXTENDS
from testyard.core.model.errors import Source, UsageError


class TorchRelease(Struct, frozen=True, forbid_unknown_fields=True):
    """An empty field is a fact that is not known."""

    version: str  #: The version of torch.
    torchvision: tuple[str, ...] = ()  #: The torchvision versions that go with it.
    torchaudio: tuple[str, ...] = ()  #: The torchaudio versions that go with it.
    torchcodec: tuple[str, ...] = ()  #: The torchcodec versions that go with it.
    xformers: tuple[str, ...] = ()  #: The xformers versions that go with it.
    triton: tuple[str, ...] = ()  #: The triton versions that go with it.
    cuda: tuple[str, ...] = ()  #: The CUDA versions for which it is built.
    default_cuda: str = ""  #: The build that pip takes when it is given no index.
    python_min: str = ""  #: The oldest Python that it supports.
    python_max: str = ""  #: The newest Python that it supports.


class KnownImage(Struct, frozen=True, forbid_unknown_fields=True):
    name: str  #: A pattern for the image's name and tag.
    cuda: str = ""  #: The version of CUDA in the image.
    torch: str = ""  #: The version of torch in the image.
    python: str = ""  #: The version of Python in the image.
    tensorrt: str = ""  #: The version of TensorRT in the image.


class CudaRelease(Struct, frozen=True, forbid_unknown_fields=True):
    version: str  #: The version of CUDA.
    min_driver: str  #: The oldest driver on which it runs.
    toolkit_driver: str = ""  #: The driver that comes with its toolkit.


class CoupledPlace(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a coupled value is written."""

    file: str  #: A path or a path pattern. Lines that are comments are skipped.
    text: str  #: The text to find. `{}` marks a version number, and `{word}` a whole tag or hash.
    under: str = ""  #: Search only the lines that are indented below a line with this text.


class Coupling(Struct, frozen=True):
    leader: CoupledPlace  #: The place that sets the value.
    followers: tuple[CoupledPlace, ...]  #: The places that must have one of the leader's values.
    source: Source
    reason: str = ""  #: Why they must agree, for the finding's message.


class DeclaredBuild(Struct, frozen=True):
    """A stage that builds an image."""

    stage: str
    dockerfile: str
    target: str | None
    args: tuple[tuple[str, str, Source], ...]
    source: Source


class StackSettings(Struct, frozen=True):
    exclude: tuple[str, ...] = ()  #: Path patterns of files that give no builds and no findings.
    #: Patterns of image names that get a `staging-image` warning. Only `*` is special.
    staging: tuple[str, ...] = ("*staging*",)
    couplings: tuple[Coupling, ...] = ()
    torch: tuple[TorchRelease, ...] = ()
    images: tuple[KnownImage, ...] = ()
    cuda: tuple[CudaRelease, ...] = ()
    builds: tuple[DeclaredBuild, ...] = ()


S = TypeVar("S", bound=Struct)

_PATTERNS = ("exclude", "staging")
_TABLES = ("coupling", "torch", "image", "cuda")
_VERSION = re.compile(r"\d{1,9}(\.\d{1,9})*((a|b|rc|\.post)\d{1,9})?")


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
        if not re.search(r"\{(word)?\}", place.text):
            fix = 'Put {} where the version stands, as in "ARG BASE_TAG={}-py3".'
            raise UsageError(f"the text {place.text!r} marks no value", fix, table.source)
    return coupling


def _extended(own: dict[str, Any], unused: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    names, values = own.get("extends", []), dict[str, Any]()
    if depth == MAX_EXTENDS:  # which reading the stages refuses
        return own
    for name in map(str, names if isinstance(names, list) else [names]):
        values = merged(values, _extended(unused.pop(name, {}), unused, depth + 1))
    return merged(values, own)


def merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """As `extends` does it: a table that both have is joined, and any other value replaced."""
    tables = (key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict))
    return base | own | {key: base[key] | own[key] for key in tables}


def _builds(config: Document) -> Iterator[DeclaredBuild]:
    """From the bare tables: a revision's pools and lists need not be at hand."""
    names = config.top.named_tables("template")
    templates = {name: config.values["template"][name] for name in names}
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
