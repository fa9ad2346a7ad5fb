"""Between a bisection's commits and samples, and the positions that its search reasons about."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from testyard.core.model.units import count
from testyard.slowdowns.bisection import Answer, Bisection, Conclusion, Sample
from testyard.slowdowns.readings import CANCELLED
from testyard.slowdowns.statistics import evidence as search
from testyard.slowdowns.statistics.evidence import Evidence, Measure, Symptom, Trial
from testyard.slowdowns.statistics.search import next_move

History = Mapping[int, Sequence[float]]  # old values, by position
_NEXT_IN_HISTORY = 50  # commits
_ONLY_COMMITTED = " A sample has only committed files; make any others in setup or a build stage."
_TRIES, _TRIES_ONCE_MEASURED = 2, 4  # in a row, where the commit may not be at fault


def next_step(bisection: Bisection, history: History, gpus: int = 1) -> Sample | Answer:
    """The sample to take, or the answer. It depends on nothing but its arguments."""
    return _Position(bisection, history, gpus).next_step()


class _Position:
    def __init__(self, bisection: Bisection, history: History, gpus: int) -> None:
        self._gpus = max(gpus, 1)
        self._bisection = bisection
        self._question = bisection.question
        self._commits = bisection.commits
        self._history = history
        self._taken = [one for one in bisection.samples if one.reason != CANCELLED]
        self._by_kind: dict[Sample, list[Sample]] = defaultdict(list)
        for one in self._taken:
            self._by_kind[_kind_of(one)].append(one)

    def next_step(self) -> Sample | Answer:
        question, commits = self._question, self._commits
        bad = self._sample_for(Measure(len(commits) - 1))
        for name, at in () if question.suspect else (("good", 0), ("bad", len(commits) - 1)):
            if why := self._obstacle(self._sample_for(Measure(at))):
                if (
                    question.may_be_failure
                    and not self._by_kind.get(bad)
                    and not self._limit_reached()
                ):
                    return bad  # if that fails too, it is a failure that is sought
                hint = _ONLY_COMMITTED * (name == "good")
                return self._stuck(
                    f"The {name} commit cannot be measured: {why}.{hint}", commits[1:]
                )
        if question.better is None and any(one.value is not None for one in self._taken):
            reason = f"{question.metric} does not say whether higher or lower is better."
            return self._stuck(f"{reason} Say so with --better.", commits[1:])
        move = next_move(self._evidence(limit=10**9))
        if isinstance(move, search.Conclusion):
            return (
                self._alike(move) if move.kind == "environment" else self._answer(move, move.reason)
            )
        if reason := self._limit_reached():
            given_up = next_move(self._evidence(limit=0))
            assert isinstance(given_up, search.Conclusion)
            return self._answer(given_up, reason)
        sample = self._sample_for(move)
        if why := self._obstacle(sample):
            reason = f"The revert experiment cannot be done: {sample.commit[:10]}: {why}."
            return self._stuck(reason, (commits[move.position],))
        return sample

    def _sample_for(self, move: Measure | Trial) -> Sample:
        commits, at = self._commits, move.position
        if isinstance(move, Measure):
            is_end = at in (0, len(commits) - 1)
            return Sample(commit=commits[at], role="check" if is_end else "search")
        suspect = commits[at]
        reverted = Sample(commit=commits[-1], role="without", suspect=suspect, is_reverted=True)
        if self._obstacle(reverted):
            if move.reverted:
                return Sample(commit=commits[at - 1], role="without", suspect=suspect)
            return Sample(commit=suspect, role="with", suspect=suspect)
        as_it_is = Sample(commit=commits[-1], role="with", suspect=suspect)
        return reverted if move.reverted else as_it_is

    def _obstacle(self, kind: Sample) -> str:
        """Why no more samples of this kind are to be had."""
        taken = self._by_kind.get(kind, [])
        tries = _TRIES_ONCE_MEASURED if any(s.value is not None for s in taken) else _TRIES
        if not taken or taken[-1].value is not None:
            return ""
        is_final = len(taken) >= tries and all(one.value is None for one in taken[-tries:])
        return taken[-1].reason if is_final or not taken[-1].may_repeat else ""

    def _evidence(self, limit: int) -> Evidence:
        positions = {commit: at for at, commit in enumerate(self._commits)}
        samples, broken = [], set()
        for one in self._taken:
            move: Measure | Trial = Measure(positions[one.commit])
            if one.suspect:
                move = Trial(positions[one.suspect], reverted=one.role == "without")
            elif self._obstacle(_kind_of(one)):
                broken.add(move.position)
                continue
            # Those from before an experiment fell back to the parent do not count.
            if one.value is not None and self._sample_for(move) == _kind_of(one):
                samples.append(search.Sample(move, one.value))
        suspect = self._question.suspect
        return Evidence(
            commits=len(positions),
            symptom=self._symptom,
            limit=limit,
            samples=samples,
            history=self._history,
            broken=frozenset(broken),
            suspect=positions[suspect] if suspect else None,
        )

    @property
    def _symptom(self) -> Symptom:
        if self._question.symptom == "failure":
            return Symptom.FAILURE
        return Symptom.LOWER if self._question.better == "higher" else Symptom.HIGHER

    def _limit_reached(self) -> str:
        question, launched = self._question, [one for one in self._taken if one.run]
        limit = question.max_samples or self._symptom.default_limit
        if max(len(launched), self._bisection.times_run) >= limit:
            return f"It stopped at its limit of {count(limit, 'sample')}."
        hours = question.max_gpu_hours
        if hours is not None and self._bisection.gpu_seconds + self._dearest() > hours * 3600:
            return "It stopped, since another sample could exceed its budget of GPU time."
        return ""

    def _dearest(self) -> float:
        """In GPU seconds: a sample of the bad commit, with the costliest build seen so far."""
        if self._question.symptom != "duration":
            return max((one.gpu_seconds for one in self._taken), default=0)
        values = [one.value or 0 for one in self._taken]
        rests = [one.gpu_seconds - self._gpus * (one.value or 0) for one in self._taken]
        values += [median(self._history[at]) for at in self._history if at > 0][:_NEXT_IN_HISTORY]
        return self._gpus * max(values, default=0) + max([0, *rests])

    def _alike(self, found: search.Conclusion) -> Answer:
        """The good and the bad commit may be alike only because neither got to show itself."""
        of_good = self._by_kind[self._sample_for(Measure(0))]
        if any(one.has_timed_out for one in of_good):
            reason = "The good commit times out too, so no difference can show. Raise --timeout."
            return self._stuck(reason, self._commits[1:])
        failure = next((one.reason for one in of_good if one.value and one.reason), "")
        if failure and self._question.symptom == "failure":
            return self._answer(found, f"{found.reason[:-1]}: {failure[:200]}.{_ONLY_COMMITTED}")
        return self._answer(found, found.reason)

    def _stuck(self, reason: str, left: tuple[str, ...]) -> Answer:
        return Answer(conclusion=Conclusion.INCONCLUSIVE, reason=reason, left=left)

    def _answer(self, found: search.Conclusion, reason: str) -> Answer:
        culprit = None if found.position is None else self._commits[found.position]
        first, last = found.suspects if found.suspects and not culprit else (1, 0)
        return Answer(
            conclusion=Conclusion(found.kind.value),
            reason=reason,
            commit=culprit,
            left=self._commits[first : last + 1],
            before=found.before,
            after=found.after,
        )


def _kind_of(sample: Sample) -> Sample:
    """As it was asked for."""
    return Sample(
        commit=sample.commit,
        role=sample.role,
        suspect=sample.suspect,
        is_reverted=sample.is_reverted,
    )
