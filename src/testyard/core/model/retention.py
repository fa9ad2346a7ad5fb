"""How much of ended runs is kept. Its fields are the keys of the server's `[prune]`."""

from msgspec import Struct

from testyard.core.model.stage import Count
from testyard.core.model.units import Bytes, Seconds

_DAY = 86400


class Retention(Struct, frozen=True, kw_only=True):
    """A run's files go once it is past any of the first three."""

    #: Remove the files of older runs. It is `30d` if neither `keep` nor `max_size` is set.
    older_than: Seconds | None = None
    keep: Count | None = None  #: Keep the files of only this many of the latest runs.
    max_size: Bytes | None = None  #: Remove the oldest runs' files until the rest fit in this size.
    #: Older runs lose their tests' results and metrics too, except each branch's latest 50.
    history: Seconds = Seconds(365 * _DAY)
    every: Seconds = Seconds(3600)  #: How often the server prunes.

    @property
    def max_age(self) -> float | None:
        is_unbounded = self.keep is None and self.max_size is None
        return self.older_than or (30 * _DAY if is_unbounded else None)
