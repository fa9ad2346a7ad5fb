"""Packages that are compiled against one torch, and the three ways in which they get the wrong one.

`pairs` finds each beside its torch. `wheels` reports one that is built for another torch,
`unpinned` one that floats away, and `indexes` one that comes from another index. `base` holds
one against the torch of a base image.
"""

from collections.abc import Iterator

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import StackEnvironment
from testyard.stack.inventory import Inventory
from testyard.stack.rules.companions.base import against_base
from testyard.stack.rules.companions.indexes import other_index
from testyard.stack.rules.companions.pairs import pairs_in
from testyard.stack.rules.companions.unpinned import floats, version_taken
from testyard.stack.rules.companions.wheels import other_torch


def check_companions(environment: StackEnvironment, inventory: Inventory) -> Iterator[Diagnostic]:
    """A package gets only its first fault, since mending that may change the others."""
    facts = inventory.facts
    for pair in pairs_in(environment, facts):
        found = other_torch(pair)
        if not found and pair.is_from_base:
            found = against_base(pair, environment, inventory)
        elif not found:
            version = version_taken(pair, inventory)
            found = floats(pair, version, facts) if version else None
            if not found or found.severity is Level.NOTE:
                found = other_index(pair, version, facts) or found
        if found:
            yield found
