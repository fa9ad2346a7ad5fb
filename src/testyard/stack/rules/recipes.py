"""Faults in how things are built: files that are not there, arguments that nothing takes."""

import posixpath
import re
from collections.abc import Iterator

from testyard.core.model.diagnostic import Level
from testyard.core.model.errors import Source, suggest
from testyard.stack.disk import CHECKOUT
from testyard.stack.environment import Environment
from testyard.stack.files import Repository
from testyard.stack.rules.claims import Claim
from testyard.stack.survey import Survey
from testyard.stack.text import Text
from testyard.worker.ids import matches_name

_SCRIPTS = (
    r"(?i)\.(sh|bash|sbatch|slurm|groovy|mk)$|(docker|jenkins|make)file[^/]*$|^\.git.*\.ya?ml$"
)
_MAKERS = r"(?i)\.(sh|bash|groovy|mk|ya?ml)$|(jenkins|make|just)file[^/]*$|\.gitignore$"
_FIRST_FOUND = re.compile(r"\|\s*head\s+(-n\s*|-)1\b|-print\s+-quit")


def missing_in_image(
    environment: Environment, dockerfile: str, repository: Repository
) -> Iterator[Claim]:
    for install in environment.installs:
        for one in install.missing if not install.guards else ():
            message = (
                f"{one.name} is not in the image: nothing in {dockerfile} puts it at {one.path} "
                f"before {install.source} needs it"
            )
            level = Level.ERROR if one.is_certain else Level.WARNING
            if one.lacking:
                maker = _maker(one.lacking, repository, install.source.path)
                if maker and not maker.endswith((".md", ".rst")):
                    continue
                message = f"{dockerfile} copies {one.lacking}, which the repository lacks"
                level = Level.WARNING if maker else Level.ERROR
            yield Claim(
                "missing-include", level, one.name.at(0), message, one.name, (install.source,)
            )


def _maker(path: str, repository: Repository, user: str) -> str | None:
    """A file that names it other than to install it, and so may make it before the build."""
    name = posixpath.basename(path)
    for file in (*repository.named(_MAKERS), *repository.named(r"(?i)(^|/)readme\.(md|rst)$")):
        lines = repository.content(file).splitlines() if file != user else ()
        if any(name in line and " install " not in line for line in lines):
            return file
    return None


def missing_in_repository(environment: Environment, in_images: set[Source]) -> Iterator[Claim]:
    """A build may put files side by side that lie apart in the repository."""
    for one in (one for install in environment.installs for one in install.missing):
        if one.path.startswith(f"{CHECKOUT}/") and one.name.at(0) not in in_images:
            message = (
                f"this includes {one.path.removeprefix(f'{CHECKOUT}/')}, which the repository lacks"
            )
            yield Claim("missing-include", Level.ERROR, one.name.at(0), message, one.name)


def unused_arguments(survey: Survey) -> Iterator[Claim]:
    asked = [(build, request) for build in survey.builds for request in build.origins]
    # One line may serve several Dockerfiles, and needs to suit only one.
    taken = {
        (name, name.at(0))
        for build, request in asked
        for name, _ in request.args
        if name not in build.undeclared
    }
    for build, request in asked:
        for name, _ in request.args:
            if (name, name.at(0)) not in taken:
                declared = survey.dockerfile(request.dockerfile).arguments
                message = f"{request.dockerfile} declares no ARG {name}, so this value is ignored"
                hint = suggest(name, declared, " ") if declared else ""
                message = f"{message}. {hint}".rstrip(". ")
                others = (request.source, build.request.source)
                yield Claim("unused-build-arg", Level.WARNING, name.at(0), message, name, others)


def image_claims(survey: Survey, bases: list[Text]) -> Iterator[Claim]:
    named = [one.value for one in survey.assignments if one.is_image]
    for image in (*bases, *named):
        for pattern in survey.settings.staging:
            if matches_name(pattern, image):
                source = image.at(max(0, image.find(max(pattern.split("*"), key=len))))
                message = f"{image} is a staging image ({pattern}); use a released one"
                yield Claim("staging-image", Level.WARNING, source, message, image, (image.source,))
    for image in filter(survey.facts.unknown_release, bases):
        message = (
            f"{image} is not in the table, so its CUDA is unknown. Add it under [[stack.image]]"
        )
        yield Claim(
            "unknown-version", Level.NOTE, image.cut(image.rfind(":") + 1).at(0), message, image
        )


def arbitrary_wheels(survey: Survey) -> Iterator[Claim]:
    repository = survey.repository
    for path in repository.named(_SCRIPTS):
        if ".whl" not in repository.content(path):
            continue
        for line in repository.text(path).pieces(r"(?:\\\n|[^\n])+"):
            start, first = re.search(r"\bfind\s", line), _FIRST_FOUND.search(line)
            if not start or not first or line.lstrip().startswith(("#", "//")):
                continue
            command = line[start.start() : first.start()]
            if ".whl" in command and not re.search(r"\bsort\b|;|&&", command):
                message = (
                    "find lists wheels in no set order, so with several there this takes any one. "
                    "Name the wheel, or fail unless there is exactly one"
                )
                subject = " ".join(command.split())
                yield Claim(
                    "arbitrary-wheel", Level.WARNING, line.at(start.start()), message, subject
                )
