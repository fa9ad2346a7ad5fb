"""A bisection's evidence, read through a model of its noise."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from testyard.investigate.statistics.beliefs import Belief, Failures, Model, Values, believe
from testyard.investigate.statistics.evidence import Evidence, Measure, Symptom, Trial
from testyard.investigate.statistics.scale import Floats, logs, middle, noise

HISTORY_POINTS = 20  # from beyond each end, and from each commit
TRUST_IN_HISTORY = 0.8
_SECOND = np.array([0.0, 1.0])  # the prior of a comparison of two


class Reading:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._failure = evidence.symptom is Symptom.FAILURE
        self._last = evidence.commits - 1
        old = [
            (position, value)
            for position, values in sorted(evidence.history.items())
            for value in values[-HISTORY_POINTS:]
        ]
        old = [
            *[one for one in old if one[0] <= 0][-HISTORY_POINTS:],
            *[one for one in old if 0 < one[0] < self._last],
            *[one for one in old if one[0] >= self._last][:HISTORY_POINTS],
        ]
        raw = np.array([*(value for _, value in old), *(one.value for one in evidence.samples)])
        points = raw if self._failure else logs(raw)
        points = -points if evidence.symptom is Symptom.LOWER else points
        self._old_positions = np.array([position for position, _ in old], dtype=np.float64)
        self._old, self._new = points[: len(old)], points[len(old) :]
        self._moves = [one.move for one in evidence.samples]

    def count(self, move: Measure | Trial) -> int:
        return self._moves.count(move)

    def level(self, move: Measure | Trial) -> float | None:
        """The median or the failure rate, in the user's unit."""
        values = [one.value for one in self._evidence.samples if one.move == move]
        return self._typical(np.array(values))

    def height(self, move: Measure | Trial) -> float | None:
        """The level on the scale on which higher is worse."""
        return self._typical(self._new[[one == move for one in self._moves]])

    @cached_property
    def old_heights(self) -> tuple[float | None, float | None]:
        """Of the good and the bad side."""
        good, bad = self._old_positions <= 0, self._old_positions >= self._last
        return self._typical(self._old[good]), self._typical(self._old[bad])

    @cached_property
    def search(self) -> Belief:
        """What all samples but the trials' say."""
        return self.doubting(())

    def doubting(self, cleared: Sequence[int]) -> Belief:
        prior = self._prior.copy()
        prior[list(cleared)] /= 100
        taken = [isinstance(move, Measure) for move in self._moves]
        positions = np.array([move.position for move in self._moves], dtype=np.float64)[taken]
        values = self._new[taken]
        return believe(self._model(values), positions, values, prior / prior.sum())

    def trial(self, suspect: int) -> Belief:
        """Of the search it takes only the noise, so that it is a test of its own."""
        without, with_ = Trial(suspect, True), Trial(suspect, False)
        taken = [move in (without, with_) for move in self._moves]
        sides = np.array([move == with_ for move in self._moves], dtype=np.float64)[taken]
        model = self._model(self._new[taken])
        noises = model.noises
        if any(isinstance(move, Measure) for move in self._moves):
            noises = 0.9 * self.search.noises + 0.1 * noises
        return believe(model, sides, self._new[taken], _SECOND, noises)

    @cached_property
    def _prior(self) -> Floats:
        even = np.r_[0, np.full(self._last, 1 / self._last)]
        if not ((self._old_positions > 0) & (self._old_positions < self._last)).any():
            return np.asarray(even)
        old = believe(self._model(self._old), self._old_positions, self._old, even)
        trust = TRUST_IN_HISTORY * old.worse
        return np.asarray(trust * old.culprits + (1 - trust) * even)

    def _model(self, values: Floats) -> Model:
        if self._failure:
            return Failures()
        good, bad = self.old_heights
        step = bad - good if good is not None and bad is not None else 0
        spread = float(noise(self._old)) if len(self._old) >= 5 else None
        return Values(values, spread, step if step > max(0.01, 2 * (spread or 0.03)) else None)

    def _typical(self, values: Floats) -> float | None:
        if not len(values):
            return None
        return float(values.mean() if self._failure else middle(values))
