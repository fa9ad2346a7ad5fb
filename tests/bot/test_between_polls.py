"""Several things happen between two rounds of polling, and are read out of order."""

import pytest
from harness import wait_for
from services.hosted import BOT, STRANGER, WRITER
from services.yard import LABELLED, Pull, files

SKIP = '/bot skip --comment "docs only"'
on_gitea = pytest.mark.parametrize("host", ["gitea"], indirect=True)


def next_second(hosted):
    if hosted.kind == "github":
        hosted.site.advance(2)
        return
    forge = hosted.client()
    forge.repository()
    now = int(forge.now())
    wait_for(lambda: forge.repository() and forge.now() >= now + 1)


def move_head(pull, sha, user=WRITER):
    """Gitea notes a push only after it has answered."""
    hosted, forge = pull.hosted, pull.hosted.client()
    before = forge.timeline(pull.number)
    hosted._publish("change", sha, user)
    wait_for(lambda: hosted.kind == "github" or forge.timeline(pull.number) != before)


def opened(host, start, config="", user=WRITER):
    hosted = host(files(config=config))
    hosted.push("release", {"r": "1"})
    server, pull = start(hosted), Pull(hosted, {"a": "1"}, user=user)
    next_second(hosted)
    wait_for(lambda: server.round() or server.seen(pull.number).head == pull.head)
    next_second(hosted)
    return hosted, server, pull


def answer(server, pull):
    next_second(pull.hosted)
    server.round()
    return "\n".join(pull.replies())


@pytest.mark.parametrize("user", [WRITER, STRANGER])
def test_a_skip_does_not_pass_a_head_that_was_away_for_it(host, start, user):
    hosted, server, pull = opened(host, start, user=user)
    first = pull.head
    pull.push({"a": "harmless"})
    next_second(hosted)
    pull.say(SKIP)
    next_second(hosted)
    move_head(pull, first, user)
    assert "may have been pushed" in answer(server, pull) and hosted.gate(first) is None
    next_second(hosted)
    pull.say(SKIP)
    assert "Override" in answer(server, pull) and hosted.gate(first) == "success"


def test_nor_one_that_came_back_by_a_plain_push(host, start):
    hosted, server, pull = opened(host, start)
    harmless, harmful = pull.head, pull.push({"a": "harmful"})
    answer(server, pull)
    next_second(hosted)
    move_head(pull, harmless)
    next_second(hosted)
    pull.say(SKIP)
    next_second(hosted)
    move_head(pull, harmful)
    assert "may have been pushed" in answer(server, pull) and hosted.gate(harmful) is None


def test_nor_into_a_base_that_was_away_for_it(host, start):
    hosted, server, pull = opened(host, start)
    hosted.retarget(pull.number, "release")
    pull.say(SKIP)
    next_second(hosted)
    hosted.retarget(pull.number, "main")
    assert "base branch may have been" in answer(server, pull) and not pull.states()


@pytest.mark.parametrize(
    ("command", "act"),
    [(SKIP, "label"), ("/bot kill", "push"), ("/bot run --stage-list unit", "label")],
)
def test_a_command_does_not_stop_the_run_of_a_later_act(host, start, command, act):
    hosted, server, pull = opened(host, start, LABELLED)
    pull.say(command)
    next_second(hosted)
    hosted.label(pull.number, "full") if act == "label" else move_head(pull, hosted.push("b", {}))
    assert "so I did nothing" in answer(server, pull)
    last = server.pipelines()[-1]
    assert (last.spec.trigger, last.stopped) == ({"push": "pull_request"}.get(act, act), None)
    pull.say(command)
    answer(server, pull)
    assert server.pipelines(id=last.id)[0].stopped


def test_a_later_label_without_a_trigger_leaves_a_skip_alone(host, start):
    hosted, server, pull = opened(host, start, LABELLED)
    hosted.label(pull.number, "full")
    pull.say(SKIP)
    next_second(hosted)
    hosted.label(pull.number, "docs")
    assert "Override" in answer(server, pull)


def test_a_command_that_was_edited_before_it_was_read_gets_one_reply(host, start):
    hosted, server, pull = opened(host, start)
    comment = pull.say("Later.")
    next_second(hosted)
    hosted.edit_comment(comment, SKIP)
    answer(server, pull)
    answer(start(hosted), pull)
    (reply,) = (one.body for one in hosted.comments(pull.number) if one.author == BOT)
    assert "An edited comment is no command" in reply and not pull.states()


@on_gitea
@pytest.mark.parametrize("is_old", [False, True])
def test_a_push_between_closing_and_reopening_is_found(host, start, is_old, monkeypatch):
    hosted, server, pull = opened(host, start)
    twin = Pull(hosted, {"b": "1"}, user=STRANGER, branch="twin").number
    hosted.retarget(twin, "release")
    pull.say(SKIP)
    answer(server, pull)
    hosted.close_pull(twin, user=STRANGER)
    hosted._publish("twin", pull.head, STRANGER)
    next_second(hosted)
    hosted.reopen_pull(twin, user=STRANGER)
    forge = hosted.client()
    assert forge.open_pull_requests()[-1].head_sha != pull.head
    if is_old:  # as if from before the first start
        server = start(hosted)
        monkeypatch.setattr(server.repo.forge, "pull_requests_since", lambda _: [])
        server.round()
    server.round()
    assert forge.pull_request(twin).is_draft and not hosted.merge(twin)


def test_a_deleted_pull_request_holds_no_gate(host, start):
    hosted, server, pull = opened(host, start)
    twin = hosted.open_pull("change", base="release")
    server.round()
    pull.say(SKIP)
    answer(server, pull)
    assert hosted.gate(pull.head) == "pending"
    hosted.delete_pull(twin)
    server.round()
    assert hosted.gate(pull.head) == "success"
