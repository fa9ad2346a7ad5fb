"""The least that a model of any family takes, for a config that `formulas.py` does not know.

It counts only what the config plainly states. Of several sizes it takes the smallest, and a key
that may rearrange the layers in a way not known here makes it leave out the part concerned.
"""

import re
from typing import Any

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

Keys = dict[str, Any]

_HIDDEN = "hidden_size|d_model|n_embd|n_embed"
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers"
_EMBEDDING = r"(input_|output_|word_)?emb\w*_(size|dim)"
_WIDTH = r"(?!.*shar)\w*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim)\w*|n_inner|d_ff"
_EXPERTS = "(moe_)?(n|num)_(local_|routed_)?experts"
_EXPERT_WIDTH = r"(?=.*(moe|expert))(?!.*(shar|latent|group))(d_\w+|\w*(size|dim|width|d_ff)s?)"
_EXPERT_INPUT = r"(?!.*(shar|ffn))\w*(moe|expert)\w*_(latent_\w+|hidden_size|rank)"
_NOT_ATTENTION = r"(?!.*(index|linear|mamba|rope))"
_HEADS = _NOT_ATTENTION + r"(\w+_)?(attention_heads|n_heads?|num_heads)"
_KV_HEADS = _NOT_ATTENTION + r"\w*(key_value_heads|kv_heads|query_groups|query_group_num)"
_HEAD_SIZE = _NOT_ATTENTION + r"\w*(head_dim|head_size|kv_channels|d_kv|d_head|dim_head)"
_WINDOW = r"(?!.*(layers|pattern))\w*(window|attention_chunk)\w*"

_KINDS = ("hybrid_override_pattern", "layers_block_type", "layer_types")
_FULL = ("full_attention", "attention", "*", "indexed_attention", "deepseek_sparse_attention")
_LOCAL = ("sliding_attention", "chunked_attention")
_RECURRENT = ("linear_attention", "mamba", "conv")
_DENSE, _SPARSE = ("mlp", "-"), ("moe", "E")

# Each of these finds keys which say that the layers differ, or share what they hold.
_SHARES_WEIGHTS = re.compile(
    r"^(?!.*(kv|expert|index|intermediate|embed|ngram))"
    r".*(shar(e|ing)|(^|_)tied?_|loop|recur[rs]|repeat|reuse|cycles|hidden_groups|mem_blocks)"
    r"|(skip|prune|drop|no_op)\w*_(layers|blocks|heads)|(ffn|mlp|weight)\w*_rank"
)
_MOVES_EXPERTS = re.compile(
    r"^(?=.*(moe|expert|dense|mlp|ffn))(?!.*(norm|mtp|drop))"
    r".*(layer|freq|interval|every|period|step|block|pattern|first|last|^is_|^tie|sharing)"
)
_MOVES_ATTENTION = re.compile(
    r"mamba|ssm|linear_(?!.*beta)|conv_|lru|rwkv|hybrid|block_types|cross_attention_layers"
    r"|(attn|attention)_(\w+_)?(layer|interval|every|period|idx|indices|type|pattern|freq)"
    r"|layer_(group|ids|indices|pattern)"
)
_SHRINKS_CACHE = re.compile(r"kv_(shar|source|reuse|mirror)|shar\w*_kv|cla_|compress_rat|yoco")
_KNOWN_PLACES = {
    *("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "moe_layer_end_index"),
    *("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_layer_freq"),
    *("expert_layer_period", "expert_layer_offset", "mlp_only_layers", "moe_layers"),
    *("mlp_layer_types", "enable_moe_block"),
}


def size_by_bound(whole: ModelConfig, precision: Precision, why: str) -> ModelSize:
    keys = whole.nesting[-1].values
    if not _least(keys, _HIDDEN):
        raise NoFormula(why)
    kinds = next((one for one in map(keys.get, _KINDS) if isinstance(one, str | list)), "")
    depth = min(_least(keys, _DEPTH) or len(kinds), MAX_LAYERS)
    # In such a model a layer is either a mixer or a feed-forward block, and never both.
    is_split = any(key in keys for key in _KINDS[:2]) or any(k in _DENSE + _SPARSE for k in kinds)
    overrides = None if _says(keys, _SHARES_WEIGHTS) else _overrides(keys)
    layers, cached = [], []
    for layer in range(depth):
        own: Keys = {}
        if overrides is not None:
            own = _keys_of_layer(keys, overrides.get(layer, {}), layer, depth)
        kind = kinds[layer] if layer < len(kinds) else "unknown" if kinds else None
        attention, cache = _attention(own, kind)
        feed_forward = _feed_forward(own, kind, layer, is_split)
        bits = (attention + feed_forward) * precision.feed_forward
        layers.append(Weights(attention + feed_forward, int(bits) // 8))
        cached.append(cache)
    table = _least(keys, "vocab_size") * _least(keys, f"{_HIDDEN}|{_EMBEDDING}")
    # A model that wraps another, or has an encoder, may tie or reshape the head as it likes.
    is_plain = whole.generates and keys is whole.values and not keys.get("is_encoder_decoder")
    head = table if is_plain and keys.get("tie_word_embeddings") is False else 0
    outside = Weights(table + head, int(table * precision.embedding + head * precision.head) // 8)
    if not sum(layers, outside).parameters:
        raise NoFormula(why)
    # Engines keep the cache of sparse attention in 8 bits without being asked.
    cache_bits = precision.cache and min(precision.cache, 8 if "index_topk" in keys else 32)
    return ModelSize(
        basis="config.json",
        outside=outside,
        layers=tuple(layers),
        cache=Cache(tuple(cached), cache_bits, is_bound=True) if whole.generates else None,
        is_counted=False,
        bound=why,
    )


def _sizes(keys: Keys, pattern: str) -> list[int]:
    matches = re.compile(pattern).fullmatch
    found = (value for key, value in keys.items() if matches(key))
    flat = (one for value in found for one in (value if isinstance(value, list) else [value]))
    # A number that is written as "3" or 3.0 must not pass for an absent one.
    whole = (re.fullmatch(r"([1-9]\d{0,8})(\.0)?", str(one)) for one in flat)
    return [int(one[1]) for one in whole if one]


def _least(keys: Keys, pattern: str) -> int:
    return min(_sizes(keys, pattern), default=0)


def _says(keys: Keys, pattern: re.Pattern[str]) -> bool:
    return any(value and pattern.search(key) for key, value in keys.items())


def _overrides(keys: Keys) -> dict[int, Keys] | None:
    """What `per_layer_config` changes in each layer. None if it is of a form not known here."""
    stated = keys.get("per_layer_config") or {}
    if not isinstance(stated, dict) or not all(re.fullmatch(r"\d{1,5}", at) for at in stated):
        return None
    return {int(at): one if isinstance(one, dict) else {"skip": True} for at, one in stated.items()}


def _keys_of_layer(keys: Keys, changes: Keys, layer: int, depth: int) -> Keys:
    """The config as it holds for one layer. It is empty if that cannot be told."""
    if changes.get("skip"):
        return {}
    own = dict(keys)
    for key, value in keys.items():
        if isinstance(value, list) and len(value) >= depth and not key.endswith("_layers"):
            own[key.removesuffix("_per_layer")] = value[layer]
    own |= changes
    return _searched_block(own) if own.get("block_configs") else own


def _searched_block(keys: Keys) -> Keys:
    """A layer of a model that was found by architecture search, as Nemotron's are."""
    match keys["block_configs"]:
        case {"attention": dict(attention), "ffn": dict(ffn)}:
            hidden, heads = _least(keys, _HIDDEN), _least(keys, _HEADS)
        case _:
            return {}
    own = {"hidden_size": hidden, "window": attention.get("window_length")}
    if _is_whole(attention) and (group := _least(attention, "n_heads_in_group")):
        own |= {"num_heads": heads, "kv_heads": heads // group}
        own["head_dim"] = _least(keys, _HEAD_SIZE)
    if _is_whole(ffn):
        own["ffn_dim"] = _least(ffn, _WIDTH)
        if isinstance(factor := ffn.get("ffn_mult"), int | float) and 0 < factor < 1000:
            own["ffn_dim"] = int(2 * factor * hidden / 3)
    return own


def _is_whole(block: Keys) -> bool:
    return not any(map(block.get, ("no_op", "replace_with_linear", "sparsify", "mamba", "moe")))


def _attention(keys: Keys, kind: Any) -> tuple[int, CacheLayer]:
    hidden, heads = _least(keys, _HIDDEN), _least(keys, _HEADS)
    attends = kind in _FULL + _LOCAL if kind else not _says(keys, _MOVES_ATTENTION)
    if not (attends and heads):
        return 0, CacheLayer(0)
    window = None if kind in _FULL else _least(keys, _WINDOW) or None
    if rank := _least(keys, r"\w*kv_lora_rank"):
        weights, elements, kv_heads = hidden * rank, rank + _least(keys, "qk_rope_head_dim"), [1]
        weights += (rank + hidden) * heads * _least(keys, r"\w*v_head_dim")
    else:
        size = _least(keys, _HEAD_SIZE) or hidden // heads
        kv_heads = _sizes(keys, _KV_HEADS) or [1]
        least = 1 if keys.get("multi_query") else min(heads, *kv_heads)
        elements = least * size * (1 if keys.get("attention_k_eq_v") else 2)
        weights = 0 if _least(keys, r"\w*_rank") else 2 * hidden * heads * size
    if _says(keys, _SHRINKS_CACHE) or (kind in _LOCAL and not window):
        elements = 0
    return weights, CacheLayer(elements, max(kv_heads), window)


def _feed_forward(keys: Keys, kind: Any, layer: int, is_split: bool) -> int:
    """No key says reliably whether a third matrix gates it, so an expert counts as two.

    A dense block counts as one and a half, since some configs give the width of two together.
    """
    has_one = kind is None or kind in _RECURRENT or "attention" in str(kind)
    if not (kind in _DENSE + _SPARSE if is_split else has_one):
        return 0
    hidden, width = _least(keys, _HIDDEN), _least(keys, f"{_WIDTH}|{_EXPERT_WIDTH}")
    if kind in _DENSE or (experts := _least(keys, _EXPERTS)) < 2:
        return 3 * hidden * width // 2
    inputs = _least(keys, f"{_HIDDEN}|{_EXPERT_INPUT}")
    # These keys come from families whose experts are narrower than their dense blocks.
    usual = 0 if _least(keys, "n_routed_experts|decoder_sparse_step") else width
    inner = _least(keys, _EXPERT_WIDTH) or usual
    if not (inner and _has_experts(keys, layer)):
        return 3 * inputs * min(inner, width) // 2
    return 2 * inputs * inner * experts


def _has_experts(keys: Keys, layer: int) -> bool:
    """True only if every key that places experts puts them in this layer."""
    strange = {key: value for key, value in keys.items() if key not in _KNOWN_PLACES}
    is_off = any(keys.get(key) is False for key in ("enable_moe_block", "use_moe", "is_moe"))
    if is_off or _says(strange, _MOVES_EXPERTS):
        return False
    first = _sizes(keys, "first_k_dense_replace|num_dense_layers|moe_layer_start_index")
    steps = _sizes(keys, "decoder_sparse_step|interleave_moe_layer_step|moe_layer_interval")
    period = _least(keys, "expert_layer_period|moe_layer_freq") or 1
    dense, sparse = keys.get("mlp_only_layers") or [], keys.get("moe_layers")
    return (
        max(first, default=0) <= layer <= (_least(keys, "moe_layer_end_index") or layer)
        and all((layer + 1) % step == 0 for step in steps)
        and layer % period == _least(keys, "expert_layer_offset")
        and (keys.get("moe_layer_freq") is None or _least(keys, "moe_layer_freq") > 0)
        and keys.get("mlp_layer_types") in (None, "sparse", "moe", "hash_moe")
        and isinstance(dense, list)
        and layer not in dense
        and (sparse is None or (isinstance(sparse, list) and layer in sparse))
    )
