"""Where a repository is."""

import re
from urllib.parse import urlsplit

from msgspec import Struct

from testyard.core.model.errors import UsageError
from testyard.forge.values import ForgeKind

FRONT_PAGE = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~%/-]*)?", re.ASCII)


class Address(Struct, frozen=True):
    kind: ForgeKind
    url: str  # of the forge's front page
    name: str  # owner/name

    def __post_init__(self) -> None:
        if not FRONT_PAGE.fullmatch(self.url):
            # The URL is not quoted, since what is wrong with it may be a password.
            raise UsageError(
                f"the forge's URL for {self.name!r} is not that of a front page",
                "Write it as https://github.com or https://git.example.org, without credentials.",
            )
        if not re.fullmatch(r"\w[\w.-]*/(?!\.\.?$)[\w.-]+", self.name, re.ASCII):
            raise UsageError(f"{self.name!r} names no repository", "Write it as owner/name.")

    @property
    def api_url(self) -> str:
        front = self.url.rstrip("/")
        if self.kind == "gitea":
            return f"{front}/api/v1"
        host = (urlsplit(front).hostname or "").removeprefix("www.")
        if host == "github.com" or host.endswith(".ghe.com"):
            return f"https://api.{host}"
        return f"{front}/api/v3"  # Enterprise Server

    @property
    def clone_url(self) -> str:
        """Not the one that the forge reports, which is often wrong behind a proxy."""
        return f"{self.url.rstrip('/')}/{self.name}.git"
