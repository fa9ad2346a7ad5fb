"""A bisection's evidence, read through a model of its noise."""

from functools import cached_property
from statistics import median

import numpy as np
from numpy.typing import NDArray

from testyard.slowdowns.statistics.beliefs import Belief, Failures, Model, Values, believe
from testyard.slowdowns.statistics.evidence import Evidence, Measure, Symptom, Trial
from testyard.slowdowns.statistics.scale import Floats, logs, noises

_OLD_AT_AN_END, _OLD_WITHIN = 20, 100  # the most values of history that are read
_TRUST_IN_HISTORY = 0.8  # it may be from another environment, so every commit keeps a chance
_PAIR = np.array([0.0, 1.0])  # the prior of a comparison of two


class Reading:
    """A *level* is in the user's unit. A *height* is on a scale on which higher is worse."""

    def __init__(self, evidence: Evidence, suspects: range) -> None:
        self._suspects = suspects
        self._failure = evidence.symptom is Symptom.FAILURE
        self._last = evidence.commits - 1
        self._moves = [one.move for one in evidence.samples]
        self._levels = np.array([one.value for one in evidence.samples], dtype=np.float64)
        self._positions = np.array([move.position for move in self._moves], dtype=np.float64)
        self._measured = np.array([isinstance(move, Measure) for move in self._moves], dtype=bool)
        self._old_positions, old = _old_values(evidence)
        heights = np.concatenate([old, self._levels])
        if not self._failure:
            heights = -logs(heights) if evidence.symptom is Symptom.LOWER else logs(heights)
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
    def search(self) -> Belief:
        """What all samples but the trials' say. There must be one."""
        heights = self._heights[self._measured]
        return believe(self._model(heights), self._positions[self._measured], heights, self._prior)

    def trial(self, suspect: int) -> Belief:
        """A test of its own, with its own levels. The search tells it what to expect."""
        bad = self._of(Trial(suspect, reverted=False))
        taken = bad | self._of(Trial(suspect, reverted=True))
        heights = self._heights[taken]
        model = self._model(heights, self._step_at(suspect))
        kinds = model.noises
        if self._measured.any():
            kinds = 0.9 * self.search.noises + 0.1 * kinds
        return believe(model, bad[taken].astype(np.float64), heights, _PAIR, kinds)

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
        old = believe(self._model(self._old), self._old_positions, self._old, even)
        trust = _TRUST_IN_HISTORY * old.worse
        return trust * old.culprits + (1 - trust) * even

    @cached_property
    def _old_noise(self) -> float | None:
        count = len(self._old)
        return float(noises(self._old[None], np.array([count]))[0]) if count >= 5 else None

    def _model(self, heights: Floats, step: float | None = None) -> Model:
        if self._failure:
            return Failures()
        old = self.old_heights
        return Values(heights, self._old_noise, step or (old[1] - old[0] if old else None))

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
