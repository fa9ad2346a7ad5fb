"""The group `stack` of `testyard check`: versions that disagree within one build, job or cell.

`check_stack` holds an `Inventory` against `_RULES`, and drops what a comment silences. `checks`
calls it for the working tree, and `stack.revisions` for a commit.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, suggest
from testyard.stack.environment import Build
from testyard.stack.files import RepositoryFiles
from testyard.stack.inventory import Inventory, index_cuda
from testyard.stack.rules import builds
from testyard.stack.rules.companions import check_companions
from testyard.stack.rules.cuda import check_cell, check_cuda
from testyard.stack.rules.torch import check_torch
from testyard.stack.text import shown

_SILENCE = re.compile(r"(?:#|//)\s*testyard:\s*ignore\b(?:\[([^\]]*)\])?[\s:-]*(.*)")


def _environments(inventory: Inventory) -> Iterator[Diagnostic]:
    """The rules that hold within each job, matrix cell, file and image."""
    repository, facts = inventory.repository, inventory.facts
    stages = [stage for build in inventory.builds for stage in build.stages.values()]
    included = {line for stage in stages for one in stage.installs for line in one.included}
    jobs = (one.environment for one in inventory.setups if one.kind == "job")
    installs = (one for environment in (*stages, *jobs) for one in environment.installs)
    installed = {package.source for one in installs for package in one.packages}
    for setup in inventory.setups:
        environment = setup.environment
        is_list = setup.source.path.endswith((".txt", ".in"))
        with repository.reading(setup.source):
            yield from (check_cell if setup.kind == "cell" else check_cuda)(environment, facts)
            yield from check_torch(environment, facts)
            # A command that installs a list may add indexes and pins, so it has the last word.
            found = check_companions(environment, inventory)
            yield from (one for one in found if not is_list or one.source not in installed)
        if is_list:
            yield from builds.missing_in_repository(environment, included)
    for build in inventory.builds:
        key = build.request.dockerfile, build.target
        variants = [one for one in inventory.builds if (one.request.dockerfile, one.target) == key]
        with repository.reading(build.request.source):
            found = _in_build(build, inventory)
            if build.request.is_guess:
                yield from _in_mode(found, build, variants)
            else:
                yield from map(_as_warning, found) if _is_overridden(build, variants) else found


def _in_build(build: Build, inventory: Inventory) -> Iterator[Diagnostic]:
    dockerfile = build.request.dockerfile
    for environment in build.stages.values():
        yield from check_cuda(environment, inventory.facts)
        yield from check_torch(environment, inventory.facts)
        yield from check_companions(environment, inventory)
        yield from builds.missing_in_image(environment, dockerfile, inventory.repository)


def _in_mode(
    found: Iterator[Diagnostic], build: Build, variants: list[Build]
) -> Iterator[Diagnostic]:
    """If the same script has an index for the defaults too, the mode may be for another base."""
    stages = (stage for one in variants if not one.request.args for stage in one.stages.values())
    installs = (one for stage in stages for one in stage.installs)
    choosers = {one.source.path for one in installs if any(map(index_cuda, one.all_indexes))}
    for one in found:
        is_sure = one.rule == "cuda-mismatch" and one.related[0].path not in choosers
        if is_sure or one.rule == "torch-companion":
            yield replace(one, message=f"{one.message} (with {build.request.origin})")


def _is_overridden(build: Build, variants: list[Build]) -> bool:
    """The defaults of an image that CI builds with other arguments, all of them known."""
    real = [one for one in variants if one.by_ci]
    is_known = all(value.known for one in real for _, value in one.request.args)
    return bool(real) and is_known and not build.request.origin


def _as_warning(diagnostic: Diagnostic) -> Diagnostic:
    if diagnostic.severity is not Level.ERROR:
        return diagnostic
    message = f"{diagnostic.message} (with the Dockerfile's defaults, which CI does not use)"
    return replace(diagnostic, severity=Level.WARNING, message=message)


def _unreadable(inventory: Inventory) -> Iterator[Diagnostic]:
    unreadable = inventory.repository.unreadable
    notes = {(source.path, reason): source for source, reason in unreadable.items()}
    for (_, reason), source in notes.items():
        yield Diagnostic("unreadable", Level.NOTE, source, f"not checked in full: {reason}", reason)


# Each function, with the names that it reports. A comment can silence only these.
_RULES: dict[Callable[[Inventory], Iterable[Diagnostic]], tuple[str, ...]] = {
    _environments: (
        *("cuda-mismatch", "cuda-build", "torch-companion", "torch-python", "torch-replaced"),
        *("unpinned-companion", "unknown-version", "missing-include"),
        *("companion-index", "companion-wheel"),
    ),
    builds.unused_arguments: ("unused-build-arg",),
    builds.doubtful_images: ("staging-image", "unknown-version"),
    builds.arbitrary_wheels: ("arbitrary-wheel",),
    builds.broken_couplings: ("coupling",),
    _unreadable: ("unreadable",),  # last, since the others read the files
}


def check_stack(inventory: Inventory) -> list[Diagnostic]:
    """Many builds share a line. It is reported once, as gravely as any of them has it."""
    repository = inventory.repository
    found = [one for rule in _RULES for one in rule(inventory)]
    kept: dict[object, Diagnostic] = {}
    for one in sorted(found, key=lambda one: list(Level).index(one.severity)):
        if repository.is_excluded(one.source.path):
            continue
        places = (place for place in (one.source, *one.related) if place.line)
        is_silenced = False
        for source, rules, reason in (c for at in places for c in _comments(at, repository)):
            if problem := _problem(rules, reason):
                kept[source] = Diagnostic("bad-silence", Level.WARNING, source, problem, problem)
            is_silenced |= bool(reason) and one.rule in rules
        if not is_silenced:
            plain = replace(one, message=shown(one.message), identity=shown(one.identity))
            kept.setdefault((one.rule, one.source, plain.identity), plain)
    return sorted(kept.values(), key=lambda one: (one.source, one.rule, one.message))


def _problem(rules: list[str], reason: str) -> str | None:
    if not rules or not reason:
        return "this silences nothing. Write: testyard: ignore[RULE] the reason"
    known = {name for names in _RULES.values() for name in names}
    unknown = next((rule for rule in rules if rule not in known), None)
    return unknown and f"there is no rule {unknown!r} to silence. {suggest(unknown, known)}"


def _comments(
    source: Source, repository: RepositoryFiles
) -> Iterator[tuple[Source, list[str], str]]:
    """On the line, or in the comments above it, or above the start of a continued line."""
    lines = repository.content(source.path).split("\n")[: source.line]
    for number, line in reversed(list(enumerate(lines, 1))):
        is_comment = line.lstrip().startswith(("#", "//"))
        if number != source.line and not is_comment and not line.rstrip().endswith("\\"):
            break
        if found := _SILENCE.search(line):
            rules = re.findall(r"[\w-]+", found[1] or "")
            yield Source(source.path, number), rules, found[2].strip()
