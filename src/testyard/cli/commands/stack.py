import sys

import click

from testyard.cli import options


@click.command("stack")
@click.option("--live", is_flag=True, help="Compare the tests' real environment with the pins.")
@options.python
@options.site
@options.json_flag
def command(live: bool, python: str | None, site: str | None, as_json: bool) -> None:
    """Show the CUDA, torch and Python of each image build, with file and line."""
    from testyard.checks.report import diagnostic_fields, diagnostic_lines
    from testyard.cli.context import CommandContext
    from testyard.core.model.diagnostic import Level
    from testyard.core.model.errors import UsageError
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line
    from testyard.core.workspace.project import require_python
    from testyard.core.workspace.tree import WorkingTree
    from testyard.features import features_of
    from testyard.stack.files import folder_to_read
    from testyard.stack.inventory import Inventory, stacks_of
    from testyard.stack.live import live_diagnostics, probe
    from testyard.stack.report import installed_lines, stack_fields, stack_lines

    if python and not live:
        raise click.UsageError("--python goes with --live.")
    context = CommandContext(site)
    inventory = Inventory(
        WorkingTree(folder_to_read(context.project)), features_of(context.config).stack
    )
    stacks = stacks_of(inventory)
    for source, reason in inventory.repository.unreadable.items():
        click.echo(one_line(f"{source}: note: not read in full: {reason}"), err=True)
    fields: dict[str, object] = {
        "builds": [stack_fields(one) for one in stacks if one.kind == "image"],
        "elsewhere": [stack_fields(one) for one in stacks if one.kind != "image"],
    }
    lines, findings = list(stack_lines(stacks)), []
    if live:
        configured = next((stage.python for stage in context.config.stages if stage.python), None)
        folder = context.project.start if python else context.project.root
        python = require_python(python or configured or context.starter.python, folder)
        installed = probe(python)
        if not installed:
            raise UsageError(f"{python} gave no answer", "Try `import torch` in it to see why.")
        findings = list(live_diagnostics(installed, python, inventory))
        fields |= {"live": installed, "findings": list(map(diagnostic_fields, findings))}
        lines += [*installed_lines(python, installed), *diagnostic_lines(findings)]
    click.echo(document(**fields) if as_json else "\n".join(lines).rstrip())
    sys.exit(1 if any(one.severity is Level.ERROR for one in findings) else 0)
