"""Authenticated, typed and paged requests."""

from collections.abc import Iterator, Mapping
from itertools import count
from types import GenericAlias
from typing import Generic, NamedTuple, TypeVar, cast

import httpx

from testyard.core.model.errors import UsageError
from testyard.forge import wire
from testyard.forge.address import Address
from testyard.forge.credentials import App, Installation, Token
from testyard.forge.errors import Refused, Unavailable
from testyard.forge.failures import OUTAGE_WAIT
from testyard.forge.quota import Reserve
from testyard.forge.transport import Clock, Transport, decode

T = TypeVar("T")

_GITHUB_PAGE = 100
_GITEA_PAGE = 50  # its default maximum; a site may set less


class Page(NamedTuple, Generic[T]):
    items: list[T]
    has_more: bool


class Api:
    def __init__(
        self, address: Address, credentials: Token | App, clock: Clock, timeout: float
    ) -> None:
        if isinstance(credentials, App) and address.kind != "github":
            raise UsageError("only GitHub has Apps", f"Give a token for {address.name}.")
        self.address = address
        self.repo = f"/repos/{address.name}"
        self._transport = Transport(address.api_url, clock, timeout)
        self.identity = (
            Installation(credentials, address.name, self._transport, clock)
            if isinstance(credentials, App)
            else credentials
        )

    def close(self) -> None:
        self._transport.close()

    def now(self) -> float:
        return self._transport.now()

    def is_down_to(self, reserve: Reserve) -> bool:
        return self._transport.quota.is_down_to(reserve, self.now())

    def leave(self, reserve: Reserve) -> None:
        self._transport.quota.leave(reserve, self.now())

    def token(self) -> str:
        identity = self.identity
        return identity.secret if isinstance(identity, Token) else identity.grant().token

    def login(self) -> str:
        if isinstance(self.identity, Installation):
            return self.identity.login()
        return self.get("/user", wire.User).login

    def get(self, path: str, shape: type[T]) -> T:
        return decode(self._send("GET", path), shape)

    def write(self, method: str, path: str, body: object, shape: type[T]) -> T:
        return decode(self._send(method, path, body=body), shape)

    def pages(
        self, path: str, shape: type[T], reserve: Reserve | None = None, /, **query: str
    ) -> Iterator[T]:
        """Counts the pages itself, so that no `Link` leads the token to another host."""
        seen = 0
        for number in count(1):
            if reserve:
                self.leave(reserve)
            page = self.page(path, shape, number, seen, **query)
            yield from page.items
            seen += len(page.items)
            if not page.has_more:
                return

    def page(self, path: str, shape: type[T], number: int, seen: int, /, **query: str) -> Page[T]:
        """`seen` items were on the pages before it."""
        is_github = self.address.kind == "github"
        query |= {"per_page": str(_GITHUB_PAGE)} if is_github else {"limit": str(_GITEA_PAGE)}
        response = self._send("GET", path, query={**query, "page": str(number)})
        page_shape = cast(type[list[T] | None], GenericAlias(list, shape) | None)
        items = decode(response, page_shape) or []  # Gitea writes some empty lists as null
        total = response.headers.get("x-total-count", "")
        if total.isdecimal():  # Gitea, some of whose lists have no Link or ignore paging
            more = seen + len(items) < int(total)
        else:  # a full page that is remembered unchanged may have gained a next one
            more = "next" in response.links or (is_github and len(items) == _GITHUB_PAGE)
        return Page(items, bool(items) and more)

    def _send(
        self, method: str, path: str, *, query: Mapping[str, str] | None = None, body: object = None
    ) -> httpx.Response:
        token = self.token()
        try:
            return self._transport.send(method, path, token, query=query, body=body)
        except Refused as error:
            if error.status != 401 or isinstance(self.identity, Token):
                raise
            self.identity.forget()  # revoked, or expired by the forge's clock
            if method != "GET":
                raise Unavailable(f"{error}; the token will be renewed", OUTAGE_WAIT) from None
        return self._transport.send(method, path, self.token(), query=query)
