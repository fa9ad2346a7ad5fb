"""Who may read the dashboard. Without a token or the word `public`, only this machine may."""

import base64
import hmac
import ipaddress
import os
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from testyard.bot.config import READ_TOKEN, DashboardConfig
from testyard.core.model.errors import UsageError

HOW_TO_OPEN = (
    f"Put a read token in {READ_TOKEN}, or let anyone read it with --public. "
    "In a config, set token_env or public = true under [dashboard]."
)
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class Access(Struct, frozen=True):
    mode: Literal["local", "token", "public", "off"]
    token: str = ""

    def refusal(self, request: Request) -> Response | None:
        if self.mode == "public" or (self.mode == "local" and _is_direct(request)):
            return None
        if self.mode != "token":
            whom = "is off" if self.mode == "off" else "answers only its own machine, with no proxy"
            return PlainTextResponse(f"The dashboard {whom}.\n{HOW_TO_OPEN}\n", 403)
        if hmac.compare_digest(_offered(request), os.fsencode(self.token)):
            return None
        text = "Give the read token as a bearer token, or as the password of any user name.\n"
        return PlainTextResponse(text, 401, {"WWW-Authenticate": 'Basic realm="testyard"'})


def decide(host: str, settings: DashboardConfig | None) -> Access:
    """`settings` is None for a bot whose config asks for no dashboard, which must still start."""
    named = settings and settings.token_env
    # Out of the environment, so that no process that the server starts inherits it.
    token = os.environ.pop(named or READ_TOKEN, "").strip()
    if named and not token:
        fix = "The config names it under [dashboard]; set it in the server's environment."
        raise UsageError(f"not set: {named}", fix)
    if settings and settings.public:
        if token:
            raise UsageError("the dashboard is public, yet has a read token", "Leave one out.")
        return Access("public")
    if token:
        return Access("token", token)
    if settings is None:
        return Access("local" if _is_loopback(host) else "off")
    for place in (host, urlsplit(settings.url).hostname if settings.url else None):
        if place and not _is_loopback(place):
            raise UsageError(f"at {place}, anyone could read every log", HOW_TO_OPEN)
    return Access("local")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_direct(request: Request) -> bool:
    """Neither through the webhooks' proxy, nor from a page whose name now leads to loopback."""
    # nginx adds no header unless it is told to, but long spoke HTTP/1.0 by default.
    if request.scope["http_version"] == "1.0" or any(h in request.headers for h in _PROXY_HEADERS):
        return False
    try:
        return _is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def _offered(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
