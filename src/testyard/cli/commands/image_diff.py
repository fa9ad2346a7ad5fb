import click

from testyard.cli import options


@click.command("image-diff")
@click.argument("before", metavar="REV")
@click.argument("after", metavar="REV")
@options.json_flag
def command(before: str, after: str, as_json: bool) -> None:
    """Say what changed in each image between two commits, and which of them CI builds."""
    from pathlib import Path

    from testyard.core.report.as_json import document
    from testyard.core.workspace.project import Project
    from testyard.stack.files import folder_to_read
    from testyard.stack.report import difference_fields, difference_lines
    from testyard.stack.revisions import image_differences

    differences = image_differences(folder_to_read(Project(Path.cwd())), before, after)
    if as_json:
        click.echo(document(builds=list(map(difference_fields, differences))))
    else:
        click.echo("\n".join(difference_lines(differences)))
