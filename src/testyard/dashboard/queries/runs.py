"""Runs as rows of a list. No query here reads more as the history grows."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, func, select, tuple_

from testyard.bot.pipeline import PipelineSpec
from testyard.core.engine.liveness import is_driven
from testyard.core.model.request import Scope
from testyard.core.model.results import Remark, Verdict
from testyard.core.model.run import Provenance, Purpose
from testyard.core.store.branches import OF_A_BRANCH
from testyard.core.store.results import decode_remarks
from testyard.core.store.runs import LATEST_FIRST
from testyard.core.store.schema import pipelines, runs, stage_results

_RUNS_FOR_BRANCHES = 500


class RunRow(Struct, frozen=True, kw_only=True):
    id: int
    provenance: Provenance
    created: float
    scope: Scope
    seed: int
    verdict: Verdict | None
    seconds: float | None
    owner: str | None
    lease_until: float | None
    spec: PipelineSpec | None  # if the bot started it

    @property
    def state(self) -> str:
        if self.verdict:
            return self.verdict
        return "running" if is_driven(self.created, self.owner, self.lease_until) else "stalled"

    @property
    def pull(self) -> int | None:
        return self.spec.pull if self.spec else None

    @property
    def head(self) -> str | None:
        """The commit that people know it by. A pull request's run tests a merge of this."""
        return self.spec.head if self.spec else self.provenance.commit


_ROWS = select(
    *(runs.c[name] for name in Provenance.__struct_fields__),
    *(runs.c[name] for name in ("id", "created", "scope", "verdict", "seconds", "lease_until")),
    runs.c.owner,
    runs.c.seed,
    pipelines.c.order,
).select_from(runs.outerjoin(pipelines))


def find(
    connection: Connection,
    limit: int,
    *,
    repository: str | None = None,
    branch: str | None = None,
    pull: int | None = None,
    commit: str | None = None,
    verdict: str | None = None,
    purpose: str | None = None,
    before: int | None = None,
) -> list[RunRow]:
    """Latest first. The verdict "running" stands for none. Samples come only by their purpose."""
    equal = {"repository": repository, "branch": branch, "purpose": purpose}
    equal["change"] = f"pull {pull}" if pull else None
    where = [runs.c[name] == value for name, value in equal.items() if value]
    if commit:  # Pages print the start of a hash, and for a pull request that of its head.
        heads = select(pipelines.c.run).where(_starts(pipelines.c.head, commit)).correlate(None)
        own = select(runs.c.id).where(_starts(runs.c.commit, commit)).correlate(None)
        where.append(runs.c.id.in_(own.union(heads)))
    if verdict:
        where.append(runs.c.verdict == (None if verdict == "running" else verdict))
    if not purpose:
        where.append(runs.c.purpose != Purpose.BISECTION)
    return _rows(connection, limit, before, *where)


def _starts(column: ColumnElement[str], start: str) -> ColumnElement[bool]:
    """As a range, which an index serves."""
    return (column >= start.lower()) & (column < f"{start.lower()}g")


def unended(connection: Connection, limit: int) -> list[RunRow]:
    return _rows(connection, limit, None, runs.c.verdict.is_(None))


def by_id(connection: Connection, run_ids: Collection[int]) -> dict[int, RunRow]:
    return {one.id: one for one in _rows(connection, len(run_ids), None, runs.c.id.in_(run_ids))}


def get(connection: Connection, run_id: int) -> RunRow | None:
    return next(iter(_rows(connection, 1, None, runs.c.id == run_id)), None)


def _rows(
    connection: Connection, limit: int, before: int | None, *where: ColumnElement[bool]
) -> list[RunRow]:
    if before:
        began = connection.scalar(select(runs.c.created).filter_by(id=before))
        where += (
            tuple_(runs.c.created, runs.c.id) < (began, before) if began else runs.c.id < before,
        )
    found = connection.execute(_ROWS.where(*where).order_by(*LATEST_FIRST).limit(limit))
    names = list(map(str, found.keys()))
    return [_row(dict(zip(names, row, strict=True))) for row in found]


def _row(fields: dict[str, Any]) -> RunRow:
    spec = fields["order"] and msgspec.json.decode(fields["order"])
    return msgspec.convert(fields | {"provenance": fields, "spec": spec}, RunRow)


def remarks_of(connection: Connection, run_id: int) -> tuple[Remark, ...]:
    return decode_remarks(connection.scalar(select(runs.c.remarks).filter_by(id=run_id)))


def repositories(connection: Connection) -> Iterator[str]:
    """Leaps through the index, which DISTINCT would read whole."""
    name: str | None = ""
    least = select(func.min(runs.c.repository))
    while name := connection.scalar(least.where(runs.c.repository > name)):
        yield name


def branches(connection: Connection, repository: str) -> list[str | None]:
    """Those of its recent runs, latest first. None stands for runs on no branch."""
    query = select(runs.c.branch).filter_by(repository=repository).where(OF_A_BRANCH)
    recent = connection.scalars(query.order_by(*LATEST_FIRST).limit(_RUNS_FOR_BRANCHES))
    return list(dict.fromkeys(recent))


def verdicts(connection: Connection, since: float) -> Counter[tuple[str, str | None]]:
    """By repository and verdict."""
    query = select(runs.c.repository, runs.c.verdict, runs.c.purpose).where(runs.c.created > since)
    rows = connection.execute(query)
    return Counter((name, verdict) for name, verdict, why in rows if why != Purpose.BISECTION)


def use_of_pools(connection: Connection, since: float) -> list[tuple[str, float, float, int]]:
    """Each pool's name, GPU time, queue time and shards."""
    own = stage_results.c
    sums = map(func.sum, (own.gpus * own.seconds, own.queued, own.shards))
    recent = own.run.in_(select(runs.c.id).where(runs.c.created > since))
    query = select(own.pool, *sums).where(recent).group_by(own.pool)
    use = {name: list(figures) for name, *figures in connection.execute(query)}
    split = select(own.pool, own.gpus, own.elsewhere).where(recent, own.elsewhere.is_not(None))
    for main, gpus, elsewhere in connection.execute(split):
        for name, (seconds, queued, shards) in elsewhere.items():
            for at, part in enumerate((gpus * seconds, queued, shards)):
                use[main][at] -= part
                use.setdefault(name, [0, 0, 0])[at] += part
    mixed = select(own.pool, own.gpus, own.other_sizes).where(recent, own.other_sizes.is_not(None))
    for main, gpus, sizes in connection.execute(mixed):
        use[main][0] += sum((held - gpus) * seconds for held, seconds in sizes.values())
    return [(name, *figures) for name, figures in use.items()]
