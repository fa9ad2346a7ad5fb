"""A line of a test list or of a file of waivers."""

from datetime import date

from msgspec import Struct

from testyard.core.model.errors import Source


class Entry(Struct, frozen=True, kw_only=True):
    id: str  # the text without scope, markers and comment
    source: Source
    platform: str | None = None  # of `full:PLATFORM/`
    paths: tuple[str, ...] = ()  # the ids and paths that it names
    args: tuple[str, ...] = ()  # all its words, if it is a pytest command line
    skip: str | None = None  # each of these three holds the reason
    xfail: str | None = None
    unstable: str | None = None
    until: date | None = None
    timeout: float | None = None
    isolate: bool = False
    gpus: int | None = None  # that a script asks for

    def has_expired(self, today: date) -> bool:
        return self.until is not None and today > self.until
