"""What every group of rules is given."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

from testyard.core.config.hooks import HistoryOf


@dataclass(frozen=True)
class Subject:
    root: Path  # of the project
    top: Path  # of the repository that holds it
    site: Path | None
    history_of: HistoryOf
    today: date
