"""Which versions a resolver would take, as far as the pins and the table tell."""

import re

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from testyard.stack.environment import Install, Package
from testyard.stack.facts import COMPILED, Facts, requires_torch
from testyard.stack.inventory import wanted
from testyard.stack.settings import TorchRelease


def asked_for(install: Install, name: str) -> Package | None:
    """All that the install says of a package, as one. A pin tells more than a range."""
    lines = [one for one in wanted(install) if one.name == name]
    is_installed = name == "triton" or any(not one.is_constraint for one in lines)
    if not lines or not is_installed or any(one.specifier is None for one in lines):
        return None
    # The table has no local versions, such as +cu128.
    parts = (str(part).partition("+")[0] for one in lines for part in one.specifier or ())
    best = max(lines, key=lambda one: (bool(one.exact), bool(one.specifier)))
    index = next((one.index for one in lines if one.index), None)
    return replace(best, specifier=SpecifierSet(",".join(parts)), is_constraint=False, index=index)


def admits(package: Package, version: str | Version) -> bool:
    return package.specifier is None or package.specifier.contains(version, prereleases=True)


def releases_of(torch: Package, facts: Facts) -> list[TorchRelease]:
    return [release for version, release in facts.torch.items() if admits(torch, version)]


def reaches(torch: Package, facts: Facts, above: bool) -> bool:
    """Whether it admits a release beyond that end of the table."""
    major, minor, *_ = *(max if above else min)(facts.torch).release, 0
    beyond = f"{major}.{minor + 1}" if above else f"{major}.{max(minor - 1, 0)}.1"
    return admits(torch, beyond)


def newest_torch(install: Install, facts: Facts) -> TorchRelease | None:
    """The release that pip would take, if the table is enough to tell."""
    torch = asked_for(install, "torch")
    if not torch or reaches(torch, facts, above=True):
        return None
    return next(reversed(releases_of(torch, facts)), None)


def pinned_companions(install: Install, facts: Facts) -> list[tuple[Package, list[TorchRelease]]]:
    """The makers' own wheels that it pins, each with the torches that the table gives it."""
    found = []
    for name in COMPILED:
        pin = asked_for(install, name)
        if pin and pin.exact and not pin.is_conda and not is_rebuilt(pin):
            known = facts.owners(name).items()
            owners = [one for version, own in known if admits(pin, version) for one in own]
            found += [(pin, owners)] if owners else []
    return found


def pins_another_torch(install: Install, release: TorchRelease | None, facts: Facts) -> bool:
    """Whether a companion's pin keeps the resolver from this release."""
    return install.resolves and any(
        requires_torch(pin.name, pin.version) and release not in owners
        for pin, owners in pinned_companions(install, facts)
    )


def is_rebuilt(companion: Package) -> bool:
    """The table holds the makers' own builds. Others compile the same version for other torches."""
    is_plain = re.fullmatch(r"cu\d+|cpu|xpu|rocm[\d.]+", companion.build or "cpu")
    return not is_plain and companion.name in ("torchcodec", "xformers")


def is_beside(one: Install, other: Install) -> bool:
    """Whether both go into one Python environment, under the same conditions."""
    return (one.place, one.guards) == (other.place, other.guards)


def last_installed(
    name: str, beside: Install, installs: list[Install]
) -> tuple[Package, Install] | None:
    """The request that decides what stays of a package. None if another branch may decide."""
    found: tuple[Package, Install] | None = None
    for install in installs:
        lines = [one for one in wanted(install) if one.name == name and not one.is_constraint]
        if not lines:
            continue
        package = asked_for(install, name) or lines[-1]
        if not is_beside(install, beside):
            found = None
        elif name not in install.keeps or not _is_met(package, found[0] if found else None):
            found = package, install
    return found


def _is_met(asked: Package, held: Package | None) -> bool:
    """Whether what is installed may satisfy it, so that the command changes nothing."""
    if asked.specifier is None or ".whl" in asked.text:
        return False
    if not held or not held.exact:
        return not asked.exact
    return admits(asked, held.exact) and asked.build in (None, held.build)
