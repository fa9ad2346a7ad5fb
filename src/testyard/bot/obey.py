"""Carries out the commands in comments: each once, and those of a pull request in order."""

import logging
import time
from collections.abc import Container

from msgspec import structs
from sqlalchemy import Connection

from testyard.bot.approval import why_not_approved
from testyard.bot.commands import Command, Help, Kill, Mistake, OkToTest, ReusePipeline, Run, Skip
from testyard.bot.grammar import HELP, parse_comment
from testyard.bot.lifecycle import ACTIVE, order_for, start, stop
from testyard.bot.pipeline import Conclusion, Ending, Order, Phase
from testyard.bot.posts import MARKER, put_into_effect, record, refresh_gate, say, title_of
from testyard.bot.pulls import catch_up, needs_approval
from testyard.bot.reuse_pipeline import NO_PASS, full_passes
from testyard.bot.served import Served
from testyard.bot.since import Since
from testyard.bot.store import pipelines, sightings
from testyard.bot.store.sightings import Cursor, SeenPull
from testyard.bot.triggers import Triggers
from testyard.core.report.markdown_text import inline_code
from testyard.forge.values import Comment, CommentCreated, PullRequest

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
    return None if comment.body.startswith(MARKER) else parse_comment(comment.body)


def obey(served: Served, triggers: Triggers, event: CommentCreated, prose: Container[int]) -> None:
    """Earlier commands whose events are late or lost come first.

    `prose` holds comments that were no commands when written, and so never become any.
    """
    comment = event.comment
    forge, number = served.forge, comment.pull_request
    with served.database.read() as connection:
        seen = sightings.load(connection, served.key, SeenPull, number)
        began = sightings.load(connection, served.key, Cursor, "comments").began
    if comment.id <= seen.last_command or comment.id in prose:
        return
    missed = [
        one
        for one in forge.comments(number)
        if seen.last_command < one.id < comment.id
        if one.created.timestamp() >= began and one.id not in prose
    ]
    pull = forge.pull_request(number)
    catch_up(served, triggers, pull, seen, time.time())
    for one in (*missed, comment):
        if command := command_in(one):
            head_then = event.head_sha if one is comment else None
            is_edit = event.is_edit if one is comment else one.is_edited
            since = Since(served, triggers, pull, seen, one, head_then)
            _Turn(served, pull, seen, one).take(Mistake(_EDITED) if is_edit else command, since)


class _Turn:
    """All that one command does is stored at once, with the mark that it has been done."""

    def __init__(self, served: Served, pull: PullRequest, seen: SeenPull, comment: Comment) -> None:
        self._served = served
        self._pull = pull
        self._seen = seen
        self._comment = comment
        self._writer = comment.author
        self._order = order_for(pull, seen, comment.author)

    def take(self, command: Command | Mistake, since: Since) -> None:
        served, number = self._served, self._pull.number
        can_write = served.forge.permission(self._writer).can_write
        refusal = self._refusal(command, since) if can_write else None
        with served.write() as connection:
            if can_write and not isinstance(command, Mistake | Help | Kill):
                self._seen.commanded = self._seen.head
                sightings.save(connection, served.key, number, self._seen)
                refresh_gate(connection, served, self._seen.head)
            if not can_write:  # once, or anyone could use up the bot's quota of comments
                reply = f"{inline_code(self._writer)} has no write access, which commands need."
                say(connection, served, number, f"stranger {self._writer}", reply)
            elif answer := refusal or self._act(connection, command):
                say(connection, served, number, f"reply {self._comment.id}", answer)
            self._seen.last_command = self._comment.id
            sightings.save(connection, served.key, number, self._seen)
        denial = f", refused: {refusal or 'no write access'}" * bool(refusal or not can_write)
        verb = command.__struct_config__.tag
        _log.info("%s: %s from %s%s", title_of(served, self._order), verb, self._writer, denial)

    def _refusal(self, command: Command | Mistake, since: Since) -> str | None:
        pull, seen = self._pull, self._seen
        if isinstance(command, Mistake | Help):
            return None
        if isinstance(command, Kill):
            return self._why_overtaken(since)
        if not seen.is_open:
            return f"This pull request is {pull.state}."
        if not pull.head_sha:
            return "The forge names no head for this pull request. Is its branch gone?"
        if isinstance(command, OkToTest):
            return why_not_approved(command.sha, seen, self._comment)
        if isinstance(command, Skip) and not self._served.may_override(self._writer):
            return f"{inline_code(self._writer)} is not among those who may override the gate."
        if isinstance(command, Run):
            is_approved = not pull.is_fork or seen.approved == seen.head
            if not (is_approved or self._served.forge.permission(pull.author).can_write):
                return needs_approval(seen.head)
            if command.selection.can_narrow and (why := self._why_overtaken(since)):
                return why
            if is_approved and not command.selection.accept_lost:
                return None
        if not isinstance(command, Run) and since.was_labelled():
            return _LABELLED_SINCE
        is_a_word = not isinstance(command, Run) or command.selection.accept_lost
        if is_a_word and since.may_have_another_base():
            return _MAYBE_RETARGETED_SINCE
        return _MAYBE_PUSHED_SINCE if since.may_have_another_head() else None

    def _why_overtaken(self, since: Since) -> str | None:
        """A command that tests less must not stop the run that a later push or label started."""
        own = {"repository": self._served.key, "pull": self._pull.number, "stopped": None}
        with self._served.database.read() as connection:
            if not any(one.order.trigger for one in pipelines.find(connection, ACTIVE, **own)):
                return None
        if since.was_pushed():
            return _MAYBE_PUSHED_SINCE
        return _LABELLED_SINCE if since.was_labelled() else None

    def _act(self, connection: Connection, command: Command | Mistake) -> str | None:
        """Returns the reply. A pipeline speaks for itself."""
        served = self._served
        order = structs.replace(self._order, may_override=served.may_override(self._writer))
        if isinstance(command, Mistake | Help):
            return command.reply if isinstance(command, Mistake) else HELP
        if isinstance(command, ReusePipeline) and not full_passes(connection, served, order):
            return NO_PASS  # and what is running goes on
        verb = {Kill: "killed it", Skip: "skipped testing", ReusePipeline: "reused a pipeline"}
        why = f"{self._writer} {verb.get(type(command), 'started another run')}"
        stopped = stop(connection, served, why, pull=order.pull)
        match command:
            case Kill():
                runs = [f"run {one.run}" if one.run else "a run about to start" for one in stopped]
                return f"Cancelled {', '.join(runs)}." if runs else "Nothing is running."
            case Skip(reason):
                return self._skip(connection, order, reason)
            case ReusePipeline():
                order = structs.replace(order, reuses_pass=True)
            case OkToTest():
                self._seen.approved = order.head
                if command.with_secrets:
                    self._seen.released = order.head
                    order = structs.replace(order, with_secrets=True)
                text = f"Approved by {self._writer}" + ", with secrets" * command.with_secrets
                record(connection, served, order, "approved", text, ground="approval")
            case Run(selection):
                order = structs.replace(order, selection=selection)
        start(connection, served, order)
        return None

    def _skip(self, connection: Connection, order: Order, reason: str) -> str:
        served, text = self._served, f"Override by {self._writer}, untested: {reason}"
        ended = {"phase": Phase.ENDED, "conclusion": Conclusion(Ending.OVERRIDDEN, text)}
        skip = pipelines.change(connection, start(connection, served, order), **ended)
        note = put_into_effect(connection, served, skip)
        return (
            f"**Override.** {inline_code(self._writer)} passed the gate of "
            f"{order.head[:10]} into {inline_code(order.branch)} without testing: "
            f"{inline_code(reason, 1000)}{note}"
        )
