"""What the rules read. Each part is worked out once, when the first rule asks for it."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

from testyard.checks.source.collector import SourceTree
from testyard.checks.treatment import Treatments
from testyard.core.config.hooks import HistoryOf
from testyard.core.config.project import ProjectConfig
from testyard.core.planning.listing import Listings
from testyard.features import read_config


@dataclass(frozen=True)
class CheckContext:
    root: Path  # of the project
    top: Path  # of the repository that holds it
    site: Path | None
    history_of: HistoryOf
    today: date

    @cached_property
    def config(self) -> ProjectConfig:
        return read_config(self.root, self.site)

    @cached_property
    def listings(self) -> Listings:
        return Listings(self.config, self.today)

    @cached_property
    def tree(self) -> SourceTree:
        return SourceTree(self.root, self.top)

    @cached_property
    def treatments(self) -> Treatments:
        return Treatments(self.listings, self.tree)
