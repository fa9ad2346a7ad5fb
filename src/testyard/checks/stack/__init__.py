"""The group `stack`: versions that disagree within one build, job or matrix cell."""

from testyard.catalog.catalog import Catalog
from testyard.checks.subject import Subject
from testyard.model.finding import Finding


def check_stack(subject: Subject, catalog: Catalog) -> list[Finding]:
    from testyard.checks.stack.rules import findings_of
    from testyard.images.survey import Survey
    from testyard.workspace.views import WorkingTree

    return findings_of(Survey(WorkingTree(subject.root), catalog.stack))
