"""The parameters of vision towers, with what joins them to the language model."""

from testyard.fit.sizes.config import Config


def qwen2(config: Config) -> int:
    tower = config.part("vision_config")
    width = tower.number("embed_dim", 1280)
    blocks = tower.number("depth", 32) * _block(width, width * tower.number("mlp_ratio", 4))
    return _patches(tower, width) + blocks + 2 * width + _merger(config, width)


def qwen2_5(config: Config) -> int:
    tower = config.part("vision_config")
    width, inner = tower.number("hidden_size"), tower.number("intermediate_size")
    block = 4 * _linear(width, width) + 2 * _linear(width, inner) + _linear(inner, width)
    blocks = tower.number("depth", 32) * (block + 2 * width)
    return _patches(tower, width) + blocks + width + _merger(config, width)


def qwen3(config: Config) -> int:
    tower = config.part("vision_config")
    width = tower.number("hidden_size")
    inputs = _patches(tower, width) + (1 + tower.number("num_position_embeddings")) * width
    blocks = tower.number("depth") * _block(width, tower.number("intermediate_size"))
    merger = _merger(config, width)
    taps = len(tower.items("deepstack_visual_indexes")) * (merger + 2 * _merged(tower, width))
    return inputs + blocks + 2 * width + merger + taps


def gemma3(config: Config) -> int:
    tower = config.part("vision_config")
    width, patch = tower.number("hidden_size"), tower.number("patch_size")
    inputs = _linear(3 * patch**2, width) + (tower.number("image_size") // patch) ** 2 * width
    blocks = tower.number("num_hidden_layers") * _block(width, tower.number("intermediate_size"))
    return inputs + blocks + 3 * width + width * config.language_model.number("hidden_size")


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _block(width: int, inner: int) -> int:
    return 4 * _linear(width, width) + _linear(width, inner) + _linear(inner, width) + 4 * width


def _patches(tower: Config, width: int) -> int:
    return 3 * tower.number("temporal_patch_size", 2) * tower.number("patch_size", 14) ** 2 * width


def _merged(tower: Config, width: int) -> int:
    return width * tower.number("spatial_merge_size", 2) ** 2


def _merger(config: Config, width: int) -> int:
    merged = _merged(config.part("vision_config"), width)
    return _linear(merged, merged) + _linear(merged, config.language_model.number("hidden_size"))
