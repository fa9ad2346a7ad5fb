"""Receives webhooks. Each is verified and stored in the inbox, and only then acknowledged.

`dispatch` takes it from there. A throttle limits what senders may ask of the server, and `polling`
later finds whatever was turned away.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from testyard.bot.context import RepoContext
from testyard.bot.store import inbox
from testyard.core.store.database import Database, StoreError
from testyard.forge import webhooks
from testyard.forge.errors import BadPayload
from testyard.forge.values import Ignored

PER_MINUTE = 20_000  # for each repository
HELD_LIMIT = 256 << 20  # of all bodies that are still arriving
BODY_SECONDS = 30  # no forge waits longer for its answer
_log = logging.getLogger(__name__)


class WebhookReceiver:
    def __init__(self, database: Database, secrets: Sequence[tuple[RepoContext, str]]) -> None:
        self._database = database
        self._secrets = secrets
        self._batch: list[tuple[str, bytes]] = []
        self._stored: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._throttle = Throttle()

    def route(self) -> Route:
        return Route("/webhook", self._webhook, methods=["POST"])

    async def _webhook(self, request: Request) -> Response:
        try:
            return await self._take(request, await self._throttle.body_of(request))
        except TurnedAway as refusal:
            return PlainTextResponse(f"{refusal}\n", refusal.status)

    async def _take(self, request: Request, body: bytes) -> Response:
        signature = request.headers.get(webhooks.SIGNATURE_HEADER)
        # Before parsing, so that only a holder of some secret can make the server parse.
        vouched = [one for one, key in self._secrets if webhooks.is_signed(body, signature, key)]
        if not vouched:
            return PlainTextResponse("the signature is missing or wrong\n", 401)
        try:
            event = webhooks.parse_event(request.headers.get(webhooks.EVENT_HEADER, ""), body)
        except BadPayload as error:
            return PlainTextResponse(f"this is no webhook's payload: {error}\n", 400)
        if isinstance(event, Ignored):
            return PlainTextResponse("ignored\n", 202)
        named = [s for s in vouched if s.forge.address.name.lower() == event.repository.lower()]
        if len(named) != 1:  # with two, it is unknown which forge this comes from
            return PlainTextResponse("the secret is not that of this repository alone\n", 401)
        self._throttle.count(named[0].key)
        try:
            await self._store(named[0].key, msgspec.json.encode(event))
        except StoreError as error:
            _log.warning("a webhook was turned away: %s", error)
            return PlainTextResponse("the database cannot be used\n", 503)
        named[0].has_events.set()
        return PlainTextResponse("stored\n", 202)

    async def _store(self, repository: str, event: bytes) -> None:
        """Events that arrive during one commit share the next."""
        self._batch.append((repository, event))
        self._stored = self._stored or asyncio.create_task(self._commit())
        await asyncio.shield(self._stored)

    async def _commit(self) -> None:
        async with self._turn:
            batch, self._batch, self._stored = self._batch, [], None
            await asyncio.to_thread(self._write, batch)

    def _write(self, batch: list[tuple[str, bytes]]) -> None:
        with self._database.write() as connection:
            inbox.add(connection, batch)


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
        if size > webhooks.BODY_LIMIT:
            raise TurnedAway(413, f"the body is larger than {webhooks.BODY_LIMIT >> 20} MiB")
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
