"""Wheels for one CUDA in an environment that has another."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.stack.conda import cudas_of
from testyard.stack.environment import Install, StackEnvironment
from testyard.stack.facts import Facts, cuda_of
from testyard.stack.inventory import index_cuda, wanted
from testyard.stack.origins import indexes_of
from testyard.stack.resolution import is_beside, newest_torch
from testyard.stack.settings import TorchRelease
from testyard.stack.shell.commands import UNPARSED
from testyard.stack.text import Text

_IN_NAME = re.compile(r"[-_](cu(?:da)?1\d[\dx]?)(?=$|[-_\s\[=<>~!;@])")
_IN_VERSION = re.compile(r"(?:\+|%2B)(cu1\d\d?)(?!\d)")
# A branch on one of these may well be the one for the other CUDA.
_ABOUT_CUDA = re.compile(
    rf"(?i)cuda|nvcc|nvidia|cu_?\d|torch_?(ver|index|back)|driver|major|\b1[1-9]|{UNPARSED}"
)
_ABOUT_CPU = re.compile(r"x86_64|amd64|aarch64|arm64")


class Mention(Struct, frozen=True):
    cuda: str  # as 12.8, or 12 where only the major is said
    what: str
    source: Source
    install: Install | None = None

    @property
    def major(self) -> str:
        return self.cuda.partition(".")[0]


def check_cuda(environment: StackEnvironment, facts: Facts) -> Iterator[Diagnostic]:
    held = list(held_in(environment, facts))
    mentions = [one for install in environment.installs for one in mentions_in(install)]
    if not all(toolkit.known for toolkit in environment.toolkits):
        return
    for mention in mentions:
        install = mention.install
        assert install
        # With no toolkit to compare with, the first mention of the same command stands for it.
        conda = _from_conda(install, environment)
        own = [*conda, *held] or [one for one in mentions if one.install is install][:1]
        if any(one.cuda.startswith(mention.cuda) or one.cuda == mention.major for one in own):
            continue
        is_minor = any(one.major == mention.major for one in own)
        # NVIDIA's wheels are the libraries that torch brings along, whatever conda has installed.
        is_apart = mention.what.startswith("nvidia-") if conda else _offers_both(install)
        if not held and (is_minor or is_apart):
            continue
        if any(map(_ABOUT_CUDA.search, install.guards)):
            continue
        diagnostic = _mismatch(mention, own[-1], is_minor, facts)
        if conda and not held:
            diagnostic = replace(diagnostic, severity=Level.WARNING)
        if not _has_right_branch(install, own[-1], mentions):
            yield diagnostic
        elif any(map(_ABOUT_CPU.search, install.guards)):
            # The image has one CUDA on every CPU, but may never be built for this one.
            message = f"{diagnostic.message} (only on some CPUs)"
            yield replace(diagnostic, severity=Level.WARNING, message=message)
    for install in environment.installs:
        yield from _missing_builds(install, environment, held, mentions, facts)
        yield from _two_majors("this environment", _from_conda(install, environment))


def held_in(environment: StackEnvironment, facts: Facts) -> Iterator[Mention]:
    base = environment.base
    if base and (cuda := facts.image(base).get("cuda")):
        yield Mention(str(cuda), f"the image {base}", cuda.source)
    for toolkit in environment.toolkits:
        if version := cuda_of(toolkit):
            yield Mention(version, "the toolkit", toolkit.source)


def _from_conda(install: Install, environment: StackEnvironment) -> list[Mention]:
    """The CUDA that conda has put beside what this installs."""
    beside = [one for one in environment.installs if is_beside(one, install)]
    named = {one.name: version for other in beside for one, version in cudas_of(other)}
    return [
        Mention(str(version), f"conda's {name}", version.source) for name, version in named.items()
    ]


def mentions_in(install: Install) -> Iterator[Mention]:
    def mention(tag: Text, what: str) -> Mention:
        return Mention(cuda_of(tag) or "", what, tag.source, install)

    for tag in filter(None, map(index_cuda, install.all_indexes)):
        yield mention(tag, f"the wheel index {tag}")
    packages = [one for one in wanted(install) if not one.is_conda]
    installed = {one.name for one in packages if not one.is_constraint}
    for package in packages:
        in_version, in_name = _IN_VERSION.search(package.text), _IN_NAME.search(package.text)
        if package.is_constraint and not (in_version and package.name in installed):
            continue
        if in_version:
            yield mention(package.text.group(in_version, 1), f"{package.name} +{in_version[1]}")
        elif in_name and _IN_NAME.search(package.name):
            yield mention(package.text.group(in_name, 1), package.name)


def _offers_both(install: Install) -> bool:
    """Without an index to say which is meant, a list of packages may serve several."""
    return len(set(filter(None, map(index_cuda, install.all_indexes)))) != 1


def _has_right_branch(install: Install, held: Mention, mentions: list[Mention]) -> bool:
    """It stands in a branch that may not be taken, and another one is right."""
    guards = install.guards
    others = (one for one in mentions if one.install and one.install.guards not in ((), guards))
    return bool(guards) and any(held.cuda.startswith(one.cuda) for one in others)


def _mismatch(mention: Mention, held: Mention, is_minor: bool, facts: Facts) -> Diagnostic:
    assert mention.install
    used = mention.install.source
    message = f"{mention.what} is for CUDA {mention.cuda}, but {held.what} "
    message += f"{'is for' if held.install else 'has'} CUDA {held.cuda} ({held.source})"
    message += f"; installed at {used}" if used.line and used.path != mention.source.path else ""
    level = Level.WARNING if is_minor else Level.ERROR
    torch = newest_torch(mention.install, facts)
    if is_minor and torch and torch.cuda and held.cuda not in torch.cuda:
        message += f". Torch {torch.version} has no build for {held.cuda}, so this may be meant"
    identity = f"{mention.cuda} on {held.cuda}"
    return Diagnostic(
        "cuda-mismatch", level, mention.source, message, identity, (used, held.source)
    )


def _missing_builds(
    install: Install,
    environment: StackEnvironment,
    held: list[Mention],
    mentions: list[Mention],
    facts: Facts,
) -> Iterator[Diagnostic]:
    """Whether torch exists for the CUDA that is asked for, or is implied by naming no index."""
    torch = next((one for one in wanted(install) if one.name == "torch"), None)
    release = newest_torch(install, facts)
    if not torch or not release or torch.is_constraint or torch.is_conda:
        return
    own = [one for one in mentions if one.install is install and "." in one.cuda]
    asked = [one for one in own if one.what.startswith(("the wheel index", "torch "))]
    others = {one.source for one in map(index_cuda, install.all_indexes) if one}
    others -= {one.source for one in map(index_cuda, indexes_of(torch, install)) if one}
    asked = [one for one in asked if one.source not in others]
    if asked and torch.exact and release.cuda and not any(m.cuda in release.cuda for m in asked):
        yield _no_build(release, asked[0], torch.source, install.source)
    earlier = environment.installs[: environment.installs.index(install)]
    has_torch = any(one.name == "torch" for other in earlier for one in other.packages)
    base = facts.image(environment.base) if environment.base else {}
    if (
        install.indexes
        or torch.index
        or own
        or has_torch
        or "torch" in base
        or not release.default_cuda
    ):
        return
    default = Mention(release.default_cuda, "", torch.source, install)
    if held and default.major not in {one.major for one in held} and not install.guards:
        last = held[-1]
        message = (
            f"with no wheel index, torch {release.version} comes for CUDA {default.cuda}, "
            f"but {last.what} has CUDA {last.cuda} ({last.source})"
        )
        identity, related = f"torch {default.cuda} on {last.cuda}", (install.source, last.source)
        yield Diagnostic("cuda-mismatch", Level.WARNING, torch.source, message, identity, related)


def check_cell(environment: StackEnvironment, facts: Facts) -> Iterator[Diagnostic]:
    """A matrix cell names a CUDA without saying whether it is the toolkit's or the wheels'."""
    named = list(held_in(environment, facts))
    if not named:
        return
    yield from _two_majors("this cell", named)
    for install in environment.installs:
        release = newest_torch(install, facts)
        if not release or not release.cuda:
            continue
        if not any(known.startswith(one.cuda) for known in release.cuda for one in named):
            torch = next(one for one in install.packages if one.name == "torch")
            yield _no_build(release, named[0], torch.source)


def _two_majors(what: str, named: list[Mention]) -> Iterator[Diagnostic]:
    for first, other in ((named[0], one) for one in named[1:] if one.major != named[0].major):
        message = f"{what} names CUDA {other.cuda}, and also {first.cuda} ({first.source})"
        identity, related = f"{first.cuda} {other.cuda}", (first.source,)
        yield Diagnostic("cuda-mismatch", Level.WARNING, other.source, message, identity, related)


def _no_build(
    release: TorchRelease, asked: Mention, source: Source, *related: Source
) -> Diagnostic:
    message = (
        f"torch {release.version} has no known build for CUDA {asked.cuda} "
        f"(cu{asked.cuda.replace('.', '')}, {asked.source}); it has {', '.join(release.cuda)}"
    )
    identity = f"{release.version} {asked.cuda}"
    return Diagnostic(
        "cuda-build", Level.WARNING, source, message, identity, (*related, asked.source)
    )
