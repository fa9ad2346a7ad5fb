import click

from testyard.cli import options


@click.command("image-diff")
@click.argument("before", metavar="REV")
@click.argument("after", metavar="REV")
@options.json_flag
def command(before: str, after: str, as_json: bool) -> None:
    """Say what changed in each image between two commits, and which of them CI builds."""
    from pathlib import Path

    from testyard.catalog.catalog import CONFIG
    from testyard.checks.stack.revisions import image_differences
    from testyard.report.as_json import document
    from testyard.report.images import difference_fields, difference_lines
    from testyard.workspace.project import Project

    project = Project(Path.cwd())
    has_config = (project.root / CONFIG).exists()
    folder = project.root if has_config else project.top or project.start
    differences = image_differences(folder, before, after)
    if as_json:
        click.echo(document(builds=list(map(difference_fields, differences))))
    else:
        click.echo("\n".join(difference_lines(differences)))
