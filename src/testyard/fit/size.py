"""How much GPU memory a model takes. Each figure is a lower bound."""

from msgspec import Struct, structs

from testyard.core.model.errors import UsageError

MAX_LAYERS = 10_000


class Weights(Struct, frozen=True):
    parameters: int = 0
    bytes: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(self.parameters + other.parameters, self.bytes + other.bytes)


class Cache(Struct, frozen=True):
    """The keys and values that one layer keeps for one token."""

    elements: int
    bits: int
    heads: int  # tensor parallelism divides it no further; a latent cache has one
    windows: tuple[int | None, ...]  # for each layer: the most tokens that it must keep


class ModelSize(Struct, frozen=True, kw_only=True):
    basis: str  # where the figures come from
    outside: Weights  # the layers: embeddings, output head, vision tower
    layers: tuple[Weights, ...]
    cache: Cache | None = None
    is_packed: bool = False  # an element holds several parameters, so they were not counted

    @property
    def weights(self) -> Weights:
        return sum(self.layers, self.outside)

    def with_layers(self, number: int) -> "ModelSize":
        """Layers beyond the model's own are taken to be like its last."""
        layers = (self.layers + self.layers[-1:] * number)[:number]
        cache = self.cache
        if cache:
            windows = (cache.windows + cache.windows[-1:] * number)[:number]
            cache = structs.replace(cache, windows=windows)
        return structs.replace(self, layers=layers, cache=cache)


class UnknownSize(Struct, frozen=True):
    why: str
    fault: UsageError | None = None  # if a file is damaged
