"""What a webhook reports. The values are tagged, so that an `Event` can be stored as JSON."""

from enum import StrEnum

from msgspec import Struct

from testyard.forge.values import Comment, PullRequest


class CommentCreated(Struct, frozen=True, tag="comment"):
    repository: str
    comment: Comment
    head_sha: str | None = None  # of the pull request just then; only Gitea tells
    is_edit: bool = False  # polling has found it changed since it was written


class PullChange(StrEnum):
    OPENED = "opened"  # or reopened
    PUSHED = "pushed"
    LABELLED = "labelled"  # a label came or went; Gitea does not say which
    RETARGETED = "retargeted"  # to another base branch
    CLOSED = "closed"  # or merged


class PullRequestChanged(Struct, frozen=True, tag="pull_request"):
    repository: str
    change: PullChange
    pull_request: PullRequest  # as it was then; events come late and out of order
    sender: str


class PullRequestGone(Struct, frozen=True, tag="gone"):
    """Neither forge sends this. Polling finds that an open one has been deleted."""

    repository: str
    number: int


class BranchPushed(Struct, frozen=True, tag="push"):
    repository: str
    branch: str
    sha: str | None  # None: the branch was deleted
    sender: str


class MergeGroupChanged(Struct, frozen=True, tag="merge_group", kw_only=True):
    repository: str
    is_waiting: bool  # for a status on `head_sha`; otherwise the group was merged or dropped
    head_sha: str
    git_ref: str  # where the head is fetched from
    base_ref: str  # a branch's name


class Ignored(Struct, frozen=True, tag="ignored"):
    repository: str  # empty if the event names none
    reason: str


Event = (
    CommentCreated
    | PullRequestChanged
    | PullRequestGone
    | BranchPushed
    | MergeGroupChanged
    | Ignored
)
