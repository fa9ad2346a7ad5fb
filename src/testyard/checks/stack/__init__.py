"""The group `stack`: versions that disagree within one build, job or matrix cell."""

from pathlib import Path

from testyard.checks.finding import Finding
from testyard.checks.subject import Subject
from testyard.core.config.catalog import Catalog
from testyard.core.model.stage import CONFIG
from testyard.core.workspace.project import Project


def folder_to_read(project: Project) -> Path:
    """With no config, the whole repository: a build takes files from outside its own folder."""
    return project.root if (project.root / CONFIG).exists() else project.top or project.root


def check_stack(subject: Subject, catalog: Catalog) -> list[Finding]:
    from testyard.checks.stack.rules import findings_of
    from testyard.core.workspace.views import WorkingTree
    from testyard.stack.survey import Survey

    return findings_of(Survey(WorkingTree(subject.root), catalog.stack))
