"""Finds a model by its name, and sizes it by the best means at hand."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from msgspec import structs

from testyard.core.config.files import read_text, stays_inside
from testyard.core.model.errors import UsageError
from testyard.fit.size import ModelSize, UnknownSize
from testyard.fit.sizes.checkpoint import size_of_tensors
from testyard.fit.sizes.config import Config, NoFormula
from testyard.fit.sizes.families import size_by_formula
from testyard.fit.sizes.precision import precision_of
from testyard.fit.sizes.safetensors import read_header, read_tensors

FOLDERS = "TESTYARD_MODELS"
_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?:@(\w[\w.-]*))?")


class Shelf:
    def __init__(
        self, folders: Sequence[Path], env: Mapping[str, str] = os.environ, tree: Path | None = None
    ) -> None:
        """With `tree`, models are read only from it and from the folders that `env` names."""
        listed = [Path(one) for one in env.get(FOLDERS, "").split(os.pathsep) if one]
        self._folders = [*folders, *listed]
        self._hub = _hub_cache(env)
        self._allowed = [tree, *listed, self._hub] if tree else None
        self._sizes: dict[tuple[str, str | None], ModelSize | UnknownSize] = {}

    def find(self, name: str) -> Path | None:
        """The first place that holds a checkpoint, or else the first that holds a config."""
        places = [*(folder / os.path.expanduser(name) for folder in self._folders)]
        places = [place for place in (*places, *self._snapshots(name)) if os.path.exists(place)]
        return max(filter(self._may_read, places), key=_worth, default=None)

    def _may_read(self, place: Path) -> bool:
        if (allowed := self._allowed) is None:
            return True
        paths = chain([place], place.glob("*"))
        return all(any(stays_inside(path, folder) for folder in allowed) for path in paths)

    def size(self, name: str, layers: int | None, dtype: str | None) -> ModelSize | UnknownSize:
        if (name, dtype) not in self._sizes:
            self._sizes[name, dtype] = self._measure(name, dtype)
        size = self._sizes[name, dtype]
        if not layers or isinstance(size, UnknownSize):
            return size
        if not size.layers:
            return UnknownSize("its tensors' names do not tell the layers apart")
        return size.with_layers(layers)

    def _measure(self, name: str, dtype: str | None) -> ModelSize | UnknownSize:
        try:
            if not (path := self.find(name)):
                return UnknownSize("it is in no model folder, nor in the Hugging Face cache")
            return _size_at(path, name.rstrip("/"), dtype)
        except NoFormula as error:
            return UnknownSize(f"no checkpoint is at hand, and {error}")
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


def _size_at(path: Path, name: str, dtype: str | None) -> ModelSize:
    """`path` is a folder, a config or one safetensors file."""
    if os.path.isdir(path):
        config, tensors = _config_in(path, name), read_tensors(path, name)
    elif path.suffix == ".json" and os.path.isfile(path):
        config, tensors = Config.read(path, name), {}
    else:
        config, tensors = Config({}, name), read_header(path, name) or {}
    if not tensors and not config.values:
        raise NoFormula("it has no config.json")
    counted = size_of_tensors(tensors, config, dtype) if tensors else None
    try:
        computed = size_by_formula(config, precision_of(config.language_model, dtype))
    except NoFormula:
        if counted:
            return counted
        raise
    if not counted:
        return computed
    counted = structs.replace(counted, cache=computed.cache)
    if not counted.is_packed or len(counted.layers) != len(computed.layers):
        return counted
    outside, *layers = (
        structs.replace(stored, parameters=formula.parameters)
        for stored, formula in zip(
            (counted.outside, *counted.layers), (computed.outside, *computed.layers), strict=True
        )
    )
    return structs.replace(counted, outside=outside, layers=tuple(layers), is_packed=False)


def _config_in(folder: Path, name: str) -> Config:
    def read(file: str) -> Config:
        is_there = os.path.isfile(folder / file)
        return Config.read(folder / file, f"{name}/{file}") if is_there else Config({}, name)

    # TensorRT Model Optimizer may state the quantisation in a file of its own.
    apart = read("hf_quant_config.json").part("quantization")
    stated = {"quantization_config": apart.values} if apart.text("quant_algo") else {}
    return read("config.json").over(stated)
