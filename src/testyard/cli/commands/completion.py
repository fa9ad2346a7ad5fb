import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script for shell completion.

    For bash, add this to ~/.bashrc: eval "$(testyard completion bash)"
    """
    completion = get_completion_class(shell)
    assert completion
    script = completion(context.find_root().command, {}, "testyard", "_TESTYARD_COMPLETE").source()
    click.echo(script)
