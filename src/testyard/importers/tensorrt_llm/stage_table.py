"""Reads the stages from a CSV file, as a spreadsheet may have saved it."""

import csv
import io
import re
from collections.abc import Iterator

from testyard.core.model.errors import Source, UsageError
from testyard.importers.tensorrt_llm.rows import Row

_NUMBERS = ("shard_index", "shard_count", "gpu_count", "node_count")
_COLUMNS = ("stage", "platform", "test_list", *_NUMBERS)
_HEADER_FIX = f"The header is: {','.join(_COLUMNS)}"


def read_table(text: str, name: str) -> list[Row]:
    delimiter, line, header = _find_header(text, name)
    rows = [
        _row(cells, header, source)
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


def _row(cells: list[str], header: list[str], source: Source) -> Row:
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
