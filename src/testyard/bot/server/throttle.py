"""How much the senders of webhooks may ask of the server. Polling finds what is turned away."""

import asyncio
import time
from collections import Counter

from starlette.requests import ClientDisconnect, Request

from testyard.forge.webhooks import BODY_LIMIT

PER_MINUTE = 20_000  # for each repository
HELD_LIMIT = 256 << 20  # of all bodies that are still arriving
BODY_SECONDS = 30  # no forge waits longer for its answer


class TurnedAway(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Throttle:
    """For one event loop."""

    def __init__(self) -> None:
        self._held = 0
        self._minute = 0.0
        self._counts: Counter[str] = Counter()

    async def body_of(self, request: Request) -> bytes:
        """Anyone can send one: the signature can be checked only at its end."""
        declared, body = request.headers.get("content-length", ""), bytearray()
        try:
            self._check_size(int(declared) if declared.isdecimal() else 0)
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._held += len(chunk)
                    self._check_size(len(body))
        except ClientDisconnect:
            raise TurnedAway(400, "the body was cut off") from None
        except TimeoutError:
            raise TurnedAway(408, f"the body took more than {BODY_SECONDS} seconds") from None
        finally:
            self._held -= len(body)
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > BODY_LIMIT:
            raise TurnedAway(413, f"the body is larger than {BODY_LIMIT >> 20} MiB")
        # Ordinary webhooks are small, and get through beside a flood of large ones.
        if self._held > (HELD_LIMIT if size < 1 << 20 else HELD_LIMIT // 2):
            raise TurnedAway(503, "too many large bodies are arriving at once")

    def count(self, repository: str) -> None:
        """Only signed webhooks count, so that a stranger cannot use up a forge's share."""
        if time.monotonic() - self._minute >= 60:
            self._minute, self._counts = time.monotonic(), Counter()
        self._counts[repository] += 1
        if self._counts[repository] > PER_MINUTE:
            raise TurnedAway(429, f"more than {PER_MINUTE:,} webhooks came within a minute")
