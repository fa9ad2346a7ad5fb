"""Each companion, with the torch that stays beside it once all commands have run."""

from collections.abc import Iterator

from msgspec import Struct
from packaging.version import Version

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.stack.environment import Install, Package, StackEnvironment
from testyard.stack.facts import COMPILED, Facts, version_of
from testyard.stack.inventory import wanted
from testyard.stack.origins import indexes_of, page_tag, wheel_tag
from testyard.stack.requirements import parse_package
from testyard.stack.resolution import (
    admits,
    is_beside,
    last_installed,
    pins_another_torch,
)
from testyard.stack.text import Text

# Their makers publish a page of wheels for each torch.
_FROM_PAGES = (
    *("pyg-lib", "torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv"),
    *("mmcv", "mmcv-full", "dgl", "kaolin", "pytorch3d", "detectron2"),
    *("flashinfer", "flashinfer-python"),
)


class Pair(Struct, frozen=True):
    companion: Package
    install: Install
    torch: Package
    torch_install: Install
    is_after: bool  # Torch is there before the companion, or comes with it.
    is_sure: bool  # No later command can have replaced torch to suit another package.
    is_from_base: bool = False

    @property
    def named_torch(self) -> str:
        version = f" {self.torch.version}" if self.torch.specifier else ""
        return f"torch{version} ({self.torch.source})"

    def report(
        self, rule: str, level: Level, message: str, source: Source | None = None
    ) -> Diagnostic:
        name, related = self.companion.name, (self.torch.source, self.install.source)
        return Diagnostic(rule, level, source or self.companion.source, message, name, related)


def pairs_in(environment: StackEnvironment, facts: Facts) -> Iterator[Pair]:
    installs = environment.installs
    for at, install in enumerate(installs):
        for name in dict.fromkeys(v.name for v in wanted(install) if _is_companion(v, install)):
            last = last_installed(name, install, installs)
            if not last or last[1] is not install or _is_removed(last[0], environment):
                continue
            found = last_installed("torch", install, installs)
            if brought := _from_base(install, environment, facts):
                yield Pair(last[0], install, brought, install, True, False, is_from_base=True)
            elif found:
                torch, brings = found
                since = next(n for n, one in enumerate(installs) if one is brings)
                is_sure = not any(_may_replace(one, brings) for one in installs[since + 1 :])
                if torch.specifier is not None and not _is_removed(torch, environment):
                    yield Pair(last[0], install, torch, brings, since <= at, is_sure)


def _is_companion(package: Package, install: Install) -> bool:
    if package.name in COMPILED or wheel_tag(package):
        return True
    is_served = package.name in _FROM_PAGES or package.index is not None
    return is_served and any(map(page_tag, indexes_of(package, install)))


def _is_removed(package: Package, environment: StackEnvironment) -> bool:
    """A file on its own has no contents, and removes nothing."""
    held = environment.contents.get(("conda" if package.is_conda else "pip", package.name))
    return bool(environment.contents) and held in (None, "removed")


def _may_replace(later: Install, brings: Install) -> bool:
    """Any package may require another torch, unless the command holds torch to its version."""
    packages = wanted(later)
    is_held = any(one.name == "torch" and one.exact for one in packages)
    is_free = later.resolves and is_beside(later, brings) and not is_held
    return is_free and not all(one.is_constraint or _is_companion(one, later) for one in packages)


def _from_base(install: Install, environment: StackEnvironment, facts: Facts) -> Package | None:
    brought = facts.image(environment.base).get("torch") if environment.base else None
    if not brought or environment.pythons or any(install.place[:1]):
        return None  # Another Python environment does not see it.
    version = version_of(brought)
    torch = Text(f"torch=={version.base_version}" if version else "", brought.source)
    held = parse_package(torch)
    if not held or not version or environment.contents.get(("pip", "torch")) == "removed":
        return None
    return None if any(_replaces(one, version, facts) for one in environment.installs) else held


def _replaces(install: Install, brought: Version, facts: Facts) -> bool:
    """Whether it asks for another torch than the image's, by name or through a companion's pin."""
    for one in wanted(install):
        # A changed PATH may lead to a virtual environment, which lacks the image's torch.
        is_new = install.upgrades or any(install.place) or one.is_conda or one.build
        if one.name == "torch" and (is_new or one.exact or one.specifier is None):
            return True
        if one.name == "torch" and not admits(one, brought):
            return True
    return pins_another_torch(install, facts.torch.get(brought), facts)
