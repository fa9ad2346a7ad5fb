"""The command line. Each module in `commands/` parses its flags, calls the core, and prints.

`context.py` holds what the commands start from, and `runs.py` follows a run to its verdict. A
command imports what is slow only when it runs, so that `--help` stays quick.
"""

import atexit
import gc
import importlib
import io
import itertools
import pkgutil
import sys
from typing import Any

import click

from testyard import __version__
from testyard.cli import commands

COMMANDS = {
    module.name.strip("_").replace("_", "-"): f"{commands.__name__}.{module.name}"
    for module in pkgutil.iter_modules(commands.__path__)
}
EXIT_MISUSE = 2
EXIT_CANCELLED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(COMMANDS[cmd_name])
        command: click.Command = module.command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not ctx.resilient_parsing and args[0] not in COMMANDS and not args[0].startswith("-"):
            from testyard.core.model.errors import suggest

            ctx.fail(f"No such command {args[0]!r}. {suggest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        from testyard.cli.github_actions import annotate, is_step, printing_only_text
        from testyard.core.model.errors import UsageError
        from testyard.core.report.text import printable
        from testyard.core.report.workflow_commands import Annotation

        wants_json = "--json" in itertools.takewhile(lambda word: word != "--", ctx.args)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(
                encoding="utf-8" if wants_json else None, errors="backslashreplace"
            )
        ctx.with_resource(printing_only_text())
        try:
            return super().invoke(ctx)
        except UsageError as error:
            label = click.style("error:", fg="red", bold=True)
            click.echo(f"{label} {printable(str(error))}", err=True)
            if is_step() and ctx.invoked_subcommand in ("plan", "run", "merge"):
                annotate([Annotation("error", "testyard", str(error))], err=True)
            if wants_json:
                from testyard.core.report.as_json import document

                click.echo(document(error=printable(str(error))))
            sys.exit(EXIT_MISUSE)
        except KeyboardInterrupt:
            sys.exit(EXIT_CANCELLED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="testyard", message="%(prog)s %(version)s")
def main() -> None:
    """Continuous integration for repositories whose tests need GPUs.

    Start with `testyard run` in a project that has pytest tests. It needs no configuration.
    """
    # Imports, plans and results are many objects and little garbage, and none needs finalising.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
