"""The memory that a model takes, and the `config.json` and precision from which it is worked out.

No figure is above what a loaded model takes. `models.py`, `formulas.py` and `bounds.py` fill these
values in.
"""

import json
import re
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError

MAX_LAYERS = 10_000

_LARGEST = 1 << 31
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config", "thinker_config")
_GENERATES = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)$")
_DRAFT_CLASS = re.compile(r"eagle|medusa|nextn|mtp|draft|speculator|dflash|dspark", re.IGNORECASE)
_DRAFT_KEY = re.compile(r"medusa_\w+|speculators_\w+|(eagle|dflash)_config|draft_vocab_size")
_SYNONYMS = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}

FLOATS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp32": 32, "bf16": 16, "fp16": 16}
# The 4-bit floats carry an 8-bit scale for each 16 or 32 weights.
QUANTISED = {"fp8": 8, "int8": 8, "nvfp4": 4.5, "mxfp4": 4.25, "int4": 4}
DTYPES = FLOATS | QUANTISED
CACHE_DTYPES = FLOATS | {"fp8": 8, "int8": 8, "nvfp4": 4}


class Weights(Struct, frozen=True):
    parameters: int = 0
    bytes: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(self.parameters + other.parameters, self.bytes + other.bytes)


class CacheLayer(Struct, frozen=True):
    elements: int  # of the keys and values of one token
    heads: int = 1  # tensor parallelism divides it no further; a latent cache has one
    window: int | None = None  # the most tokens that it must keep


class Cache(Struct, frozen=True):
    layers: tuple[CacheLayer, ...]
    bits: int | None  # None if its quantisation is not understood
    is_bound: bool = False


class ModelSize(Struct, frozen=True, kw_only=True):
    basis: str  # where the figures come from
    outside: Weights  # the layers: embeddings, output head, vision tower
    layers: tuple[Weights, ...]
    cache: Cache | None = None
    is_counted: bool = True  # false if the model may have more parameters than these
    bound: str = ""  # why the weights may take far more bytes than these, if they may

    @property
    def weights(self) -> Weights:
        return sum(self.layers, self.outside)

    def with_layers(self, number: int) -> "ModelSize":
        """Layers beyond the model's own are taken to be like its last. A bound omits them."""
        more = (Weights(),) if self.bound and not self.is_counted else self.layers[-1:]
        if cache := self.cache:
            last = () if cache.is_bound else cache.layers[-1:]
            cache = structs.replace(cache, layers=(cache.layers + last * number)[:number])
        return structs.replace(self, layers=(self.layers + more * number)[:number], cache=cache)


class UnknownSize(Struct, frozen=True):
    why: str
    fault: UsageError | None = None  # if a file is damaged


class NoFormula(Exception):
    """The config is sound, but says too little or is of a kind that we do not know."""


class ModelConfig:
    """A model's `config.json`, with each value checked as it is asked for."""

    def __init__(self, values: dict[str, Any], name: str, text: str = "") -> None:
        self.values = values
        self.name = name
        self._text = text

    @classmethod
    def read(cls, path: Path, name: str) -> "ModelConfig":
        text = read_text(path, name)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            source = Source(name, getattr(error, "lineno", 0))
            message = f"not valid JSON: {getattr(error, 'msg', 'it is too deep or too long')}"
            raise UsageError(message, "Correct it, or download it again.", source) from None
        if not isinstance(values, dict):
            raise UsageError("it must hold a JSON object", "Download it again.", Source(name, 1))
        return cls(values, name, text)

    def number(self, key: str, default: int | None = None, most: int = _LARGEST) -> int:
        """Only a key whose default is zero may be zero."""
        value = self.values.get(key)
        if value is None and default is None:
            raise NoFormula(f"its config has no {key}")
        if value is None:
            return default or 0
        least = int(default != 0)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most:,}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key)
        return default if value is None else bool(value)

    def text(self, key: str) -> str:
        value = self.values.get(key) or ""
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value.lower()

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list):
            raise self.wrong(key, "a list")
        return value

    def part(self, key: str) -> "ModelConfig":
        value = self.values.get(key) or {}
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return ModelConfig(value, self.name, self._text)

    def over(self, defaults: dict[str, Any]) -> "ModelConfig":
        return ModelConfig(defaults | self.values, self.name, self._text)

    def changed(self, changes: dict[str, Any]) -> "ModelConfig":
        """As a loader overrides it: a part keeps the keys that the changes do not name."""
        values = dict(self.values)
        for key, value in changes.items():
            if isinstance(value, dict) and isinstance(values.get(key), dict):
                values[key] = self.part(key).changed(value).values
            else:
                values[key] = value
            if _SYNONYMS.get(key) in values:
                values[_SYNONYMS[key]] = value
        return ModelConfig(values, self.name, self._text)

    @property
    def language_model(self) -> "ModelConfig":
        """A model with a vision tower may keep these keys apart."""
        return self.part("text_config").over(self.values)

    @property
    def nesting(self) -> list["ModelConfig"]:
        """This config, and each within it that leads to the language model."""
        found = [self]
        for config in found:
            inner = (key for key in _LANGUAGE_MODELS if isinstance(config.values.get(key), dict))
            found += [config.part(key) for key in inner if config.values[key]][:1]
        return found

    @property
    def architecture(self) -> str:
        return str(next(iter(self.items("architectures")), ""))

    @property
    def is_draft(self) -> bool:
        """A draft for speculative decoding, whose config may repeat its target's sizes."""
        named = _DRAFT_CLASS.search(f"{self.architecture} {self.values.get('model_type')}")
        return bool(named) or any(_DRAFT_KEY.fullmatch(k) for k, v in self.values.items() if v)

    @property
    def generates(self) -> bool:
        """A model that embeds or classifies has no output head."""
        return not self.architecture or bool(_GENERATES.search(self.architecture))

    def wrong(self, key: str, expected: str) -> UsageError:
        at = self._text.find(f'"{key}"')
        source = Source(self.name, self._text.count("\n", 0, at) + 1 if at >= 0 else 0)
        return UsageError(f"{key} must be {expected}", "Correct the model's config.", source)


class Precision(Struct, frozen=True, kw_only=True):
    """The bits of a value in each part of a model. Scales count where their size is fixed."""

    plain: int
    attention: float
    feed_forward: float
    embedding: float
    head: float
    tower: float
    cache: int | None
    is_uneven: bool  # some of the layers' matrices may be wider than this says
