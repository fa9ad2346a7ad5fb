"""What transformers makes of a model's config on the meta device, for `model_sizes.py`.

It runs in an environment with torch and transformers, and prints a line of JSON for each model.
"""

import contextlib
import json
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

Config = dict[str, Any]

SECONDS = 20
TOKENS = 4
LONG = 1_000_000
HEADS = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def build(config: Config) -> torch.nn.Module:
    """A family that transformers does not know may name an architecture that it does."""
    names = [*(config.get("architectures") or []), HEADS.get(config.get("model_type"), "")]
    head = next(getattr(transformers, name) for name in names if hasattr(transformers, name))
    values = json.loads(json.dumps(config))
    values.pop("model_type", None)
    with torch.device("meta"):
        return head._from_config(head.config_class.from_dict(values))


def cached(model: torch.nn.Module) -> int:
    """The elements that its cache would hold for LONG tokens, from a pass over a few."""
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    with torch.no_grad():
        cache = model.to(torch.bfloat16).eval()(input_ids=ids, use_cache=True).past_key_values
    return sum(
        (layer.keys.numel() + layer.values.numel())
        // layer.keys.shape[-2]
        * min(LONG, getattr(layer, "sliding_window", None) or LONG)
        for layer in getattr(cache, "self_attention_cache", cache).layers
        if getattr(layer, "keys", None) is not None
    )


def measure(name: str, config: Config, with_cache: bool = True) -> Config:
    """A figure is left out if transformers fails to give it, which it may do in any way."""
    found = {"name": name, "config": config}
    signal.alarm(SECONDS)
    with contextlib.suppress(Exception):
        model = build(config)
        found["parameters"] = sum(one.numel() for one in model.parameters())
        if with_cache:
            found["cached"] = cached(model)
    signal.alarm(0)
    return found


def varied(config: Config, chance: random.Random) -> Config:
    """Sizes are halved or doubled, switches are flipped, and an unused count is put to use."""

    def vary(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return varied(value, chance) if key.endswith("config") else value
        if chance.random() > 0.3 or key.endswith(("_id", "_index", "is_encoder_decoder")):
            return value
        if isinstance(value, bool):
            return not value
        if isinstance(value, int) and key not in ("num_hidden_layers", "num_attention_heads"):
            return chance.choice([value // 2, value * 2]) if value > 1 else 2
        return value

    return {key: vary(key, value) for key, value in config.items()}


def families(rounds: int) -> Iterator[Config]:
    for family, head in sorted(HEADS.items()):
        try:
            config = json.loads(json.dumps(transformers.AutoConfig.for_model(family).to_dict()))
        except Exception:  # Some families have no default config.
            continue
        config["architectures"] = [head]
        yield measure(family, config)
        for seed in range(rounds):
            changed = varied(config, random.Random(f"{family}{seed}"))
            yield measure(f"{family}#{seed}", changed, with_cache=False)


def too_slow(*_: object) -> None:
    raise TimeoutError


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, too_slow)
    if sys.argv[1].isdecimal():
        models = families(int(sys.argv[1]))
    else:
        models = (measure(path, json.loads(Path(path).read_text())) for path in sys.argv[1:])
    for one in models:
        print(json.dumps(one), flush=True)
