"""pytest-split's `.test_durations`: first estimates, until there is history."""

import json
import re
from pathlib import Path

from testyard.core.config.files import odd_character, read_text
from testyard.core.model.errors import Source, UsageError

# TensorRT-LLM runs a broad entry as one outer test, and records it under that test's id.
_WRAPPED = re.compile(r"test_unittests\.py::test_unittests_v2\[(.*)\]")


def read_durations(path: Path, name: str) -> dict[str, float]:
    fix = 'It should hold one object, as in {"tests/test_a.py::test_b": 1.5}.'
    try:
        values = json.loads(read_text(path, name))
    except json.JSONDecodeError as error:
        fix = odd_character(error.doc[error.pos : error.pos + 1]) or fix
        raise UsageError(f"not valid JSON: {error.msg}", fix, Source(name, error.lineno)) from None
    except (RecursionError, ValueError):
        raise UsageError("a value is too large or too deep", fix, Source(name)) from None
    if not isinstance(values, dict):
        raise UsageError("not a file of durations", fix, Source(name))
    durations = {}
    for test, seconds in values.items():
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e9:
            raise UsageError(f"{test!r} takes {seconds!r}, not seconds", fix, Source(name))
        wrapped = _WRAPPED.fullmatch(test)
        durations[wrapped[1] if wrapped else test] = float(seconds)
    return durations
