"""What `check` has to say about one place in the repository."""

from enum import StrEnum

from msgspec import Struct

from testyard.core.model.errors import Source


class Level(StrEnum):
    ERROR = "error"  # proved, and the files do not do what they say
    WARNING = "warning"
    NOTE = "note"  # what could not be checked


class Diagnostic(Struct, frozen=True):
    rule: str
    severity: Level
    source: Source
    message: str
    subject: str = ""  # with the rule, tells it again in another commit, where lines have moved
