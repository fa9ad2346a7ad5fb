"""Why a request to a forge failed, and whether to send it again."""


class ForgeError(Exception):
    """Its text never holds a credential."""


class ForgeUnavailable(ForgeError):
    """An outage or a rate limit. Try again, after `wait` seconds at the earliest."""

    def __init__(self, message: str, wait: float, *, maybe_done: bool = False) -> None:
        super().__init__(message)
        self.wait = wait
        self.maybe_done = maybe_done  # a write may have taken effect: look before repeating it


class ForgeRefused(ForgeError):
    """The same request will fail again until a person changes something."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # of HTTP; 0 if the refusal is the client's own


class NotFound(ForgeRefused):
    """It is gone, or the token may not see it: forges do not say which."""


class BadPayload(ValueError):
    """A webhook's body is not what its event promises."""
