import contextlib
import sys
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.cli.context import CommandContext
    from testyard.core.model.request import Request
    from testyard.slowdowns.model import Question
    from testyard.slowdowns.sampler import CommitSampler

_EXIT_INCONCLUSIVE = 3


@click.command("bisect", cls=options.PytestCommand)
@click.argument("test", required=False)
@click.option("--good", metavar="REV", help="A commit from before the change.")
@click.option("--bad", metavar="REV", help="A commit from after the change. Default: HEAD.")
@click.option("--suspect", metavar="REV", help="Only test whether reverting this commit helps.")
@click.option("--slowdown", metavar="ID", type=options.ID, help="Bisect this slowdown's test.")
@click.option("--stage", metavar="NAME", help="Where to run the test, if several stages list it.")
@click.option("--failure", is_flag=True, help="Look for a failure, even a flaky one.")
@click.option("--metric", metavar="NAME", help="Measure this instead of the duration.")
@click.option("--better", type=click.Choice(["higher", "lower"]), help="The metric's direction.")
@click.option("--fixture", metavar="NAME", help="Measure this shared fixture of the test.")
@click.option(
    "--max-samples",
    metavar="N",
    type=click.IntRange(1, 10_000),
    help="Stop after N samples. Default: 150, or 250 for a failure.",
)
@options.duration_option("--budget", "Stop before it has used this much GPU time, as in 8h.")
@click.option("--restart", is_flag=True, help="Start over, even if this bisection is unfinished.")
@options.duration_option("--timeout", "The time limit for each sample of the test.")
@options.python
@options.site
@options.json_flag
def command(as_json: bool, restart: bool, **chosen: Any) -> None:
    """Find the commit that made a test slow, a metric worse or a test fail, and confirm it.

    It runs only TEST, in private checkouts. Without --good it takes the range from the test's
    slowdown. Exits with 0 for culprit or environment, and with 3 for inconclusive.
    """
    from msgspec import structs

    from testyard.cli.context import CommandContext
    from testyard.cli.investigation import run_bisection, sampler_of
    from testyard.cli.runs import Interruption
    from testyard.core.model.request import Request
    from testyard.core.report.as_json import document
    from testyard.core.workspace.project import require_python
    from testyard.slowdowns.questions import begin
    from testyard.slowdowns.report import answer_lines, bisection_fields

    _check_flags(chosen)
    context = CommandContext(chosen["site"])
    sampler, python, budget = sampler_of(context), chosen["python"], chosen["budget"]
    request = Request(
        pytest_args=chosen["pytest_args"],
        timeout=chosen["timeout"],
        python=python and require_python(python, context.project.start),
        site=chosen["site"],
    )
    question, slowdown = _question(context, sampler, request, chosen)
    question = structs.replace(
        question,
        request=request,
        max_samples=chosen["max_samples"],
        max_gpu_hours=budget and budget / 3600,
    )
    bisection = run_bisection(
        sampler, begin(sampler.starter, question, slowdown, restart), Interruption()
    )
    assert bisection.answer
    lines = [document(**bisection_fields(bisection))] if as_json else answer_lines(bisection)
    click.echo("\n".join(lines))
    sys.exit(_EXIT_INCONCLUSIVE if bisection.answer.conclusion == "inconclusive" else 0)


def _check_flags(chosen: dict[str, Any]) -> None:
    if not (chosen["test"] or chosen["slowdown"]):
        raise click.UsageError("Name a TEST, or a finding with --slowdown.")
    own = ("test", "stage", "failure", "metric", "fixture")
    if chosen["slowdown"] and any(chosen[name] for name in own):
        raise click.UsageError("--slowdown names the test and what to measure, so give neither.")
    if sum(bool(chosen[name]) for name in ("failure", "metric", "fixture")) > 1:
        raise click.UsageError("Give only one of --failure, --metric and --fixture.")
    if chosen["better"] and not chosen["metric"]:
        raise click.UsageError("--better needs --metric.")


def _question(
    context: "CommandContext", sampler: "CommitSampler", request: "Request", chosen: dict[str, Any]
) -> tuple["Question", int | None]:
    """The question that the flags ask, and the slowdown that it is about, if there is one."""
    from msgspec import structs

    from testyard.cli.investigation import scan_history
    from testyard.core.model.errors import UsageError
    from testyard.core.workspace.git import resolve_commit
    from testyard.slowdowns.model import Question, Symptom
    from testyard.slowdowns.questions import choose_question, locate, question_of_slowdown

    names = ("good", "bad", "suspect")
    commits = {
        name: resolve_commit(sampler.starter.folder, chosen[name]) for name in names if chosen[name]
    }
    slowdowns, test = scan_history(context).slowdowns, chosen["test"]
    if not test:
        question = question_of_slowdown(sampler.starter, chosen["slowdown"])
        return structs.replace(question, **commits), chosen["slowdown"]
    path, stages = None, context.config.stages
    with contextlib.suppress(UsageError):  # a stage's name, or a file that is gone by now
        roots = dict.fromkeys(root for one in stages for root in (one.root, *one.roots.values()))
        path = context.project.target(test, list(roots))
    symptom: Symptom = (
        "failure" if chosen["failure"] else "metric" if chosen["metric"] else "duration"
    )
    asked = Question(
        test=test,
        stage="",  # `locate` fills in this and the hardware
        hardware="",
        good=commits.get("good", ""),
        bad=commits.get("bad") or resolve_commit(sampler.starter.folder, "HEAD"),
        suspect=commits.get("suspect"),
        symptom=symptom,
        may_be_failure=symptom == "duration" and not chosen["fixture"],
        metric=chosen["metric"] or "",
        fixture=chosen["fixture"] or "",
        unit="s" if symptom == "duration" else "",
        better=chosen["better"] or (None if chosen["metric"] else "lower"),
        request=request,
    )
    candidates = locate(sampler, asked, path, chosen["stage"])
    return choose_question(sampler.starter, slowdowns, candidates, has_own_bad="bad" in commits)
