"""A companion that does not go with the torch of the base image, and leaves that in place."""

import re

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import StackEnvironment
from testyard.stack.inventory import Inventory
from testyard.stack.resolution import pinned_companions, releases_of
from testyard.stack.rules.companions.pairs import Pair
from testyard.stack.rules.companions.unpinned import floats, version_taken

_OFFICIAL = re.compile(r"(?:^|/)pytorch/pytorch:")


def against_base(
    pair: Pair, environment: StackEnvironment, inventory: Inventory
) -> Diagnostic | None:
    facts, name = inventory.facts, pair.companion.name
    releases = releases_of(pair.torch, facts)
    # A prerelease, as in NVIDIA's images, is not the torch that the table describes.
    if (
        not releases
        or not environment.base
        or facts.image(environment.base)["torch"] != pair.torch.exact
    ):
        return None
    for pin, owners in pinned_companions(pair.install, facts):
        takes = " or ".join(getattr(releases[-1], pin.name))
        if pin.name == name and takes and releases[-1] not in owners:
            message = f"{name} {pin.version} does not go with the base image's {pair.named_torch}"
            # Only a warning, since another package may have replaced torch.
            return pair.report("torch-companion", Level.WARNING, f"{message}, which takes {takes}")
    # An image may hold the companion already. PyTorch's own are known to lack torchcodec.
    if name == "torchcodec" and _OFFICIAL.search(environment.base):
        version = version_taken(pair, inventory)
        return floats(pair, version, facts) if version else None
    return None
