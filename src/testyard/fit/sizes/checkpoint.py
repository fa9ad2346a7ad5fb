"""Adds up a checkpoint's tensors, without those that are never loaded."""

import math
import re
from collections import defaultdict

from testyard.fit.size import ModelSize, Weights
from testyard.fit.sizes.config import Config
from testyard.fit.sizes.precision import DTYPES, FLOATS
from testyard.fit.sizes.safetensors import Tensor

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.(\d{1,4})\.")
_TOWER = re.compile(r"vision|visual|audio")
_BUFFER = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")
_SCALE = re.compile(r"[._](scales?|scale_inv|scale_2|qzeros|g_idx|zero_point|absmax)$")
_PACKED = re.compile(r"(\.qweight|\.weight_packed|_blocks)$")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_OUTSIDE = -1  # in place of a layer's number


def size_of_tensors(tensors: dict[str, Tensor], config: Config, dtype: str | None) -> ModelSize:
    text = config.language_model
    depth = text.number("num_hidden_layers", 0)
    is_tied = text.flag("tie_word_embeddings") and any("embed_tokens" in name for name in tensors)
    has_draft_layers = depth and text.number("num_nextn_predict_layers", 0)
    parts: dict[int, Weights] = defaultdict(Weights)
    for name, tensor in tensors.items():
        found = None if _TOWER.search(name) else _LAYER.search(name)
        layer = int(found[1]) if found else _OUTSIDE
        is_mask = name.endswith(".bias") and len(tensor.shape) == 4
        is_optional = name.startswith("mtp.") or (has_draft_layers and layer >= depth)
        is_copy = is_tied and name.endswith("lm_head.weight")
        if not (is_mask or is_optional or is_copy or _BUFFER.search(name)):
            elements = math.prod(tensor.shape)
            size = _converted(tensor, elements, layer, dtype) if dtype else tensor.bytes
            parts[layer] += Weights(0 if _SCALE.search(name) else elements, size)
    outside = parts.pop(_OUTSIDE, Weights())
    return ModelSize(
        basis="safetensors headers",
        outside=outside,
        layers=tuple(parts[layer] for layer in sorted(parts)),
        is_packed=any(
            _PACKED.search(name) or (name.endswith(".weight") and tensor.dtype == "U8")
            for name, tensor in tensors.items()
        ),
    )


def _converted(tensor: Tensor, elements: int, layer: int, dtype: str) -> int:
    """What is quantised already stays as it is."""
    if tensor.dtype not in _FLOAT_TYPES:
        return tensor.bytes
    is_matrix = layer != _OUTSIDE and len(tensor.shape) > 1
    return int(elements * (DTYPES[dtype] if is_matrix else FLOATS.get(dtype, 16))) // 8
