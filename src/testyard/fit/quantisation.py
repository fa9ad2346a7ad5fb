"""Reads what a checkpoint says about its quantisation, and gives the bits of each part of it.

Tools spell this in many ways, so every declaration is searched for the widths that it names, and
the narrowest counts. A name that is not understood raises `NoFormula`. `models.py` is the caller.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from testyard.fit.sizes import FLOATS, QUANTISED, ModelConfig, NoFormula, Precision

FILES = (
    "hf_quant_config.json",  # TensorRT Model Optimizer, with its layers in the next
    "quant_cfg.json",
    "quantize_config.json",  # GPTQ
    "quant_config.json",  # AWQ
    "quantization_config.json",  # AutoRound
    "quant_model_description.json",  # ModelSlim
    "dtypes.json",  # gpt-oss in its original layout
    "params.json",  # Mistral's config
)

_DECLARES = re.compile(
    r"quant(?!ile|izers)|^(compression|sparsity)_config$|(^|_)(n?bits?|[48]bit|fp[48]|int[48])(_|$)"
    r"|(expert|moe|weight|store|embedding|kv)\w*_(dtype|scheme|precision)$"
)
_OF_CACHE = re.compile(r"kv_?(cache|quant|bits|dtype)|_kv$")
_EXCLUDES = re.compile(r"ignore\w*|exclude\w*|modules_to_not_convert|\w*skip_modules")
_SELECTS = re.compile(r"targets|modules_in_block_to_quantize")
# These describe activations, scales or the tool, and say nothing of the weights' width.
_ASIDE = re.compile(
    r"(input|output)_(activations|tensors)|(act|activation|scale|zp|pack|observer|bnb|llm_int8)_\w+"
    r"|meta|producer|bias|transform_config|(scale|zero)_quant_params"
)
_NAMES = re.compile(
    r"(\w+_)?(quant_method|quant_algo|quant_type|quant|dtype|fmt|format|precision)"
    r"|quantization|method|mode|algorithm|scheme|weights|qformat_weight|\w*bits?"
)
_MODULE = re.compile(r"[.*:]|^lm_head$")
_OF_A_PART = re.compile(r"(expert|moe|embed|store)\w*_(dtype|quant)")
_WIDTH = re.compile(
    r"(?:[mn][xv]|[uqb])?(?:fp|float|int|nf|bf)(\d\d?)(?:fp8)?|w(\d\d?)a\w+|(\d\d?)bits?"
)
_EIGHT_BITS = {"e4m3", "e4m3fn", "e4m3fnuz", "e5m2", "ue8", "eetq"}
# A format that only holds other schemes may leave the weights as they are.
_CONTAINERS = {"modelopt", "compressed", "tensors", "dense"}
_NOTHING = {"auto", "none", "no", "quant", "float"}
_WORDS = _CONTAINERS.union(
    _NOTHING,
    re.findall(
        r"\w+",
        """affine arc autoround awq bitsandbytes block blockwise channel deepseek ds dynamic e2m1
        e2m3 e3m2 experts fbgemm gemm gemv gpt gptq hqq inc int llm marlin metal mixed mla modelslim
        moe naive online only oss pack pb pc per petit plugin precision pt qserve quantized quanto
        quark real round rowwise scales sq tensor token torch v2 v4 weight wna16 wo""",
    ),
)
_FOR_EXPERTS = {"experts", "moe", "w4afp8"}
_SIXTEEN_BIT_SCALES = {"awq", "gptq", "pack"}
_SPARE_THE_HEAD = {"awq", "gptq"}
_SPARE_IT_BY_DEFAULT = {"bitsandbytes", "fp8", "mxfp4", "nvfp4", "modelopt"}
_HEAD, _EMBEDDING, _TOWER = "lm_head|^head$|^output$", "embed", "vision|visual"
_NEVER_QUANTISED = re.compile(rf"{_HEAD}|{_EMBEDDING}|{_TOWER}|norm|router|gate\W*$|bias|mtp")


class _Widths:
    """What the declarations say of either the weights or the cache."""

    def __init__(self) -> None:
        self.bits: set[float] = set()
        self.words: set[str] = set()
        self.strange: list[str] = []

    def read(self, key: str, value: Any, beside: Mapping[str, Any], is_name: bool) -> bool:
        """Says whether the value told anything."""
        if type(value) in (int, float) and "bit" in key and 0 < value <= 64:
            is_scaled = value == 4 and beside.get("type") == "float"
            self.bits.add(_with_scales(beside.get("group_size"), 0) if is_scaled else value)
            return True
        if value is True and (named := set(_bits_in(key.split("_")))):
            self.bits |= named
            return True
        if not isinstance(value, str):
            return False
        words = re.findall(r"[a-z\d]+", value.lower())
        if not all(word in _WORDS or any(_bits_in([word])) for word in words):
            self.strange += [value] * is_name
            return is_name
        if bits := min(_bits_in(words), default=0):
            usual = 16 if "nvfp4" in words else 32 if "mxfp4" in words else 0
            self.bits.add(
                _with_scales(beside.get("group_size"), usual) if usual and bits == 4 else bits
            )
        self.words.update(words if is_name else ())
        return is_name or bool(bits)


def _bits_in(words: list[str]) -> Iterator[int]:
    for word in words:
        if found := _WIDTH.fullmatch(word):
            yield int(found[1] or found[2] or found[3])
        elif word in _EIGHT_BITS:
            yield 8


def _with_scales(group: Any, usual: int) -> float:
    """The 4-bit floats carry an 8-bit scale for each group."""
    group = max(group, usual) if type(group) is int else usual
    return 4 + 8 / group if group > 0 else 4


class Quantisation:
    def __init__(self, config: ModelConfig, files: Mapping[str, ModelConfig]) -> None:
        """`files` are those of `FILES` that the checkpoint has."""
        self._weights, self._cache = _Widths(), _Widths()
        self._excluded: set[str] = set()
        self._selected: set[str] = set()
        self._has_cache = self._is_mlx = False
        self._groups: set[int] = set()  # how many weights share a scale
        self._has_float_scales = False
        self.plain = 0  # the bits of the float type that the config names, if it names one
        for part in config.nesting:
            self._read_config(part.values)
        for name, file in files.items():
            if name == "params.json":
                self._read_config(file.values)
            else:
                self._read(name.removesuffix(".json"), file.values)

    def _read_config(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if key in ("dtype", "torch_dtype") and isinstance(value, str):
                self._read_dtype(value.lower().removeprefix("torch."))
            elif _DECLARES.search(key):
                self._read(key, value)
        if isinstance(mlx := values.get("quantization"), dict) and "bits" in mlx:
            self._is_mlx = True
        # Engines take this family's experts for 4-bit floats unless the config says otherwise.
        if "DeepseekV4" in str(values.get("architectures")) and "expert_dtype" not in values:
            self._read("expert_dtype", "fp4")

    def _read_dtype(self, name: str) -> None:
        if name in FLOATS:
            self.plain = min(self.plain or 32, FLOATS[name])
        elif name not in ("half", "double", "float64"):
            self._read("dtype", name)
            if any(_bits_in(name.split("_"))):
                self._selected |= {"embed_tokens", "lm_head"}

    def _read(self, title: str, declaration: Any) -> None:
        has_told = has_content = False
        pending: list[tuple[str, Any, Mapping[str, Any], bool]] = [(title, declaration, {}, False)]
        for key, value, beside, of_cache in pending:
            if key.startswith("-:"):  # GPTQModel leaves these modules out.
                self._excluded.add(key)
            if key in ("group_size", "q_group_size") and type(value) is int and not of_cache:
                self._groups.add(value)
            self._has_float_scales |= key == "bnb_4bit_use_double_quant" and value is False
            if not value or (_ASIDE.fullmatch(key) and not (of_cache or _EXCLUDES.fullmatch(key))):
                continue
            is_module = bool(_MODULE.search(key))
            is_name = is_module or value is declaration or bool(_NAMES.fullmatch(key))
            if _OF_CACHE.search(key) and not is_module:
                self._has_cache = has_told = of_cache = is_name = True
            is_narrow = isinstance(value, str) and value not in FLOATS
            if not of_cache and (is_module or (is_narrow and _OF_A_PART.search(key))):
                self._selected.add(key)
            if "sparsity" in key:
                self._weights.strange.append(key)
            elif _EXCLUDES.fullmatch(key):
                self._excluded.update(map(str, value if isinstance(value, list) else [value]))
            elif _SELECTS.fullmatch(key):
                self._selected.update(map(str, value if isinstance(value, list) else [value]))
            elif isinstance(value, dict):
                pending += [(inner.lower(), one, value, of_cache) for inner, one in value.items()]
            elif isinstance(value, list) and key != "kv_cache_group":
                pending += [(key, one, beside, of_cache) for one in value]
            else:
                widths = self._cache if of_cache else self._weights
                has_told |= widths.read(key, value, beside, is_name)
                has_content = True
        if has_content and not has_told:
            self._weights.strange.append(title)

    @property
    def shrinks_weights(self) -> bool:
        """It may, if it is not understood."""
        try:
            return self._stored_bits() is not None
        except NoFormula:
            return True

    def precision(self, dtype: str | None) -> Precision:
        """A float `dtype` stands for the config's, and what is quantised already stays so."""
        plain = FLOATS.get(dtype, 16) if dtype else self.plain or 16
        stored = self._stored_bits() or plain
        stored += self._scale_bits(stored) if stored < 16 else 0
        asked = QUANTISED.get(dtype or "", plain)
        bits = stored if int(stored) <= asked else asked

        def unless(is_spared: bool) -> float:
            return plain if is_spared else min(stored, plain)

        spares_attention = any(map(_is_attention, self._excluded)) and dtype not in QUANTISED
        return Precision(
            plain=plain,
            attention=plain if spares_attention and not self._is_uneven() else bits,
            feed_forward=bits,
            embedding=unless(not self._is_mlx and not _among(_EMBEDDING, self._selected)),
            head=unless(self._spares_head()),
            tower=unless(_among(_TOWER, self._excluded)),
            cache=self._cache_bits(plain),
            is_uneven=stored < plain and self._is_uneven(),
        )

    def _stored_bits(self) -> float | None:
        weights = self._weights
        if weights.strange:
            raise NoFormula(f"the quantisation {weights.strange[0]!r} is not understood")
        narrow = {bits for bits in weights.bits if bits < 16}
        schemes = {word for word in weights.words - _NOTHING if not any(_bits_in([word]))}
        is_idle = not schemes or (schemes <= _CONTAINERS and self._has_cache)
        # "Mixed" may stand alone, with the layers' widths in a file that is not here.
        lacks_layers = "mixed" in schemes and len(narrow) < 2 and not self._selected
        if lacks_layers or not (narrow or is_idle):
            raise NoFormula("its quantisation does not say how many bits a weight has")
        return min(narrow, default=None)

    def _scale_bits(self, bits: float) -> float:
        """What the scales add to each weight, where the format fixes it and `bits` lacks it."""
        words = self._weights.words
        if bits % 1 or self._is_uneven():
            return 0
        if "bitsandbytes" in words and bits == 4:
            return (32 if self._has_float_scales else 8) / 64
        if min(self._groups, default=0) <= 0:
            return 0
        if any(re.match("[mn][xv]fp", word) for word in words):
            return 8 / max(self._groups)
        # MLX keeps a bias beside each scale.
        scale = 32 if self._is_mlx else 16 if words & _SIXTEEN_BIT_SCALES else 0
        return scale / max(self._groups)

    def _cache_bits(self, plain: int) -> int | None:
        cache = self._cache
        is_idle = not self._has_cache or (cache.words and cache.words <= _NOTHING)
        if cache.strange or not (cache.bits or is_idle):
            return None
        return int(min([plain, *cache.bits]))

    def _spares_head(self) -> bool:
        if self._is_mlx or _among(_HEAD, self._selected):
            return False
        words = self._weights.words
        by_default = not self._excluded and words & _SPARE_IT_BY_DEFAULT and "tensors" not in words
        return bool(words & _SPARE_THE_HEAD or by_default) or _among(_HEAD, self._excluded)

    def _is_uneven(self) -> bool:
        """Whether some of the layers' matrices may be wider than the narrowest."""
        return (
            len({int(bits) for bits in self._weights.bits if bits < 16}) > 1
            or bool(self._selected - {"Linear", "lm_head"} or self._weights.words & _FOR_EXPERTS)
            or not all(_NEVER_QUANTISED.search(one) or _is_attention(one) for one in self._excluded)
        )


def _is_attention(pattern: str) -> bool:
    """Whether it stands for all of the attention in every layer."""
    return bool(re.fullmatch(r"(re:\.|(model\.layers\.)?)\*\.?self_attn[.*]*", pattern))


def _among(part: str, modules: set[str]) -> bool:
    return any(re.search(part, module, re.IGNORECASE) for module in modules)
