"""What the pages read from: the database, git, and the events of runs that have not ended.

One `Sources` lives as long as the server, and every request reaches it. It caches what is costly to
read and does not change, such as plans and the titles of commits.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from sqlalchemy import func, select

from testyard.bot.store import last_seen
from testyard.core.engine.progress import progress_of
from testyard.core.engine.start import Starter
from testyard.core.engine.state import RunState
from testyard.core.executors import gpus_held
from testyard.core.model.metrics import Thresholds
from testyard.core.model.plan import StagePlan
from testyard.core.model.results import Report
from testyard.core.model.run import Attempt, AttemptState, Pause, Progress, Run
from testyard.core.model.stage import Pool
from testyard.core.store.branches import BRANCH_RUNS, Branch, BranchRun, branch_of
from testyard.core.store.database import Database
from testyard.core.store.pauses import load_pauses
from testyard.core.store.runs import LATEST_FIRST, Runs
from testyard.core.store.schema import runs
from testyard.core.workspace.checkout import mirror_path
from testyard.core.workspace.project import Project
from testyard.dashboard.clone import Clone
from testyard.forge.values import Address
from testyard.slowdowns import queries

RUNS_KEPT = 8  # that have not ended
_PLANS_KEPT = 16
_DIGESTS_KEPT = 1024  # of plans
_BRANCHES_KEPT = 16
_BRANCH_RUNS_READ = 20_000


class LiveRun(Struct, frozen=True):
    report: Report
    progress: Progress
    spans: dict[tuple[str, int], tuple[float, float]]  # of the attempts that have begun
    ended: set[str]  # the shards whose latest job has said that it has ended


class LiveRuns:
    """Reads the events of runs that have not ended, each once, however many people watch."""

    def __init__(self) -> None:
        self._states: dict[int, RunState] = {}
        self._lock = threading.Lock()

    def forget(self, run_id: int) -> None:
        self._states.pop(run_id, None)

    def get(
        self, run: Run, attempts: list[Attempt], pauses: Mapping[str, Pause], is_stalled: bool
    ) -> LiveRun:
        with self._lock:
            state = self._states.pop(run.id, None)
            known = (a for one in state.shards.values() for a in one.attempts) if state else ()
            # What was read of an attempt before it was given up may not count.
            if state is None or _losses(known) != _losses(attempts):
                state = RunState(run, [])
                for events in state.shard_events.values():
                    events.unchanged = {}
            state.catch_up(attempts)
            self._states = dict([*self._states.items(), (run.id, state)][-RUNS_KEPT:])
            state.infer_waits(pauses, is_stalled)
            found = (span for shard in state.shards.values() for span in shard.spans())
            spans = {(one.shard, one.number): (began, ended) for one, began, ended in found}
            ended = {name for name, events in state.shard_events.items() if events.ended}
            return LiveRun(state.report_so_far(), progress_of(state, []), spans, ended)


def _losses(attempts: Iterable[Attempt]) -> set[tuple[str, int]]:
    return {
        (one.shard, one.number)
        for one in attempts
        if one.state in (AttemptState.LOST, AttemptState.MOVED)
    }


class Sources:
    def __init__(
        self,
        database: Database,
        *,
        project: Project | None = None,
        forges: Mapping[str, Address] | None = None,
        pools: Callable[[], Mapping[str, Pool]] = dict,
        budgets: Mapping[str, float | None] | None = None,
        starters: Iterable[Starter] = (),
    ) -> None:
        """Give either the local `project`, or the `forges` of the bot's repositories."""
        self.database = database
        self.project = project
        self.forges = forges or {}
        self.pools = pools
        self.budgets = budgets or {}  # of bisections, by repository
        self.starters = {one.repository: one for one in starters}  # They read the config.
        self.own = [project.repository] if project else list(self.forges)
        # Cached for the plan, which never changes and may be large. The verdict goes stale.
        self.run = functools.lru_cache(_PLANS_KEPT)(Runs(database).get)
        self.places = functools.lru_cache(_DIGESTS_KEPT)(self._places)
        self.size = functools.lru_cache(_DIGESTS_KEPT)(self._size)
        self.thresholds = functools.lru_cache(_DIGESTS_KEPT)(self._thresholds)
        self._branch = functools.lru_cache(_BRANCHES_KEPT)(self._branch_anew)
        self.live_runs = LiveRuns()
        self._clones = {project.repository: Clone(project.root, is_bare=False)} if project else {}

    def pauses(self) -> dict[str, Pause]:
        with self.database.read() as connection:
            return load_pauses(connection, self.pools().values())

    def live_run(self, run_id: int, attempts: list[Attempt], is_stalled: bool) -> LiveRun:
        # Without a server, the key `paused` has had its effect on the plan, and holds no run up.
        pauses = {} if self.project else self.pauses()
        return self.live_runs.get(self.run(run_id), attempts, pauses, is_stalled)

    def _places(self, run_id: int) -> dict[str, dict[str, int]]:
        """For each shard, the GPUs that it holds on each of its pools, from the first choice on."""

        def sizes(stage: StagePlan, shard: str) -> dict[str, int]:
            pools = stage.pools or (stage.pool,)
            return {pool.name: gpus_held(stage, shard, pool.name) for pool in pools}

        stages = Runs(self.database).get(run_id).plan.stages
        return {shard.name: sizes(one, shard.name) for one in stages for shard in one.shards}

    def _size(self, run_id: int) -> int:
        """Its tests, as far as they were known when it was planned."""
        return sum(shard.tests for one in self.run(run_id).plan.stages for shard in one.shards)

    def _thresholds(self, run_id: int) -> dict[str, dict[str, Thresholds]]:
        with self.database.read() as connection:
            return queries.thresholds(connection, run_id)

    def version(self) -> object:
        """It changes when a run begins or ends."""
        with self.database.read() as connection:
            unended = connection.scalar(select(func.count()).where(runs.c.verdict.is_(None)))
            return connection.scalar(select(func.max(runs.c.id))), unended

    def tip(self, repository: str, branch: str | None) -> str | None:
        """On a server: where the bot last saw the branch, if it has fetched that."""
        if not (clone := self.clone(repository)).is_bare:
            return clone.tip(branch) if branch else clone.head()
        last = select(runs.c.commit).filter_by(
            repository=repository, branch=branch, purpose="branch"
        )
        with self.database.read() as connection:
            seen = last_seen.load(connection, repository, last_seen.SeenBranch, branch).sha
            tips = [seen, connection.scalar(last.order_by(*LATEST_FIRST).limit(1))]
        return next(filter(clone.commits(tips).__contains__, tips), None)

    def branch(self, repository: str, name: str | None) -> Branch:
        return self.branch_at(repository, name, self.tip(repository, name))

    def branch_at(self, repository: str, name: str | None, tip: str | None) -> Branch:
        return self._branch(repository, name, tip, self.version())

    def _branch_anew(
        self, repository: str, name: str | None, tip: str | None, _version: object
    ) -> Branch:
        query = BRANCH_RUNS.where(runs.c.repository == repository).order_by(*LATEST_FIRST)
        with self.database.read() as connection:
            found = [BranchRun(*row) for row in connection.execute(query.limit(_BRANCH_RUNS_READ))]
        return branch_of(found, name, self.clone(repository).folder, tip)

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
