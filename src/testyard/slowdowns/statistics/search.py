"""A bisection's next move, as a function of its evidence alone, so that it can stop anywhere.

It compares the good commit with the bad one, narrows the range, and tries the suspect's revert.
Each move weighs all the samples anew, so a later one can take back what an outlier suggested.
"""

from functools import cached_property

import numpy as np

from testyard.slowdowns.statistics.evidence import (
    Cause,
    Conclusion,
    Evidence,
    Measure,
    Move,
    Symptom,
    Trial,
)
from testyard.slowdowns.statistics.reading import Reading
from testyard.slowdowns.statistics.scale import Floats

REPEATS = 3  # of each side, before anything is concluded
WORTH_SEARCHING = 0.9  # that the bad commit is worse
WORTH_TRYING = 0.75  # that one commit is the culprit
SURE = 0.99
RULED_OUT = 0.02
PASSES = 40  # before a failure counts as gone: one that comes in a tenth of runs shows in 98.5%


def next_move(evidence: Evidence) -> Move:
    search = _Search(evidence)
    move = search.move()
    spent = len(evidence.samples) + len(evidence.broken)
    return move if isinstance(move, Conclusion) or spent < evidence.limit else search.give_up()


class _Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.last = evidence.commits - 1
        self.building = [one for one in range(evidence.commits) if one not in evidence.broken]
        ends = self.building if len(self.building) > 1 else [0, self.last]
        self.good, self.bad = Measure(ends[0]), Measure(ends[-1])
        self.reading = Reading(evidence, range(ends[0] + 1, ends[-1] + 1))
        tried = {one.move.position for one in evidence.samples if isinstance(one.move, Trial)}
        # By suspect, the probability that its revert helps.
        self.trials = {suspect: self.reading.trial(suspect).worse for suspect in sorted(tried)}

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
            return self._open("Fewer than two of the commits build.", (1, self.last), 1)
        return self._compare_ends() or self._narrow()

    def give_up(self) -> Conclusion:
        reason = f"The limit of {self.evidence.limit} samples was reached"
        if (named := self.evidence.suspect) is not None:
            reason += " before the revert experiment was clear."
            return self._of_trial(Cause.INCONCLUSIVE, reason, named)
        measured = self.reading.count(self.good) and self.reading.count(self.bad)
        if not measured or self.reading.search.worse < WORTH_SEARCHING:
            reason += " before the good and the bad commit could be told apart."
            return self._open(reason, (1, self.last), 1)
        first, last = np.searchsorted(self._chances.cumsum(), [0.025, 0.975]).tolist()
        return self._open(f"{reason}.", (first, last), self._chances[first : last + 1].sum())

    def _compare_ends(self) -> Move | None:
        """None once the bad commit is known to be worse."""
        fewer = min(self.good, self.bad, key=self.reading.count)
        if self.reading.count(fewer) < 2:
            return fewer
        belief = self.reading.search
        if belief.worse >= WORTH_SEARCHING:
            return None
        if self.reading.count(fewer) < REPEATS:
            return fewer
        if belief.better >= SURE:
            return self._open("The good commit is worse than the bad one.", None, belief.better)
        failure = self.evidence.symptom is Symptom.FAILURE
        if failure and not any(one.value for one in self.evidence.samples):
            if self.reading.count(self.bad) < PASSES:
                return self.bad  # another pass of the good commit would say nothing
            reason = f"The failure does not come back: the bad commit passed {PASSES} times."
            return self._open(reason, None, belief.same)
        return self._alike(belief.same) if belief.same > 1 - RULED_OUT else fewer

    def _alike(self, chance: float) -> Conclusion:
        if self.good.position > 0 or self.bad.position < self.last:
            first = 1 if self.good.position > 0 else self.bad.position + 1
            last = self.last if self.bad.position < self.last else self.good.position
            reason = "An end of the range does not build, and the commits that do are alike."
            return self._open(reason, (first, last), chance)
        reason = "The good and the bad commit do not differ now."
        now, old = self.reading.height(self.bad), self.reading.old_heights
        if self.evidence.symptom is Symptom.FAILURE:
            reason = "The good commit now fails as the bad one does."
        elif old and now is not None and now > sum(old) / 2:
            reason = "The good commit is now as slow as the bad one."
        elif old:
            reason = "The bad commit is now as fast as the good one."
        before, after = self.reading.level(self.good), self.reading.level(self.bad)
        return Conclusion(
            kind=Cause.ENVIRONMENT, reason=reason, probability=chance, before=before, after=after
        )

    @cached_property
    def _chances(self) -> Floats:
        """By position. The revert of a true culprit may fail to help, so no trial rules one out."""
        chances = self.reading.search.culprits.copy()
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
        fewer = min(Measure(parent), Measure(suspect), key=self.reading.count)
        if suspect - parent > 1:
            reason = "The change is among commits that do not build."
        elif self.trials.get(suspect, 1) < RULED_OUT:
            reason = "The change comes with this commit, but its revert does not undo it."
        else:
            # Both must be known to build, since they stand in for a revert that conflicts.
            return self._next_trial(suspect) if self.reading.count(fewer) else fewer
        if self.reading.count(fewer) < REPEATS or shares[best] < SURE:
            return fewer
        return self._open(reason, (parent + 1, suspect), shares[best])

    def _aim(self) -> float:
        """The share of the chances that the next sample should have before it.

        Between two steps a sample looks neither good nor bad, and halving alone would stay there.
        """
        overdue = len(self.evidence.samples) - 2 * REPEATS - self.last.bit_length()
        return 0.25 if overdue > 0 and overdue % 3 == 0 else 0.5

    def _next_trial(self, suspect: int) -> Trial:
        return min(Trial(suspect, True), Trial(suspect, False), key=self.reading.count)

    def _unfinished(self, suspect: int) -> bool:
        counts = [self.reading.count(Trial(suspect, reverted)) for reverted in (True, False)]
        # A test that fails every other time passes thrice and fails thrice in 1 trial of 64.
        least = REPEATS + (self.evidence.symptom is Symptom.FAILURE)
        return min(counts) < least or counts[0] != counts[1]

    def _blame(self, suspect: int) -> Conclusion:
        reason = "Its revert undoes the change."
        if self.evidence.symptom is not Symptom.FAILURE:
            if self.reading.share_explained(suspect) < 0.6:
                reason = "Its revert undoes a part of the change. Other commits hold the rest."
            elif self._good_has_moved():
                reason = "Its revert undoes a part of the change. The good commit is worse too."
        return self._of_trial(Cause.CULPRIT, reason, suspect)

    def _good_has_moved(self) -> bool:
        now, old = self.reading.height(self.good), self.reading.old_heights
        return bool(old and now is not None and now - old[0] > max(0.1, 0.4 * (old[1] - old[0])))

    def _of_trial(self, kind: Cause, reason: str, suspect: int) -> Conclusion:
        chance = self.trials.get(suspect, 0.5)
        return Conclusion(
            kind=kind,
            reason=reason,
            position=suspect if kind is Cause.CULPRIT else None,
            suspects=(suspect, suspect) if chance >= RULED_OUT else None,
            probability=chance,
            before=self.reading.level(Trial(suspect, reverted=True)),
            after=self.reading.level(Trial(suspect, reverted=False)),
        )

    def _open(self, reason: str, suspects: tuple[int, int] | None, chance: float) -> Conclusion:
        return Conclusion(
            kind=Cause.INCONCLUSIVE,
            reason=reason,
            suspects=suspects,
            probability=float(chance),
            before=self.reading.level(self.good),
            after=self.reading.level(self.bad),
        )
