"""The forges' JSON: only the fields that are read, so that any others may come and go."""

import re
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct

from testyard.forge import values

Sha = Annotated[str, Meta(pattern=r"\A([0-9a-f]{40}|[0-9a-f]{64})\Z")]  # it ends up in git's argv
Time = Annotated[datetime, Meta(tz=True)]
_ACTS = {
    **dict.fromkeys(("head_ref_force_pushed", "reopened", "pull_push", "reopen"), values.Act.PUSH),
    **dict.fromkeys(
        ("base_ref_changed", "automatic_base_change_succeeded", "change_target_branch"),
        values.Act.RETARGET,
    ),
    **dict.fromkeys(("labeled", "label"), values.Act.LABEL),
}


class User(Struct):
    login: str


class Access(Struct):
    admin: bool = False
    push: bool = False


class Repository(Struct):
    full_name: str
    default_branch: str = ""
    private: bool = False
    archived: bool = False
    empty: bool = False  # only Gitea says so
    permissions: Access | None = None


class Collaborator(Struct):
    permission: str

    def value(self) -> values.Permission:
        if self.permission == "owner":  # Gitea's word
            return values.Permission.ADMIN
        known = {level.value: level for level in values.Permission}
        return known.get(self.permission, values.Permission.NONE)


class Commit(Struct):
    sha: Sha | None = None
    id: Sha | None = None  # Gitea's word


class Branch(Struct):
    commit: Commit


class Label(Struct):
    name: str


class Base(Struct):
    ref: str
    repo: Repository


class Head(Struct):
    ref: str
    sha: Annotated[str, Meta(pattern=r"\A[0-9a-f]*\Z")]  # Gitea leaves it empty if the ref is lost
    repo: Repository | None = None  # a deleted fork


class PullRequest(Struct):
    number: int
    title: str
    state: str
    head: Head
    base: Base
    updated_at: Time
    html_url: str
    user: User | None = None
    labels: list[Label] | None = None
    draft: bool = False
    merged_at: str | None = None

    def value(self) -> values.PullRequest:
        closed = values.PullState.MERGED if self.merged_at else values.PullState.CLOSED
        return values.PullRequest(
            number=self.number,
            title=_storable(self.title),
            author=login_of(self.user),
            state=values.PullState.OPEN if self.state == "open" else closed,
            head_sha=self.head.sha,
            base_ref=self.base.ref,
            is_fork=self._is_fork(),
            is_draft=self.draft,
            labels=tuple(sorted(label.name for label in self.labels or ())),
            updated=self.updated_at.astimezone(UTC),
            url=self.html_url,
        )

    def _is_fork(self) -> bool:
        # On Gitea any reader can push to refs/for/BRANCH. That opens a pull request whose head
        # claims to be in this repository, with a full ref in place of a branch's name.
        if self.head.repo is None or self.head.ref.startswith("refs/"):
            return True
        return self.head.repo.full_name != self.base.repo.full_name


class Comment(Struct):
    id: int
    html_url: str
    created_at: Time
    updated_at: Time
    body: str | None = None
    user: User | None = None

    def pull_request(self) -> int | None:
        """None on a plain issue. In GitHub's lists only this address tells the two apart."""
        found = re.search(r"/pulls?/(\d+)#[^/]*$", self.html_url)
        return int(found[1]) if found else None

    def value(self, pull_request: int) -> values.Comment:
        return values.Comment(
            id=self.id,
            pull_request=pull_request,
            author=login_of(self.user),
            body=_storable(self.body or ""),
            created=self.created_at.astimezone(UTC),
            updated=self.updated_at.astimezone(UTC),
            url=self.html_url,
        )


class TimelineEntry(Struct):
    created_at: Time
    event: str = ""
    type: str = ""  # Gitea's word
    label: Label | None = None
    body: str | None = None  # Gitea leaves it empty if the label was taken off

    def value(self) -> values.TimelineEntry | None:
        act = _ACTS.get(self.event or self.type)
        if act is None or (self.type == "label" and not self.body):
            return None
        label = self.label.name if self.label else None
        return values.TimelineEntry(act, self.created_at.astimezone(UTC), label)


class Status(Struct):
    id: int
    context: str
    state: str = ""
    status: str = ""  # Gitea's word
    description: str | None = None
    target_url: str | None = None

    def value(self) -> values.Status:
        known = {state.value: state for state in values.StatusState}
        # Gitea stores any word, and lets these two satisfy branch protection.
        known |= dict.fromkeys(("warning", "skipped"), values.StatusState.SUCCESS)
        state = known.get(self.state or self.status, values.StatusState.ERROR)
        return values.Status(state, self.description or "", self.target_url or "", self.context)


class App(Struct):
    slug: str


class Installation(Struct):
    id: int


class InstallationToken(Struct):
    token: str
    expires_at: Time
    permissions: dict[str, str] = {}


class Complaint(Struct):
    message: str = ""
    errors: object = None


def login_of(user: User | None) -> str:
    """Empty for a deleted account."""
    return user.login if user else ""


def _storable(text: str) -> str:
    return text.replace("\0", "\ufffd")  # PostgreSQL refuses NUL
