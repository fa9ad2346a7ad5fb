"""Rate limits, outages, Apps and the merge queue."""

import math

import pytest
from harness import wait_for
from services.fake_github import APP_ID, APP_LOGIN, app_private_key
from services.hosted import BOT, STRANGER, git

from testyard.forge.api import App, Token
from testyard.forge.errors import ForgeRefused, ForgeUnavailable
from testyard.forge.values import CommitStatus, MergeGroupChanged, PullState, StatusState
from testyard.forge.webhooks import EVENT_HEADER, parse_event

pytestmark = pytest.mark.parametrize("host", ["github"], indirect=True)


@pytest.fixture
def forge(hosted, github):
    return hosted.client(clock=github.now)


@pytest.fixture
def app(hosted, github):
    return hosted.client(App(APP_ID, app_private_key()), clock=github.now)


@pytest.fixture
def number(hosted):
    hosted.push("topic", {"a": "1"})
    return hosted.open_pull("topic")


def test_a_rate_limit_says_how_long_and_is_waited_out_in_silence(forge, github):
    reset = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(github.now()) + 900}
    for status, headers, message, wait in [
        (403, reset, "API rate limit exceeded", 900),
        (403, {"Retry-After": 30}, "Slow down", 30),
        (429, {"Retry-After": 7}, "Slow down", 7),
        (403, {}, "You have exceeded a secondary rate limit", 60),
        (422, {}, "Validation Failed: was submitted too quickly", 60),
        (403, {}, "You have triggered an abuse detection mechanism", 60),
        (429, {"Retry-After": "soon"}, "Slow down", 60),
    ]:
        github.fail(status, headers=headers, message=message)
        with pytest.raises(ForgeUnavailable) as caught:
            forge.login()
        assert caught.value.wait == pytest.approx(wait, abs=3)
        asked = len(github.requests)
        with pytest.raises(ForgeUnavailable):
            forge.repository()
        assert len(github.requests) == asked
        github.advance(caught.value.wait)
        assert forge.login() == BOT


def test_a_write_whose_answer_is_lost_is_sent_once_and_may_have_happened(
    forge, github, hosted, number
):
    for count, status in enumerate([502, None, 201], 1):
        github.fail(status, after=True)
        with pytest.raises(ForgeUnavailable) as caught:
            forge.create_comment(number, "hello")
        assert caught.value.maybe_done
        assert len(hosted.comments(number)) == count


def test_an_outage_is_no_answer_about_permission_or_readiness(forge, github):
    github.fail(503, times=math.inf)
    for call in (forge.problems, lambda: forge.permission(STRANGER)):
        with pytest.raises(ForgeUnavailable):
            call()
    github.close()
    with pytest.raises(ForgeUnavailable) as caught:
        forge.create_comment(1, "hello")
    assert not caught.value.maybe_done


def test_a_plain_refusal_is_permanent(forge, github):
    for status in (401, 403, 422):
        github.fail(status, message="Not for you")
        with pytest.raises(ForgeRefused, match=f"{status} Not for you"):
            forge.repository()


def test_polling_follows_links_and_asks_only_for_changes(forge, github, hosted, number):
    github.page_limit = 2
    ids = [hosted.comment(number, "hello") for _ in range(5)]
    assert [comment.id for comment in forge.comments(number)] == ids
    github.requests.clear()
    assert [comment.id for comment in forge.comments(number)] == ids
    assert [status for _, _, status in github.requests] == [304] * 3


def test_a_comment_after_a_full_and_unchanged_page_is_found(forge, hosted, number):
    for _ in range(100):
        hosted.comment(number, "hello")
    assert len(forge.comments(number)) == 100
    hosted.comment(number, "/bot run")
    assert forge.comments(number)[-1].body == "/bot run"


def test_an_app_renews_its_token_before_it_expires(app, github, hosted, number):
    assert (app.login(), app.problems()) == (APP_LOGIN, [])
    first = app.git_environment()
    github.advance(600)
    assert app.git_environment() == first
    github.advance(2900)
    assert app.create_comment(number, "hello").author == APP_LOGIN
    assert app.git_environment() != first
    assert "main" in git(hosted.work, "ls-remote", app.address.clone_url, env=app.git_environment())
    assert 401 not in [status for _, _, status in github.requests]


def test_an_app_outlives_a_revoked_token(app, github, hosted, number):
    app.repository()
    github.expire_app_tokens()
    assert app.repository().name == hosted.name
    github.expire_app_tokens()
    with pytest.raises(ForgeUnavailable):
        app.create_comment(number, "hello")
    app.create_comment(number, "hello")
    assert len(hosted.comments(number)) == 1


def test_what_an_app_lacks_is_named(app, github, hosted):
    github.app_permissions = None
    assert "not installed" in app.problems()[0].message
    github.app_permissions = {"contents": "write", "pull_requests": "read"}
    first, second = app.problems()
    assert "Pull requests (write)" in first.message and "Commit statuses" in second.message
    assert "App's id" in hosted.client(App("1", app_private_key())).problems()[0].fix


def test_what_a_token_lacks_is_named(github, hosted):
    narrow = github.new_token(BOT, {"contents": "read", "pull_requests": "write"})
    [problem] = hosted.client(Token(narrow)).problems()
    assert "cannot set statuses" in problem.message
    [problem] = hosted.client(Token(github.new_token(STRANGER))).problems()
    assert f"{STRANGER} cannot write" in problem.message


def test_a_merge_group_lands_once_its_commit_is_green(forge, hosted, number, receiver):
    hosted.add_webhook(receiver.url, "secret")
    sha = hosted.enqueue(number)
    forge.set_status(sha, CommitStatus(StatusState.SUCCESS))
    wait_for(lambda: len(receiver.requests) == 6)
    events = [parse_event(one.headers[EVENT_HEADER], one.body) for one in receiver.requests]
    assert [type(event).__name__ for event in events[:2]] == ["Ignored"] * 2  # ping, queue's push
    groups = [event for event in events if isinstance(event, MergeGroupChanged)]
    assert [(group.is_waiting, group.head_sha, group.base_ref) for group in groups] == [
        (True, sha, "main"),
        (False, sha, "main"),
    ]
    assert (forge.branch_head("main"), forge.pull_request(number).state) == (sha, PullState.MERGED)
