"""Carries a stored bisection on, a sample at a time.

It may be killed at any point. A sample is stored in one transaction with its run, and only if
nobody else has moved the bisection on meanwhile, so no sample is lost or taken twice.
"""

import contextlib
from collections import defaultdict
from functools import cached_property

from msgspec import structs
from sqlalchemy import Connection

from testyard.core.store.results import load_report
from testyard.core.workspace.git import Lineage, is_ancestor, title_of
from testyard.slowdowns import bisection_store, store
from testyard.slowdowns.bisection import Answer, Bisection, Conclusion, Sample
from testyard.slowdowns.differences import differences, image_changes
from testyard.slowdowns.findings import finding
from testyard.slowdowns.lab import Lab, Unmeasurable
from testyard.slowdowns.model import State
from testyard.slowdowns.moves import History, next_step
from testyard.slowdowns.queries import StageRun, stage_runs
from testyard.slowdowns.readings import with_reading
from testyard.slowdowns.series import RUNS_KEPT, along, values_of
from testyard.stack.files import folder_to_read

_OLD_RUNS = 3


class _Overtaken(Exception):
    pass


class Bisector:
    def __init__(self, lab: Lab, number: int, tip: str) -> None:
        """History is read up to the commit `tip`, if that follows the bad one."""
        self._lab = lab
        self._database = lab.starter.database
        self.number = number
        self._tip = tip

    def load(self) -> Bisection:
        with self._database.read() as connection:
            return bisection_store.find(connection, id=self.number)[0]

    def step(self) -> Bisection:
        """Reads a sample whose run has ended, launches the next, or concludes.

        Whoever calls this sees the pending sample's run through.
        """
        bisection = self.load()
        with contextlib.suppress(_Overtaken):
            if run := bisection.pending_run:
                if report := load_report(self._database, run):
                    with self._database.write() as connection:
                        self._save(
                            connection, bisection, with_reading(connection, bisection, report)
                        )
            elif not bisection.answer:
                step = next_step(bisection, self._history(bisection), self._gpus)
                if isinstance(step, Sample):
                    self._launch(bisection, step)
                else:
                    self._conclude(bisection, step)
        return self.load()

    def give_up(self, reason: str) -> None:
        bisection = self.load()
        if not bisection.answer:
            self._conclude(bisection, Answer(conclusion=Conclusion.INCONCLUSIVE, reason=reason))

    def _save(self, connection: Connection, before: Bisection, after: Bisection) -> None:
        if bisection_store.find(connection, id=before.id) != [before]:
            raise _Overtaken
        bisection_store.save(connection, after)

    def _launch(self, bisection: Bisection, sample: Sample) -> None:
        def add(connection: Connection, **fields: object) -> None:
            samples = (*bisection.samples, structs.replace(sample, **fields))
            self._save(connection, bisection, structs.replace(bisection, samples=samples))

        try:
            self._lab.launch(bisection, sample, lambda c, run: add(c, run=run, is_pending=True))
        except Unmeasurable as error:
            with self._database.write() as connection:
                add(connection, reason=error.message)

    @cached_property
    def _past(self) -> list[tuple[int, StageRun]]:
        """The stage's earlier runs, each at the position of its commit."""
        bisection, folder = self.load(), self._lab.starter.folder
        question, commits = bisection.question, bisection.commits
        lineage = Lineage(
            folder, self._tip if is_ancestor(folder, question.bad, self._tip) else question.bad
        )
        if question.bad not in lineage.positions:
            lineage = Lineage(folder, question.bad)
        with self._database.read() as connection:
            found = along(lineage, stage_runs(connection, self._lab.starter.repository))
        own = {commit: at for at, commit in enumerate(commits)}
        good, bad = lineage.positions.get(commits[0], -1), lineage.positions[commits[-1]]
        past = []
        for run in found.get((question.stage, question.hardware), ()):
            at = lineage.positions[run.commit]
            if run.commit in own:
                past.append((own[run.commit], run))
            elif not good < at < bad:
                past.append((at - good if at < good else at - bad + len(commits) - 1, run))
        before, after = [p for p in past if p[0] <= 0], [p for p in past if p[0] > 0]
        return before[-RUNS_KEPT:] + after[:RUNS_KEPT]

    @property
    def _gpus(self) -> int:
        return max((run.gpus for _, run in self._past), default=0)

    def _history(self, bisection: Bisection) -> History:
        runs = [run.run for _, run in self._past]
        with self._database.read() as connection:
            values = values_of(connection, self._lab.starter.repository, bisection.question, runs)
        history = defaultdict(list)
        for position, run in self._past:
            if run.run in values:
                history[position].append(values[run.run])
        return history

    def _conclude(self, bisection: Bisection, answer: Answer) -> None:
        def runs(**equal: object) -> list[int]:
            same = (s for s in bisection.samples if all(getattr(s, k) == equal[k] for k in equal))
            return [one.run for one in same if one.run and one.value is not None]

        before: list[int] = []
        after: list[int] = []
        if culprit := answer.commit:
            folder, parent = (
                self._lab.starter.folder,
                bisection.commits[bisection.commits.index(culprit) - 1],
            )
            lines = image_changes(folder_to_read(self._lab.starter.home), parent, culprit)
            answer = structs.replace(answer, title=title_of(folder, culprit), image_changes=lines)
            before, after = (runs(role=side, suspect=culprit) for side in ("without", "with"))
        elif answer.conclusion is Conclusion.ENVIRONMENT:  # the good commit, then and now
            before = [run.run for position, run in self._past if position <= 0][-_OLD_RUNS:]
            after = runs(commit=bisection.question.good)
        with self._database.write() as connection:
            found = differences(connection, bisection.question.stage, before, after)
            ended = structs.replace(bisection, answer=structs.replace(answer, differences=found))
            self._save(connection, bisection, ended)
            if ended.slowdown:
                _settle_jump(connection, ended)


def _settle_jump(connection: Connection, bisection: Bisection) -> None:
    """The bad commit has been measured again, so a jump is now either real or not."""
    slowdown, question = finding(connection, bisection.slowdown or 0), bisection.question
    again = [
        one.value for one in bisection.samples if one.is_of(question.bad) and one.value is not None
    ]
    changes = []
    for one in slowdown.changes:
        if one.subject == question.subject and not one.is_certain and len(again) > 1:
            worse = sum(abs(value - one.after) < abs(value - one.before) for value in again)
            is_real = 2 * worse > len(again) or bool(bisection.answer and bisection.answer.commit)
            one = structs.replace(one, is_certain=is_real, has_recovered=not is_real)
        changes.append(one)
    # The other tests of one slow run were slow for the same reason.
    is_noise = not any(one.is_certain for one in changes) and any(c.has_recovered for c in changes)
    state = State.DISMISSED if is_noise and slowdown.state is State.OPEN else slowdown.state
    store.save(connection, structs.replace(slowdown, changes=tuple(changes), state=state))
