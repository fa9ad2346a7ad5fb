"""Holds a pull request against what was last seen of it, and acts on the difference."""

from sqlalchemy import Connection

from testyard.bot.approval import note_head
from testyard.bot.lifecycle import order_for, silence_others, start, stop
from testyard.bot.posts import say, set_status
from testyard.bot.served import Served
from testyard.bot.triggers import Triggers, triggered
from testyard.catalog.triggers import Trigger
from testyard.forge.values import PullRequest, PullState, StatusState
from testyard.store import audit, sightings
from testyard.store.sightings import SeenPull

NEEDS_APPROVAL = (
    "This change comes from a fork, so someone with write access must approve its head: "
    "review it, then write `/ok to test SHA`."
)


def is_as_seen(pull: PullRequest, seen: SeenPull) -> bool:
    now = (pull.head_sha, pull.base_ref, pull.labels, pull.state is PullState.OPEN, pull.is_draft)
    return now == (seen.head, seen.base_ref, seen.labels, seen.is_open, seen.is_draft)


def take_in(seen: SeenPull, pull: PullRequest, when: float) -> None:
    if pull.head_sha != seen.head:
        seen.approved = None
    if seen.base_ref and pull.base_ref != seen.base_ref:
        seen.base_since = int(when) + 1
    elif not seen.base_ref and pull.is_fork:  # whose author can change it without being a writer
        seen.base_since = int(when)
    known = seen.heads.get(pull.head_sha)
    if known and any(other.updated > known.updated for other in seen.heads.values()):
        del seen.heads[pull.head_sha]  # it has come back, so a comment may be about another
    note_head(seen, pull, when)
    seen.head, seen.base_ref, seen.labels = pull.head_sha, pull.base_ref, pull.labels
    seen.is_open, seen.is_draft = pull.state is PullState.OPEN, pull.is_draft


def catch_up(
    served: Served, triggers: Triggers, pull: PullRequest, seen: SeenPull, when: float
) -> None:
    """`pull` is fresh from the forge. `seen` is brought up to date, and stored."""
    trigger = None if is_as_seen(pull, seen) else _trigger_for(pull, seen, triggers)
    why = _why_stop(pull, seen)
    take_in(seen, pull, when)
    with served.write() as connection:
        sightings.save(connection, served.key, pull.number, seen)
        if why:
            stop(connection, served, why, pull=pull.number)
        if why and seen.is_open:
            _withdraw_foreign_pass(connection, served, pull)
        if trigger and pull.is_fork and seen.approved != seen.head:
            say(connection, served, pull.number, "needs approval", NEEDS_APPROVAL)
        elif trigger:
            stop(connection, served, "a label started another run", pull=pull.number)
            start(connection, served, triggered(order_for(pull), trigger))


def _why_stop(pull: PullRequest, seen: SeenPull) -> str | None:
    if pull.state is not PullState.OPEN:
        return f"the pull request was {pull.state}"
    if pull.head_sha != seen.head:
        return "a new commit was pushed"
    if pull.base_ref != seen.base_ref:
        return "the base branch was changed"
    return None if seen.is_open else "the pull request was reopened"


def _trigger_for(pull: PullRequest, seen: SeenPull, triggers: Triggers) -> Trigger | None:
    added = set(pull.labels) - set(seen.labels)
    is_new = not pull.is_draft and (seen.is_draft or _why_stop(pull, seen))
    if pull.state is not PullState.OPEN or not pull.head_sha or not (added or is_new):
        return None
    found = triggers.of(pull.base_ref, "label", "pull_request")
    found = [one for one in found if one.covers(pull.base_ref)]
    by_label = [one for one in found if one.label in added]
    return next(iter(by_label or [one for one in found if is_new and one.label is None]), None)


def _withdraw_foreign_pass(connection: Connection, served: Served, pull: PullRequest) -> None:
    """A status belongs to a commit, but a pass only to the base that it was merged into."""
    entries = audit.entries(connection, repository=served.key, sha=pull.head_sha)
    last = next((one for one in reversed(entries) if one.ground != "approval"), None)
    if last and last.branch != pull.base_ref and last.state in ("success", "pending"):
        order = order_for(pull)
        silence_others(connection, served, order)
        text = f"Not tested against {pull.base_ref} yet"
        set_status(connection, served, order, StatusState.PENDING, text)
