"""The memory that a model takes, and the `config.json` and precision from which it is worked out.

Each figure is a lower bound. `models.py` and `formulas.py` fill these values in.
"""

import json
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError

MAX_LAYERS = 10_000

_LARGEST = 1 << 31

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


class Cache(Struct, frozen=True):
    """The keys and values that one layer keeps for one token."""

    elements: int
    bits: int
    heads: int  # tensor parallelism divides it no further; a latent cache has one
    windows: tuple[int | None, ...]  # for each layer: the most tokens that it must keep


class ModelSize(Struct, frozen=True, kw_only=True):
    basis: str  # where the figures come from
    outside: Weights  # the layers: embeddings, output head, vision tower
    layers: tuple[Weights, ...]
    cache: Cache | None = None
    is_packed: bool = False  # an element holds several parameters, so they were not counted

    @property
    def weights(self) -> Weights:
        return sum(self.layers, self.outside)

    def with_layers(self, number: int) -> "ModelSize":
        """Layers beyond the model's own are taken to be like its last."""
        layers = (self.layers + self.layers[-1:] * number)[:number]
        cache = self.cache
        if cache:
            windows = (cache.windows + cache.windows[-1:] * number)[:number]
            cache = structs.replace(cache, windows=windows)
        return structs.replace(self, layers=layers, cache=cache)


class UnknownSize(Struct, frozen=True):
    why: str
    fault: UsageError | None = None  # if a file is damaged


class NoFormula(Exception):
    """The config is sound, but says too little or is of a kind that we do not know."""


class ModelConfig:
    """A model's `config.json`, with each value checked as it is asked for."""

    def __init__(self, values: dict[str, Any], name: str, text: str = "") -> None:
        self.values = values
        self._name = name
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
        return ModelConfig(value, self._name, self._text)

    def over(self, defaults: dict[str, Any]) -> "ModelConfig":
        return ModelConfig(defaults | self.values, self._name, self._text)

    @property
    def language_model(self) -> "ModelConfig":
        """A model with a vision tower may keep these keys apart."""
        return self.part("text_config").over(self.values)

    def wrong(self, key: str, expected: str) -> UsageError:
        at = self._text.find(f'"{key}"')
        source = Source(self._name, self._text.count("\n", 0, at) + 1 if at >= 0 else 0)
        return UsageError(f"{key} must be {expected}", "Correct the model's config.", source)


class Precision(Struct, frozen=True):
    """Quantisation reaches only the layers' matrices. Scales count where their size is fixed."""

    plain: int
    attention: float
    feed_forward: float


def precision_of(config: ModelConfig, dtype: str | None) -> Precision:
    """A float `dtype` stands for the config's, and leaves what is quantised as it is."""
    stated = config.text("dtype") or config.text("torch_dtype")
    plain = FLOATS.get(dtype or stated, 16)
    quantisation = config.part("quantization_config")
    bits = QUANTISED.get(dtype or "") or (_bits(quantisation) if quantisation.values else plain)
    spared = (str(name).rstrip(".*") for name in quantisation.items("modules_to_not_convert"))
    spares_attention = any(name.endswith("*.self_attn") for name in spared)
    return Precision(plain, plain if spares_attention else bits, bits)


def _bits(quantisation: ModelConfig) -> float:
    method = quantisation.text("quant_method")
    if algorithm := quantisation.text("quant_algo"):  # TensorRT Model Optimizer's
        for word, bits in (("nvfp4", 4.5), ("mxfp4", 4.25), ("w4", 4), ("int4", 4), ("8", 8)):
            if word in algorithm:
                return bits
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return QUANTISED[method.removeprefix("fbgemm_")]
    if method in ("awq", "gptq"):
        return quantisation.number("bits", 4, most=16)
    if method == "bitsandbytes":
        return 8 if quantisation.flag("load_in_8bit") else 4
    groups = quantisation.part("config_groups")
    if method == "compressed-tensors" and groups.values:
        return min(groups.part(name).part("weights").number("num_bits") for name in groups.values)
    raise NoFormula(f"there is no formula for the quantisation {algorithm or method!r}")
