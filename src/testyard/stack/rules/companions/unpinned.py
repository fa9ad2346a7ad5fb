"""Which version a resolver takes of a companion, and whether that goes with the torch."""

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import Package
from testyard.stack.facts import COMPILED, Facts, requires_torch, version_of
from testyard.stack.inventory import Inventory, wanted
from testyard.stack.origins import PYPI, Origin, origin_of
from testyard.stack.pyproject import locked_versions
from testyard.stack.resolution import (
    admits,
    asked_for,
    pins_another_torch,
    reaches,
    releases_of,
)
from testyard.stack.rules.companions.pairs import Pair
from testyard.stack.settings import TorchRelease


def version_taken(pair: Pair, inventory: Inventory) -> str | None:
    """One of the table's, or None if it cannot be told."""
    companion, install, facts = pair.companion, pair.install, inventory.facts
    name = companion.name
    if name not in COMPILED or companion.is_conda or companion.specifier is None:
        return None
    owners = {k: v for k, v in facts.owners(name).items() if admits(companion, k)}
    if companion.exact:
        return next(iter(owners), None)
    if install.lock:
        content = (
            "" if install.lock.endswith("pixi.lock") else inventory.repository.content(install.lock)
        )
        locked = locked_versions(content).get(name, "").split(" or ")
        versions = {one.partition("+")[0] for one in locked}
        return versions.pop() if len(versions) == 1 and versions <= owners.keys() else None
    origin, release = origin_of(companion, install), _torch_taken(pair, facts)
    if not pair.is_after or (not origin and (install.hides_pypi or companion.index)):
        return None
    # A resolver that is also told about torch passes over the releases that require another.
    knows_torch = any(one.name == "torch" for one in wanted(install))
    for version, releases in owners.items():
        is_refused = knows_torch and requires_torch(name, version) and release not in releases
        if not is_refused and any(_offers(origin, one) for one in releases):
            return version
    return None


def _offers(origin: Origin | None, release: TorchRelease) -> bool:
    """Whether that torch, and so its companions, can be had from there."""
    if not origin or not origin.is_sole or origin.device in (PYPI, "cpu"):
        return True
    return origin.device in (*release.cuda, release.default_cuda)


def _torch_taken(pair: Pair, facts: Facts) -> TorchRelease | None:
    """The newest that its index has, and that the other companions allow."""
    releases = releases_of(pair.torch, facts)
    if not pair.torch.exact:
        origin = origin_of(pair.torch, pair.torch_install)
        releases = [one for one in releases if _offers(origin, one)]
        for name in ("torchvision", "torchaudio", "xformers"):
            if (pin := asked_for(pair.torch_install, name)) and pin.specifier:
                releases = [r for r in releases if any(admits(pin, v) for v in getattr(r, name))]
    return next(reversed(releases), None)


def floats(pair: Pair, version: str, facts: Facts) -> Diagnostic | None:
    companion, install, torch = pair.companion, pair.install, pair.torch
    if companion.exact or (reaches(torch, facts, above=True) and not _is_held_back(pair, facts)):
        return None
    name = companion.name
    takes = getattr(_torch_taken(pair, facts), name, ())
    if version in takes:
        if companion.specifier or not torch.exact or not install.resolves or install.lock:
            return None
        message = f"{name} is not pinned; with torch {torch.exact} pip should choose {version}"
        return pair.report("unpinned-companion", Level.NOTE, message)
    right = [one for one in takes if admits(companion, one)]
    if not right and not _is_before_table(torch, facts):
        return None  # The table lacks this torch, or `torch-companion` has more to say.
    message = (
        f"{name} is {f'only held to {companion.version}' if companion.specifier else 'not pinned'}"
    )
    if install.lock:
        message += f", and {install.lock} has {version}, which does not go with {pair.named_torch}"
    elif requires_torch(name, version) and install.resolves:
        message += f", so pip takes {version} or newer, which replaces {pair.named_torch}"
    else:
        why = "requires no torch" if install.resolves else "is not held to its requirements"
        message += f", and {version} {why}, so it can be taken though it does not go with "
        message += pair.named_torch
    message += f". Pin {name}=={right[-1]}" if right else ". Pin the one for that torch"
    return pair.report("unpinned-companion", Level.WARNING, message)


def _is_held_back(pair: Pair, facts: Facts) -> bool:
    """Whether another companion's pin keeps the resolver from the newest torch."""
    return pins_another_torch(pair.torch_install, facts.torch[max(facts.torch)], facts)


def _is_before_table(torch: Package, facts: Facts) -> bool:
    limits = [version_of(one.version.removesuffix(".*")) for one in torch.specifier or ()]
    is_low = all(one and one <= min(facts.torch) for one in limits)
    return is_low and not releases_of(torch, facts)
