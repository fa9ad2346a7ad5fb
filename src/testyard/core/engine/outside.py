"""What tests used beyond the tree: variables, files, and what `setup` left.

At the end of a run `OutsideInputs.of` turns footprints into facts. A later run may take over the
passes if no fact has changed. Some facts only a job can check, and `for_job` picks those.
"""

from collections.abc import Container, Iterable

from testyard.core.engine.events import ShardEvents
from testyard.core.engine.jobs import Supplier
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Run
from testyard.worker.events import Footprint

# By a fact's name, such as "variable BACKEND" or "file /models/weights": its stamp.
Outside = dict[str, str]
_OF_JOB = "job "


class OutsideInputs:
    def __init__(self, run: Run, supplier: Supplier) -> None:
        self._run = run
        self._supplier = supplier

    def of(
        self,
        stage: StagePlan,
        footprints: Iterable[Footprint],
        shard_events: Iterable[ShardEvents],
        tree: Container[str],
    ) -> Outside:
        """The facts on which these launches rest. Raises `Unseen` if one cannot be stamped.

        `tree` holds the files and folders of the tree and of artifacts, named from its top.
        """
        return {}

    def change(self, stage: StagePlan, fact: str, stamp: str) -> str:
        """Completes "nothing is reused, since". Empty if it holds, or if only a job can tell."""
        return ""


def for_job(facts: Outside) -> Outside:
    """Those for `Offer.outside`. Unless its job finds them all as they were, it reuses nothing."""
    return {fact: stamp for fact, stamp in facts.items() if fact.startswith(_OF_JOB)}
