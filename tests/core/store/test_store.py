import random
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from testyard.cli.context import CommandContext
from testyard.core.model.history import History
from testyard.core.store.database import Database
from testyard.core.store.history import load_history, save_history
from testyard.core.store.schema import REVISION, metadata


@pytest.mark.parametrize("by_migrations", [True, False])
def test_a_new_database_and_a_migrated_one_have_the_schema(tmp_path, by_migrations):
    if by_migrations:  # a table of versions that is empty stands before the first
        with sqlite3.connect(tmp_path / "testyard.db") as database:
            database.execute("CREATE TABLE alembic_version (version_num TEXT PRIMARY KEY)")
    with Database(tmp_path).read() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []


def test_a_newer_or_broken_database_is_refused_unchanged(project):
    project.tests("def test_a(): pass")
    path = CommandContext().database.home / "testyard.db"
    with sqlite3.connect(path) as database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    for content, told in [(path.read_bytes(), "newer testyard"), (b"junk" * 99, "not a database")]:
        path.write_bytes(content)
        answer = project("run")
        assert (answer.status, told in answer.stderr) == (2, True), answer
        assert path.read_bytes() == content


def test_runs_and_attempts_record_where_they_came_from(project):
    project.tests("def test_a(): pass")
    project.write(".gitignore", "__pycache__")
    base = project.commit()
    project.git("remote", "add", "origin", "https://user:secret@git.example.org/acme/kernels.git")
    project.write("notes.md", "uncommitted")
    assert project.run("--base", "main").status == 0
    (run,) = project("show", "--list", "--json").json["runs"]
    head = project.commit()
    assert run["provenance"] == {
        "repository": "git.example.org/acme/kernels",
        "commit": base,
        "base": base,
        "branch": "main",
        "purpose": "local",
        "trusted": True,
        "change": None,
        "edited": False,
        "tree": CommandContext().project.provenance().tree,
        "sources": run["provenance"]["sources"],
    }
    assert head != base
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        query = "SELECT hardware, packages FROM attempts JOIN environments ON environment = digest"
        ((hardware, packages),) = database.execute(query)
    assert (hardware, '"pytest":' in packages) == ("cpu", True)


def test_a_new_postgresql_database_indexes_names_of_any_length(postgres, tmp_path):
    database = Database(tmp_path, postgres)
    with database.write() as connection:
        row = {"repository": "r", "stage": "s", "name": random.Random(0).randbytes(9000).hex()}
        connection.execute(metadata.tables["tests"].insert(), row)
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    database.close()


def test_saving_history_on_postgresql_replaces_only_the_items_given(postgres, tmp_path):
    database = Database(tmp_path, postgres)
    with database.write() as connection:
        save_history(connection, "r", "cpu", History(out_of_memory={"a": 1, "b": 1}))
        save_history(connection, "r", "cpu", History(out_of_memory={"a": 2}))
        assert load_history(connection, "r", "cpu").out_of_memory == {"a": 2, "b": 1}
    database.close()
