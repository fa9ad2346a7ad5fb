"""The HTTP side. A webhook is verified and stored, and only then acknowledged."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from testyard.bot.served import Served
from testyard.bot.server.throttle import Throttle, TurnedAway
from testyard.bot.store import inbox
from testyard.core.store.database import Database, StoreError
from testyard.forge import webhooks
from testyard.forge.errors import BadPayload
from testyard.forge.values import Ignored

_log = logging.getLogger(__name__)


class Intake:
    def __init__(self, database: Database, secrets: Sequence[tuple[Served, str]]) -> None:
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
