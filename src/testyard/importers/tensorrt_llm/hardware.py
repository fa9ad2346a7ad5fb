"""One pool for each GPU type that begins a stage's name."""

from collections.abc import Iterator

from msgspec import Struct

from testyard.core.model.gpus import find_gpu
from testyard.importers.tensorrt_llm.rows import Row
from testyard.importers.writer import Section, Value

NO_GPU = "CPU"


class _Card(Struct, frozen=True):
    listed_as: str  # what the lists' wildcards are written for
    model: str | None = None  # in the GPU table
    capability: str | None = None
    memory: str | None = None


# The types that the GPU table lacks, or knows by a name that the lists do not use.
_CARDS = {
    "A100": _Card("A100", capability="8.0"),  # made with 40 and with 80 GB
    "A100X": _Card("A100X", capability="8.0", memory="80GiB"),
    "B200_PCIe": _Card("B100", model="B200"),
    "GB10": _Card("GB10", capability="12.1"),  # shares the host's memory
    "RTX5080": _Card("GeForce RTX 5080", capability="12.0", memory="16303MiB"),
    "RTXPro6000D": _Card("RTX 6000D", capability="12.0"),
}


class Pools:
    def __init__(self, rows: list[Row]) -> None:
        self._rows: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(rows, key=lambda row: row.gpu_type):
            self._rows.setdefault((row.gpu_type, row.cpu), []).append(row)

    def name_of(self, row: Row) -> str:
        is_ambiguous = sum(gpu_type == row.gpu_type for gpu_type, _ in self._rows) > 1
        return f"{row.gpu_type}-{row.cpu}" if is_ambiguous else row.gpu_type

    @property
    def unknown(self) -> list[str]:
        """The pools whose compute capability the user must give."""
        firsts = (rows[0] for rows in self._rows.values())
        return [self.name_of(r) for r in firsts if r.gpu_type != NO_GPU and not _card(r.gpu_type)]

    def sections(self) -> Iterator[Section]:
        for (gpu_type, cpu), rows in self._rows.items():
            name = self.name_of(rows[0])
            platforms = sorted({row.platform for row in rows} - {""})
            comment = f"Jenkins: {', '.join(platforms)}." if platforms else ""
            if name in self.unknown:
                comment += " TODO: give gpu_memory and compute_capability."
            values: dict[str, Value] = {"facts": {"cpu": cpu}}
            if gpu_type != NO_GPU:
                values = _gpu_keys(gpu_type, cpu, max(row.gpus // row.nodes for row in rows))
            yield Section(("pool", name), values, comment.strip())


def _card(gpu_type: str) -> _Card | None:
    name = gpu_type.removeprefix("DGX_")
    model = find_gpu(name)
    return _CARDS.get(name) or (_Card("", model.name) if model else None)


def _gpu_keys(gpu_type: str, cpu: str, gpus_per_node: int) -> dict[str, Value]:
    card = _card(gpu_type) or _Card(gpu_type)
    keys: dict[str, Value | None] = {
        "gpu": card.model,
        "gpu_memory": card.memory,
        "compute_capability": card.capability,
        "gpus_per_node": gpus_per_node,
        "facts": {"cpu": cpu} | ({"gpu": card.listed_as} if card.listed_as else {}),
    }
    return {key: value for key, value in keys.items() if value}
