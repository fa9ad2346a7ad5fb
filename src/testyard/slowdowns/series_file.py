"""The file of `slowdowns --series`: JSON lines of `id` and `values`."""

from pathlib import Path

import msgspec

from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError

_FIX = 'Give one series a line, as in {"id": "test_a", "values": [104, 106, 540]}.'


class NamedValues(msgspec.Struct, frozen=True):
    id: str | int
    values: list[float]


def read_series(path: Path) -> list[NamedValues]:
    found, decoder = [], msgspec.json.Decoder(NamedValues)
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path, str(path)).split("\n"), 1):
        try:
            if line.strip():
                found.append(decoder.decode(line))
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(str(error), _FIX, Source(str(path), number)) from None
    return found
