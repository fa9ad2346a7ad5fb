"""Finds a model by its name, and sizes it by the best means at hand. No tensor is loaded.

The headers of a checkpoint's safetensors files come first, and `formulas.py` serves where there is
only a config, or else `bounds.py`. The requirements and `testyard fit` call `ModelFinder`.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from testyard.core.config.files import read_text, stays_inside
from testyard.core.model.errors import Source, UsageError
from testyard.fit.bounds import size_by_bound
from testyard.fit.formulas import size_by_formula
from testyard.fit.quantisation import FILES, Quantisation
from testyard.fit.sizes import (
    DTYPES,
    FLOATS,
    ModelConfig,
    ModelSize,
    NoFormula,
    Precision,
    UnknownSize,
    Weights,
)

FOLDERS = "TESTYARD_MODELS"
_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?:@(\w[\w.-]*))?")

_MAX_HEADER = 100_000_000  # the format's own limit
_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version "
_Extent = Annotated[int, Meta(ge=0, le=1 << 62)]

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.(\d{1,4})\.")
_TOWER = re.compile(r"vision|visual|audio")
_BUFFER = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")
_SCALE = re.compile(r"[._](scales?|scale_inv|scale_2|qzeros|g_idx|zero_point|absmax)$")
_PACKED = re.compile(r"(\.qweight|\.weight_packed|_blocks)$")
_QUANTISED = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|scales|absmax)$|_blocks$")
_EMBEDDING = re.compile(r"embed|embd|wte|^shared")
_NUMBERED = re.compile(r"(^|\.)\d+\.")
_WHOLE_MODEL = re.compile(r"((\w+_)?model|consolidated|weights)\b")
# Overriding one of these leaves the shapes of the stored tensors as they are.
_KEEPS_SHAPES = re.compile(
    r"quant|dtype|^rope_|max_position|window|_implementation|use_cache|token_id|dropout|_eps$"
)
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_OUTSIDE = -1  # in place of a layer's number


class ModelFinder:
    def __init__(
        self, folders: Sequence[Path], env: Mapping[str, str] = os.environ, tree: Path | None = None
    ) -> None:
        """With `tree`, models are read only from it and from the folders that `env` names."""
        listed = [Path(one) for one in env.get(FOLDERS, "").split(os.pathsep) if one]
        self._folders = [*folders, *listed]
        self._hub = _hub_cache(env)
        self._allowed = [tree, *listed, self._hub] if tree else None
        self._sizes: dict[tuple[str, str | None, str], ModelSize | UnknownSize] = {}

    def find(self, name: str) -> Path | None:
        """The first place that holds a checkpoint, or else the first that holds a config."""
        places = [folder / os.path.expanduser(name) for folder in self._folders]
        places = [place for place in (*places, *self._snapshots(name)) if os.path.exists(place)]
        return max(filter(self._may_read, places), key=_worth, default=None)

    def _may_read(self, place: Path) -> bool:
        if (allowed := self._allowed) is None:
            return True
        paths = chain([place], place.glob("*"), _files_beside(place).values())
        return all(any(stays_inside(path, folder) for folder in allowed) for path in paths)

    def size(
        self,
        name: str,
        layers: int | None,
        dtype: str | None,
        changes: dict[str, Any] | None = None,
    ) -> ModelSize | UnknownSize:
        """`changes` override the keys of the model's config."""
        if (key := (name, dtype, repr(changes))) not in self._sizes:
            self._sizes[key] = self._measure(name, dtype, changes or {})
        size = self._sizes[key]
        if not layers or isinstance(size, UnknownSize):
            return size
        if not size.layers:
            return UnknownSize("its tensors' names do not tell the layers apart")
        return size.with_layers(layers)

    def _measure(
        self, name: str, dtype: str | None, changes: dict[str, Any]
    ) -> ModelSize | UnknownSize:
        try:
            if not (path := self.find(name)):
                return UnknownSize("it is in no model folder, nor in the Hugging Face cache")
            return _size_at(path, name.rstrip("/"), dtype, changes)
        except NoFormula as error:
            return UnknownSize(str(error))
        except UsageError as error:
            return UnknownSize(f"{error.source}: {error.message}", error)

    def _snapshots(self, name: str) -> Iterator[Path]:
        if not (found := _HUB_NAME.fullmatch(name)):
            return
        repository = self._hub / f"models--{found[1].replace('/', '--')}"
        revision = found[2] or "main"
        if os.path.isfile(reference := repository / "refs" / revision):
            revision = read_text(reference, f"{name}/refs/{revision}").strip()
        if revision.isalnum():
            yield repository / "snapshots" / revision


def _hub_cache(env: Mapping[str, str]) -> Path:
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expanduser(cache))


def _worth(place: Path) -> tuple[bool, bool]:
    has_tensors = os.path.isdir(place) and any(place.glob("*.safetensors"))
    return has_tensors, os.path.isfile(place) or os.path.isfile(place / "config.json")


def _size_at(path: Path, name: str, dtype: str | None, changes: dict[str, Any]) -> ModelSize:
    """`path` is a folder, a config or one safetensors file."""
    config = ModelConfig({}, name)
    if os.path.isdir(path):
        if os.path.isfile(path / "config.json"):
            config = ModelConfig.read(path / "config.json", f"{name}/config.json")
        tensors, folder = _read_tensors(path, name), name
    elif path.suffix == ".json" and os.path.isfile(path):
        config, tensors, folder = ModelConfig.read(path, name), {}, os.path.dirname(name)
    else:
        tensors, folder = _read_header(path, name) or {}, name
    files = {
        kind: ModelConfig.read(file, os.path.join(folder, file.name))
        for kind, file in _files_beside(path).items()
    }
    stored, config = config, config.changed(changes)
    quantisation = Quantisation(config, files)
    reshaped = [
        key
        for key, value in config.values.items()
        if value != stored.values.get(key) and not _KEEPS_SHAPES.search(key)
    ]
    if tensors and not reshaped:
        return _size_of_checkpoint(tensors, config, quantisation, dtype)
    lack = f"model_kwargs changes {reshaped[0]}" if reshaped else "no checkpoint is at hand"
    try:
        if not stored.values:
            raise NoFormula("it has no config.json")
        inner = config.nesting[-1].values
        if any(inner.get(key, config.values[key]) != config.values[key] for key in reshaped):
            raise NoFormula("its language model has a value of its own, which may or may not hold")
        if not quantisation.shrinks_weights and (
            sign := _sign_of_quantisation(path, name, tensors)
        ):
            raise NoFormula(f"{sign} suggests a quantisation that no config declares")
        return _size_of_config(config, quantisation.precision(dtype))
    except NoFormula as error:
        raise NoFormula(f"{lack}, and {error}") from None
    except UsageError as error:
        if not reshaped:
            raise
        raise UsageError(
            f"with model_kwargs, {error.message}",
            "Correct the serving config or the model's.",
            error.source,
        ) from None


def _files_beside(path: Path) -> dict[str, Path]:
    """Those that may declare a quantisation. `a_config.json` goes with `a_quant_config.json`."""
    if path.name.endswith("config.json"):
        start = path.name.removesuffix("config.json")
        files = {kind: path.with_name(start + kind) for kind in FILES}
    else:
        files = {kind: path / kind for kind in FILES}
    return {kind: file for kind, file in files.items() if os.path.isfile(file)}


def _sign_of_quantisation(folder: Path, name: str, tensors: "dict[str, _Tensor]") -> str | None:
    files = chain(*map(folder.glob, ("*quant*.json", "*.gguf", "*.onnx")))
    signs = [file.name for file in files if file.name not in FILES]
    if tensors and not _is_mostly(tensors, _FLOAT_TYPES):
        signs.append("the type of its tensors")
    if os.path.isfile(folder / _INDEX):
        index = ModelConfig.read(folder / _INDEX, f"{name}/{_INDEX}")
        signs += filter(_QUANTISED.search, index.part("weight_map").values)
    return min(signs, default=None)


def _size_of_config(config: ModelConfig, precision: Precision) -> ModelSize:
    if config.is_draft:
        raise NoFormula("the config of a speculative draft may describe its target instead")
    try:
        return size_by_formula(config, precision)
    except NoFormula as error:
        return size_by_bound(config, precision, str(error))


def _size_of_checkpoint(
    tensors: "dict[str, _Tensor]",
    config: ModelConfig,
    quantisation: Quantisation,
    dtype: str | None,
) -> ModelSize:
    """The headers give the bytes, and the config adds what they cannot tell."""
    is_plain = _is_mostly(tensors, _FLOAT_TYPES)
    if is_plain and quantisation.shrinks_weights:
        # The engine quantises such a checkpoint as it loads it.
        size = _size_of_config(config, quantisation.precision(dtype))
        return structs.replace(size, bound=size.bound or "it is quantised only as it is loaded")
    if not dtype and quantisation.plain == 16 and _is_mostly(tensors, ("F64", "F32")):
        # Loaders convert such tensors to the type that the config names.
        dtype = "bfloat16"
    counted = _size_of_tensors(tensors, config, dtype)
    try:
        computed = _size_of_config(config, precision := quantisation.precision(dtype))
    except NoFormula:
        return counted
    is_packed = not counted.is_counted or (precision.feed_forward < 8 and not (is_plain or dtype))
    counted = structs.replace(counted, cache=computed.cache, is_counted=not is_packed)
    if not (is_packed and computed.is_counted) or len(counted.layers) != len(computed.layers):
        return counted
    pairs = (counted.outside, computed.outside), *zip(counted.layers, computed.layers, strict=True)
    outside, *layers = (Weights(formula.parameters, stored.bytes) for stored, formula in pairs)
    return structs.replace(counted, outside=outside, layers=tuple(layers), is_counted=True)


class _Tensor(Struct, frozen=True):
    dtype: str
    shape: Annotated[tuple[_Extent, ...], Meta(max_length=16)]
    data_offsets: tuple[_Extent, _Extent]

    @property
    def bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


def _is_mostly(tensors: dict[str, _Tensor], types: tuple[str, ...]) -> bool:
    """Any checkpoint may hold a few tensors of another type, such as masks."""
    others = sum(one.bytes for one in tensors.values() if one.dtype not in types)
    return others * 100 < sum(one.bytes for one in tensors.values())


def _read_tensors(folder: Path, name: str) -> dict[str, _Tensor]:
    """Nothing unless the whole checkpoint is at hand. An index's `total_size` may well be wrong."""
    tensors: dict[str, _Tensor] = {}
    for file in _checkpoint_files(folder, name):
        if (found := _read_header(folder / file, f"{name}/{file}")) is None:
            return {}
        tensors |= found
    return tensors


def _checkpoint_files(folder: Path, name: str) -> list[str]:
    """A folder may hold the same weights twice, in two layouts or precisions."""
    if (folder / _INDEX).is_file():
        index = ModelConfig.read(folder / _INDEX, f"{name}/{_INDEX}")
        files = set(map(str, index.part("weight_map").values.values()))
        if any("/" in file or "\0" in file for file in files):
            raise index.wrong("weight_map", "the names of files beside it")
        if files:
            return sorted(files)
    names = sorted(path.name for path in folder.glob("*.safetensors"))
    if "model.safetensors" in names:
        return ["model.safetensors"]
    names = [one for one in names if not one.startswith("adapter")]
    for one in names:
        if shard := re.fullmatch(r"(.*)-\d+-of-(\d+)\.safetensors", one):
            ending = f"-of-{shard[2]}.safetensors"
            shards = [n for n in names if n.startswith(f"{shard[1]}-") and n.endswith(ending)]
            return shards if len(shards) >= int(shard[2]) else []
    if not (folder / "config.json").is_file():
        return names
    if usual := list(filter(_WHOLE_MODEL.match, names)):
        return usual
    # A file of another name may hold only a part, such as a value head or a projector.
    held = [key for one in names for key in _read_header(folder / one, f"{name}/{one}") or ()]
    is_whole = any(map(_EMBEDDING.search, held)) and any(map(_NUMBERED.search, held))
    return names if is_whole else []


def _read_header(path: Path, name: str) -> dict[str, _Tensor] | None:
    """None if the file has not been downloaded."""

    def damaged(what: str) -> UsageError:
        fix = "Download it again, or remove it to size the model from its config.json."
        return UsageError(f"not a sound safetensors file: {what}", fix, Source(name))

    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if (start := file.read(8)) == _LFS_POINTER:
                return None
            length = int.from_bytes(start, "little")
            data = path.stat().st_size - 8 - length
            if data < 0 or length > _MAX_HEADER:
                limit = "the file holds" if data < 0 else "the format allows"
                raise damaged(f"its header claims more bytes than {limit}")
            fields = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Tensor).decode
        tensors = {key: decode(raw) for key, raw in fields.items()}
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}", source=Source(name)) from None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise damaged("its header is no JSON table of tensors") from None
    reached = 0
    for begin, end in sorted(tensor.data_offsets for tensor in tensors.values()):
        if not reached <= begin <= end:
            raise damaged("its tensors overlap")
        reached = end
    if reached > data:
        raise damaged(f"it ends {reached - data:,} bytes before its last tensor does")
    return tensors


def _size_of_tensors(
    tensors: dict[str, _Tensor], config: ModelConfig, dtype: str | None
) -> ModelSize:
    """Adds up a checkpoint's tensors, without those that are never loaded."""
    text = config.language_model
    depth = text.number("num_hidden_layers", 0)
    is_tied = text.flag("tie_word_embeddings") and any("embed_tokens" in name for name in tensors)
    has_draft_layers = depth and text.number("num_nextn_predict_layers", 0)
    # A draft needs the layers that its target can do without.
    is_draft = config.is_draft
    parts: dict[int, Weights] = defaultdict(Weights)
    for name, tensor in tensors.items():
        found = None if _TOWER.search(name) else _LAYER.search(name)
        layer = int(found[1]) if found else _OUTSIDE
        is_mask = name.endswith(".bias") and len(tensor.shape) == 4
        is_optional = not is_draft and (
            name.startswith("mtp.") or (has_draft_layers and layer >= depth)
        )
        is_copy = is_tied and name.endswith("lm_head.weight")
        if not (is_mask or is_optional or is_copy or _BUFFER.search(name)):
            elements = math.prod(tensor.shape)
            size = _converted(name, tensor, elements, dtype) if dtype else tensor.bytes
            parts[layer] += Weights(0 if _SCALE.search(name) else elements, size)
    outside = parts.pop(_OUTSIDE, Weights())
    return ModelSize(
        basis="safetensors headers",
        outside=outside,
        layers=tuple(parts[layer] for layer in sorted(parts)),
        is_counted=not any(
            _PACKED.search(name) or (name.endswith(".weight") and tensor.dtype in ("U8", "U32"))
            for name, tensor in tensors.items()
        ),
    )


def _converted(name: str, tensor: _Tensor, elements: int, dtype: str) -> int:
    """What is quantised already stays as it is."""
    if tensor.dtype not in _FLOAT_TYPES:
        return tensor.bytes
    is_matrix = len(tensor.shape) > 1 and _NUMBERED.search(name) and not _TOWER.search(name)
    return int(elements * (DTYPES[dtype] if is_matrix else FLOATS.get(dtype, 16))) // 8
