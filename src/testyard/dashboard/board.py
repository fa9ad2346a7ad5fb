"""What every page reads from."""

import functools
from collections.abc import Callable, Mapping

from testyard.core.model.stage import Pool
from testyard.core.store.database import Database
from testyard.core.store.runs import Runs
from testyard.core.workspace.mirror import mirror_path
from testyard.core.workspace.project import Project
from testyard.dashboard.clones import Clone
from testyard.dashboard.following import Follower
from testyard.forge.values import Address

_PLANS_KEPT = 16
_PLACES_KEPT = 1024


class Board:
    def __init__(
        self,
        database: Database,
        *,
        project: Project | None = None,
        forges: Mapping[str, Address] | None = None,
        pools: Callable[[], Mapping[str, Pool]] = dict,
    ) -> None:
        """It stands either in a `project`, or for the bot's `forges`, by repository."""
        self.database = database
        self.project = project
        self.forges = forges or {}
        self.pools = pools
        self.own = [project.repository] if project else list(self.forges)
        # For its plan, which never changes and may be large. Its verdict goes stale.
        self.run = functools.lru_cache(_PLANS_KEPT)(Runs(database).get)
        self.places = functools.lru_cache(_PLACES_KEPT)(self._places)
        self.follower = Follower()
        self._clones = {project.repository: Clone(project.root, is_bare=False)} if project else {}

    def _places(self, run_id: int) -> dict[str, tuple[str, int]]:
        """Each shard's pool, and the GPUs that it holds."""
        return {
            shard.name: (stage.pool.name, stage.devices * stage.config.nodes)
            for stage in Runs(self.database).get(run_id).plan.stages
            for shard in stage.shards
        }

    def clone(self, repository: str) -> Clone:
        if repository not in self._clones:
            if repository.startswith("/") or ".." in repository.split("/"):
                return Clone(None)
            self._clones[repository] = Clone(mirror_path(self.database.home, repository))
        return self._clones[repository]

    def forge_url(self, repository: str, *, commit: str = "", pull: int = 0) -> str | None:
        if not (address := self.forges.get(repository)):
            return None
        pulls = "pull" if address.kind == "github" else "pulls"
        place = f"{pulls}/{pull}" if pull else f"commit/{commit}"
        return f"{address.clone_url.removesuffix('.git')}/{place}"
