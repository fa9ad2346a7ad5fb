from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.context import CommandContext
    from testyard.core.planning.which import Explainer


@click.command("which")
@click.argument("tests", metavar="[TEST]...", nargs=-1)
@click.option("--stage", metavar="NAME", help="Say instead what this stage or shard runs.")
@options.site
@options.json_flag
def command(tests: tuple[str, ...], stage: str | None, site: str | None, as_json: bool) -> None:
    """Say where a test runs, or what keeps it out. TEST is an id or part of one."""
    from testyard.cli.context import CommandContext
    from testyard.core.model.request import Request
    from testyard.core.planning.which import Explainer

    if bool(tests) == bool(stage) or "" in tests:
        raise click.UsageError("Give either a TEST or --stage NAME.")
    context = CommandContext(site)
    config, planner = context.config, context.planner(Request())
    explainer = Explainer(config, planner, context.history, context.today)
    if stage:
        _explain_stage(context, explainer, stage, as_json)
    else:
        _explain_tests(context, explainer, tests, as_json)


def _explain_tests(
    context: "CommandContext", explainer: "Explainer", tests: tuple[str, ...], as_json: bool
) -> None:
    from testyard.core.model.errors import UsageError, suggest
    from testyard.core.model.units import count
    from testyard.core.report.as_json import document
    from testyard.core.report.plans import placement_lines

    found = {test: explainer.placements(test) for test in tests}
    if unreadable := explainer.unreadable:
        name, error = next(iter(unreadable.items()))
        message = f"{count(len(unreadable), 'stage')} could not be read, such as {name}"
        click.echo(f"warning: {message}: {error.source}: {error.message}", err=True)
    for test in (test for test in tests if not found[test]):
        fix = suggest(test, explainer.known_names(), "Add it to a list, or try part of its name.")
        raise UsageError(f"no stage or list names a test like {test!r}", fix)
    placements = list(dict.fromkeys(one for group in found.values() for one in group))
    if as_json:
        click.echo(document(placements=placements, unreadable=list(unreadable)))
    else:
        stages = {stage.name: stage for stage in context.config.stages}
        click.echo("\n".join(placement_lines(placements, stages)).rstrip())


def _explain_stage(
    context: "CommandContext", explainer: "Explainer", name: str, as_json: bool
) -> None:
    from testyard.core.model.request import Request, Selection
    from testyard.core.model.units import count
    from testyard.core.report.as_json import document, stage_fields
    from testyard.core.report.plans import stage_lines

    stages = context.planner(Request(selection=Selection(stage_list=(name,)))).selected()
    if as_json:
        click.echo(document(stages=[stage_fields(stage) for stage in stages.values()]))
        return
    for stage in stages.values():
        click.echo("\n".join(stage_lines(stage, entries=True)))
        for block, source, reason in explainer.unmatched_blocks(stage.config):
            entries = count(len(block.entries), "entry", "entries")
            click.echo(f"  no match, {entries}: {reason} ({source})")
