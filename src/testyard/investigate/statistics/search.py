"""A bisection's next move, as a function of its evidence alone, so that it can stop anywhere.

It compares the good commit with the bad one, narrows the range, and tries the suspect's revert.
"""

import numpy as np

from testyard.investigate.statistics.evidence import (
    Cause,
    Conclusion,
    Evidence,
    Measure,
    Move,
    Symptom,
    Trial,
)
from testyard.investigate.statistics.reading import Reading
from testyard.investigate.statistics.scale import Floats

REPEATS = 3  # of each side, before anything is concluded
WORTH_SEARCHING = 0.9
WORTH_TRYING = 0.9
SURE = 0.99
RULED_OUT = 0.02


def next_move(evidence: Evidence) -> Move:
    search = _Search(evidence)
    move = search.move()
    if isinstance(move, Conclusion):
        return move
    spent = len(evidence.samples) + len(evidence.broken)
    return move if spent < evidence.limit else search.give_up()


class _Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.reading = Reading(evidence)
        self.last = evidence.commits - 1
        self.building = [one for one in range(evidence.commits) if one not in evidence.broken]
        ends = self.building or [0, self.last]
        self.good, self.bad = Measure(ends[0]), Measure(ends[-1])
        moves = (one.move for one in evidence.samples)
        self.tried = list(dict.fromkeys(one.position for one in moves if isinstance(one, Trial)))

    def move(self) -> Move:
        if (suspect := self.evidence.suspect) is not None:
            return self._experiment(suspect) or self._cleared(suspect)
        if len(self.building) < 2:
            return self._open("Fewer than two of the commits build.", (1, self.last), 1)
        if self.tried and (move := self._experiment(self.tried[-1])):
            return move
        return self._compare_ends() or self._narrow()

    def give_up(self) -> Conclusion:
        reason = f"The limit of {self.evidence.limit} samples was reached"
        if (suspect := self.evidence.suspect) is not None:
            chance = self.reading.trial(suspect).worse if self.tried else 0.5
            reason += " before the revert experiment was clear."
            return self._of_trial(Cause.INCONCLUSIVE, reason, suspect, chance)
        if not self.evidence.samples or self.reading.search.worse < WORTH_SEARCHING:
            reason += " before the good and the bad commit could be told apart."
            return self._open(reason, (1, self.last), 1)
        chances = self.reading.doubting(self.tried[:-1]).culprits
        first, last = np.searchsorted(chances.cumsum(), [0.025, 0.975]).tolist()
        return self._open(f"{reason}.", (first, last), chances[first : last + 1].sum())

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
        if belief.worse + belief.better < RULED_OUT:
            return self._alike(belief.same)
        if self.evidence.symptom is Symptom.FAILURE and not any(
            one.value for one in self.evidence.samples
        ):
            return self.bad  # another pass of the good commit would say nothing
        return fewer

    def _alike(self, chance: float) -> Conclusion:
        if self.good.position > 0 or self.bad.position < self.last:
            first = 1 if self.good.position > 0 else self.bad.position + 1
            last = self.last if self.bad.position < self.last else self.good.position
            reason = "An end of the range does not build, and the commits that do are alike."
            return self._open(reason, (first, last), chance)
        kind, reason = Cause.ENVIRONMENT, "The good and the bad commit do not differ now."
        now, (good, bad) = self.reading.height(self.bad) or 0, self.reading.old_heights
        if self.evidence.symptom is Symptom.FAILURE:
            if self.reading.level(self.good):
                reason = "The good commit now fails as the bad one does."
            else:
                kind, reason = Cause.INCONCLUSIVE, "The failure does not come back."
        elif good is not None and bad is not None and bad - good > 0.05:
            if now > (good + bad) / 2:
                reason = "The good commit is now as slow as the bad one."
            else:
                reason = "The bad commit is now as fast as the good one."
        before, after = self.reading.level(self.good), self.reading.level(self.bad)
        return Conclusion(kind=kind, reason=reason, probability=chance, before=before, after=after)

    def _narrow(self) -> Move:
        chances = self.reading.doubting(self.tried).culprits
        # Commits that do not build cannot be told from the next one that does.
        below = chances.cumsum()[self.building]
        shares = np.diff(below)
        best = int(shares.argmax())
        parent, suspect = self.building[best : best + 2]
        hidden = suspect - parent > 1
        if shares[best] < WORTH_TRYING:
            return self._halve(below)
        fewer = min(Measure(parent), Measure(suspect), key=self.reading.count)
        if self.reading.count(fewer) < (REPEATS if hidden or suspect in self.tried else 1):
            return fewer
        if not hidden and suspect not in self.tried:
            return Trial(suspect, reverted=True)
        if shares[best] < SURE:
            return fewer
        reason = (
            "The change is among commits that do not build."
            if hidden
            else "The change comes with this commit, but its revert does not undo it."
        )
        return self._open(reason, (parent + 1, suspect), shares[best])

    def _halve(self, below: Floats) -> Measure:
        return Measure(self.building[int(np.abs(below - 0.5).argmin())])

    def _experiment(self, suspect: int) -> Move | None:
        """None if it clears the suspect."""
        without, with_ = Trial(suspect, reverted=True), Trial(suspect, reverted=False)
        fewer = min(without, with_, key=self.reading.count)
        if self.reading.count(fewer) < REPEATS:
            return fewer
        chance = self.reading.trial(suspect).worse
        if chance >= SURE:
            return self._of_trial(Cause.CULPRIT, "Its revert undoes the change.", suspect, chance)
        return None if chance < RULED_OUT else fewer

    def _cleared(self, suspect: int) -> Conclusion:
        reason = "The revert makes nothing better."
        return self._of_trial(Cause.INCONCLUSIVE, reason, suspect, 0)

    def _of_trial(self, kind: Cause, reason: str, suspect: int, chance: float) -> Conclusion:
        return Conclusion(
            kind=kind,
            reason=reason,
            position=suspect if kind is Cause.CULPRIT else None,
            suspects=(suspect, suspect) if chance else None,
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
