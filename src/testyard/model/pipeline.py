"""A pipeline: what the bot was asked to test, and the run that it became."""

from enum import StrEnum

from msgspec import Struct

from testyard.model.request import Selection


class Purpose(StrEnum):
    PULL_REQUEST = "pull_request"
    BRANCH = "branch"  # after a push, or on a schedule
    MERGE_GROUP = "merge_group"


class Order(Struct, frozen=True, kw_only=True):
    purpose: Purpose
    head: str
    git_ref: str  # where the head is fetched from
    branch: str  # the base's, or in a branch run its own
    pull: int | None = None
    base: str | None = None  # a merge group's; a pull request's is pinned when it is merged
    selection: Selection = Selection()
    writer: str | None = None  # who gave the command; None for a trigger
    trigger: str = ""
    is_fork: bool = False
    labels: tuple[str, ...] = ()
    url: str = ""
    reuses_pass: bool = False  # reuse-pipeline, which runs nothing
    may_override: bool = False


class Tested(Struct, frozen=True, kw_only=True):
    base: str | None
    commit: str  # the head merged into the base
    tree: str
    drops: tuple[str, ...] = ()  # what the base has and this tree does not
    images: str = ""  # what changes in those that CI builds
    findings: tuple[str, ...] = ()  # about the version stack, that the base does not have


class Phase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    ENDED = "ended"


class Pipeline(Struct, frozen=True, kw_only=True):
    id: int
    repository: str
    order: Order
    phase: Phase
    created: float
    run: int | None = None
    tested: Tested | None = None
    reports: bool = False  # it, and nothing newer, writes its commit's status
    stopped: str | None = None  # why
    full_pass: bool = False
    has_failed: bool = False
