"""Whose account the jobs run under."""

from pathlib import Path

from msgspec import Struct


class Account(Struct, frozen=True):
    prefix: tuple[str, ...] = ()  # a command, such as sudo, that runs the rest as another user

    def hand_over(self, folder: Path) -> None:
        """The folder's group may add files from now on, but not replace those that we wrote."""
        if self.prefix:
            folder.chmod(0o3770)


OWN_ACCOUNT = Account()
