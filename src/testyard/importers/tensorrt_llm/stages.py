"""Reads the stages from Jenkins's maps or from a CSV file.

A row is one shard, and the rows that share out one list make a stage.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from testyard.core.model.errors import Source, UsageError
from testyard.importers.config import some_of
from testyard.importers.tensorrt_llm.groovy import Assignment, Item, Script

X86, ARM = "x86_64", "aarch64"

_MAX_COUNT = 1000
_GRACE = re.compile(r"(DGX_)?G(H200|B10|B200|B300)(?!\d)|.*\b(arm|aarch64|sbsa)\b", re.IGNORECASE)
# Each revision has its own few, such as x86SlurmTestConfigs and multiNodesSBSAConfigs.
_TEST_MAPS = r"\w+TestConfigs|multiNodes\w*Configs"
_SANITY_MAPS = r"(?:x86|aarch64)SanityCheckConfigs"
_DOCS_MAPS = "docBuildConfigs"
# Whatever matches these, and has not been read, may be a stage that would be lost.
_STAGE_LIKE = (
    r'\[\s*""\s*,\s*""\s*,\s*\w+\s*,\s*\w',  # a platform, a list, a shard and a count
    r"\[(?!\s*\d)[^][,]+,[^][,]+,\s*\d+\s*,\s*\d",  # the same, with other values computed
    r'[")]\s*:\s*\[\s*\w+\s*,\s*\{',  # a name, a pod and a closure, as the docs build has
    r"(?<!def )\bbuildStageConfigs\s*\(",
    rf"\b(?:{_TEST_MAPS}|{_SANITY_MAPS}|{_DOCS_MAPS})"
    r"(?:(?:\[[^]\n]*\]|\.\w+|\.\"\")?\s*(?:\+?=(?![=~])|<<)|\.put)",
)
_NUMBERS = ("shard_index", "shard_count", "gpu_count", "node_count")
_COLUMNS = ("stage", "platform", "test_list", *_NUMBERS)
_HEADER_FIX = f"The header is: {','.join(_COLUMNS)}"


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
        if not 1 <= self.index <= self.count <= _MAX_COUNT:
            fix = f"Number the shards from 1 to their count, which is at most {_MAX_COUNT}."
            message = f"{self.name} cannot be shard {self.index} of {self.count}"
            raise UsageError(message, fix, self.source)
        if not 1 <= self.nodes <= _MAX_COUNT or self.gpus % self.nodes:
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


class StageRows(Struct, frozen=True):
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


def group_rows(rows: Iterable[Row]) -> tuple[list[StageRows], list[UsageError]]:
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
        group = StageRows(members[0].stem, members)
        # Of several that share a stem, only the one whose shards are STEM-1... can keep it.
        if sharing[group.name] > 1 and not group.is_numbered:
            group = StageRows(members[0].name, members)
        groups.append(group)
        faults += _faults(group)
    return groups, faults


def _faults(group: StageRows) -> Iterable[UsageError]:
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


# The maps in jenkins/L0_Test.groovy


def read_maps(text: str, name: str) -> tuple[list[Row], list[Source]]:
    """The rows, and the places that define stages in a way that only Groovy could follow."""
    script = Script(text, name)
    found = [*_test_rows(script)]
    if not any(isinstance(one, Row) for one in found):
        fix = 'It should hold maps such as x86TestConfigs = ["NAME": [...]]. Or give --stages FILE.'
        raise UsageError("no stage map found", fix, Source(name))
    found += [*_docs_rows(script), *_sanity_rows(script)]
    rows = [one for one in found if isinstance(one, Row)]
    places = [one for one in found if isinstance(one, Source)] + script.continuations()
    places += (source for pattern in _STAGE_LIKE for source in script.unseen(pattern))
    return rows, sorted(set(places), key=lambda source: source.line)


def _cpu(assignment: Assignment) -> str:
    return ARM if "SBSA" in assignment.name or ARM in assignment.name else X86


def _entries(script: Script, assignment: Assignment) -> list[Item]:
    """Anything but a literal is one entry that cannot be read, unless it only filters the map."""
    if assignment.function == "":
        return [one for one in script.items(assignment) if one.parts != [None]]  # [:] is empty
    rest = script.rest_of_line(assignment)
    only_filters = assignment.name in rest and not re.search(r"\+|<<|\.plus\b", rest)
    return [] if only_filters and not assignment.extends else [Item(assignment.source)]


def _test_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_TEST_MAPS):
        if assignment.function == "buildStageConfigs":
            yield from _generated(assignment, script.items(assignment))
        else:
            yield from (_entry(assignment, item) for item in _entries(script, assignment))


def _entry(assignment: Assignment, item: Item) -> Row | Source:
    values = [one.value for one in item.items]
    # Where the Slurm maps count nodes, the Kubernetes map has a flag.
    sidecars = values[5] if len(values) > 5 else None
    if isinstance(sidecars, bool):
        del values[5:]
    defaults = [1, 2 if assignment.name.startswith("multiNodes") else 1]
    fields = [item.key, *values[:6], *defaults[max(0, len(values) - 4) :]]
    return _row(assignment, item.source, fields, sidecars is True)


def _generated(assignment: Assignment, arguments: list[Item]) -> Iterator[Row | Source]:
    match [argument.value for argument in arguments[:6]]:
        case [str(stem), str(platform), str(tests), int(count), int(gpus), int(nodes)]:
            for index in range(1, min(count, _MAX_COUNT) + 1):
                fields = [f"{stem}-{index}", platform, tests, index, count, gpus, nodes]
                yield _row(assignment, assignment.source, fields)
        case _:
            yield assignment.source


def _row(
    assignment: Assignment, source: Source, fields: Sequence[object], sidecars: bool = False
) -> Row | Source:
    if any(isinstance(one, bool) for one in fields):  # which `int()` below would take for a count
        return source
    match fields:
        case [str(name), str(platform), str(tests), int(index), int(count), int(gpus), int(nodes)]:
            return Row(
                name=name,
                source=source,
                platform=platform,
                list=tests,
                index=index,
                count=count,
                gpus=gpus,
                nodes=nodes,
                sidecars=sidecars,
                known_cpu=_cpu(assignment),
            )
    return source


def _docs_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_DOCS_MAPS):
        for item in _entries(script, assignment):
            yield Row(name=item.key, source=item.source) if item.key else item.source


def _sanity_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_SANITY_MAPS):
        for item in _entries(script, assignment):
            match [item.key, *(one.value for one in item.items)]:
                case [str(variant), _, str(gpu_type), *_]:
                    yield Row(
                        name=f"{gpu_type}-PackageSanityCheck-{variant}",
                        source=item.source,
                        list="l0_sanity_check",
                        known_cpu=_cpu(assignment),
                    )
                case _:
                    yield item.source


# A CSV file, as a spreadsheet may have saved it


def read_table(text: str, name: str) -> list[Row]:
    delimiter, line, header = _find_header(text, name)
    rows = [
        _table_row(cells, header, source)
        for source, cells in _records(text, name, delimiter)
        if source.line > line and _as_header(cells) != header
    ]
    if not rows:
        raise UsageError("no stage follows the header", "Add a row a shard.", Source(name, line))
    return rows


def _records(text: str, name: str, delimiter: str) -> Iterator[tuple[Source, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells) and not cells[0].startswith("#"):
                yield Source(name, line), cells
            line = reader.line_num + 1
    except csv.Error as error:
        fix = "Look for a quote that is not closed."
        raise UsageError(f"not valid CSV: {error}", fix, Source(name, line)) from None


def _as_header(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", cell.lower()) for cell in cells]


def _find_header(text: str, name: str) -> tuple[str, int, list[str]]:
    """The row that names the most columns is the header, and so tells the delimiter too."""
    candidates = (
        (delimiter, source.line, _as_header(cells))
        for delimiter in ",;\t|"
        for source, cells in _records(text, name, delimiter)
    )
    best = max(candidates, key=lambda one: len({*one[2]} & {*_COLUMNS}), default=(",", 1, []))
    _, line, header = best
    if missing := [column for column in _COLUMNS if column not in header]:
        what = "there is no header"
        if len(missing) < len(_COLUMNS):
            what = f"the header lacks {', '.join(missing)}"
        raise UsageError(what, _HEADER_FIX, Source(name, line))
    if twice := next((column for column in _COLUMNS if header.count(column) > 1), None):
        raise UsageError(f"the header has {twice} twice", _HEADER_FIX, Source(name, line))
    return best


def _table_row(cells: list[str], header: list[str], source: Source) -> Row:
    values = dict(zip(header, cells, strict=False))
    if any(cells[len(header) :]) or not values.keys() >= {*_COLUMNS}:
        message = f"the header has {len(header)} columns, and this row {len(cells)}"
        raise UsageError(message, "Give each column one value.", source)
    index, count, gpus, nodes = (_number(values[one], one, source) for one in _NUMBERS)
    return Row(
        source=source,
        name=values["stage"],
        platform=values["platform"],
        list=re.sub(r"\.ya?ml$", "", values["test_list"]),
        index=index,
        count=count,
        gpus=gpus,
        nodes=nodes,
    )


def _number(text: str, column: str, source: Source) -> int:
    # Three zeros after the mark could be thousands.
    if not (found := re.fullmatch(r"([0-9]{1,4})([.,]00?)?", text)):
        raise UsageError(f"{column} cannot be {text!r}", "Write a whole number, as in 4.", source)
    return int(found[1])
