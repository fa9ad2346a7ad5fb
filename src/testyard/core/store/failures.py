"""Failures that later runs must know of: those of a pull request, and those that stand."""

import zlib
from collections import defaultdict

import msgspec
from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select

from testyard.core.model.results import Outcome
from testyard.core.model.run import Purpose, Run
from testyard.core.store.reuse import serves
from testyard.core.store.schema import results, runs, standing_failures, tests
from testyard.worker.job import Suspect

_GATED = (Purpose.PULL_REQUEST, Purpose.MERGE_GROUP)
_RUNS_READ = 5  # the very last may have been stopped before it got to the failure
_MOST = 1000  # with more, any order shows one soon


class Failures(msgspec.Struct, frozen=True):
    """What a run changed about the failures that stand on one stage."""

    new: dict[str, Suspect]
    companies: tuple[tuple[str, ...], ...]
    lifted: tuple[str, ...]


class _Details(msgspec.Struct):
    reason: str = ""


def save_failures(connection: Connection, run: int, stage: str, failures: Failures) -> None:
    connection.execute(delete(standing_failures).filter_by(run=run, stage=stage))
    if failures.new or failures.lifted:
        body = zlib.compress(msgspec.json.encode(failures), 1)
        connection.execute(insert(standing_failures).values(run=run, stage=stage, body=body))


def failures_on_tree(connection: Connection, run: Run) -> list[tuple[int, str, Failures]]:
    """With run and stage, oldest first."""
    query = select(standing_failures).join(runs).where(_on_tree(run)).order_by(runs.c.id)
    return [
        (row.run, row.stage, msgspec.json.decode(zlib.decompress(row.body), type=Failures))
        for row in connection.execute(query)
    ]


def unfinished_on_tree(connection: Connection, run: Run) -> list[int]:
    """Their failures are in their events alone."""
    query = select(runs.c.id).where(_on_tree(run), runs.c.verdict.is_(None))
    return list(connection.scalars(query.order_by(runs.c.id)))


def _on_tree(run: Run) -> ColumnElement[bool]:
    """A pass serves only its own pull request, but a failure stands in all with that tree."""
    origin, counts = run.provenance, serves(run)
    if origin.purpose in _GATED:
        same = runs.c.repository == origin.repository
        counts |= same & runs.c.purpose.in_(_GATED) & (runs.c.id != run.id)
    return counts & (runs.c.sources == origin.sources)


def last_failures(connection: Connection, run: Run) -> dict[str, dict[str, str]]:
    """By stage and test, the reasons of those that have not passed since. For pull requests."""
    origin = run.provenance
    if origin.change is None:
        return {}
    same = (runs.c.repository == origin.repository, runs.c.change == origin.change)
    earlier = select(runs.c.id).where(*same, runs.c.id < run.id).order_by(runs.c.id.desc())
    recent = list(connection.scalars(earlier.limit(_RUNS_READ)))
    later = results.alias()
    has_passed_since = exists().where(
        later.c.test == results.c.test,
        later.c.run.in_(recent),
        later.c.run > results.c.run,
        later.c.outcome == Outcome.PASSED.value,
    )
    failures = [outcome.value for outcome in Outcome if outcome.is_failure]
    query = (
        select(tests.c.stage, tests.c.name, results.c.details)
        .join(results)
        .where(results.c.run.in_(recent), results.c.outcome.in_(failures), ~has_passed_since)
        .order_by(results.c.run.desc())
    )
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for stage, test, details in connection.execute(query.limit(_MOST)):
        found[stage].setdefault(test, msgspec.json.decode(details or "{}", type=_Details).reason)
    return dict(found)
