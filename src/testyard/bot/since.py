"""What has happened since a command was written. It may be read long after, and out of order."""

import time
from functools import cached_property

from testyard.bot.approval import note_head
from testyard.bot.pulls import of_labels
from testyard.bot.served import Served
from testyard.bot.store.sightings import SeenPull
from testyard.bot.triggers import Triggers
from testyard.forge.values import Act, Comment, PullRequest, TimelineEntry


class Since:
    """Within the comment's own second, a writer's act counts as the earlier, and a fork's not."""

    def __init__(
        self,
        served: Served,
        triggers: Triggers,
        pull: PullRequest,
        seen: SeenPull,
        comment: Comment,
        head_then: str | None,
    ) -> None:
        self._forge = served.forge
        self._triggers = triggers
        self._pull = pull
        self._seen = seen
        self._written = comment.created.timestamp()
        self._head_then = head_then
        # Gitea shows a new head before it moves the time of change, but lists every push.
        self._is_gitea = served.forge.address.kind == "gitea"

    def was_pushed(self) -> bool:
        if self._head_then:
            return self._head_then != self._seen.head
        return bool(self._later(Act.PUSH)) or (
            not self._is_gitea and self._seen.heads[self._seen.head].updated > self._written
        )

    def may_have_another_head(self) -> bool:
        """For a command that names no commit, and that only the head it meant may get."""
        seen = self._seen
        if self.was_pushed():
            return True
        recorded = seen.heads[seen.head].recorded
        if self._pull.is_fork:  # where someone may be waiting to push in the very second
            return seen.approved != seen.head and recorded >= self._written
        return self._is_gitea and not self._head_then and recorded > self._written

    def may_have_another_base(self) -> bool:
        return self._seen.base_since > self._written or bool(self._later(Act.RETARGET))

    def was_labelled(self) -> bool:
        """With a label that has a trigger."""
        names = {one.label for one in of_labels(self._pull, self._triggers)}
        return bool(names) and any(one.label in names for one in self._later(Act.LABEL))

    def _later(self, act: Act) -> list[TimelineEntry]:
        start = self._written + (not self._pull.is_fork or act is Act.LABEL)
        return [one for one in self._timeline if one.act is act and one.at.timestamp() >= start]

    @cached_property
    def _timeline(self) -> list[TimelineEntry]:
        found, seen = self._forge.timeline(self._pull.number), self._seen
        pushes = [one.at.timestamp() for one in found if one.act is Act.PUSH]
        # The head has been away unseen, and GitHub does not list a plain push that brings it back.
        if not self._is_gitea and max(pushes, default=0) > seen.heads[seen.head].updated:
            del seen.heads[seen.head]
            note_head(seen, self._pull, time.time())
        return found
