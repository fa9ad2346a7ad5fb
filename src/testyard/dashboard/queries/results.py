"""A part of one run's results, for runs too large to load whole."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import Connection, Select, case, func, select

from testyard.core.model.metrics import Metric
from testyard.core.model.results import Outcome, Result
from testyard.core.store.results import result_of
from testyard.core.store.schema import metrics, results, tests

Query = TypeVar("Query", bound=Select[*tuple[Any, ...]])

FAILURES = tuple(one for one in Outcome if one.is_failure)
_FIRST = (*FAILURES, Outcome.FLAKY, Outcome.NOT_RUN, Outcome.UNFIT, Outcome.WAIVED)
_RANKS = {outcome.value: rank for rank, outcome in enumerate(_FIRST)}


class ResultFilter(Struct, frozen=True, kw_only=True):
    """Which results, and in which order: those that need a look first, or the slowest."""

    outcomes: Collection[Outcome] = ()
    stage: str | None = None
    test: str | None = None
    text: str | None = None  # part of the id, in any case
    slowest_first: bool = False

    def among(self, found: Sequence[Result]) -> Sequence[Result]:
        """As the query would choose them, for results that are not stored yet."""
        if outcomes := set(self.outcomes):
            found = [one for one in found if one.outcome in outcomes]
        if self.test is not None:
            found = [one for one in found if one.id == self.test]
        if self.stage is not None:
            found = [one for one in found if one.stage == self.stage]
        if text := (self.text or "").lower():
            found = [one for one in found if text in one.id.lower()]
        return found

    def rank(self, result: Result) -> float:
        return -result.seconds if self.slowest_first else _RANKS.get(result.outcome, len(_RANKS))


def counts(connection: Connection, run_id: int, wanted: ResultFilter) -> Counter[Outcome]:
    query = _narrowed(select(results.c.outcome, func.count()), run_id, wanted)
    # Grouping sorts, so the passes of a whole run, which are most of it, are counted apart.
    is_whole, passed = wanted == ResultFilter(), results.c.outcome == Outcome.PASSED.value
    rows = connection.execute((query.where(~passed) if is_whole else query).group_by("outcome"))
    found = Counter({Outcome(outcome): number for outcome, number in rows})
    if is_whole:
        passes = query.where(passed).with_only_columns(func.count())
        found[Outcome.PASSED] = connection.execute(passes).scalar_one()
    return found


def page(
    connection: Connection, home: Path, run_id: int, wanted: ResultFilter, start: int, limit: int
) -> list[Result]:
    rank = case(_RANKS, value=results.c.outcome, else_=len(_RANKS))
    first = results.c.seconds.desc() if wanted.slowest_first else rank
    # Only the keys are sorted, since a row may hold a long traceback.
    keys = _narrowed(select(results.c.test), run_id, wanted).order_by(first, results.c.position)
    ids = list(connection.scalars(keys.offset(start).limit(limit)))
    measured: dict[int, tuple[Metric, ...]] = dict.fromkeys(ids, ())
    query = select(metrics).filter_by(run=run_id).where(metrics.c.test.in_(ids))
    for one in connection.execute(query):
        measured[one.test] += (Metric(one.name, one.value, one.unit, one.better),)
    whole = select(results, tests.c.stage, tests.c.name).join(tests)
    rows = connection.execute(whole.where(results.c.run == run_id, results.c.test.in_(ids)))
    by_id = {row.test: result_of(row, home, measured[row.test]) for row in rows}
    return [by_id[one] for one in ids]


def _narrowed(query: Query, run_id: int, wanted: ResultFilter) -> Query:
    query = query.select_from(results).where(results.c.run == run_id)
    if wanted.outcomes:
        query = query.where(results.c.outcome.in_([one.value for one in wanted.outcomes]))
    if wanted.test is not None:
        query = query.where(results.c.test.in_(select(tests.c.id).filter_by(name=wanted.test)))
    if wanted.stage is not None or wanted.text:
        query = query.join(tests)
    if wanted.stage is not None:
        query = query.where(tests.c.stage == wanted.stage)
    if wanted.text:
        query = query.where(tests.c.name.icontains(wanted.text, autoescape=True))
    return query


def failed_shards(connection: Connection, run_id: int) -> set[str]:
    query = _narrowed(select(results.c.shard), run_id, ResultFilter(outcomes=FAILURES))
    return set(connection.scalars(query.distinct()))
