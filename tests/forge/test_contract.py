"""What the client does alike on real Gitea and on the fake GitHub."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from harness import wait_for
from services.hosted import BOT, OTHER_WRITER, OWNER, STRANGER, WRITER, GitFailed, SeenStatus, git

from testyard.forge import webhooks
from testyard.forge.api import Token
from testyard.forge.errors import ForgeRefused, NotFound
from testyard.forge.values import (
    BranchPushed,
    CommentCreated,
    CommitStatus,
    Permission,
    PullChange,
    PullRequestChanged,
    PullState,
    StatusState,
)

on_gitea = pytest.mark.parametrize("host", ["gitea"], indirect=True)


def test_the_bot_knows_itself_and_who_may_write(hosted):
    forge = hosted.client()
    assert (forge.login(), forge.problems()) == (BOT, [])
    repository = forge.repository()
    assert (repository.name, repository.default_branch) == (hosted.name, "main")
    levels = [forge.permission(user) for user in (WRITER, STRANGER, "nobody-at-all", "")]
    assert levels == [Permission.WRITE, Permission.READ, Permission.NONE, Permission.NONE]

    [problem] = hosted.client(Token("wrong")).problems()
    assert "wrong or has expired" in problem.fix
    hosted.name += "-typo"
    [problem] = hosted.client().problems()
    assert f"cannot see {hosted.name}" in problem.message


def test_git_fetches_a_private_repository_by_its_environment_alone(host, tmp_path):
    hosted, other = host(private=True), host(private=True)
    forge = hosted.client()
    url, variables = forge.repository().clone_url, forge.git_environment()
    with pytest.raises(GitFailed):
        git(tmp_path, "ls-remote", url)
    git(tmp_path, "clone", url, "clone", env=variables)
    assert (tmp_path / "clone/README").read_text() == "1\n"
    config = (tmp_path / "clone/.git/config").read_text()
    assert hosted.token not in config and "Authorization" not in config
    with pytest.raises(GitFailed):  # as a submodule of a pull request might ask
        git(tmp_path, "ls-remote", other.client().address.clone_url, env=variables)


def test_pull_requests_branches_and_forks(hosted):
    forge = hosted.client()
    ours = hosted.push("fix/a#b", {"a": "1"})
    theirs = hosted.push("theirs", {"b": "1"}, user=STRANGER)
    first, second = hosted.open_pull("fix/a#b"), hosted.open_pull("theirs", user=STRANGER)
    hosted.label(first, "ci: approved")

    pulls = forge.open_pull_requests()
    assert [(p.number, p.author, p.head_sha, p.base_ref, p.is_fork, p.labels) for p in pulls] == [
        (first, WRITER, ours, "main", False, ("ci: approved",)),
        (second, STRANGER, theirs, "main", True, ()),
    ]
    assert forge.pull_request(second).is_fork
    remote = forge.address.clone_url
    assert git(hosted.work, "ls-remote", remote, pulls[1].git_ref).startswith(theirs)
    assert (forge.branch_head("fix/a#b"), forge.branch_head("theirs")) == (ours, None)

    hosted.close_pull(second)
    assert forge.pull_request(second).state is PullState.CLOSED
    assert [pull.number for pull in forge.open_pull_requests()] == [first]
    with pytest.raises(NotFound):
        forge.pull_request(99)


def test_comments_are_written_paged_and_polled(hosted):
    forge, start = hosted.client(), datetime.now(UTC)
    hosted.push("topic", {"a": "1"})
    number = hosted.open_pull("topic")
    first = hosted.comment(number, "/bot run\r\nplease", user=STRANGER)
    hosted.comment(hosted.open_issue(), "/bot run")
    more = 52 if hosted.kind == "gitea" else 102  # than a page
    ids = [first, *(hosted.comment(number, str(index)) for index in range(more))]
    polled = forge.comments_since(start)
    assert [comment.id for comment in polled] == ids
    assert forge.comments(number) == polled
    assert (polled[0].author, polled[0].pull_request) == (STRANGER, number)
    assert not any(comment.is_edited for comment in polled)
    assert polled[-1] in forge.comments_since(polled[-1].updated)

    later = polled[-1].updated + timedelta(seconds=1)
    wait_for(lambda: time.time() > later.timestamp())
    assert forge.comments_since(later) == []
    hosted.edit_comment(first, "/bot kill", user=OTHER_WRITER)
    [edited] = forge.comments_since(later)
    assert (edited.author, edited.body, edited.is_edited) == (STRANGER, "/bot kill", True)

    own = forge.create_comment(number, "<!-- mark -->\udcff" + "x" * 70_000)
    assert (own.author, len(own.body), own.body[:13]) == (BOT, 65_536, "<!-- mark -->")
    for _ in range(2):  # as an outbox does after a crash
        forge.edit_comment(own.id, "done")
    assert hosted.comments(number)[-1].body == "done"
    hosted.delete_comment(own.id)
    with pytest.raises(NotFound):
        forge.edit_comment(own.id, "again")


def test_the_gate_guards_the_merge_and_webhooks_tell_the_story(hosted, receiver):
    def events(kind):
        parsed = [
            webhooks.parse_event(request.headers[webhooks.EVENT_HEADER], request.body)
            for request in receiver.requests
        ]
        return [event for event in parsed if isinstance(event, kind)]

    def changes(change):
        return [e.pull_request for e in events(PullRequestChanged) if e.change is change]

    forge = hosted.client()
    hosted.add_webhook(receiver.url, "secret")
    old = hosted.push("topic", {"a": "1"})
    hosted.push("release", {"b": "1"})
    number = hosted.open_pull("topic", base="release")
    hosted.retarget(number, "main")
    comment = hosted.comment(number, "/bot run")
    hosted.edit_comment(comment, "/bot kill")
    hosted.comment(hosted.open_issue(), "/bot run")
    hosted.label(number, "gpu")
    hosted.unlabel(number, "gpu")
    forge.set_status(old, CommitStatus(StatusState.SUCCESS))
    new = hosted.push("topic", {"a": "2"})
    wait_for(lambda: new in [pull.head_sha for pull in changes(PullChange.PUSHED)])

    assert not hosted.statuses(new)
    forge.set_status(new, CommitStatus(StatusState.FAILURE, "\U0001f41b a\nb " + "c" * 200))
    assert hosted.statuses(new)[-1].description == "\ufffd a b " + "c" * 131 + "..."
    assert not hosted.merge(number)
    green = CommitStatus(StatusState.SUCCESS, "run 2 passed", f"{receiver.url}/runs/2")
    forge.set_status(new, green)
    forge.set_status(new, CommitStatus(StatusState.PENDING, context="other"))
    assert hosted.statuses(new)[-1] == SeenStatus(green.state, green.description, green.url)
    assert [status.state for status in hosted.statuses(new)] == ["failure", "success"]
    assert hosted.merge(number)
    with pytest.raises(ForgeRefused, match=r"[Nn]o commit"):
        forge.set_status("1" * 40, green)

    commits = (hosted.fetch("main"), old, "1" * 40)
    assert list(map(forge.merged_by, commits)) == [number, None, None]
    merged = BranchPushed(hosted.name, "main", hosted.fetch("main"), WRITER)
    wait_for(lambda: merged in events(BranchPushed) and changes(PullChange.CLOSED))
    assert [pull.state for pull in changes(PullChange.CLOSED)] == [PullState.MERGED]
    assert [(pull.head_sha, pull.is_fork) for pull in changes(PullChange.OPENED)] == [(old, False)]
    assert [pull.base_ref for pull in changes(PullChange.RETARGETED)] == ["main"]
    assert {pull.labels for pull in changes(PullChange.LABELLED)} == {("gpu",), ()}
    [created] = [event.comment for event in events(CommentCreated)]
    assert (created.id, created.pull_request, created.body) == (comment, number, "/bot run")
    for request in receiver.requests:
        assert request.headers["x-github-delivery"]
        signature = request.headers[webhooks.SIGNATURE_HEADER]
        assert webhooks.is_signed(request.body, signature, "secret")


@on_gitea
def test_a_strangers_pull_request_without_a_fork_counts_as_a_fork(hosted):
    git(hosted.work, "commit", "--allow-empty", "-m", "Mine", user=STRANGER)
    hosted.git("push", "HEAD:refs/for/main/topic", user=STRANGER)
    forge = hosted.client()
    [pull] = forge.open_pull_requests()
    assert (pull.author, pull.is_fork) == (STRANGER, True)
    assert forge.pull_request(pull.number).is_fork


@on_gitea
def test_a_pull_request_whose_fork_is_deleted_is_still_read(hosted, gitea):
    sha = hosted.push("theirs", {"a": "1"}, user=STRANGER)
    number = hosted.open_pull("theirs", user=STRANGER)
    gitea.call("DELETE", f"/repos/{hosted.name.replace(OWNER, STRANGER)}", user=STRANGER)
    forge = hosted.client()
    pull = forge.pull_request(number)
    assert (pull.head_sha, pull.is_fork) == (sha, True)
    assert all(one.is_fork for one in forge.open_pull_requests())


@on_gitea
def test_gitea_tokens_and_accounts_that_fall_short_are_named(hosted, gitea):
    def problems(token):
        return [problem.message for problem in hosted.client(Token(token)).problems()]

    assert problems(gitea.tokens[WRITER]) == [f"{WRITER} is no administrator of {hosted.name}"]
    assert problems(gitea.new_token(BOT, ["read:repository", "read:issue", "read:user"])) == [
        f"the token of {BOT} cannot set statuses in {hosted.name}",
        f"the token of {BOT} cannot write comments in {hosted.name}",
    ]
    [problem] = problems(gitea.new_token(BOT, ["write:repository", "write:issue"]))
    assert "read:user" in problem


@on_gitea
def test_a_repository_without_a_commit_has_nothing_yet(hosted):
    hosted.site.call("POST", f"/orgs/{OWNER}/repos", {"name": "empty"})
    hosted.name, hosted.token = f"{OWNER}/empty", hosted.site.tokens[None]
    forge = hosted.client()
    assert (forge.pull_requests_since(0), forge.branch_head("main")) == ([], None)
    assert forge.page_of_open_pull_requests(1, 0) == ([], False)
    assert forge.comments_since(datetime.now(UTC)) == []
    assert forge.open_pull_requests() == []
