"""Counts a model's weights from its config, for the families whose layout is known.

`models.py` calls `size_by_formula`. A new family is one more line of `_FAMILIES`.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from testyard.fit.sizes import (
    MAX_LAYERS,
    Cache,
    ModelConfig,
    ModelSize,
    NoFormula,
    Precision,
    Weights,
)

Block = tuple[int, int]  # parameters in matrices that quantisation reaches, and all the others

_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA2 = _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2}
_GEMMA3 = _GEMMA2 | {"sliding_window_pattern": 6, "vocab_size": 262_208}
_GEMMA3 |= {"num_attention_heads": 8, "num_key_value_heads": 4}
_QWEN3 = {"head_dim": 128}


def _gated(config: ModelConfig, width: int) -> int:
    return 3 * config.number("hidden_size") * width


def _dense(config: ModelConfig, _: int) -> Block:
    width = config.number("intermediate_size")
    biases = (2 * width + config.number("hidden_size")) * config.flag("mlp_bias")
    return _gated(config, width), biases


def _mixtral(config: ModelConfig, _: int) -> Block:
    experts = config.number("num_local_experts")
    router = experts * config.number("hidden_size")
    return experts * _gated(config, config.number("intermediate_size")), router


def _gpt_oss(config: ModelConfig, layer: int) -> Block:
    matrices, router = _mixtral(config, layer)
    biases = 1 + 2 * config.number("intermediate_size") + config.number("hidden_size")
    sinks = config.number("num_attention_heads")
    return matrices, router + config.number("num_local_experts") * biases + sinks


def _qwen_experts(config: ModelConfig, layer: int) -> Block:
    is_sparse = (layer + 1) % config.number("decoder_sparse_step", 1) == 0
    if not is_sparse or layer in config.items("mlp_only_layers"):
        return _dense(config, layer)
    experts = config.number("num_local_experts", 0) or config.number("num_experts")
    shared = config.number("shared_expert_intermediate_size", 0)
    width = experts * config.number("moe_intermediate_size") + shared
    return _gated(config, width), (experts + bool(shared)) * config.number("hidden_size")


def _deepseek_experts(config: ModelConfig, layer: int) -> Block:
    experts = config.number("n_routed_experts", 0)
    is_early = layer < config.number("first_k_dense_replace", 0)
    if not experts or is_early or layer % config.number("moe_layer_freq", 1):
        return _dense(config, layer)
    shared = config.number("n_shared_experts", 0)
    width = (experts + shared) * config.number("moe_intermediate_size")
    has_correction = config.text("model_type") == "deepseek_v3"
    return _gated(config, width), experts * (config.number("hidden_size") + has_correction)


def _qwen2_tower(config: ModelConfig) -> int:
    """Like each tower below: a vision tower's parameters, with what joins it to the model."""
    tower = config.part("vision_config")
    width = tower.number("embed_dim", 1280)
    blocks = tower.number("depth", 32) * _block(width, width * tower.number("mlp_ratio", 4))
    return _patches(tower, width) + blocks + 2 * width + _merger(config, width)


def _qwen2_5_tower(config: ModelConfig) -> int:
    tower = config.part("vision_config")
    width, inner = tower.number("hidden_size"), tower.number("intermediate_size")
    block = 4 * _linear(width, width) + 2 * _linear(width, inner) + _linear(inner, width)
    blocks = tower.number("depth", 32) * (block + 2 * width)
    return _patches(tower, width) + blocks + width + _merger(config, width)


def _qwen3_tower(config: ModelConfig) -> int:
    tower = config.part("vision_config")
    width = tower.number("hidden_size")
    inputs = _patches(tower, width) + (1 + tower.number("num_position_embeddings")) * width
    blocks = tower.number("depth") * _block(width, tower.number("intermediate_size"))
    merger = _merger(config, width)
    taps = len(tower.items("deepstack_visual_indexes")) * (merger + 2 * _merged(tower, width))
    return inputs + blocks + 2 * width + merger + taps


def _gemma3_tower(config: ModelConfig) -> int:
    tower = config.part("vision_config")
    width, patch = tower.number("hidden_size"), tower.number("patch_size")
    inputs = _linear(3 * patch**2, width) + (tower.number("image_size") // patch) ** 2 * width
    blocks = tower.number("num_hidden_layers") * _block(width, tower.number("intermediate_size"))
    return inputs + blocks + 3 * width + width * config.language_model.number("hidden_size")


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _block(width: int, inner: int) -> int:
    return 4 * _linear(width, width) + _linear(width, inner) + _linear(inner, width) + 4 * width


def _patches(tower: ModelConfig, width: int) -> int:
    return 3 * tower.number("temporal_patch_size", 2) * tower.number("patch_size", 14) ** 2 * width


def _merged(tower: ModelConfig, width: int) -> int:
    return width * tower.number("spatial_merge_size", 2) ** 2


def _merger(config: ModelConfig, width: int) -> int:
    merged = _merged(config.part("vision_config"), width)
    return _linear(merged, merged) + _linear(merged, config.language_model.number("hidden_size"))


class _Family(Struct, frozen=True):
    feed_forward: Callable[[ModelConfig, int], Block] = _dense
    norms: int = 2  # in each layer
    qkv_bias: bool = False
    head_norms: bool = False
    is_latent: bool = False
    tower: Callable[[ModelConfig], int] | None = None
    defaults: dict[str, Any] = {}  # what its configs may leave unsaid


_FAMILIES = {
    "llama": _Family(),
    "mistral": _Family(),
    "mixtral": _Family(_mixtral),
    "qwen2": _Family(qkv_bias=True),
    "qwen2_moe": _Family(_qwen_experts, qkv_bias=True),
    "qwen2_vl": _Family(qkv_bias=True, tower=_qwen2_tower),
    "qwen2_5_vl": _Family(qkv_bias=True, tower=_qwen2_5_tower),
    "qwen3": _Family(head_norms=True, defaults=_QWEN3),
    "qwen3_moe": _Family(_qwen_experts, head_norms=True),
    "qwen3_vl": _Family(head_norms=True, tower=_qwen3_tower, defaults=_QWEN3),
    "qwen3_vl_moe": _Family(_qwen_experts, head_norms=True, tower=_qwen3_tower),
    "deepseek_v2": _Family(_deepseek_experts, is_latent=True),
    "deepseek_v3": _Family(_deepseek_experts, is_latent=True),
    "gpt_oss": _Family(_gpt_oss, defaults={"attention_bias": True, "sliding_window_pattern": 2}),
    "gemma": _Family(defaults=_GEMMA),
    "gemma2": _Family(norms=4, defaults=_GEMMA2),
    "gemma3_text": _Family(norms=4, head_norms=True, defaults=_GEMMA3),
    "gemma3": _Family(norms=4, head_norms=True, tower=_gemma3_tower, defaults=_GEMMA3),
}


def size_by_formula(whole: ModelConfig, precision: Precision) -> ModelSize:
    kind = whole.text("model_type")
    if not (family := _FAMILIES.get(kind)):
        raise NoFormula(f"there is no formula for the family {kind!r}")
    config = whole.language_model.over(family.defaults)
    hidden = config.number("hidden_size")
    depth = config.number("num_hidden_layers", most=MAX_LAYERS)
    (attention, extras), elements, heads = (
        _latent_attention(config) if family.is_latent else _attention(config, family)
    )
    layers = []
    for layer in range(depth):
        matrices, others = family.feed_forward(config, layer)
        plain = extras + others + family.norms * hidden
        bits = attention * precision.attention + matrices * precision.feed_forward
        bits += plain * precision.plain
        layers.append(Weights(attention + matrices + plain, int(bits) // 8))
    tables = 1 if config.flag("tie_word_embeddings") else 2
    outside = tables * config.number("vocab_size") * hidden + hidden
    outside += family.tower(whole) if family.tower else 0
    return ModelSize(
        basis="config.json",
        outside=Weights(outside, outside * precision.plain // 8),
        layers=tuple(layers),
        cache=Cache(elements, precision.plain, heads, _windows(config, depth)),
    )


def _attention(config: ModelConfig, family: _Family) -> tuple[Block, int, int]:
    """Its weights, the elements cached for a token, and the heads that share them."""
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    kv_heads = config.number("num_key_value_heads", heads)
    head = config.number("head_dim", hidden // heads)
    projected = (heads + 2 * kv_heads) * head
    biases = projected if family.qkv_bias else (projected + hidden) * config.flag("attention_bias")
    block = hidden * (projected + heads * head), biases + 2 * head * family.head_norms
    return block, 2 * kv_heads * head, kv_heads


def _latent_attention(config: ModelConfig) -> tuple[Block, int, int]:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    rope, plain = config.number("qk_rope_head_dim"), config.number("qk_nope_head_dim")
    value = config.number("v_head_dim")
    q_rank, kv_rank = config.number("q_lora_rank", 0), config.number("kv_lora_rank")
    queries = hidden * q_rank + (q_rank or hidden) * heads * (plain + rope)
    keys = hidden * (kv_rank + rope) + kv_rank * heads * (plain + value)
    return (queries + keys + heads * value * hidden, q_rank + kv_rank), kv_rank + rope, 1


def _windows(config: ModelConfig, depth: int) -> tuple[int | None, ...]:
    window = config.number("sliding_window", 0) if config.flag("use_sliding_window", True) else 0
    kinds, period = config.items("layer_types"), config.number("sliding_window_pattern", 0)

    def slides(layer: int) -> bool:
        if layer < len(kinds):
            return bool(kinds[layer] == "sliding_attention")
        return not period or (layer + 1) % period != 0

    return tuple(window if window and slides(layer) else None for layer in range(depth))
