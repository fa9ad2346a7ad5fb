"""The group `stack`: versions that disagree within one build, job or matrix cell."""

from pathlib import Path

from testyard.catalog.catalog import CONFIG, Catalog
from testyard.checks.subject import Subject
from testyard.model.finding import Finding
from testyard.workspace.project import Project


def folder_to_read(project: Project) -> Path:
    """With no config, the whole repository: a build takes files from outside its own folder."""
    return project.root if (project.root / CONFIG).exists() else project.top or project.root


def check_stack(subject: Subject, catalog: Catalog) -> list[Finding]:
    from testyard.checks.stack.rules import findings_of
    from testyard.images.survey import Survey
    from testyard.workspace.views import WorkingTree

    return findings_of(Survey(WorkingTree(subject.root), catalog.stack))
