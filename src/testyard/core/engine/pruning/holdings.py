"""What a run has on the disk. Only paths that testyard itself made are named here."""

from pathlib import Path

from msgspec import Struct

from testyard.core.engine.jobs import Supplier
from testyard.core.engine.state import RunState
from testyard.core.executors import executor_of
from testyard.core.model.run import run_folder_name
from testyard.core.store.database import Database
from testyard.core.store.pruning import StoredRun
from testyard.core.store.runs import Runs
from testyard.worker.site.image import archive_name


class Holdings(Struct):
    own: set[Path] = set()  # its folders and its snapshot
    # Other runs may hold the rest too.
    artifacts: set[Path] = set()
    archives: set[Path] = set()  # of images
    images: set[str] = set()
    built_here: set[tuple[str | None, str]] = set()  # by which runtime, and the image

    @property
    def paths(self) -> set[Path]:
        return self.own | self.artifacts | self.archives

    def add(self, other: "Holdings") -> None:
        for field in self.__struct_fields__:
            getattr(self, field).update(getattr(other, field))


def own_paths(run: StoredRun, home: Path) -> set[Path]:
    """The attempts of `merge` lie in the user's folders, which are never named so."""
    name = run_folder_name(run.id, run.created)
    paths = {one for one in run.folders if one.name == name and one.parent.name == "runs"}
    paths |= {home / "snapshots" / run.snapshot.name} if run.snapshot else set()
    return {path for path in paths if path.exists() and not path.is_symlink()}


def holdings_of(database: Database, stored: StoredRun) -> Holdings:
    holdings = Holdings(own=own_paths(stored, database.home), images=set(stored.images))
    runs = Runs(database)
    run = runs.get(stored.id)
    makers = {s.name: s for s in run.plan.stages if s.config.artifacts or s.config.dockerfile}
    attempts = [one for one in runs.attempts(run.id) if one.stage in makers] if makers else []
    state = RunState(run, attempts, cancelled=False)
    supplier = Supplier(database.home, state)
    for stage in makers.values():
        for ledger in (shard.ledger for shard in state.by_stage[stage.name]):
            digests = (artifact.digest for artifact in ledger.artifacts.values())
            holdings.artifacts.update(map(supplier.artifacts.path, digests))
            if image := stage.config.dockerfile and ledger.image:
                holdings.images.add(image)
                if executor_of(stage.pool).is_local:
                    holdings.built_here.add((stage.pool.runtime, image))
                if store := supplier.image_store(stage):
                    holdings.archives |= {store / archive_name(image, k) for k in (False, True)}
    return holdings
