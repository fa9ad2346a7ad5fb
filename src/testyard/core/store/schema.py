"""The tables as they are now. A change needs a migration and a new `REVISION`.

`database` creates a new database from this. A table that serves one concept, such as reuse or the
bot's outbox, is queried in that concept's own module.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    event,
    false,
)

REVISION = "0008"  # of the latest migration

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False, index=True),
    Column("commit", Text),
    Column("branch", Text),
    Column("base", Text),
    Column("tree", Text),
    Column("sources", Text),
    Column("purpose", Text, nullable=False),
    Column("trusted", Boolean, nullable=False),
    Column("change", Text, index=True),
    Column("snapshot", Text),
    Column("root", Text, nullable=False),
    Column("python", Text, nullable=False),
    Column("seed", Integer, nullable=False),
    Column("created", Double, nullable=False, index=True),
    Column("owner", Text),
    Column("lease_until", Double),
    Column("cancel_requested", Boolean, nullable=False),
    Column("verdict", Text, index=True),
    Column("seconds", Double),
    Column("remarks", Text),
    Column("pruned", Text),  # what of it is gone: its files, or its results too
    Column("edited", Boolean, nullable=False, server_default=false()),
    Column("scope", Text, nullable=False, server_default="full"),  # of its plan's request
    Index("ix_runs_branch", "repository", "branch", "id"),
    Index("ix_runs_ending", "repository", "verdict", "id"),
    Index("ix_runs_code", "commit", "created", "id"),
    Index("ix_runs_time", "repository", "created", "id"),
    sqlite_autoincrement=True,  # an id also names a folder, so none may come back
)

# Apart from `runs`, whose rows are rewritten at each renewal of a lease.
plans = Table(
    "plans",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("plan", LargeBinary, nullable=False),
)

attempts = Table(
    "attempts",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("shard", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("stage", Text, nullable=False),
    Column("folder", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("handle", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("hardware", Text, nullable=False),
    Column("image", Text),
    Column("environment", Text, ForeignKey("environments.digest")),
    Column("node", Text, nullable=False),
    Column("faulty_node", Text, index=True),
    Column("events_end", BigInteger),
    Column("began", Double),
    Column("ended", Double),
    Column("stored", Double),
    Column("driver", Text),
    Column("timed_out", Boolean, nullable=False, server_default=false()),
    Column("pool", Text, nullable=False, server_default=""),
    Column("next_pool", Text, nullable=False, server_default=""),
)

environments = Table(
    "environments",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("packages", Text, nullable=False),
)

tests = Table(
    "tests",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("stage", Text, nullable=False),
    Column("name", Text, nullable=False),
    Index("ix_tests_stage", "repository", "stage"),  # a name can be too long for PostgreSQL's
)
_by_name = Index("ix_tests_name", tests.c.name)


@event.listens_for(tests, "before_create")
def _hash_names(_: Table, connection: Connection, **__: object) -> None:
    """A hash index takes any length. As an argument this would import the dialect for each run."""
    if connection.dialect.name == "postgresql":
        _by_name.dialect_kwargs["postgresql_using"] = "hash"


results = Table(
    "results",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("test", Integer, ForeignKey("tests.id"), primary_key=True),
    Column("position", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("shard", Text, nullable=False),
    Column("details", Text),
    Column("shared", Integer, nullable=False, server_default="0"),
    Index("ix_results_test", "test", "run"),
    sqlite_with_rowid=False,
)

metrics = Table(
    "metrics",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("test", Integer, ForeignKey("tests.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
    Column("unit", Text, nullable=False),
    Column("better", Text),
    Index("ix_metrics_test", "test", "run"),
    sqlite_with_rowid=False,
)

stage_results = Table(
    "stage_results",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("pool", Text, nullable=False),
    Column("hardware", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("shards", Integer, nullable=False),
    Column("verdict", Text, nullable=False),
    Column("tests", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("longest", Double, nullable=False),
    Column("budget", Double),
    Column("queued", Double, nullable=False),
    Column("lost", Double, nullable=False),
    Column("retried", Double, nullable=False),
    Column("reused", Double, nullable=False),
    Column("is_whole", Boolean, nullable=False),
    Column("elsewhere", JSON(none_as_null=True)),
    Column("is_idle", Boolean, nullable=False, server_default=false()),
    Column("other_sizes", JSON(none_as_null=True)),
    sqlite_with_rowid=False,
)

fixture_results = Table(
    "fixture_results",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), nullable=False, index=True),
    Column("stage", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("setups", Integer, nullable=False),
    Column("shared", Boolean, nullable=False, server_default=false()),
)

# What the runs of a day, or of a week, add up to. `cost_totals.py` says what the columns hold.
cost_totals = Table(
    "cost_totals",
    metadata,
    Column("repository", Text, primary_key=True),
    Column("days", Integer, primary_key=True),
    Column("first_day", Integer, primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("hardware", Text, primary_key=True),
    Column("pool", Text, primary_key=True),
    Column("purpose", Text, primary_key=True),
    Column("gpus", Integer, primary_key=True),
    Column("budget", Double),
    Column("sums", LargeBinary, nullable=False),
    Column("fixtures", LargeBinary, nullable=False),
    Column("tests", LargeBinary, nullable=False),
)

imported_files = Table(
    "imported_files",
    metadata,
    Column("repository", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("run", Integer, ForeignKey("runs.id"), nullable=False),
)

slowdowns = Table(
    "slowdowns",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_autoincrement=True,
)

bisections = Table(
    "bisections",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("slowdown", Integer),
    Column("has_ended", Boolean, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_autoincrement=True,
)

# What went into each stage of a run, as one digest, and what a later run can take over from it.
stage_inputs = Table(
    "stage_inputs",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("digest", Text, index=True),
    Column("record", LargeBinary),
)

# Keyed digests of the variables that a run's owners have had, since `resume` may have others.
run_variables = Table(
    "run_variables",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stamps", LargeBinary, nullable=False),
)

# The files of each tree that a stage with units has tested.
trees = Table(
    "trees",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("files", LargeBinary, nullable=False),
)

# What the units that ran in a stage used. `inputs` is a digest of all else that went into it.
unit_records = Table(
    "unit_records",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("inputs", Text, nullable=False, index=True),
    Column("summary", LargeBinary, nullable=False),
    Column("record", LargeBinary),
)

# Why each unit of a run had to run, or need not.
unit_choices = Table(
    "unit_choices",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# The failures that reuse would have hidden. They outlive their runs' results.
misses = Table(
    "misses",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("stage", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("test", Text, nullable=False),
    Column("run", Integer, ForeignKey("runs.id"), nullable=False, index=True),
    Column("passed_in", Integer, nullable=False),
    Column("found", Double, nullable=False),
    Column("cleared", Double),
    Column("cleared_by", Text),
)

# What a stage of a run added to the failures that stand on its tree, and what it lifted.
standing_failures = Table(
    "standing_failures",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# The tests that have passed on a stage, by which lost ones are told.
passed_tests = Table(
    "passed_tests",
    metadata,
    Column("repository", Text, primary_key=True),
    Column("hardware", Text, primary_key=True),
    Column("stage", Text, primary_key=True),
    Column("options", Text, primary_key=True),  # a digest of the command line's, if there are any
    Column("body", LargeBinary, nullable=False),
)

# One row for each item of each field of `History`.
history = Table(
    "history",
    metadata,
    Column("repository", Text, primary_key=True),
    Column("hardware", Text, primary_key=True),
    Column("field", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

# The benchmark metrics that have a limit. They outlive their runs, and lapse by themselves.
past_values = Table(
    "past_values",
    metadata,
    Column("repository", Text, nullable=False),
    Column("branch", Text, nullable=False),
    Column("settings", Text, nullable=False, index=True),
    Column("metric", Text, nullable=False),
    Column("run", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("value", Double, nullable=False),
    Column("merged", Boolean, nullable=False),
)

# The rest is the server's.

inbox = Table(
    "inbox",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("repository", Text, nullable=False),
    Column("event", LargeBinary, nullable=False),
    Column("received", Double, nullable=False),
)

sightings = Table(
    "sightings",
    metadata,
    Column("repository", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Column("head", Text, index=True),  # of a pull request, while it is open
)

pipelines = Table(
    "pipelines",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("pull", Integer, index=True),
    Column("head", Text, nullable=False, index=True),
    Column("purpose", Text, nullable=False),
    Column("order", Text, nullable=False),
    Column("phase", Text, nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("run", Integer, ForeignKey("runs.id"), index=True),
    Column("tested", Text),
    Column("is_full", Boolean, nullable=False),
    Column("stopped", Text),
    Column("tree", Text, index=True),
    Column("patch", Text, index=True),
    Column("conclusion", Text),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("pull", Integer),
    Column("sha", Text),
    Column("body", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("is_due", Boolean, nullable=False, index=True),
    Column("marker", Text, nullable=False),
    Column("comment", BigInteger),
    Column("tried", Double),
    UniqueConstraint("repository", "key", name="uq_outbox"),
)

incidents = Table(
    "incidents",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("is_open", Boolean, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_autoincrement=True,
)

# The pull requests that the bot has opened, or is about to.
repairs = Table(
    "repairs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("repository", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_autoincrement=True,
)

# The pools that an operator has paused.
pauses = Table(
    "pauses",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("who", Text, nullable=False),
    Column("since", Double, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("repository", Text, nullable=False),
    Column("pull", Integer),
    Column("sha", Text, nullable=False, index=True),
    Column("branch", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("ground", Text, nullable=False),
    Column("who", Text),
    Column("run", Integer),
    Column("text", Text, nullable=False),
)
