"""What flows between the stages of a run: its snapshot, artifacts and images."""

import contextlib
import errno
import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from testyard.core.engine.jobs import Setting, Supplies, write_job
from testyard.core.engine.state import RunState, ShardState
from testyard.core.executors import executor_of
from testyard.core.model.plan import StagePlan
from testyard.core.model.run import Attempt, Snapshot, folder_name, run_folder_name
from testyard.core.model.stage import Pool
from testyard.core.store.artifacts import Artifacts
from testyard.worker.events import Artifact
from testyard.worker.folder import AttemptFolder
from testyard.worker.job import Input
from testyard.worker.site.image import archive_name


def _note_use(store: Path, image: str) -> None:
    """For the `prune` of another state that has the same workdir."""
    for squashfs in (False, True):
        with contextlib.suppress(OSError):
            os.utime(store / archive_name(image, squashfs))


class Supplier:
    def __init__(self, home: Path, state: RunState) -> None:
        self.home = home
        self._state = state
        self._run = state.run
        self._plan = state.run.plan
        self.artifacts = Artifacts(home)
        run = self._run
        self.setting = Setting(run.root, run.python, run.seed, commit=run.provenance.commit)

    def _workdir(self, pool: Pool) -> Path:
        return self._run.root / os.path.expanduser(pool.workdir) if pool.workdir else self.home

    def run_folder(self, pool: Pool) -> Path:
        return self._workdir(pool) / "runs" / run_folder_name(self._run.id, self._run.created)

    def write(self, shard: ShardState, attempt: Attempt, earlier: Supplies) -> None:
        """`earlier` holds what comes from earlier runs."""
        stage, folder = shard.stage, AttemptFolder(attempt.folder)
        inputs = []
        for name, artifact in self.arriving(stage):
            target = folder.inputs / folder_name(name) / artifact.path
            if not self.artifacts.has(artifact.digest):
                raise OSError(errno.ENOENT, f"the artifact {artifact.path} of {name} is gone")
            self.artifacts.copy(artifact.digest, artifact.executable, target)
            inputs.append(Input(folder_name(name), artifact.path, artifact.digest))
        builder = self._builder(stage)
        image = self.built_image(stage)
        store = builder and self.image_store(builder)
        is_pyxis = stage.pool.runtime == "pyxis"
        own_store = self.image_store(stage)
        if store and image:
            _note_use(store, image)
        supplies = structs.replace(
            earlier,
            inputs=tuple(inputs),
            wheels=tuple(map(glob.escape, self._wheels(stage))),
            image=image,
            archive=str(store / archive_name(image, is_pyxis)) if store and image else None,
            image_store=str(own_store) if own_store else None,
            squashfs=any(user.pool.runtime == "pyxis" for user in self._users(stage)),
            hold=self.hold(stage),
            env={"TESTYARD_RUN": str(self._run.id)},
        )
        setting = structs.replace(self.setting, snapshot=self._snapshot_for(stage.pool))
        write_job(attempt.folder, setting, stage, shard.shard, shard.ledger, supplies)

    def hold(self, stage: StagePlan) -> float:
        is_needed = any(stage.name in other.needs for other in self._plan.stages)
        return (
            stage.config.debug_hold if self._plan.request.selection.debug and not is_needed else 0
        )

    def arriving(self, stage: StagePlan) -> Iterator[tuple[str, Artifact]]:
        """By shard: the artifacts of the stages that this one needs or comes after."""
        for name in dict.fromkeys([*(s.name for s in self._plan.needed_by(stage)), *stage.after]):
            for shard in self._state.by_stage[name]:
                for artifact in shard.ledger.artifacts.values():
                    # If an ended shard's has vanished, the job must fail rather than go without.
                    if self.artifacts.has(artifact.digest) or shard.ledger.ended:
                        yield shard.shard.name, artifact

    def _wheels(self, stage: StagePlan) -> list[str]:
        """Not those that an older build left beside the new one."""
        if given := self._plan.request.submission.wheels:
            return list(given)
        needed = self._plan.needed_by(stage)
        shards = (shard for one in needed for shard in self._state.by_stage[one.name])
        built = (artifact for shard in shards for artifact in shard.ledger.artifacts.values())
        return [one.path for one in built if one.fresh and one.path.endswith(".whl")]

    def _builder(self, stage: StagePlan) -> StagePlan | None:
        builders = (one for one in self._plan.stages if one.config.dockerfile and one is not stage)
        return next((one for one in builders if one.name == stage.config.image), None)

    def _users(self, builder: StagePlan) -> list[StagePlan]:
        return [one for one in self._plan.stages if one.config.image == builder.name]

    def built_image(self, stage: StagePlan) -> str | None:
        builder = self._builder(stage)
        return self._state.by_stage[builder.name][0].ledger.image if builder else None

    def image_store(self, builder: StagePlan) -> Path | None:
        """None if the image is built and used on this machine alone."""
        pools = [one.pool for one in (builder, *self._users(builder))]
        remote = next((pool for pool in pools if not executor_of(pool).is_local), None)
        if not builder.config.dockerfile or remote is None:
            return None
        # A pull request could store any image under the inputs of another's.
        origin = self._run.provenance
        scope = hashlib.sha256(f"{origin.repository} {origin.change}".encode()).hexdigest()[:16]
        return self._workdir(remote) / "images" / scope

    def _snapshot_for(self, pool: Pool) -> Snapshot | None:
        """The nodes may see only the pool's folder."""
        snapshot = self._run.snapshot
        if snapshot is None or not pool.workdir:
            return snapshot
        copy = self.run_folder(pool) / "snapshot.tar"
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(snapshot.archive, copy.with_name(uuid.uuid4().hex)).replace(copy)
        return structs.replace(snapshot, archive=str(copy))

    def take_artifacts(self, shard: ShardState) -> list[str]:
        """Returns those that have not arrived whole."""
        folder = AttemptFolder(shard.attempts[-1].folder).artifacts
        found = shard.ledger.artifacts.values()
        return [
            one.path for one in found if not self.artifacts.take(folder / one.digest, one.digest)
        ]

    def discard_snapshot(self) -> None:
        if self._run.snapshot:
            Path(self._run.snapshot.archive).unlink(missing_ok=True)
            for stage in self._plan.stages:
                (self.run_folder(stage.pool) / "snapshot.tar").unlink(missing_ok=True)
