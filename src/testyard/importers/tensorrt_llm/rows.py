"""A row of a stage map is one shard. The rows that share out one list make a stage."""

import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from testyard.core.model.errors import Source, UsageError
from testyard.importers.result import some_of

X86, ARM = "x86_64", "aarch64"
MAX_COUNT = 1000

_GRACE = re.compile(r"(DGX_)?G(H200|B10|B200|B300)(?!\d)|.*\b(arm|aarch64|sbsa)\b", re.IGNORECASE)


class Row(Struct, frozen=True, kw_only=True):
    name: str
    source: Source
    platform: str = ""
    list: str = ""  # none: it runs a command, as the docs build does
    index: int = 1
    count: int = 1
    gpus: int = 1
    nodes: int = 1
    known_cpu: str | None = None  # the stage maps say it; a CSV does not
    sidecars: bool = False  # the same

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[-+.\w\[\]]{0,179}", self.name):
            fix = "Use up to 180 letters, digits and - _ + . [ ], as in A10-PyTorch-1."
            raise UsageError(f"{self.name!r} cannot name a stage", fix, self.source)
        if not 1 <= self.index <= self.count <= MAX_COUNT:
            fix = f"Number the shards from 1 to their count, which is at most {MAX_COUNT}."
            message = f"{self.name} cannot be shard {self.index} of {self.count}"
            raise UsageError(message, fix, self.source)
        if not 1 <= self.nodes <= MAX_COUNT or self.gpus % self.nodes:
            message = f"{self.name} cannot spread {self.gpus} GPUs over {self.nodes} nodes"
            raise UsageError(message, "Count the GPUs of all its nodes together.", self.source)

    @property
    def gpu_type(self) -> str:
        return self.name.partition("-")[0]

    @property
    def stem(self) -> str:
        return re.sub(r"-\d+(_of_\d+)?$", "", self.name)

    @property
    def cpu(self) -> str:
        return self.known_cpu or (ARM if _GRACE.match(f"{self.name} {self.platform}") else X86)

    @property
    def named_gpus(self) -> int | None:
        found = re.search(r"(\d+)_GPUs", self.name)
        return int(found[1]) if found else None

    @property
    def is_multi_gpu(self) -> bool:
        """The pipeline goes by the name, and testyard's flags by the count."""
        return self.named_gpus is not None and self.gpus > 1


class Group(Struct, frozen=True):
    name: str
    rows: list[Row]

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def shard_names(self) -> list[str]:
        return [row.name for row in self.rows]

    @property
    def is_numbered(self) -> bool:
        return self.shard_names == [f"{self.name}-{at + 1}" for at in range(len(self.rows))]


def group_rows(rows: Iterable[Row]) -> tuple[list[Group], list[UsageError]]:
    """Also gives the faults that Jenkins lets pass. The groups are sound in spite of them."""
    faults = []
    by_name: dict[str, Row] = {}
    for row in rows:
        if row.name in by_name:
            message = f"{row.name} is defined at line {by_name[row.name].source.line} too"
            faults.append(UsageError(message, "Remove or rename one of them.", row.source))
        by_name[row.name] = row
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in by_name.values():
        alike.setdefault((row.stem, row.list, row.gpus, row.nodes, row.cpu), []).append(row)
    sharing = Counter(members[0].stem for members in alike.values())
    groups = []
    for members in alike.values():
        members.sort(key=lambda row: row.index)
        group = Group(members[0].stem, members)
        # Of several that share a stem, only the one whose shards are STEM-1... can keep it.
        if sharing[group.name] > 1 and not group.is_numbered:
            group = Group(members[0].name, members)
        groups.append(group)
        faults += _faults(group)
    return groups, faults


def _faults(group: Group) -> Iterable[UsageError]:
    first, size = group.first, len(group.rows)
    shards = [(row.index, row.count) for row in group.rows]
    if shards != [(at + 1, size) for at in range(size)]:
        found = some_of([f"{index} of {count}" for index, count in shards], 12)
        message = f"the shards of {group.name} are not a whole set: {found}"
        fix = "Give each shard from 1 to the count one row, all with the same list, GPUs and nodes."
        yield UsageError(message, fix, first.source)
    if first.named_gpus not in (None, first.gpus):
        message = f"the name {first.name} says {first.named_gpus} GPUs, but it has {first.gpus}"
        yield UsageError(message, "Make the two agree.", first.source)
