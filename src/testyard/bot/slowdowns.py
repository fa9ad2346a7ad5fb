"""Watches the default branch for slowdowns, bisects them within a budget, and tells the culprit.

The `slowdowns` package does the work, and `running` ticks the samples' runs. This has a thread of
its own, so that its checkouts hold up no command and no run.
"""

import logging
import math
import threading
import time
from functools import cached_property

from msgspec import structs

from testyard.bot.actions import say
from testyard.bot.context import RepoContext
from testyard.bot.loops import Backoff
from testyard.bot.pipeline import PipelineSpec
from testyard.bot.prepare import admit
from testyard.bot.store import baselines, last_seen
from testyard.bot.store.last_seen import Told
from testyard.core.model.run import Purpose
from testyard.core.store.database import StoreError
from testyard.core.workspace.git import Lineage
from testyard.forge.errors import ForgeError
from testyard.slowdowns import store
from testyard.slowdowns.bisector import Bisector
from testyard.slowdowns.detection import refresh
from testyard.slowdowns.model import Bisection, Question, Slowdown
from testyard.slowdowns.queries import branch_tip
from testyard.slowdowns.questions import begin, question_about
from testyard.slowdowns.report import culprit_comment, opening_line, verdict_text
from testyard.slowdowns.sampler import CANCELLED, CommitSampler
from testyard.slowdowns.series import NOTICEABLE

_DAY = 86400
_TO_MEASURE_AGAIN, _TO_CONFIRM = 4, 6  # samples
_REST = 600  # the budget frees up with time, and nothing wakes the loop for that
_TRIES = 5
_log = logging.getLogger(__name__)


class SlowdownWatcher:
    """Each method is safe to repeat, after an error or a crash."""

    def __init__(self, repo: RepoContext, has_runs: threading.Event) -> None:
        self._repo = repo
        self._has_runs = has_runs
        self._backoff = Backoff(f"{repo.key}: a bisection")
        self._database = repo.database
        self._runs_seen: list[int] = []
        self._bisector: Bisector | None = None

    @cached_property
    def _branch(self) -> str:
        return self._repo.forge.repository().default_branch

    @cached_property
    def _sampler(self) -> CommitSampler:
        repo = self._repo
        spec = PipelineSpec(purpose=Purpose.BRANCH, head="", git_ref="", branch=self._branch)
        return CommitSampler(starter=repo.starter, admit=lambda plan: admit(plan, spec, repo, {}))

    def step(self) -> float:
        self._look()
        try:
            can_go_on = self._investigate()
        except (ForgeError, StoreError):  # an outage is waited out, however long
            raise
        except Exception as error:
            if self._backoff.failed(None, error) < _TRIES:
                return self._backoff.pause()
            self._give_up("The server failed to launch a sample; its log says why.")
            can_go_on = True
        self._backoff.forget(None)
        self._has_runs.set()
        self._tell()
        return 0 if can_go_on else _REST

    def _look(self) -> None:
        """Bring the slowdowns up to date, if a run of the branch has ended since the last look."""
        key = self._repo.key
        with self._database.read() as connection:
            if not branch_tip(connection, key):  # and so the forge need not be asked
                return
        branch = self._branch
        with self._database.read() as connection:
            runs = baselines.latest_runs(connection, key, branch)
            tip = branch_tip(connection, key, branch)
        if tip and runs != self._runs_seen:
            refresh(self._database, key, Lineage(self._repo.mirror.path, tip[1]), branch)
            self._runs_seen = runs

    def _investigate(self) -> bool:
        """One step of one bisection. True if another can follow at once."""
        own = self._own()
        bisection = next((one for one in own if not one.answer), None) or self._begin(own)
        if bisection is None:
            return False
        bisector = self._bisector_of(bisection)
        if any(one.reason == CANCELLED for one in bisection.samples):
            bisector.give_up("One of its runs was cancelled.")
        elif not (self._repo.policy.bisect_budget or bisection.pending_run):
            bisector.give_up("The server no longer has a budget for it.")
        return not bisector.step().pending_run

    def _give_up(self, reason: str) -> None:
        for one in (one for one in self._own() if not (one.answer or one.pending_run)):
            self._bisector_of(one).give_up(reason)

    def _tell(self) -> None:
        """Each culprit once, however many slowdowns lead to it."""
        repo = self._repo
        with self._database.read() as connection:
            told = last_seen.load_all(connection, repo.key, Told)
        for one in (one for one in self._own() if one.answer and str(one.id) not in told):
            assert one.answer
            culprit = one.answer.commit
            is_new = culprit and culprit not in {earlier.commit for earlier in told.values()}
            pull = repo.forge.merged_by(culprit) if culprit and is_new else None
            told[str(one.id)] = Told(culprit)
            with repo.write() as connection:
                last_seen.save(connection, repo.key, one.id, Told(culprit))
                if pull:
                    say(connection, repo, pull, f"culprit {culprit}", culprit_comment(one))
            said = repo.server.mask.text(verdict_text(one))
            _log.info("%s: bisection %d of slowdown %s: %s", repo.key, one.id, one.slowdown, said)

    def _own(self) -> list[Bisection]:
        with self._database.read() as connection:
            found = store.find_bisections(connection, repository=self._repo.key)
        return [one for one in found if one.by_server]

    def _bisector_of(self, bisection: Bisection) -> Bisector:
        if not self._bisector or self._bisector.number != bisection.id:
            with self._database.read() as connection:
                tip = branch_tip(connection, self._repo.key, self._branch)
            latest = tip[1] if tip else bisection.question.bad
            self._bisector = Bisector(self._sampler, bisection.id, latest)
        return self._bisector

    def _begin(self, own: list[Bisection]) -> Bisection | None:
        """For the costliest slowdown that what is left of the day's budget should suffice for."""
        repo = self._repo
        if not (budget := repo.policy.bisect_budget):
            return None
        samples = (sample for one in own for sample in one.samples)
        left = budget - sum(one.gpu_seconds for one in samples if one.ended > time.time() - _DAY)
        with self._database.read() as connection:
            found = store.find_slowdowns(connection, repository=repo.key, state="open")
        tried = {one.slowdown for one in own}
        for slowdown in sorted(found, key=lambda one: -one.hours_a_week):
            if slowdown.id in tried or not (question := self._question(slowdown)):
                continue
            each = self._sample_seconds(slowdown, question)
            needed = _TO_MEASURE_AGAIN + math.log2(max(slowdown.suspects, 1)) + _TO_CONFIRM
            if max(min(needed * each, budget), _TO_MEASURE_AGAIN * each) <= left > 0:
                question = structs.replace(question, max_gpu_hours=left / 3600)
                bisection = begin(repo.starter, question, slowdown.id, afresh=True, by_server=True)
                _log.info("%s: %s", repo.key, opening_line(bisection))
                return bisection
        return None

    def _question(self, slowdown: Slowdown) -> Question | None:
        """Nobody is told of a fraction of a second, or of a number that has no better side."""
        worthwhile = tuple(
            one
            for one in slowdown.changes
            if (one.better if one.subject.metric else one.after - one.before > NOTICEABLE)
        )
        return question_about(self._repo.starter, structs.replace(slowdown, changes=worthwhile))

    def _sample_seconds(self, slowdown: Slowdown, question: Question) -> float:
        """Of GPU time, without builds."""
        change = next(one for one in slowdown.changes if one.subject == question.subject)
        timing = self._repo.starter.history(question.hardware).tests.get(question.test)
        seconds = (timing and timing.seconds) or 0 if question.metric else change.after
        return seconds * max(change.gpus, 1)
