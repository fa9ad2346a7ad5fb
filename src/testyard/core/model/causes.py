"""Tells from a failure's text whether something outside the code caused it."""

import re

_OUTSIDE = {
    "a model hub could not be reached": r"HfHubHTTPError|LocalEntryNotFoundError"
    r"|couldn't connect to '?https://\S*huggingface",
    "a remote service is down or limits requests": r"\b(429 Client|50[234] Server) Error"
    r"|HTTP Error (429|50[234])\b",
    "the network is down": r"Temporary failure in name resolution|Could not resolve host"
    r"|Network is unreachable|NameResolutionError",
    "a disk is full or gone": r"No space left on device|Disk quota exceeded|Stale file handle",
    "a GPU is faulty": r"uncorrectable ECC error|GPU has fallen off the bus",
}
# A test's own server on this machine is no outside dependency.
_OWN = re.compile(r"localhost|127\.0\.0\.1|0\.0\.0\.0")
_ASSERTION = re.compile(r"\bassert\b|AssertionError")


def outside_cause(reason: str, detail: str = "") -> str | None:
    """Of a traceback only the error lines count, since its source lines may name any error."""
    lines = detail.splitlines()
    errors = [line for line in lines if line.startswith("E ")] or lines[-5:]
    text = "\n".join(line[:1000] for line in (reason, *errors) if not _OWN.search(line))
    return next((cause for cause, signs in _OUTSIDE.items() if re.search(signs, text)), None)


def is_outage(reason: str) -> bool:
    """Goes by the last error alone, since a test may handle an outage, or assert its words."""
    return bool(outside_cause(reason)) and not _ASSERTION.search(reason)
