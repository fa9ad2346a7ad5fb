"""Tiny models on disk."""

import json
import math

# 2 x 16,000 + 16 outside the layers, and 768 + 1,536 + 32 in each.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
}
OUTSIDE, LAYER = 32_016, 2_336
# 1.5 GiB a layer in 16 bits, so that thirty of them overflow an L40S.
LARGE = LLAMA | {"hidden_size": 8192, "intermediate_size": 24576, "num_hidden_layers": 30}
_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "U8": 1}


def write_config(folder, config=LLAMA, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes, indent=1))
    return folder


def write_tensors(path, tensors):
    """Each is a type and then its shape."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        begin, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed(json.dumps(header).encode()) + bytes(end))
    return path


def framed(header):
    return len(header).to_bytes(8, "little") + header
