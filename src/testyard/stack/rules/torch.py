"""Torch against the pins of its companions, its Python and the copy that a base image brings."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace
from packaging.version import Version

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import Install, Package, StackEnvironment
from testyard.stack.facts import COMPANIONS, Facts, version_of
from testyard.stack.resolution import (
    admits,
    asked_for,
    is_beside,
    is_rebuilt,
    pinned_companions,
    reaches,
    releases_of,
)
from testyard.stack.settings import TorchRelease
from testyard.stack.text import Text

_ADD = "Add it under [[stack.torch]]."


def check_torch(environment: StackEnvironment, facts: Facts) -> Iterator[Diagnostic]:
    base = facts.image(environment.base) if environment.base else {}
    for at, install in enumerate(environment.installs):
        torch = asked_for(install, "torch")
        earlier, later = environment.installs[:at], environment.installs[at + 1 :]
        if not torch or not torch.exact:
            yield from _among_companions(install, torch, later, facts)
        if not torch:
            continue
        if "torch" in base and not any(asked_for(one, "torch") for one in earlier):
            yield from _replaced(install, torch, base["torch"])
        if not releases_of(torch, facts):
            version = version_of(torch.exact or "")
            if version and not version.is_prerelease:
                message = f"torch {version} is not in the table, so nothing is held against it"
                message += f". {_ADD}"
                yield Diagnostic("unknown-version", Level.NOTE, torch.source, message, "torch")
            continue
        python = install.python or (None if environment.pythons else base.get("python"))
        yield from _python(torch, python, facts) if python else ()
        for name in COMPANIONS if install.resolves else ():
            # No resolver refuses a wrong torchcodec, so a later command can still mend it.
            is_mended = name == "torchcodec" and any(asked_for(one, name) for one in later)
            if (companion := asked_for(install, name)) and not is_mended:
                yield from _pair(torch, companion, facts)
            if torch.exact or torch.is_conda:
                yield from _later_pair(install, torch, name, later, facts)
                yield from _left_behind(environment, at, torch, name, facts)


def _among_companions(
    install: Install, torch: Package | None, later: list[Install], facts: Facts
) -> Iterator[Diagnostic]:
    """Two pins that no torch goes with, whichever the resolver takes."""
    is_mended = any(asked_for(one, "torchcodec") for one in later)
    pins = [
        (pin, owners)
        for pin, owners in pinned_companions(install, facts)
        # One that is outside torch's range has a finding of its own.
        if not torch or any(admits(torch, one.version) for one in owners)
        if not (is_mended and pin.name == "torchcodec")
    ]
    for (first, firsts), (second, seconds) in itertools.combinations(pins, 2):
        if install.resolves and not any(one in firsts for one in seconds):
            message = (
                f"{second.name} {second.version} is for torch {seconds[-1].version}, but "
                f"{first.name} {first.version} ({first.source}) is for torch {firsts[-1].version}"
            )
            identity = f"{first.name} {first.version} {second.name} {second.version}"
            related = (first.source,)
            yield Diagnostic(
                "torch-companion", Level.ERROR, second.source, message, identity, related
            )
            return


def _left_behind(
    environment: StackEnvironment, at: int, torch: Package, name: str, facts: Facts
) -> Iterator[Diagnostic]:
    """A companion that was pinned earlier. pip changes torch beneath it, and only complains."""
    install, earlier = environment.installs[at], environment.installs[:at]
    names = [one.name for other in environment.installs[at + 1 :] for one in other.packages]
    if name == "triton" or {name, "torch"} & {*names} or asked_for(install, name):
        return  # torch brings its own triton, and the rest is decided elsewhere
    last = next((one for one in reversed(earlier) if asked_for(one, name)), None)
    if not last or not last.resolves or not is_beside(last, install):
        return
    companion = asked_for(last, name)
    is_kept = environment.contents.get(("pip", name), "removed") != "removed"
    if companion and companion.exact and is_kept:
        yield from _pair(torch, companion, facts)


def _later_pair(
    install: Install, torch: Package, name: str, later: list[Install], facts: Facts
) -> Iterator[Diagnostic]:
    """A companion that another command pins afterwards, and that stays."""
    same = [one for one in later if is_beside(one, install)]
    if any(one.name == "torch" for other in later for one in other.packages):
        return
    last = next((one for one in reversed(same) if asked_for(one, name)), None)
    companion = last and asked_for(last, name)
    if last and last.resolves and companion and companion.exact:
        for diagnostic in _pair(torch, companion, facts):
            # Triton asks for no torch, so pip lets a later one stand.
            is_override = name == "triton" and diagnostic.severity is Level.ERROR
            yield replace(diagnostic, severity=Level.WARNING) if is_override else diagnostic


def _pair(torch: Package, companion: Package, facts: Facts) -> Iterator[Diagnostic]:
    def report(rule: str, level: Level, message: str) -> Diagnostic:
        identity = f"{torch.version} {name} {companion.version}"
        return Diagnostic(rule, level, companion.source, message, identity, (torch.source,))

    def fits(release: TorchRelease) -> bool:
        versions = getattr(release, name)
        return not versions or any(admits(companion, version) for version in versions)

    name, candidates = companion.name, releases_of(torch, facts)
    newest, table = candidates[-1], list(facts.torch.values())
    takes = " or ".join(getattr(newest, name))
    if not companion.specifier or is_rebuilt(companion):
        return
    owners = [release for release in table if getattr(release, name) and fits(release)]
    if not owners and companion.exact:
        message = f"{name} {companion.version} is not in the table, so it is not held against torch"
        yield report("unknown-version", Level.NOTE, f"{message}. {_ADD}")
        return
    if companion.is_conda and companion.index != "pytorch":
        # conda-forge also builds a release for earlier torches, and for each of their patches.
        last, first = (
            Version(one.version).release[:2] for one in ([*table, *owners][-1], candidates[0])
        )
        if last < first and name != "triton" and not reaches(torch, facts, above=False):
            message = (
                f"{name} {companion.version} is older than torch {torch.version} ({torch.source})"
            )
            yield report("torch-companion", Level.WARNING, f"{message}, which takes {takes}")
        return
    is_open = reaches(torch, facts, above=True)
    is_closed = not is_open and not reaches(torch, facts, above=False)
    is_inside = bool(companion.exact) and table[0] not in owners and table[-1] not in owners
    if not any(map(fits, candidates)) and owners and (is_closed or is_inside):
        message = (
            f"{name} {companion.version} does not go with torch {torch.version} ({torch.source})"
        )
        message += f", which takes {takes}" if torch.exact else f"; it needs {owners[-1].version}"
        yield report("torch-companion", Level.ERROR, message)
    elif not is_open and not fits(newest) and not companion.exact and name != "torchcodec":
        message = (
            f"torch may be {newest.version} ({torch.source}), which takes {name} {takes}, "
            f"but {name} is held to {companion.version}: pip must settle for another torch"
        )
        yield report("torch-companion", Level.WARNING, message)


def _python(torch: Package, python: Text, facts: Facts) -> Iterator[Diagnostic]:
    version, candidates = version_of(python), releases_of(torch, facts)
    if not version:
        return
    series = Version(f"{version.major}.{version.minor}")
    oldest, newest = candidates[0], candidates[-1]
    floor, ceiling = version_of(oldest.python_min), version_of(newest.python_max)
    if floor and series < floor and not reaches(torch, facts, above=False):
        level, needs = Level.ERROR, f"needs Python {floor} or newer"
    elif ceiling and series > ceiling and not reaches(torch, facts, above=True):
        level, needs = Level.WARNING, f"has no known build for a Python after {ceiling}"
    else:
        return
    message = f"Python is {python}, but torch {torch.version} ({torch.source}) {needs}"
    message += ". YAML reads 3.10 as 3.1 unless it is in quotes" if python == "3.1" else ""
    identity = f"{python} {torch.version}"
    yield Diagnostic("torch-python", level, python.source, message, identity, (torch.source,))


def _replaced(install: Install, torch: Package, brought: Text) -> Iterator[Diagnostic]:
    """`>=2.9.0` shuts out the 2.9.0a0 of an image, and pip fetches another build."""
    version = version_of(brought)
    if not version or not version.is_prerelease or install.indexes or install.place[:1] > ("",):
        return
    if not admits(torch, version) and not torch.exact and admits(torch, version.base_version):
        message = (
            f"torch {torch.version} shuts out the {brought} of the base image ({brought.source}), "
            f"so pip replaces that build. Write >={brought} to keep it"
        )
        identity, related = f"{torch.version} {brought}", (install.source, brought.source)
        yield Diagnostic("torch-replaced", Level.WARNING, torch.source, message, identity, related)
