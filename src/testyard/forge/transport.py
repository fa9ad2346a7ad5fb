"""One request, one answer. It never sleeps and never sends a request twice."""

import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import httpx
import msgspec

from testyard import __version__
from testyard.forge.errors import Unavailable
from testyard.forge.failures import OUTAGE_WAIT, failure_of, is_rate_limit, parse_time
from testyard.forge.quota import Quota

T = TypeVar("T")
Clock = Callable[[], float]

_REMEMBERED = 64  # answers; the few that polling asks for in each round are always among the latest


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
        self.quota = Quota()
        self._skew = 0.0
        self._quiet_until = 0.0
        self._answers: dict[httpx.URL, httpx.Response] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._http.close()

    def now(self) -> float:
        """By the forge's clock, as of its last answer."""
        return self._clock() + self._skew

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
            raise Unavailable(f"{method} {path}: held back by a rate limit", wait)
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
        failure = failure_of(response, self._clock())
        if isinstance(failure, Unavailable) and is_rate_limit(response):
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
            raise Unavailable(
                f"{request.method} {request.url}: {type(error).__name__}: {error}",
                OUTAGE_WAIT,
                maybe_done=request.method != "GET" and not unsent,
            ) from None
        self.quota.note(response.headers)
        if date := parse_time(response.headers.get("date", "")):
            self._skew = date - self._clock()
        return response


def decode(response: httpx.Response, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        # Most often a proxy's maintenance page, which passes.
        request = response.request
        raise Unavailable(
            f"{request.method} {request.url}: the answer is not a forge's: {error}",
            OUTAGE_WAIT,
            maybe_done=request.method != "GET",
        ) from None
