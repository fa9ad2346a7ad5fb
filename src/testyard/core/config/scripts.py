"""Script tests: each file is one test, and its header may ask for time and GPUs."""

import re
from pathlib import Path

from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import Entry

_HEADER = re.compile(r"\s*#\s*(CI_TIMEOUT|GPU_COUNT)\s*=(.*)")
_VALUES = {
    "CI_TIMEOUT": (r"([1-9][0-9]{0,5})", "a number of minutes, as in # CI_TIMEOUT=50"),
    "GPU_COUNT": (r"[xX]?([0-9]{1,4})", "a number of GPUs, as in # GPU_COUNT=4"),
}


def read_script(path: Path, name: str) -> Entry:
    headers: dict[str, int] = {}
    for number, line in enumerate(read_text(path, name).split("\n"), 1):
        if header := _HEADER.match(line):
            pattern, meaning = _VALUES[header[1]]
            if not (value := re.fullmatch(pattern, header[2].partition("#")[0].strip(" \t\"'"))):
                message = f"{header[1]} cannot be {header[2].strip()!r}"
                raise UsageError(message, f"Give {meaning}.", Source(name, number))
            headers.setdefault(header[1], int(value[1]))
    timeout = headers["CI_TIMEOUT"] * 60.0 if "CI_TIMEOUT" in headers else None
    gpus = headers.get("GPU_COUNT")
    return Entry(id=name, source=Source(name), paths=(name,), timeout=timeout, gpus=gpus)
