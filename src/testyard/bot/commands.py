"""Carries out the commands in comments: each once, and those of a pull request in order.

`dispatch` calls `handle_comment`. It checks the author's permission, and that the command still
means the present head and base. Then it stops and starts pipelines through `actions`.
"""

import logging
import time
from collections.abc import Container
from functools import cached_property

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot import actions
from testyard.bot.context import RepoContext
from testyard.bot.grammar import (
    HELP,
    Command,
    Help,
    Kill,
    Mistake,
    OkToTest,
    ReusePipeline,
    Skip,
    StartRun,
    parse_comment,
)
from testyard.bot.pipeline import ACTIVE, Conclusion, Phase, PipelineEnding, PipelineSpec
from testyard.bot.pulls import catch_up, needs_approval, note_head, of_labels
from testyard.bot.reuse_pipeline import NO_PASS, full_passes
from testyard.bot.store import last_seen, pipelines
from testyard.bot.store.last_seen import Cursor, SeenPull
from testyard.bot.triggers import Triggers
from testyard.core.report.text import inline_code
from testyard.forge.values import Act, Comment, CommentCreated, PullRequest, TimelineEntry

_MAYBE_PUSHED_SINCE = (
    "The head may have been pushed after this command was written, so I did nothing. "
    "If you mean the present head, write the command again."
)
_MAYBE_RETARGETED_SINCE = (
    "The base branch may have been changed after this command was written, so I did nothing. "
    "If you mean the present base, write the command again."
)
_LABELLED_SINCE = (
    "A label that starts a run was added after this command was written, so I did nothing. "
    "If you still mean it, write the command again."
)
_EDITED = "An edited comment is no command, so I did nothing. Write the command in a new one."
_log = logging.getLogger(__name__)


def command_in(comment: Comment) -> Command | Mistake | None:
    return None if comment.body.startswith(actions.MARKER) else parse_comment(comment.body)


def handle_comment(
    repo: RepoContext, triggers: Triggers, event: CommentCreated, prose: Container[int]
) -> None:
    """Earlier commands whose events are late or lost come first.

    `prose` holds comments that were no commands when written, and so never become any.
    """
    comment = event.comment
    forge, number = repo.forge, comment.pull_request
    with repo.database.read() as connection:
        seen = last_seen.load(connection, repo.key, SeenPull, number)
        began = last_seen.load(connection, repo.key, Cursor, "comments").began
    if comment.id <= seen.last_command or comment.id in prose:
        return
    missed = [
        one
        for one in forge.comments(number)
        if seen.last_command < one.id < comment.id
        if one.created.timestamp() >= began and one.id not in prose
    ]
    pull = forge.pull_request(number)
    catch_up(repo, triggers, pull, seen, time.time())
    for one in (*missed, comment):
        if command := command_in(one):
            head_then = event.head_sha if one is comment else None
            is_edit = event.is_edit if one is comment else one.is_edited
            later = _LaterChanges(repo, triggers, pull, seen, one, head_then)
            handler = _CommandHandler(repo, pull, seen, one)
            handler.handle(Mistake(_EDITED) if is_edit else command, later)


class _LaterChanges:
    """What has happened to the pull request since a command, which may be read long after.

    Forges count whole seconds. A change in the comment's own second counts as earlier than the
    comment, unless it comes from a fork and is not a label.
    """

    def __init__(
        self,
        repo: RepoContext,
        triggers: Triggers,
        pull: PullRequest,
        seen: SeenPull,
        comment: Comment,
        head_then: str | None,
    ) -> None:
        self._forge = repo.forge
        self._triggers = triggers
        self._pull = pull
        self._seen = seen
        self._written = comment.created.timestamp()
        self._head_then = head_then
        # Gitea shows a new head before it moves the time of change, but lists every push.
        self._is_gitea = repo.forge.address.kind == "gitea"

    def was_pushed(self) -> bool:
        if self._head_then:
            return self._head_then != self._seen.head
        return bool(self._later(Act.PUSH)) or (
            not self._is_gitea and self._seen.heads[self._seen.head].updated > self._written
        )

    def may_have_another_head(self) -> bool:
        """For a command that names no commit, and must apply only to the head that was meant."""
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
        # The head was replaced and then restored unseen. GitHub lists only the forced push.
        if not self._is_gitea and max(pushes, default=0) > seen.heads[seen.head].updated:
            del seen.heads[seen.head]
            note_head(seen, self._pull, time.time())
        return found


class _CommandHandler:
    """All that one command does is stored at once, with the mark that it has been done."""

    def __init__(
        self, repo: RepoContext, pull: PullRequest, seen: SeenPull, comment: Comment
    ) -> None:
        self._repo = repo
        self._pull = pull
        self._seen = seen
        self._comment = comment
        self._writer = comment.author
        self._spec = actions.spec_for(pull, seen, comment.author)

    def handle(self, command: Command | Mistake, later: _LaterChanges) -> None:
        repo, number = self._repo, self._pull.number
        can_write = repo.forge.permission(self._writer).can_write
        refusal = self._refusal(command, later) if can_write else None
        with repo.write() as connection:
            if can_write and not isinstance(command, Mistake | Help | Kill):
                self._seen.commanded = self._seen.head
                last_seen.save(connection, repo.key, number, self._seen)
                actions.refresh_gate(connection, repo, self._seen.head)
            if not can_write:  # once, or anyone could use up the bot's quota of comments
                reply = f"{inline_code(self._writer)} has no write access, which commands need."
                actions.say(connection, repo, number, f"stranger {self._writer}", reply)
            elif answer := refusal or self._act(connection, command):
                actions.say(connection, repo, number, f"reply {self._comment.id}", answer)
            self._seen.last_command = self._comment.id
            last_seen.save(connection, repo.key, number, self._seen)
        denial = f", refused: {refusal or 'no write access'}" * bool(refusal or not can_write)
        title, verb = actions.title_of(repo, self._spec), command.__struct_config__.tag
        _log.info("%s: %s from %s%s", title, verb, self._writer, denial)

    def _refusal(self, command: Command | Mistake, later: _LaterChanges) -> str | None:
        pull, seen = self._pull, self._seen
        if isinstance(command, Mistake | Help):
            return None
        if isinstance(command, Kill):
            return self._why_overtaken(later)
        if not seen.is_open:
            return f"This pull request is {pull.state}."
        if not pull.head_sha:
            return "The forge names no head for this pull request. Is its branch gone?"
        if isinstance(command, OkToTest):
            return _why_not_approved(command.sha, seen, self._comment)
        if isinstance(command, Skip) and not self._repo.may_override(self._writer):
            return f"{inline_code(self._writer)} is not among those who may override the gate."
        if isinstance(command, StartRun):
            is_approved = not pull.is_fork or seen.approved == seen.head
            if not (is_approved or self._repo.forge.permission(pull.author).can_write):
                return needs_approval(seen.head)
            if command.selection.can_narrow and (why := self._why_overtaken(later)):
                return why
            if is_approved and not command.selection.accept_lost:
                return None
        if not isinstance(command, StartRun) and later.was_labelled():
            return _LABELLED_SINCE
        # These commands vouch for the change, and so only for the base that their writer saw.
        vouches = not isinstance(command, StartRun) or command.selection.accept_lost
        if vouches and later.may_have_another_base():
            return _MAYBE_RETARGETED_SINCE
        return _MAYBE_PUSHED_SINCE if later.may_have_another_head() else None

    def _why_overtaken(self, later: _LaterChanges) -> str | None:
        """A command that tests less must not stop the run that a later push or label started."""
        own = {"repository": self._repo.key, "pull": self._pull.number, "stopped": None}
        with self._repo.database.read() as connection:
            if not any(one.spec.trigger for one in pipelines.find(connection, ACTIVE, **own)):
                return None
        if later.was_pushed():
            return _MAYBE_PUSHED_SINCE
        return _LABELLED_SINCE if later.was_labelled() else None

    def _act(self, connection: Connection, command: Command | Mistake) -> str | None:
        """Returns the reply, or None if it starts a pipeline, which has a comment of its own."""
        repo = self._repo
        spec = structs.replace(self._spec, may_override=repo.may_override(self._writer))
        if isinstance(command, Mistake | Help):
            return command.reply if isinstance(command, Mistake) else HELP
        if isinstance(command, ReusePipeline) and not full_passes(connection, repo, spec):
            return NO_PASS  # before anything is stopped
        verb = {Kill: "killed it", Skip: "skipped testing", ReusePipeline: "reused a pipeline"}
        why = f"{self._writer} {verb.get(type(command), 'started another run')}"
        stopped = actions.stop(connection, repo, why, pull=spec.pull)
        match command:
            case Kill():
                runs = [f"run {one.run}" if one.run else "a run about to start" for one in stopped]
                return f"Cancelled {', '.join(runs)}." if runs else "Nothing is running."
            case Skip(reason):
                return self._skip(connection, spec, reason)
            case ReusePipeline():
                spec = structs.replace(spec, reuses_pass=True)
            case OkToTest():
                self._seen.approved = spec.head
                if command.with_secrets:
                    self._seen.released = spec.head
                    spec = structs.replace(spec, with_secrets=True)
                text = f"Approved by {self._writer}" + ", with secrets" * command.with_secrets
                actions.record(connection, repo, spec, "approved", text, ground="approval")
            case StartRun(selection):
                spec = structs.replace(spec, selection=selection)
        actions.start(connection, repo, spec)
        return None

    def _skip(self, connection: Connection, spec: PipelineSpec, reason: str) -> str:
        repo, text = self._repo, f"Override by {self._writer}, untested: {reason}"
        ended = {"phase": Phase.ENDED, "conclusion": Conclusion(PipelineEnding.OVERRIDDEN, text)}
        skip = pipelines.change(connection, actions.start(connection, repo, spec), **ended)
        note = actions.put_into_effect(connection, repo, skip)
        return (
            f"**Override.** {inline_code(self._writer)} passed the gate of "
            f"{spec.head[:10]} into {inline_code(spec.branch)} without testing: "
            f"{inline_code(reason, 1000)}{note}"
        )


def _why_not_approved(sha: str, seen: SeenPull, comment: Comment) -> str | None:
    """For `/ok to test SHA`. No refusal names the head, which the writer has not reviewed."""
    if sha == seen.head:
        return None
    if not seen.head.startswith(sha):
        return f"`{sha}` is not this pull request's head. Review the head, and approve that."
    if sum(head.startswith(sha) for head in seen.heads) > 1:
        return (
            f"More than one head has begun with `{sha}`. Review the head, and give its whole SHA."
        )
    if seen.heads[seen.head].recorded > comment.created.timestamp():
        return (
            f"I had not seen `{sha}` before this comment, and a short SHA can be forged. "
            "Give the whole SHA of the commit that you have reviewed."
        )
    return None
