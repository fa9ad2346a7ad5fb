"""The workflow of `init --github`: one job plans, a matrix runs the shards, and one job merges."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from msgspec import Struct

from testyard.core.config.project import ProjectConfig
from testyard.core.engine.saved_plan import only_shard, refuse_built_image
from testyard.core.engine.start import check_runnable
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan
from testyard.core.model.units import some_of
from testyard.core.report.job_levels import gpu_runner, levels_of
from testyard.core.workspace import git
from testyard.importers.init.dependencies import DEFAULT_PYTHON, dependencies_of
from testyard.importers.init.source import own_source
from testyard.importers.init.survey import Survey

PATH = ".github/workflows/testyard.yml"
_SHARDS = 4


class Workflow(Struct, frozen=True):
    text: str
    notes: tuple[str, ...]


def workflow_of(survey: Survey, config: ProjectConfig, plan: Plan, widest: Plan) -> Workflow:
    """`plan` holds each stage that a change could select, and `widest` each that a flag could."""
    _refuse_what_it_cannot_run(config, plan)
    source, dependencies = own_source(), dependencies_of(survey)
    on_gpus = [name for stage in plan.stages if (name := gpu_runner(stage))]
    # GitHub's expressions have taken the braces.
    jinja = Environment(
        *("<%", "%>", "<<", ">>"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    jinja.filters["yaml"] = _yaml
    text = jinja.from_string(files(__package__).joinpath("workflow.yml.j2").read_text()).render(
        branch=_default_branch(survey),
        folder=str(survey.root.relative_to(survey.top)),
        source=source,
        own_python=DEFAULT_PYTHON,
        dependencies=dependencies,
        shards=_SHARDS,
        levels=max([1, *levels_of(widest).values()]),
        secrets=sorted(config.secrets),
        submodules=config.checkout.submodules and (survey.top / ".gitmodules").exists(),
        lfs=config.checkout.lfs,
    )
    notes = [
        f"The shards install the tests' packages with: {' && '.join(dependencies.commands())}",
        *_notes(survey, config, plan, on_gpus),
    ]
    if not source:
        notes.append(
            "The workflow cannot run until it knows where to get testyard. Set the repository's "
            "variable TESTYARD_SOURCE to git+https://HOST/OWNER/testyard@COMMIT."
        )
    return Workflow(text, tuple(notes))


def _refuse_what_it_cannot_run(config: ProjectConfig, plan: Plan) -> None:
    for stage in plan.stages:
        try:
            if stage.config.requires_label:
                raise UsageError(f"{stage.name} waits for a label, which only the bot can see")
            refuse_built_image(plan, stage)
            for shard in stage.shards if stage.benchmarks else stage.shards[:1]:
                check_runnable(only_shard(plan, shard.name))
        except UsageError as error:
            fix = "Nothing was written. Give that stage another tier, or use `testyard run` for it."
            message = f"a job of GitHub Actions cannot run this: {error.message}"
            raise UsageError(message, fix, config.definition(stage.config).source) from None


def _notes(survey: Survey, config: ProjectConfig, plan: Plan, pools: list[str]) -> Iterator[str]:
    planned = {stage.name for stage in plan.stages}
    if others := [stage.name for stage in config.stages if stage.name not in planned]:
        yield f"These stages run only if you add flags to its `testyard plan`: {some_of(others)}."
    if pools:
        yield f"Shards with GPUs wait for a runner with their pool's label: {some_of(pools, 10)}."
    elif survey.gpu_test_files:
        yield "Its runners have no GPU. For tests that need one, give their stage a pool with GPUs."
    if not survey.in_git:
        yield "This is no git repository yet. GitHub reads .github only at a repository's top."


def _default_branch(survey: Survey) -> str:
    of_origin = git.git(survey.top, "symbolic-ref", "--short", "-q", "refs/remotes/origin/HEAD")
    usual = (one for one in ("main", "master") if git.commit_of(survey.top, f"refs/heads/{one}"))
    name = (of_origin or "").removeprefix("origin/") or next(usual, git.branch_of(survey.top))
    return re.sub(r"[+!]", r"\\\g<0>", name or "main")  # GitHub takes it for a pattern.


def _yaml(text: str) -> str:
    if "${{" in text or not text.isprintable():
        raise UsageError(f"a workflow cannot hold the name {text!a}", "Rename it.")
    return json.dumps(text, ensure_ascii=False)
