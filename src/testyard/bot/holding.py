"""Keeps a stranger's pull request from merging on the pass of another with the same head."""

import msgspec

from testyard.bot.posts import gate_of, say
from testyard.bot.served import Served
from testyard.bot.store import inbox
from testyard.forge.values import PullChange, PullRequestChanged, PullState

_TOLD = (
    "Another pull request has the same head, and has passed against another base. A commit has "
    "only one status, so this one would look green too. To keep it from merging, I {did}. "
    "You can {undo} once it has a commit of its own, or a writer has commented `/bot run` here."
)


def hold_back(served: Served, number: int, head: str) -> None:
    with served.database.read() as connection:
        gate = gate_of(connection, served, head)
    if not gate or number not in gate.unfit:
        return
    pull = served.forge.pull_request(number)
    if (pull.state, pull.head_sha, pull.is_draft) != (PullState.OPEN, head, False):
        return
    held = served.forge.block_merge(pull)
    did, undo = ("made it a draft", "undo that") if held.is_draft else ("closed it", "reopen it")
    # Without this event, polling would see no change if its author undid it at once.
    event = PullRequestChanged(served.forge.address.name, PullChange.CLOSED, held, "")
    with served.write() as connection:
        say(connection, served, number, f"held {head}", _TOLD.format(did=did, undo=undo))
        inbox.add(connection, [(served.key, msgspec.json.encode(event))])
    served.has_events.set()
