"""Sends one request, and sorts a bad answer into an outage that passes or a refusal that stays.

It never sleeps and never sends a request twice. It keeps track of GitHub's hourly quota; Gitea has
none, so nothing waits there.
"""

import re
import threading
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from enum import Enum
from typing import TypeVar

import httpx
import msgspec

from testyard import __version__
from testyard.forge import wire
from testyard.forge.errors import ForgeError, ForgeRefused, ForgeUnavailable, NotFound

T = TypeVar("T")
Clock = Callable[[], float]
OUTAGE_WAIT = 1.0  # the least; callers back off from here
_REMEMBERED = 64  # answers; the few that polling asks for in each round are always among the latest
_UNSTATED_WAIT = 60.0  # what GitHub asks for when a rate limit names no time
_LONGEST_WAIT = 3600.0  # limits reset hourly, so more than this is a wrong header
_TOO_FAST = re.compile("rate limit|submitted too quickly|abuse detection", re.IGNORECASE)


class Reserve(Enum):
    """The share of the quota that a request must leave for more urgent ones."""

    COMMANDS = 0.2  # for commands, for finding them, and for whatever changes a gate
    STATUSES = 0.05  # for statuses, and for the commands that have been found


class Transport:
    def __init__(self, api_url: str, clock: Clock, timeout: float) -> None:
        self._clock = clock
        self._http = httpx.Client(
            base_url=api_url,
            timeout=timeout,
            headers={
                "Accept": "application/vnd.github+json, application/json",
                "Content-Type": "application/json",
                "User-Agent": f"testyard/{__version__}",
                "X-GitHub-Api-Version": "2022-11-28",
            },
        )
        self._quota = (0, 0, 0)  # the limit, what remains of it, and when it is renewed
        self._skew = 0.0
        self._quiet_until = 0.0
        self._answers: dict[httpx.URL, httpx.Response] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._http.close()

    def now(self) -> float:
        """By the forge's clock, as of its last answer."""
        return self._clock() + self._skew

    def is_down_to(self, reserve: Reserve) -> bool:
        limit, remaining, reset = self._quota
        return remaining <= limit * reserve.value and self.now() < reset

    def leave(self, reserve: Reserve) -> None:
        if self.is_down_to(reserve):
            limit, remaining, reset = self._quota
            left = f"only {remaining:,} of the hour's {limit:,} requests are left"
            kept = f"{left}, and are kept for {reserve.name.lower()}"
            raise ForgeUnavailable(kept, _bounded(reset - self.now()))

    def send(
        self,
        method: str,
        path: str,
        bearer: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
    ) -> httpx.Response:
        # GitHub bans clients that keep asking during a rate limit.
        if (wait := self._quiet_until - self._clock()) > 0:
            raise ForgeUnavailable(f"{method} {path}: held back by a rate limit", wait)
        request = self._http.build_request(
            method,
            path,
            params=query,
            content=None if body is None else msgspec.json.encode(body),
            headers={"Authorization": f"Bearer {bearer}"},
        )
        response = self._get(request) if method == "GET" else self._exchange(request)
        if response.is_success:
            return response
        failure = _failure_of(response, self._clock())
        if isinstance(failure, ForgeUnavailable) and _is_rate_limit(response):
            self._quiet_until = self._clock() + failure.wait
        raise failure

    def _get(self, request: httpx.Request) -> httpx.Response:
        """Asks whether the last answer still holds, since a 304 costs none of GitHub's quota."""
        known = self._answers.get(request.url)
        if known:
            request.headers["If-None-Match"] = known.headers["etag"]
        response = self._exchange(request)
        if known and response.status_code == 304:
            response = known
        if response.is_success and "etag" in response.headers:
            with self._lock:
                self._answers.pop(request.url, None)
                self._answers[request.url] = response
                if len(self._answers) > _REMEMBERED:
                    del self._answers[next(iter(self._answers))]
        return response

    def _exchange(self, request: httpx.Request) -> httpx.Response:
        try:
            response = self._http.send(request)
        except httpx.RequestError as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise ForgeUnavailable(
                f"{request.method} {request.url}: {type(error).__name__}: {error}",
                OUTAGE_WAIT,
                maybe_done=request.method != "GET" and not unsent,
            ) from None
        # The forge's own count takes in all others who use the same account.
        names = ("limit", "remaining", "reset")
        said = [response.headers.get(f"x-ratelimit-{name}", "") for name in names]
        if all(text.isdecimal() for text in said):
            limit, remaining, reset = map(int, said)
            self._quota = limit, remaining, reset
        if date := _parse_time(response.headers.get("date", "")):
            self._skew = date - self._clock()
        return response


def decode(response: httpx.Response, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        # Most often a proxy's maintenance page, which passes.
        request = response.request
        raise ForgeUnavailable(
            f"{request.method} {request.url}: the answer is not a forge's: {error}",
            OUTAGE_WAIT,
            maybe_done=request.method != "GET",
        ) from None


def _failure_of(response: httpx.Response, now: float) -> ForgeError:
    status, request = response.status_code, response.request
    message = f"{request.method} {request.url.path}: {status} {_complaint(response)}"
    # The forge's times are held against its own clock, which may differ from ours.
    now = _parse_time(response.headers.get("date", "")) or now
    if _is_rate_limit(response):
        return ForgeUnavailable(message, _retry_after(response, now) or _until_reset(response, now))
    if status >= 500 or status == 408:
        wait = _retry_after(response, now) or OUTAGE_WAIT
        return ForgeUnavailable(message, wait, maybe_done=request.method != "GET")
    if response.has_redirect_location:
        return ForgeRefused(f"{message}; it has moved to {response.headers['location']}", status)
    return (NotFound if status in (404, 410) else ForgeRefused)(message, status)


def _is_rate_limit(response: httpx.Response) -> bool:
    status, headers = response.status_code, response.headers
    if status == 403 and ("retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"):
        return True
    # GitHub's 422 means "not valid", and also "spammed".
    return status == 429 or (status in (403, 422) and bool(_TOO_FAST.search(_complaint(response))))


def _complaint(response: httpx.Response) -> str:
    try:
        said = msgspec.json.decode(response.content, type=wire.ComplaintJson)
    except (msgspec.DecodeError, UnicodeError):
        return response.reason_phrase  # a proxy's page
    return " ".join(f"{said.message} {said.errors or ''}".split())[:300]


def _retry_after(response: httpx.Response, now: float) -> float | None:
    text = response.headers.get("retry-after", "")
    if text.isdecimal():
        return _bounded(float(text))
    time = _parse_time(text)
    return None if time is None else _bounded(time - now)


def _until_reset(response: httpx.Response, now: float) -> float:
    reset = response.headers.get("x-ratelimit-reset", "")
    if response.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return _bounded(float(reset) - now)
    return _UNSTATED_WAIT


def _bounded(wait: float) -> float:
    return min(max(wait, OUTAGE_WAIT), _LONGEST_WAIT)


def _parse_time(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None
