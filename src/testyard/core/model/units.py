"""Durations, sizes and counts as people write them.

The config and the flags parse them here, and every report formats them here.
"""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NewType

Seconds = NewType("Seconds", float)
Bytes = NewType("Bytes", int)

MIB = 1 << 20
_NUMBER = r"(\d{1,12}(?:\.\d+)?)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_duration(text: str) -> Seconds:
    part = rf"\s*{_NUMBER}\s*(ms|[smhd])"
    if not re.fullmatch(f"(?:{part})+", text.strip().lower()):
        raise ValueError(f"{text!r} is not a duration; give it a unit, as in 90s, 30m or 1h30m")
    parts = re.findall(part, text.lower())
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not seconds:
        raise ValueError("a duration must be above zero")
    return Seconds(seconds)


def parse_since(text: str) -> float:
    """A moment, from how long ago it was or from its day in UTC."""
    try:
        return max(0, time.time() - parse_duration(text))
    except ValueError:
        try:
            return datetime.strptime(text.strip(), "%Y-%m-%d").replace(tzinfo=UTC).timestamp()
        except ValueError:
            raise ValueError("give a duration such as 7d, or a day as YYYY-MM-DD") from None


def parse_size(text: str) -> Bytes:
    found = re.fullmatch(rf"{_NUMBER}\s*([a-z]+)", text.strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError(f"{text!r} is not a size; give it a unit, as in 38GiB or 500MB")
    return Bytes(round(float(found[1]) * _BYTES[found[2]]))


def format_duration(seconds: float) -> str:
    """Rounded for reading, in a form that `parse_duration` takes."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"{hours}h{minutes:02}m" if minutes else f"{hours}h"
    if minutes:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    return f"{rest}s"


def format_size(size: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{size:.0f} B"


def format_share(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some_of(names: Iterable[str], most: int = 3) -> str:
    """The first few different names, and how many more there are."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
