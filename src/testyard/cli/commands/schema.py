from importlib.resources import files

import click


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of testyard.toml, for editors."""
    click.echo(files("testyard").joinpath("testyard.schema.json").read_text(), nl=False)
