"""The gates of a server at format 0002 are the same after the upgrade, or stricter."""

import json
import zlib

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from testyard.bot.gate import decide
from testyard.bot.store import last_seen, pipelines
from testyard.core.store.database import Database

PASSED, FAILED = {"unit": "passed"}, {"unit": "passed", "nightly": "failed"}
# By head: each run's flags and stages, then perhaps an override, and the gate that they give.
HISTORIES = {
    "green": ([({}, PASSED)], None, "success"),
    "red": ([({}, PASSED), ({}, {"unit": "failed"})], None, "failure"),
    "mended": ([({}, {"unit": "failed"}), ({}, PASSED)], None, "success"),
    "ran less": ([({"post_merge": True}, FAILED), ({}, PASSED)], None, "failure"),
    "partial": ([({"stage_list": ["unit"]}, PASSED)], None, None),
    "skipped": ([({}, FAILED)], "override", "success"),
    "reused": ([], "reuse", "success"),
}
_EMPTY = {str: "", int: 0, float: 0.0, bool: False}


def store_as_0002(connection):
    config = Config()
    config.set_main_option("script_location", "testyard.core.store:migrations")
    config.attributes["connection"] = connection
    command.upgrade(config, "0002")
    tables = sa.MetaData()
    tables.reflect(connection)

    def add(name, /, **values):
        table = tables.tables[name]
        rest = (c for c in table.c if not (c.nullable or c.name in (*values, "id")))
        row = {column.name: _EMPTY[column.type.python_type] for column in rest} | values
        return connection.execute(table.insert(), row).inserted_primary_key[0]

    for pull, (head, (runs, ground, _)) in enumerate(HISTORIES.items(), 1):
        seen = json.dumps({"head": head, "base_ref": "main", "is_open": True})
        add("sightings", kind="SeenPull", name=str(pull), value=seen)
        for flags, stages in runs:
            verdict = "failed" if "failed" in stages.values() else "passed"
            run = add("runs", verdict=verdict)
            plan = {"stages": [{"stage": {"name": n}, "pool": {}, "whole": True} for n in stages]}
            add("plans", run=run, plan=zlib.compress(json.dumps(plan).encode()))
            for stage, ending in stages.items():
                add("stage_results", run=run, stage=stage, verdict=ending)
            known = {"purpose": "pull_request", "head": head, "pull": pull}
            spec = known | {"git_ref": "", "branch": "main", "base": None, "selection": flags}
            tested = json.dumps({"base": "b", "commit": "c", "tree": f"tree of {head}"})
            full_pass = verdict == "passed" and "stage_list" not in flags
            known |= {"order": json.dumps(spec), "tested": tested, "full_pass": full_pass}
            add("pipelines", phase="ended", run=run, **known)
        if ground:
            add("audit", pull=pull, sha=head, branch="main", ground=ground, who="alice", text="Why")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_passes_failures_and_overrides_are_kept(kind, tmp_path, request):
    url = request.getfixturevalue("postgres") if kind == "postgres" else None
    old = sa.create_engine(
        url.replace(":", "+psycopg:", 1) if url else f"sqlite:///{tmp_path}/testyard.db"
    )
    with old.begin() as connection:
        store_as_0002(connection)
    old.dispose()
    database = Database(tmp_path, url)
    with database.read() as connection:
        for pull, (head, (_, ground, state)) in enumerate(HISTORIES.items(), 1):
            pulls = last_seen.open_at(connection, "", head)
            assert list(pulls) == [pull] and head in last_seen.tested_heads(connection, "")
            gate = decide(head, pulls, pipelines.around(connection, "", head))
            assert (gate and gate.state) == state, head
            assert not ground or (gate.ground, gate.text) == (ground, "Why")
    database.close()
