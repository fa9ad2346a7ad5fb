"""How many bits a weight takes."""

from msgspec import Struct

from testyard.fit.sizes.config import Config, NoFormula

FLOATS = {"float32": 32, "bfloat16": 16, "float16": 16, "fp32": 32, "bf16": 16, "fp16": 16}
# The 4-bit floats carry an 8-bit scale for each 16 or 32 weights.
QUANTISED = {"fp8": 8, "int8": 8, "nvfp4": 4.5, "mxfp4": 4.25, "int4": 4}
DTYPES = FLOATS | QUANTISED
CACHE_DTYPES = FLOATS | {"fp8": 8, "int8": 8, "nvfp4": 4}


class Precision(Struct, frozen=True):
    """Quantisation reaches only the layers' matrices. Scales count where their size is fixed."""

    plain: int
    attention: float
    feed_forward: float


def precision_of(config: Config, dtype: str | None) -> Precision:
    """A float `dtype` stands for the config's, and leaves what is quantised as it is."""
    stated = config.text("dtype") or config.text("torch_dtype")
    plain = FLOATS.get(dtype or stated, 16)
    quantisation = config.part("quantization_config")
    bits = QUANTISED.get(dtype or "") or (_bits(quantisation) if quantisation.values else plain)
    spared = (str(name).rstrip(".*") for name in quantisation.items("modules_to_not_convert"))
    spares_attention = any(name.endswith("*.self_attn") for name in spared)
    return Precision(plain, plain if spares_attention else bits, bits)


def _bits(quantisation: Config) -> float:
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
