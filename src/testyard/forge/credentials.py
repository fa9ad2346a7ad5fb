"""How the bot proves who it is: with a token, or as a GitHub App."""

import re
import threading

from msgspec import Struct

from testyard.core.model.errors import UsageError
from testyard.forge import wire
from testyard.forge.errors import NotFound, Refused
from testyard.forge.transport import Clock, Transport, decode

_RENEW_EARLY = 600  # seconds; a long fetch must not outlive its token


class Token(Struct, frozen=True):
    secret: str

    def __post_init__(self) -> None:
        # Otherwise the HTTP library would refuse the header, and quote it in its error.
        if not re.fullmatch("[!-~]+", self.secret):
            raise UsageError(
                "the forge's token is empty, or holds a space, a line break or a non-ASCII letter",
                "Copy it again.",
            )

    def __repr__(self) -> str:
        return "Token(...)"


class App(Struct, frozen=True):
    id: str  # the App ID or the client ID
    private_key: str  # PEM

    def __post_init__(self) -> None:
        import jwt

        try:
            self.signed(0)
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise UsageError(
                "the App's private key is no unencrypted RSA private key in PEM form",
                "Generate one on the App's settings page, and give the whole file.",
            ) from None

    def __repr__(self) -> str:
        return f"App({self.id!r}, ...)"

    def signed(self, now: float) -> str:
        import jwt  # with cryptography, which a token does not need

        # GitHub allows ten minutes; the minute at each end is for clocks that differ.
        claims = {"iss": self.id, "iat": int(now) - 60, "exp": int(now) + 540}
        return jwt.encode(claims, self.private_key, algorithm="RS256")


class Installation:
    """An App on one repository. Its tokens last an hour and open that repository alone."""

    def __init__(self, app: App, repository: str, transport: Transport, clock: Clock) -> None:
        self._app, self._repository = app, repository
        self._transport, self._clock = transport, clock
        self._grant: wire.InstallationToken | None = None
        self._lock = threading.Lock()

    def login(self) -> str:
        answer = self._transport.send("GET", "/app", self._app.signed(self._clock()))
        return f"{decode(answer, wire.App).slug}[bot]"

    def grant(self) -> wire.InstallationToken:
        with self._lock:
            grant = self._grant
            if not grant or grant.expires_at.timestamp() - self._clock() < _RENEW_EARLY:
                grant = self._grant = self._renew()
            return grant

    def forget(self) -> None:
        with self._lock:
            self._grant = None

    def _renew(self) -> wire.InstallationToken:
        signed = self._app.signed(self._clock())
        try:  # asked each time, since installing the App again changes the id
            answer = self._transport.send("GET", f"/repos/{self._repository}/installation", signed)
        except NotFound:
            # Not a NotFound, which callers would take for the thing they asked about.
            raise Refused(f"the App is not installed on {self._repository}", 404) from None
        path = f"/app/installations/{decode(answer, wire.Installation).id}/access_tokens"
        scope = {"repositories": [self._repository.partition("/")[2]]}
        answer = self._transport.send("POST", path, signed, body=scope)
        return decode(answer, wire.InstallationToken)
