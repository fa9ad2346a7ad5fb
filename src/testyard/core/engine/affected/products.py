"""The files that a stage gets from builds, beside those of its tree."""

from testyard.core.engine.jobs import Supplier
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Run


class Products:
    """Raises `Unseen` if they cannot be listed."""

    def __init__(self, run: Run, supplier: Supplier, stage: StagePlan) -> None:
        prefix = run.snapshot.prefix if run.snapshot else "."
        # By the names that footprints use. Where a file may be a copy of a source, git's object id.
        self.files: dict[str, str] = {
            f"{prefix}/{one.path}".removeprefix("./"): one.digest
            for _, one in supplier.arriving(stage)
        }
        if image := supplier.built_image(stage):
            self.files["<image>"] = image

    def read(self, name: str) -> bytes | None:
        """A Python file that is no copy of a source. None if it cannot be had."""
        return None
