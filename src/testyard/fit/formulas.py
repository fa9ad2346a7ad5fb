"""Counts a model's weights from its config, for the families whose layout is known.

`models.py` calls `size_by_formula`. A new family is one more line of `_FAMILIES`, which is found
by its `model_type` or by the class of the same name.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from testyard.fit.sizes import (
    MAX_LAYERS,
    Cache,
    CacheLayer,
    ModelConfig,
    ModelSize,
    NoFormula,
    Precision,
    Weights,
)

Block = tuple[int, int]  # parameters in matrices that quantisation reaches, and all the others

_ARCHITECTURE = re.compile(
    r"(\w+?)(For(CausalLM|ConditionalGeneration|\w+Classification|QuestionAnswering)|Model)"
)
# A config with one of these has layers that no formula here describes.
_OTHER_LAYERS = {"per_layer_config", "block_configs", "layers_block_type", "num_kv_shared_layers"}
_OTHER_LAYERS |= {"hybrid_override_pattern", "linear_attn_config", "index_topk"}
_ALIKE_IN_ALL_LAYERS = {"intermediate_size", "moe_intermediate_size"}
_ALIKE_IN_ALL_LAYERS |= {"num_attention_heads", "num_key_value_heads", "sliding_window"}

_MISTRAL = {"sliding_window": 4096}
_GPT_OSS = {"attention_bias": True, "sliding_window": 128, "sliding_window_pattern": 2}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GEMMA2 = _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2}
_GEMMA3 = _GEMMA2 | {"sliding_window_pattern": 6, "vocab_size": 262_208, "num_attention_heads": 8}
_DEEPSEEK2 = {"n_routed_experts": 64, "n_shared_experts": 2, "q_lora_rank": 1536}
_DEEPSEEK3 = {"n_routed_experts": 256, "n_shared_experts": 1, "topk_method": "noaux_tc"}
_DEEPSEEK3 |= {"q_lora_rank": 1536, "first_k_dense_replace": 3}
_QWEN2_MOE = {"shared_expert_intermediate_size": 5632}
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
    if not experts or is_early:
        return _dense(config, layer)
    shared = config.number("n_shared_experts", 0)
    width = (experts + shared) * config.number("moe_intermediate_size")
    has_correction = config.text("topk_method") == "noaux_tc"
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
    kv_heads: int | None = None  # if its config leaves them unsaid
    defaults: dict[str, Any] = {}  # what else it may leave unsaid


_QWEN3_DENSE = _Family(head_norms=True, kv_heads=32, defaults=_QWEN3)
_GEMMA3_TEXT = _Family(norms=4, head_norms=True, kv_heads=4, defaults=_GEMMA3)
_FAMILIES = {
    "llama": _Family(),
    "mistral": _Family(kv_heads=8, defaults=_MISTRAL),
    "mixtral": _Family(_mixtral, kv_heads=8),
    "qwen2": _Family(qkv_bias=True, kv_heads=32),
    "qwen2_moe": _Family(_qwen_experts, qkv_bias=True, kv_heads=16, defaults=_QWEN2_MOE),
    "qwen2_vl": _Family(qkv_bias=True, tower=_qwen2_tower, kv_heads=8),
    "qwen2_5_vl": _Family(qkv_bias=True, tower=_qwen2_5_tower, kv_heads=8),
    "qwen3": _QWEN3_DENSE,
    "qwen3_moe": _Family(_qwen_experts, head_norms=True, kv_heads=4),
    "qwen3_vl": structs.replace(_QWEN3_DENSE, tower=_qwen3_tower),
    "qwen3_vl_moe": _Family(_qwen_experts, head_norms=True, tower=_qwen3_tower, kv_heads=16),
    "deepseek_v2": _Family(_deepseek_experts, is_latent=True, defaults=_DEEPSEEK2),
    "deepseek_v3": _Family(_deepseek_experts, is_latent=True, defaults=_DEEPSEEK3),
    "gpt_oss": _Family(_gpt_oss, kv_heads=8, defaults=_GPT_OSS),
    "gemma": _Family(kv_heads=16, defaults=_GEMMA),
    "gemma2": _Family(norms=4, kv_heads=4, defaults=_GEMMA2),
    "gemma3_text": _GEMMA3_TEXT,
    "gemma3": structs.replace(_GEMMA3_TEXT, tower=_gemma3_tower),
}
_BY_CLASS = {name.replace("_", ""): family for name, family in _FAMILIES.items()}


def size_by_formula(whole: ModelConfig, precision: Precision) -> ModelSize:
    """If only the language model within it is known, that gives a lower bound."""
    if family := _family_of(whole):
        return _size(whole, family, precision)
    why = f"there is no formula for the family {whole.architecture or whole.text('model_type')!r}"
    if not (family := _family_of(inner := whole.nesting[-1])):
        raise NoFormula(why)
    # The model around it may tie or reshape the head as it likes.
    inner = ModelConfig(inner.values | {"tie_word_embeddings": True}, whole.name)
    size = _size(inner, structs.replace(family, tower=None), precision)
    return structs.replace(size, is_counted=False, bound=why)


def _family_of(config: ModelConfig) -> _Family | None:
    """A class of another name may build other layers from a config of a known type."""
    by_type = _FAMILIES.get(config.text("model_type"))
    if not config.architecture:
        return by_type
    found = _ARCHITECTURE.fullmatch(config.architecture)
    if not found or not (by_class := _BY_CLASS.get(found[1].lower().replace("_", ""))):
        return None
    family = by_type or by_class
    return structs.replace(family, tower=None) if found[3] == "CausalLM" else family


def _size(whole: ModelConfig, family: _Family, precision: Precision) -> ModelSize:
    config = whole.language_model.over(family.defaults | {"num_key_value_heads": family.kv_heads})
    if _has_other_layers(config, family):
        raise NoFormula("its layers are not those of its family")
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
    table = config.number("vocab_size") * hidden
    is_tied = config.flag("tie_word_embeddings")
    ties = {is_tied, whole.flag("tie_word_embeddings", is_tied)}
    head = table if whole.generates and not any(ties) else 0
    tower = family.tower(whole) if family.tower else 0
    bits = table * precision.embedding + head * precision.head + tower * precision.tower
    cached = tuple(CacheLayer(elements, heads, window) for window in _windows(config, depth))
    size = ModelSize(
        basis="config.json",
        outside=Weights(table + head + tower + hidden, int(bits + hidden * precision.plain) // 8),
        layers=tuple(layers),
        cache=Cache(cached, precision.cache),
        bound="its layers are not all quantised alike" if precision.is_uneven else "",
    )
    if len(ties) > 1:
        why = "its config says both that its embeddings are tied and that they are not"
        return structs.replace(size, is_counted=False, bound=why)
    return size


def _has_other_layers(config: ModelConfig, family: _Family) -> bool:
    keys = _OTHER_LAYERS | (set() if family.is_latent else {"kv_lora_rank"})
    if family.feed_forward is _dense:
        keys |= {"num_experts", "num_local_experts", "n_routed_experts"}
    kinds = set(map(str, config.items("layer_types"))) - {"full_attention", "sliding_attention"}
    varies = any(isinstance(config.values.get(key), list) for key in _ALIKE_IN_ALL_LAYERS)
    # Loaders disagree on whether this key holds.
    varies |= config.values.get("moe_layer_freq") not in (None, 1)
    return bool(kinds) or varies or any(map(config.values.get, keys))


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
