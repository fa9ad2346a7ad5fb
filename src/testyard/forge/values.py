"""What a forge knows, in the same shape for GitHub and Gitea."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from msgspec import Struct

ForgeKind = Literal["github", "gitea"]


class Permission(StrEnum):
    NONE = "none"
    READ = "read"
    WRITE = "write"
    ADMIN = "admin"

    @property
    def can_write(self) -> bool:
        return self in (Permission.WRITE, Permission.ADMIN)


class Repository(Struct, frozen=True, kw_only=True):
    name: str  # owner/name, as the forge spells it
    default_branch: str
    clone_url: str
    is_private: bool
    is_archived: bool


class PullState(StrEnum):
    OPEN = "open"
    CLOSED = "closed"
    MERGED = "merged"


class PullRequest(Struct, frozen=True, kw_only=True):
    number: int
    title: str
    author: str
    state: PullState
    head_sha: str
    base_ref: str  # a branch's name
    is_fork: bool  # the head is no branch of this repository, so anyone may have written it
    is_draft: bool
    labels: tuple[str, ...]  # sorted
    updated: datetime
    url: str

    @property
    def git_ref(self) -> str:
        """Where the head is fetched from, a fork's too. It can lag behind `head_sha`."""
        return f"refs/pull/{self.number}/head"


class Comment(Struct, frozen=True, kw_only=True):
    id: int  # grows with time
    pull_request: int
    author: str
    body: str
    created: datetime
    updated: datetime
    url: str

    @property
    def is_edited(self) -> bool:
        """Forges count whole seconds, so an edit in the comment's first second goes unseen."""
        return self.updated > self.created


class Act(StrEnum):
    PUSH = "push"  # GitHub lists only forced ones; a reopening may bring a new head too
    RETARGET = "retarget"
    LABEL = "label"


class TimelineEntry(Struct, frozen=True):
    act: Act
    at: datetime
    label: str | None = None


class StatusState(StrEnum):
    PENDING = "pending"
    SUCCESS = "success"
    FAILURE = "failure"
    ERROR = "error"


class Status(Struct, frozen=True):
    state: StatusState
    description: str = ""
    url: str = ""
    context: str = "testyard"
