"""The stages and the shared fixtures of runs that have ended."""

from collections.abc import Sequence

from msgspec import structs
from sqlalchemy import Connection, delete, insert

from testyard.core.model.results import FixtureResult, StageResult
from testyard.core.store.schema import fixture_results, stage_results


def save_stage_result(
    connection: Connection, run_id: int, result: StageResult, fixtures: Sequence[FixtureResult] = ()
) -> None:
    """Replaces what was stored for the stage before its run was resumed."""
    key = {"run": run_id, "stage": result.stage}
    for table in (stage_results, fixture_results):
        connection.execute(delete(table).filter_by(**key))
    row = structs.asdict(result) | key | {"verdict": result.verdict.value}
    connection.execute(insert(stage_results), row)
    if fixtures:
        connection.execute(insert(fixture_results), [structs.asdict(f) | key for f in fixtures])
