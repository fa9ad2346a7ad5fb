"""A pool on the server: its machines as the tree describes them, unless the server does."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, json, structs

from testyard.core.config.pools import KEYS, read_pools
from testyard.core.config.toml import Document
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.gpus import find_gpu
from testyard.core.model.stage import Pool
from testyard.core.model.units import MIB

_OF_THE_GPU = ("gpu", "gpu_memory", "compute_capability")
# All else says where and how jobs run. So does `simulated`, which turns the GPU checks off.
_FACTS = (*_OF_THE_GPU, "gpus_per_node", "aliases")
_OWN_FACT = "facts."


class Dispute(Struct, frozen=True):
    """A fact to which the tree and the server give different values."""

    pool: str
    key: str
    in_tree: Any
    on_server: Any
    source: Source

    def __str__(self) -> str:
        tree, server = (_shown(self.key, value) for value in (self.in_tree, self.on_server))
        return (
            f"{self.key} is {tree} at {self.source}, "
            f"but {server} under [pool.{self.pool}] in the server's config"
        )


def merge_pools(
    config: Document, server: Mapping[str, Pool]
) -> tuple[dict[str, Pool], list[Dispute]]:
    """The server's pools alone, and `local`, which stages name by default."""
    tree, tables = read_pools(config, None), config.top.named_tables("pool")
    pools, disputes = {"local": Pool(name="local"), **server}, []
    for name in (name for name in tables if name in pools):
        ours, theirs = _facts(tree[name]), _facts(pools[name])
        if "gpu" in ours and ours["gpu"] != theirs.get("gpu", ours["gpu"]):
            ours = {key: value for key, value in ours.items() if key not in _OF_THE_GPU[1:]}
        elif "gpu" in ours:  # what the GPU table filled in is not the server's word
            implied = _implied(pools[name].gpu).items()
            theirs = {k: v for k, v in theirs.items() if k not in ours or (k, v) not in implied}
        settings = tables[name].settings(KEYS, f"[pool.{name}]")
        for key in (key for key in ours if ours[key] != theirs.get(key, ours[key])):
            setting = settings.get(key.partition(".")[0]) or settings["gpu"]
            disputes.append(Dispute(name, key, ours[key], theirs[key], setting.source))
        pools[name] = _with_facts(pools[name], ours | theirs)
    return pools, disputes


def yielding(server: Mapping[str, Pool], disputes: list[Dispute]) -> dict[str, Pool]:
    """The server's pools without what they say against the tree."""
    pools = dict(server)
    for one in disputes:
        gone = _OF_THE_GPU if one.key == "gpu" else (one.key,)
        kept = {key: value for key, value in _facts(pools[one.pool]).items() if key not in gone}
        pools[one.pool] = _with_facts(pools[one.pool], kept)
    return pools


def refusal(stage: str, disputes: list[Dispute]) -> UsageError:
    message = f"the pool {disputes[0].pool} has two descriptions, which change what {stage} runs"
    fix = "Make them agree, or leave the key out of one."
    return UsageError(f"{message}: {'; '.join(map(str, disputes))}", fix)


def _facts(pool: Pool) -> dict[str, Any]:
    """Those that it gives, with a key for each of its own `facts`."""
    facts = {key: getattr(pool, key) for key in _FACTS} | {"aliases": tuple(sorted(pool.aliases))}
    facts |= {_OWN_FACT + key: value for key, value in pool.facts.items()}
    return {key: value for key, value in facts.items() if value not in (None, ())}


def _with_facts(pool: Pool, facts: dict[str, Any]) -> Pool:
    blank = Pool(name=pool.name)
    own = {key.removeprefix(_OWN_FACT): to for key, to in facts.items() if key not in _FACTS}
    plain = {key: facts.get(key, getattr(blank, key)) for key in _FACTS}
    return structs.replace(pool, **plain, facts=own)


def _implied(gpu: str | None) -> dict[str, Any]:
    model = find_gpu(gpu) if gpu else None
    if not model:
        return {}
    return {"gpu_memory": model.memory, "compute_capability": model.compute_capability}


def _shown(key: str, value: Any) -> str:
    return f"{value // MIB} MiB" if key == "gpu_memory" else json.encode(value).decode()
