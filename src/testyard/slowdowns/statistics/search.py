"""A bisection's next move, as a function of its evidence alone, so that it can stop anywhere.

It compares the good commit with the bad one, narrows the range, and tries the suspect's revert.
Each move weighs all the samples anew, so a later one can take back what an outlier suggested.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from statistics import median

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from testyard.slowdowns.model import Cause
from testyard.slowdowns.statistics.posterior import (
    BernoulliModel,
    NoiseModel,
    Posterior,
    StudentModel,
    posterior_of,
)
from testyard.slowdowns.statistics.scale import Floats, logs, noises

REPEATS = 3  # of each side, before anything is concluded
WORTH_SEARCHING = 0.9  # that the bad commit is worse
WORTH_TRYING = 0.75  # that one commit is the culprit
SURE = 0.99
RULED_OUT = 0.02
PASSES = 40  # before a failure counts as gone: one that comes in a tenth of runs shows in 98.5%
_OLD_AT_AN_END, _OLD_WITHIN = 20, 100  # the most values of history that are read
_TRUST_IN_HISTORY = 0.8  # it may be from another environment, so every commit keeps a chance
_PAIR = np.array([0.0, 1.0])  # the prior of a comparison of two


class WorseWhen(StrEnum):
    HIGHER = "higher"  # a higher value is worse, as of a duration
    LOWER = "lower"
    FAILURE = "failure"  # a value is 1.0 for failed and 0.0 for passed

    @property
    def default_limit(self) -> int:
        """Far above the usual need, for a step no larger than the noise or a rare failure."""
        return 250 if self is WorseWhen.FAILURE else 150


class Measure(Struct, frozen=True, tag=True):
    """Run the test once at this commit."""

    position: int


class Trial(Struct, frozen=True, tag=True):
    """Run the bad commit once, as it is or with the suspect at `position` reverted.

    If that cannot be built, run the suspect and, for `reverted`, its parent.
    """

    position: int
    reverted: bool


class Observation(Struct, frozen=True):
    move: Measure | Trial
    value: float


class Evidence(Struct, frozen=True, kw_only=True):
    commits: int  # position 0 is the good one, and the last is the bad one
    symptom: WorseWhen
    limit: int  # of samples and commits that do not build, together
    samples: Sequence[Observation] = ()  # in the order taken
    # Old values by position. Those below 0 precede the good commit, and so on at the other end.
    history: Mapping[int, Sequence[float]] = {}
    broken: frozenset[int] = frozenset()  # positions that do not build
    suspect: int | None = None  # if given, only the revert experiment is done


class Decision(Struct, frozen=True, kw_only=True):
    kind: Cause
    reason: str  # a sentence that names no commit
    position: int | None = None  # of the culprit
    suspects: tuple[int, int] | None = None  # the first and last position left, if any is
    # Medians or failure rates: without and with the culprit, or else of the good and bad commit.
    before: float | None = None
    after: float | None = None


Move = Measure | Trial | Decision


def next_move(evidence: Evidence) -> Move:
    search = _Search(evidence)
    move = search.move()
    spent = len(evidence.samples) + len(evidence.broken)
    return move if isinstance(move, Decision) or spent < evidence.limit else search.give_up()


class _Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.last = evidence.commits - 1
        self.building = [one for one in range(evidence.commits) if one not in evidence.broken]
        ends = self.building if len(self.building) > 1 else [0, self.last]
        self.good, self.bad = Measure(ends[0]), Measure(ends[-1])
        self.estimates = _Estimates(evidence, range(ends[0] + 1, ends[-1] + 1))
        tried = {one.move.position for one in evidence.samples if isinstance(one.move, Trial)}
        # By suspect, the probability that its revert helps.
        self.trials = {suspect: self.estimates.trial(suspect).worse for suspect in sorted(tried)}

    def move(self) -> Move:
        for suspect, chance in self.trials.items():
            if self._unfinished(suspect):
                return self._next_trial(suspect)
            if chance >= SURE:
                return self._blame(suspect)
        if (named := self.evidence.suspect) is not None:
            if self.trials.get(named, 1) >= RULED_OUT:
                return self._next_trial(named)
            return self._of_trial(Cause.INCONCLUSIVE, "The revert makes nothing better.", named)
        if len(self.building) < 2:
            return self._open("Fewer than two of the commits build.", (1, self.last))
        return self._compare_ends() or self._narrow()

    def give_up(self) -> Decision:
        reason = f"The limit of {self.evidence.limit} samples was reached"
        if (named := self.evidence.suspect) is not None:
            reason += " before the revert experiment was clear."
            return self._of_trial(Cause.INCONCLUSIVE, reason, named)
        measured = self.estimates.count(self.good) and self.estimates.count(self.bad)
        if not measured or self.estimates.search.worse < WORTH_SEARCHING:
            reason += " before the good and the bad commit could be told apart."
            return self._open(reason, (1, self.last))
        first, last = np.searchsorted(self._chances.cumsum(), [0.025, 0.975]).tolist()
        return self._open(f"{reason}.", (first, last))

    def _compare_ends(self) -> Move | None:
        """None once the bad commit is known to be worse."""
        fewer = min(self.good, self.bad, key=self.estimates.count)
        if self.estimates.count(fewer) < 2:
            return fewer
        posterior = self.estimates.search
        if posterior.worse >= WORTH_SEARCHING:
            return None
        if self.estimates.count(fewer) < REPEATS:
            return fewer
        if posterior.better >= SURE:
            return self._open("The good commit is worse than the bad one.")
        failure = self.evidence.symptom is WorseWhen.FAILURE
        if failure and not any(one.value for one in self.evidence.samples):
            if self.estimates.count(self.bad) < PASSES:
                return self.bad  # another pass of the good commit would say nothing
            reason = f"The failure does not come back: the bad commit passed {PASSES} times."
            return self._open(reason)
        return self._alike() if posterior.same > 1 - RULED_OUT else fewer

    def _alike(self) -> Decision:
        if self.good.position > 0 or self.bad.position < self.last:
            first = 1 if self.good.position > 0 else self.bad.position + 1
            last = self.last if self.bad.position < self.last else self.good.position
            reason = "An end of the range does not build, and the commits that do are alike."
            return self._open(reason, (first, last))
        reason = "The good and the bad commit do not differ now."
        now, old = self.estimates.height(self.bad), self.estimates.old_heights
        if self.evidence.symptom is WorseWhen.FAILURE:
            reason = "The good commit now fails as the bad one does."
        elif old and now is not None and now > sum(old) / 2:
            reason = "The good commit is now as slow as the bad one."
        elif old:
            reason = "The bad commit is now as fast as the good one."
        return self._of_ends(Cause.ENVIRONMENT, reason, None)

    @cached_property
    def _chances(self) -> Floats:
        """By position. The revert of a true culprit may fail to help, so no trial rules one out."""
        chances = self.estimates.search.culprits.copy()
        for suspect, chance in self.trials.items():
            helps = np.clip(chance, RULED_OUT, SURE)
            chances[suspect] *= helps / (1 - helps)
        return np.asarray(chances / chances.sum())

    def _narrow(self) -> Move:
        # Commits that do not build cannot be told from the next one that does.
        below = self._chances.cumsum()[self.building]
        shares = np.diff(below)
        best = int(shares.argmax())
        if shares[best] < WORTH_TRYING:
            return Measure(self.building[int(np.abs(below - self._aim()).argmin())])
        parent, suspect = self.building[best : best + 2]
        fewer = min(Measure(parent), Measure(suspect), key=self.estimates.count)
        if suspect - parent > 1:
            reason = "The change is among commits that do not build."
        elif self.trials.get(suspect, 1) < RULED_OUT:
            reason = "The change comes with this commit, but its revert does not undo it."
        else:
            # Both must be known to build, since they stand in for a revert that conflicts.
            return self._next_trial(suspect) if self.estimates.count(fewer) else fewer
        if self.estimates.count(fewer) < REPEATS or shares[best] < SURE:
            return fewer
        return self._open(reason, (parent + 1, suspect))

    def _aim(self) -> float:
        """The share of the chances that the next sample should have before it.

        Between two steps a sample looks neither good nor bad, and halving alone would stay there.
        """
        overdue = len(self.evidence.samples) - 2 * REPEATS - self.last.bit_length()
        return 0.25 if overdue > 0 and overdue % 3 == 0 else 0.5

    def _next_trial(self, suspect: int) -> Trial:
        return min(Trial(suspect, True), Trial(suspect, False), key=self.estimates.count)

    def _unfinished(self, suspect: int) -> bool:
        counts = [self.estimates.count(Trial(suspect, reverted)) for reverted in (True, False)]
        # A test that fails every other time passes thrice and fails thrice in 1 trial of 64.
        least = REPEATS + (self.evidence.symptom is WorseWhen.FAILURE)
        return min(counts) < least or counts[0] != counts[1]

    def _blame(self, suspect: int) -> Decision:
        reason = "Its revert undoes the change."
        if self.evidence.symptom is not WorseWhen.FAILURE:
            if self.estimates.share_explained(suspect) < 0.6:
                reason = "Its revert undoes a part of the change. Other commits hold the rest."
            elif self._good_has_moved():
                reason = "Its revert undoes a part of the change. The good commit is worse too."
        return self._of_trial(Cause.CULPRIT, reason, suspect)

    def _good_has_moved(self) -> bool:
        now, old = self.estimates.height(self.good), self.estimates.old_heights
        return bool(old and now is not None and now - old[0] > max(0.1, 0.4 * (old[1] - old[0])))

    def _of_trial(self, kind: Cause, reason: str, suspect: int) -> Decision:
        return Decision(
            kind=kind,
            reason=reason,
            position=suspect if kind is Cause.CULPRIT else None,
            suspects=(suspect, suspect) if self.trials.get(suspect, 1) >= RULED_OUT else None,
            before=self.estimates.level(Trial(suspect, reverted=True)),
            after=self.estimates.level(Trial(suspect, reverted=False)),
        )

    def _open(self, reason: str, suspects: tuple[int, int] | None = None) -> Decision:
        return self._of_ends(Cause.INCONCLUSIVE, reason, suspects)

    def _of_ends(self, kind: Cause, reason: str, suspects: tuple[int, int] | None) -> Decision:
        before, after = self.estimates.level(self.good), self.estimates.level(self.bad)
        return Decision(kind=kind, reason=reason, suspects=suspects, before=before, after=after)


class _Estimates:
    """The evidence, read through a model of its noise.

    A *level* is in the user's unit. A *height* is on a scale on which higher is worse.
    """

    def __init__(self, evidence: Evidence, suspects: range) -> None:
        self._suspects = suspects
        self._failure = evidence.symptom is WorseWhen.FAILURE
        self._last = evidence.commits - 1
        self._moves = [one.move for one in evidence.samples]
        self._levels = np.array([one.value for one in evidence.samples], dtype=np.float64)
        self._positions = np.array([move.position for move in self._moves], dtype=np.float64)
        self._measured = np.array([isinstance(move, Measure) for move in self._moves], dtype=bool)
        self._old_positions, old = _old_values(evidence)
        heights = np.concatenate([old, self._levels])
        if not self._failure:
            heights = -logs(heights) if evidence.symptom is WorseWhen.LOWER else logs(heights)
        self._old, self._heights = heights[: len(old)], heights[len(old) :]

    def count(self, move: Measure | Trial) -> int:
        return self._moves.count(move)

    def level(self, move: Measure | Trial) -> float | None:
        return self._typical(self._levels[self._of(move)])

    def height(self, move: Measure | Trial) -> float | None:
        return self._typical(self._heights[self._of(move)])

    @cached_property
    def old_heights(self) -> tuple[float, float] | None:
        """Of the good and the bad side, if history shows that the bad one was worse."""
        good = self._typical(self._old[self._old_positions <= 0])
        bad = self._typical(self._old[self._old_positions >= self._last])
        if good is None or bad is None or bad - good <= max(0.01, 2 * (self._old_noise or 0.03)):
            return None
        return good, bad

    @cached_property
    def search(self) -> Posterior:
        """What all samples but the trials' say. There must be one."""
        positions, heights = self._positions[self._measured], self._heights[self._measured]
        return posterior_of(self._model(heights), positions, heights, self._prior)

    def trial(self, suspect: int) -> Posterior:
        """A test of its own, with its own levels. The search tells it what to expect."""
        bad = self._of(Trial(suspect, reverted=False))
        taken = bad | self._of(Trial(suspect, reverted=True))
        heights = self._heights[taken]
        model = self._model(heights, self._step_at(suspect))
        kinds = model.noises
        if self._measured.any():
            kinds = 0.9 * self.search.noises + 0.1 * kinds
        return posterior_of(model, bad[taken].astype(np.float64), heights, _PAIR, kinds)

    def share_explained(self, suspect: int) -> float:
        """The part of the difference between the ends that the revert undoes, or else 1."""
        good, bad = self.height(Measure(0)), self.height(Measure(self._last))
        without, with_ = self.height(Trial(suspect, True)), self.height(Trial(suspect, False))
        if good is None or bad is None or without is None or with_ is None or bad <= good:
            return 1
        return (with_ - without) / (bad - good)

    def _step_at(self, position: int) -> float | None:
        before = self._typical(self._heights[self._measured & (self._positions < position)])
        after = self._typical(self._heights[self._measured & (self._positions >= position)])
        return None if before is None or after is None or after <= before else after - before

    @cached_property
    def _prior(self) -> Floats:
        even = np.zeros(self._last + 1)
        even[self._suspects.start : self._suspects.stop] = 1 / len(self._suspects)
        if not ((self._old_positions > 0) & (self._old_positions < self._last)).any():
            return even
        old = posterior_of(self._model(self._old), self._old_positions, self._old, even)
        trust = _TRUST_IN_HISTORY * old.worse
        return trust * old.culprits + (1 - trust) * even

    @cached_property
    def _old_noise(self) -> float | None:
        count = len(self._old)
        return float(noises(self._old[None], np.array([count]))[0]) if count >= 5 else None

    def _model(self, heights: Floats, step: float | None = None) -> NoiseModel:
        if self._failure:
            return BernoulliModel()
        old = self.old_heights
        return StudentModel(heights, self._old_noise, step or (old[1] - old[0] if old else None))

    def _of(self, move: Measure | Trial) -> NDArray[np.bool_]:
        return np.array([one == move for one in self._moves], dtype=bool)

    def _typical(self, values: Floats) -> float | None:
        if not len(values):
            return None
        return float(values.mean() if self._failure else median(values.tolist()))


def _old_values(evidence: Evidence) -> tuple[Floats, Floats]:
    """The positions and values of history that lie nearest, in order."""
    last = evidence.commits - 1
    old = [(at, value) for at, values in sorted(evidence.history.items()) for value in values]
    within = [one for one in old if 0 < one[0] < last]
    kept = [
        *[one for one in old if one[0] <= 0][-_OLD_AT_AN_END:],
        *within[:: len(within) // _OLD_WITHIN + 1],
        *[one for one in old if one[0] >= last][:_OLD_AT_AN_END],
    ]
    positions, values = np.array(kept, dtype=np.float64).reshape(-1, 2).T
    return positions, values
