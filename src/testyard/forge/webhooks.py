"""Verifies and reads webhooks. Gitea sends GitHub's headers too, so one reader serves both."""

import hmac
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec import Struct

from testyard.forge import wire
from testyard.forge.errors import BadPayload
from testyard.forge.values import (
    BranchPushed,
    CommentCreated,
    Event,
    Ignored,
    MergeGroupChanged,
    PullChange,
    PullRequestChanged,
)

T = TypeVar("T")

SIGNATURE_HEADER = "x-hub-signature-256"
EVENT_HEADER = "x-github-event"
BODY_LIMIT = 25 << 20  # GitHub sends nothing larger

_HEADS = "refs/heads/"
_CHANGES = {
    "opened": PullChange.OPENED,
    "reopened": PullChange.OPENED,
    "synchronize": PullChange.PUSHED,
    "synchronized": PullChange.PUSHED,
    "labeled": PullChange.LABELLED,
    "unlabeled": PullChange.LABELLED,
    "label_updated": PullChange.LABELLED,
    "label_cleared": PullChange.LABELLED,
    "closed": PullChange.CLOSED,
}


def is_signed(body: bytes, signature: str | None, secret: str) -> bool:
    """Whether `signature` is that of the raw body. An empty secret vouches for nothing."""
    if not (secret and signature and signature.isascii()):
        return False
    digest = hmac.new(secret.encode(), body, "sha256").hexdigest()
    return hmac.compare_digest(signature, f"sha256={digest}")


def parse_event(name: str, body: bytes) -> Event:
    """`name` is the event header. Raises `BadPayload`."""
    if body.startswith(b"payload="):  # a form, which is GitHub's default for a new webhook
        body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
    envelope = _decode(body, _Envelope)
    read = _READERS.get(name)
    event = read(envelope, body) if read and envelope.repository else None
    return event or Ignored(envelope.name, f"{name} {envelope.action}".strip())


class _Envelope(Struct):
    action: str = ""
    repository: wire.RepositoryJson | None = None
    sender: wire.UserJson | None = None

    @property
    def name(self) -> str:
        return self.repository.full_name if self.repository else ""


class _Issue(Struct):
    number: int
    pull_request: object = None


class _Head(Struct):
    sha: str = ""


class _CommentedPull(Struct):
    head: _Head | None = None


class _CommentPayload(Struct):
    issue: _Issue
    comment: wire.CommentJson
    pull_request: _CommentedPull | None = None


class _Changes(Struct):
    base: object = None
    ref: object = None  # Gitea's word


class _PullPayload(Struct):
    pull_request: wire.PullRequestJson
    changes: _Changes | None = None


class _PushPayload(Struct):
    ref: str
    after: wire.Sha


class _Group(Struct):
    head_sha: wire.Sha
    head_ref: str
    base_ref: str


class _GroupPayload(Struct):
    merge_group: _Group


def _comment(envelope: _Envelope, body: bytes) -> Event | None:
    if envelope.action != "created":  # a writer can edit a comment that bears another's name
        return None
    payload = _decode(body, _CommentPayload)
    if payload.issue.pull_request is None:
        return None
    head = payload.pull_request.head if payload.pull_request else None
    comment = payload.comment.value(payload.issue.number)
    return CommentCreated(envelope.name, comment, (head.sha or None) if head else None)


def _pull_request(envelope: _Envelope, body: bytes) -> Event | None:
    change = _CHANGES.get(envelope.action)
    if not change and envelope.action != "edited":
        return None
    payload = _decode(body, _PullPayload)
    if not change:
        if not (payload.changes and (payload.changes.base or payload.changes.ref)):
            return None
        change = PullChange.RETARGETED
    sender = wire.login_of(envelope.sender)
    return PullRequestChanged(envelope.name, change, payload.pull_request.value(), sender)


def _push(envelope: _Envelope, body: bytes) -> Event | None:
    push = _decode(body, _PushPayload)
    # A merge queue's branches come as merge groups too, and must not run twice.
    if not push.ref.startswith(_HEADS) or push.ref.startswith(f"{_HEADS}gh-readonly-queue/"):
        return None
    sha = push.after if push.after.strip("0") else None
    sender = wire.login_of(envelope.sender)
    return BranchPushed(envelope.name, push.ref.removeprefix(_HEADS), sha, sender)


def _merge_group(envelope: _Envelope, body: bytes) -> Event | None:
    if envelope.action not in ("checks_requested", "destroyed"):
        return None
    group = _decode(body, _GroupPayload).merge_group
    return MergeGroupChanged(
        repository=envelope.name,
        is_waiting=envelope.action == "checks_requested",
        head_sha=group.head_sha,
        git_ref=_HEADS + group.head_ref.removeprefix(_HEADS),
        base_ref=group.base_ref.removeprefix(_HEADS),
    )


_READERS: dict[str, Callable[[_Envelope, bytes], Event | None]] = {
    "issue_comment": _comment,
    "pull_request": _pull_request,
    "push": _push,
    "merge_group": _merge_group,
}


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadPayload(str(error)) from None
