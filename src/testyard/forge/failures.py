"""Sorts a forge's bad answers into those that pass and those that stay."""

import re
from email.utils import parsedate_to_datetime

import httpx
import msgspec

from testyard.forge import wire
from testyard.forge.errors import ForgeError, NotFound, Refused, Unavailable

OUTAGE_WAIT = 1.0  # the least; callers back off from here
_UNSTATED_WAIT = 60.0  # what GitHub asks for when a rate limit names no time
_LONGEST_WAIT = 3600.0  # limits reset hourly, so more than this is a wrong header
_TOO_FAST = re.compile("rate limit|submitted too quickly|abuse detection", re.IGNORECASE)


def failure_of(response: httpx.Response, now: float) -> ForgeError:
    status, request = response.status_code, response.request
    message = f"{request.method} {request.url.path}: {status} {_complaint(response)}"
    # The forge's times are held against its own clock, which may differ from ours.
    now = parse_time(response.headers.get("date", "")) or now
    if is_rate_limit(response):
        return Unavailable(message, _retry_after(response, now) or _until_reset(response, now))
    if status >= 500 or status == 408:
        wait = _retry_after(response, now) or OUTAGE_WAIT
        return Unavailable(message, wait, maybe_done=request.method != "GET")
    if response.has_redirect_location:
        return Refused(f"{message}; it has moved to {response.headers['location']}", status)
    return (NotFound if status in (404, 410) else Refused)(message, status)


def is_rate_limit(response: httpx.Response) -> bool:
    status, headers = response.status_code, response.headers
    if status == 403 and ("retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"):
        return True
    # GitHub's 422 means "not valid", and also "spammed".
    return status == 429 or (status in (403, 422) and bool(_TOO_FAST.search(_complaint(response))))


def _complaint(response: httpx.Response) -> str:
    try:
        said = msgspec.json.decode(response.content, type=wire.Complaint)
    except (msgspec.DecodeError, UnicodeError):
        return response.reason_phrase  # a proxy's page
    return " ".join(f"{said.message} {said.errors or ''}".split())[:300]


def _retry_after(response: httpx.Response, now: float) -> float | None:
    text = response.headers.get("retry-after", "")
    if text.isdecimal():
        return bounded(float(text))
    time = parse_time(text)
    return None if time is None else bounded(time - now)


def _until_reset(response: httpx.Response, now: float) -> float:
    reset = response.headers.get("x-ratelimit-reset", "")
    if response.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return bounded(float(reset) - now)
    return _UNSTATED_WAIT


def bounded(wait: float) -> float:
    return min(max(wait, OUTAGE_WAIT), _LONGEST_WAIT)


def parse_time(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None
