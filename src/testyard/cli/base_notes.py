"""For a run with `--base`: what a pull request's comment would say of the base."""

from msgspec import structs

from testyard.core.model.results import Remark, Report, Severity
from testyard.core.model.run import Run
from testyard.core.model.units import count
from testyard.core.store.database import Database
from testyard.core.workspace.git import Lineage, commit_of
from testyard.slowdowns.comparison import shared_failures, shifts
from testyard.slowdowns.queries import stage_runs
from testyard.slowdowns.report import shift
from testyard.slowdowns.series import along

_LISTED = 20


def with_base_notes(database: Database, run: Run, report: Report) -> Report:
    """From the earlier runs of the base and of the commits before it. No verdict changes."""
    repository, base = run.provenance.repository, run.provenance.base
    if not (base and run.root.is_dir() and commit_of(run.root, base)):
        return report
    with database.read() as connection:
        earlier = [one for one in stage_runs(connection, repository) if one.run < run.id]
        of_base = [one for own in along(Lineage(run.root, base), earlier).values() for one in own]
        compared = (connection, repository, of_base, run.plan, report.tests)
        failures = [f"{one.id} (run {number})" for one, number in shared_failures(*compared)]
        moved = [f"{one.test}: {shift(one.before, one.after, 's')}" for one in shifts(*compared)]
    notes = {
        f"the base fails {len(failures):,} of these tests too": failures,
        f"clearly slower or faster than on the base: {count(len(moved), 'test')}": moved,
    }
    remarks = (
        Remark(Severity.NOTE, message, detail="\n".join(lines[:_LISTED]))
        for message, lines in notes.items()
        if lines
    )
    return structs.replace(report, remarks=(*report.remarks, *remarks))
