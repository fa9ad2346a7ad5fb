"""Holds everything that a survey found against every rule."""

from collections.abc import Iterator
from dataclasses import replace

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import Build
from testyard.stack.pins import index_cuda
from testyard.stack.rules.claims import Claim, settle
from testyard.stack.rules.couplings import coupling_claims
from testyard.stack.rules.cuda import cell_claims, cuda_claims
from testyard.stack.rules.recipes import (
    arbitrary_wheels,
    image_claims,
    missing_in_image,
    missing_in_repository,
    unused_arguments,
)
from testyard.stack.rules.torch import torch_claims
from testyard.stack.survey import Survey


def diagnostics_of(survey: Survey) -> list[Diagnostic]:
    return settle(_claims(survey), survey.repository)


def _claims(survey: Survey) -> Iterator[Claim]:
    repository, facts = survey.repository, survey.facts
    stages = [stage for build in survey.builds for stage in build.stages.values()]
    included = {line for stage in stages for one in stage.installs for line in one.included}
    for setup in survey.setups:
        environment = setup.environment
        with repository.reading(setup.source):
            yield from (cell_claims if setup.kind == "cell" else cuda_claims)(environment, facts)
            yield from torch_claims(environment, facts)
        if setup.source.path.endswith((".txt", ".in")):
            yield from missing_in_repository(environment, included)
    for build in survey.builds:
        with repository.reading(build.request.source):
            claims = _build_claims(build, survey)
            if build.request.is_guess:
                yield from _in_mode(claims, build, survey)
            else:
                yield from map(_as_warning, claims) if _is_overridden(build, survey) else claims
    yield from unused_arguments(survey)
    environments = (*stages, *(setup.environment for setup in survey.setups))
    yield from image_claims(survey, [one.base for one in environments if one.base])
    yield from arbitrary_wheels(survey)
    for coupling in survey.settings.couplings:
        yield from coupling_claims(coupling, repository)
    notes = {(source.path, reason): source for source, reason in repository.unreadable.items()}
    for (_, reason), source in notes.items():
        yield Claim("unreadable", Level.NOTE, source, f"not checked in full: {reason}", reason)


def _build_claims(build: Build, survey: Survey) -> Iterator[Claim]:
    for environment in build.stages.values():
        yield from cuda_claims(environment, survey.facts)
        yield from torch_claims(environment, survey.facts)
        yield from missing_in_image(environment, build.request.dockerfile, survey.repository)


def _in_mode(claims: Iterator[Claim], build: Build, survey: Survey) -> Iterator[Claim]:
    """If the same script has an index for the defaults too, the mode may be for another base."""
    key = build.request.dockerfile, build.target
    plain = (
        b for b in survey.builds if (b.request.dockerfile, b.target) == key and not b.request.args
    )
    installs = (one for b in plain for stage in b.stages.values() for one in stage.installs)
    choosers = {one.source.path for one in installs if any(map(index_cuda, one.indexes))}
    for claim in claims:
        is_sure = claim.rule == "cuda-mismatch" and claim.others[0].path not in choosers
        if is_sure or claim.rule == "torch-companion":
            yield replace(claim, message=f"{claim.message} (with {build.request.origin})")


def _is_overridden(build: Build, survey: Survey) -> bool:
    """The defaults of an image that CI builds with other arguments, all of them known."""
    key = build.request.dockerfile, build.target
    real = [
        one for one in survey.builds if one.by_ci and (one.request.dockerfile, one.target) == key
    ]
    is_known = all(value.known for one in real for _, value in one.request.args)
    return bool(real) and is_known and not build.request.origin


def _as_warning(claim: Claim) -> Claim:
    if claim.level is not Level.ERROR:
        return claim
    message = f"{claim.message} (with the Dockerfile's defaults, which CI does not use)"
    return replace(claim, level=Level.WARNING, message=message)
