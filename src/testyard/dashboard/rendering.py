"""The templates' environment. Every value is escaped, and no template marks one as safe."""

import time
from datetime import UTC, datetime
from importlib import resources

import jinja2

from testyard import __version__
from testyard.core.model.units import count, format_duration, format_size
from testyard.core.report.text import printable

STATIC = resources.files(__package__) / "static"
_AGES = (("year", 365 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60))


def age(seconds: float) -> str:
    whole = ((unit, int(seconds // size)) for unit, size in _AGES if seconds >= size)
    return next((count(number, unit) for unit, number in whole), "")


def ago(moment: float) -> str:
    return f"{since} ago" if (since := age(time.time() - moment)) else "just now"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if 0 < seconds < 0.9995 else format_duration(seconds)


def gpu_time(seconds: float) -> str:
    """In hours however many they are, since that is how GPUs are paid for."""
    return f"{seconds / 3600:,.0f}h" if seconds >= 36000 else format_duration(seconds)


def quantity(value: float, unit: str = "") -> str:
    if abs(value) >= 1e15:
        return f"{value:.4g} {unit}".strip()
    if unit in ("s", "B") and value >= 0:
        return duration(value) if unit == "s" else format_size(value)
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 1000 else f"{value:.4g} {unit}".strip()


def ratio(before: float, after: float) -> str:
    if before <= 0:
        return ""
    return f"{after / before:.1f}x" if after >= 2 * before else f"{after / before - 1:+z.0%}"


def _tidy(value: object) -> object:
    return printable(value) if type(value) is str else value


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_tidy,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"version": __version__, "now": time.time}
templates.filters |= {
    "age": age,
    "ago": ago,
    "counted": count,
    "duration": duration,
    "gpu_time": gpu_time,
    "number": "{:,}".format,
    "percent": lambda share: f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}",
    "quantity": quantity,
    "ratio": ratio,
    "size": format_size,
    "utc": lambda moment: f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC",
    "words": lambda name: name.replace("_", " "),
}
