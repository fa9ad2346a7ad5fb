"""What GitHub's answers say of the hour's quota. Gitea has none, and nothing waits there."""

from enum import Enum

import httpx

from testyard.forge.errors import Unavailable
from testyard.forge.failures import bounded


class Reserve(Enum):
    """The share of the quota that a request must leave for more urgent ones."""

    COMMANDS = 0.2  # and for finding them, and for whatever changes a gate
    STATUSES = 0.05  # and for the commands that have been found


class Quota:
    """It goes by the forge's count, which takes in all others who use the same account."""

    def __init__(self) -> None:
        self._last = (0, 0, 0)  # the limit, what remains of it, and when it is renewed

    def note(self, headers: httpx.Headers) -> None:
        said = [headers.get(f"x-ratelimit-{name}", "") for name in ("limit", "remaining", "reset")]
        if all(text.isdecimal() for text in said):
            limit, remaining, reset = map(int, said)
            self._last = limit, remaining, reset

    def is_down_to(self, reserve: Reserve, now: float) -> bool:
        limit, remaining, reset = self._last
        return remaining <= limit * reserve.value and now < reset

    def leave(self, reserve: Reserve, now: float) -> None:
        if self.is_down_to(reserve, now):
            limit, remaining, reset = self._last
            left = f"only {remaining:,} of the hour's {limit:,} requests are left"
            kept = f"{left}, and are kept for {reserve.name.lower()}"
            raise Unavailable(kept, bounded(reset - now))
