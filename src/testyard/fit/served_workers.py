"""The workers that a serving config starts, in TensorRT-LLM's format."""

from pathlib import Path
from typing import Any

import yaml

from testyard.core.config.files import read_text
from testyard.core.config.yaml_nodes import compose
from testyard.core.model.errors import Source, UsageError
from testyard.fit.size import MAX_LAYERS
from testyard.fit.sizes.precision import CACHE_DTYPES, FLOATS

_ROLES = ("context_servers", "generation_servers")
_DEFAULT_BACKEND = "TRTLLM"
_NULL = "tag:yaml.org,2002:null"
_MAX_MERGES = 1000
_LAYERS = ("model_kwargs", "num_hidden_layers")


def read_served_workers(path: Path, name: str) -> list[dict[str, Any]]:
    """Each with the keys of a requirement's worker. A role's keys override those at the top."""
    top = compose(read_text(path, name), name)
    if not isinstance(top, yaml.MappingNode):
        raise UsageError("a serving config must hold keys", "Start with model: NAME.", Source(name))
    keys = _keys(top)
    roles = [[keys[role], top] for role in _ROLES if role in keys] or [[top]]
    return [worker for role in roles if (worker := _Role(name, role).worker())["count"]]


class _Role:
    def __init__(self, name: str, layers: list[yaml.Node]) -> None:
        self._name = name
        self._layers = layers

    def worker(self) -> dict[str, Any]:
        default = _DEFAULT_BACKEND if self._text("backend") in (None, "pytorch") else None
        dtype, cache_dtype = self._text("dtype"), self._text("kv_cache_config", "dtype")
        return {
            "model": self._text("model"),
            "count": self._number("num_instances", least=0),
            "tp": self._number("tensor_parallel_size"),
            # At best, context parallelism divides weights and cache as a pipeline does.
            "pp": self._number("pipeline_parallel_size") * self._number("context_parallel_size"),
            "layers": self._text(*_LAYERS) and self._number(*_LAYERS),
            "dtype": dtype if dtype in FLOATS else None,
            "kv_dtype": cache_dtype if cache_dtype in CACHE_DTYPES else None,
            "attn_backend": self._text("attn_backend") or default,
        }

    def _find(self, path: tuple[str, ...]) -> yaml.Node | None:
        for layer in self._layers:
            node: yaml.Node | None = layer
            for key in path:
                if node and not isinstance(node, yaml.MappingNode):
                    raise self._wrong(node, f"keys such as {key} must stand here")
                node = _keys(node).get(key) if node else None
            if node:
                return node
        return None

    def _text(self, *path: str) -> str | None:
        node = self._find(path)
        if node and not isinstance(node, yaml.ScalarNode):
            raise self._wrong(node, f"{path[-1]} must be a single value")
        return str(node.value) if node else None

    def _number(self, *path: str, least: int = 1) -> int:
        if not (node := self._find(path)):
            return 1
        text = self._text(*path) or ""
        if not (text.isdecimal() and len(text) < 6 and least <= int(text) <= MAX_LAYERS):
            raise self._wrong(node, f"{path[-1]} must be a whole number from {least} to 10,000")
        return int(text)

    def _wrong(self, node: yaml.Node, message: str) -> UsageError:
        source = Source(self._name, node.start_mark.line + 1)
        return UsageError(message, "Correct the serving config.", source)


def _keys(mapping: yaml.Node) -> dict[str, yaml.Node]:
    """With those that `<<` merges in, and without those that are null."""
    keys: dict[str, yaml.Node] = {}
    pending = [mapping]
    for node in pending:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        own = {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}
        if (merged := own.pop("<<", None)) and len(pending) < _MAX_MERGES:
            pending += merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
        keys = own | keys
    return {key: value for key, value in keys.items() if value.tag != _NULL}
