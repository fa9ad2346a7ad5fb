"""What the supervisor sets up around the tests: their files, their container, their nodes."""

from __future__ import annotations


class Unavailable(Exception):
    """The site cannot be set up. This is the machine's fault, not the code's."""
