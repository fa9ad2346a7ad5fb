"""What polling alone finds, and what it costs."""

from functools import partial

import pytest
from harness import wait_for
from services.hosted import GATE, STRANGER, git
from services.stepped import INTERVAL
from services.yard import Pull, files

from testyard.bot.actions import say
from testyard.core.store.schema import sightings
from testyard.forge.errors import ForgeUnavailable

on_github = pytest.mark.parametrize("host", ["github"], indirect=True)
PUSH = '[[trigger]]\non = "push"\nbranch = "release/*"\n'
QUEUE = '[[trigger]]\non = "merge_group"\n'
SKIP = '/bot skip --comment "docs only"'
DAY = 86_400


def crowded(host, count, config=""):
    hosted = host(files(config=config))
    numbers = hosted.crowd(count)
    hosted.site.advance(DAY)
    return hosted, numbers


def test_each_change_of_a_pull_request_is_found_by_its_time_or_without_it(host, start):
    hosted = host(files())
    hosted.push("old", {"b": "1"})
    server, pull = start(hosted), Pull(hosted, {"a": "1"}, user=STRANGER)
    number, forge = pull.number, hosted.client()

    def shows(**wanted):
        server.round()
        return all(getattr(server.seen(number), name) == value for name, value in wanted.items())

    wait_for(lambda: shows(head=pull.head, is_open=True))
    for change, wanted in [
        (partial(hosted.label, number, "gpu"), {"labels": ("gpu",)}),
        (partial(hosted.rename_label, "gpu", "big"), {"labels": ("big",)}),
        (partial(hosted.unlabel, number, "big"), {"labels": ()}),
        (partial(hosted.retarget, number, "old"), {"base_ref": "old"}),
        (partial(hosted.rename_branch, "old", "new"), {"base_ref": "new"}),
        (partial(hosted.set_draft, number, True), {"is_draft": True}),
        (partial(hosted.set_draft, number, False), {"is_draft": False}),
        (partial(hosted.close_pull, number), {"is_open": False}),
        (partial(hosted.reopen_pull, number), {"is_open": True}),
    ]:
        change()
        assert shows(**wanted), wanted
    pull.push({"a": "2"})
    wait_for(lambda: shows(head=pull.head))

    other = Pull(hosted, {"c": "1"}, branch="other").number
    wait_for(lambda: forge.now() > forge.pull_request(other).updated.timestamp() + 1)
    hosted.close_pull(number)
    assert [one.number for one in forge.pull_requests_since(0)] == [other, number]
    assert forge.pull_requests_since(forge.now() + 5) == []


def test_a_push_starts_a_run_once_and_only_where_a_trigger_asks(host, start):
    hosted = host(files(config=PUSH))
    hosted.push("release/0", {"a": "0"})
    start(hosted)
    hosted.push("topic", {"a": "1"})
    tip = hosted.push("release/1#ü", {"a": "2"})
    server = start(hosted)
    wait_for(lambda: server.round() or server.pipelines())
    main = hosted.push("main", files(config='[[trigger]]\non = "push"\n'))
    wait_for(lambda: server.round() or server.pipelines(head=main))
    server.round()
    assert [one.spec.head for one in server.pipelines()] == [tip, main]


@on_github
def test_a_round_costs_four_requests_however_many_are_open(host, github, start):
    hosted, numbers = crowded(host, 350, PUSH)
    server = start(hosted)
    server.round()
    for number in numbers[:5]:
        github.advance(INTERVAL)
        head = hosted.push(f"crowd-{number}", {"a": "1"})
        github.requests.clear()
        server.poll()
        assert len(github.requests) == 4 and len(server.inbox()) == 1
        server.act()
        assert server.seen(number).head == head


@on_github
def test_a_burst_of_changes_is_read_to_its_end_and_then_left_behind(host, github, start):
    github.page_limit = 2
    hosted, numbers = crowded(host, 20)
    server = start(hosted)
    server.round()
    for number in numbers[:9]:
        hosted.close_pull(number)
    github.advance(DAY)
    server.round()
    assert [n for n in numbers if server.seen(n).is_open] == numbers[9:]
    github.requests.clear()
    server.poll()
    assert len(github.requests) == 4


@on_github
def test_what_leaves_the_time_of_change_alone_is_found_among_many(host, github, start):
    github.page_limit = 2
    hosted = host(files())
    hosted.push("old", {"b": "1"})
    labelled, based, hidden, *_ = hosted.crowd(12)
    hosted.label(labelled, "gpu")
    hosted.retarget(based, "old")
    github.advance(DAY)
    server = start(hosted)
    server.round()
    hosted.rename_branch("old", "new")
    hosted.rename_label("gpu", "big")
    hosted.pulls[hidden]["state"] = "closed"
    server.round()
    assert server.seen(based).base_ref == "new"
    for _ in range(5):
        server.round()
    assert server.seen(labelled).labels == ("big",) and not server.seen(hidden).is_open


@on_github
@pytest.mark.parametrize("has_cursor", [True, False], ids=["restart", "upgrade"])
def test_one_round_finds_all_that_happened_while_it_was_down(host, github, start, has_cursor):
    github.page_limit = 2
    hosted, (labelled, closed, pushed, asked, left, queued, *_) = crowded(host, 12, QUEUE)
    hosted.label(labelled, "gpu")
    github.advance(DAY)
    server, gone = start(hosted), hosted.enqueue(left)
    server.round()
    if not has_cursor:
        with server.database.write() as connection:
            connection.execute(sightings.delete().filter_by(name="pulls"))
    hosted.rename_label("gpu", "big")
    hosted.close_pull(closed)
    head = hosted.push(f"crowd-{pushed}", {"a": "1"})
    hosted.comment(asked, SKIP)
    hosted.dequeue(gone)
    group = hosted.enqueue(queued)
    github.advance(DAY)

    server = start(hosted)
    server.round()
    assert server.seen(labelled).labels == ("big",) and server.seen(pushed).head == head
    assert not server.seen(closed).is_open
    assert hosted.gate(server.seen(asked).head) == "success"
    stops = [server.pipelines(head=sha)[0].stopped for sha in (gone, group)]
    assert stops == ["it left the merge queue", None]


@on_github
def test_the_last_fifth_of_the_quota_is_kept_for_commands_and_gates(host, github, start):
    hosted, (green, asked, *others) = crowded(host, 40)
    hosted.push("other", {"b": "1"})
    server = start(hosted)
    hosted.comment(green, SKIP)
    server.round()
    quota = github.quota()
    quota.used = quota.limit - 1020
    for number in (*others, asked):
        hosted.label(number, "stale")
    server.round()
    assert quota.limit - quota.used > 990

    hosted.retarget(green, "other")
    hosted.comment(asked, SKIP)
    with server.repo.write() as connection:
        say(connection, server.repo, others[0], "progress", "1 of 2", can_wait=True)
    server.round()
    assert [hosted.gate(server.seen(n).head) for n in (green, asked)] == ["pending", "success"]
    assert len(server.inbox()) == sum(not server.seen(n).labels for n in others) > 20
    assert not hosted.comments(others[0])

    github.advance(3600)
    server.round()
    assert all(server.seen(n).labels for n in others) and hosted.comments(others[0])


@on_github
def test_polling_stops_short_of_the_last_requests_and_a_status_gets_them(host, github, start):
    hosted, (first, second) = crowded(host, 2)
    server = start(hosted)
    hosted.comment(first, SKIP)
    quota = github.quota()
    quota.used = quota.limit - 251
    server.polls["comments"]()
    hosted.comment(second, SKIP)
    github.requests.clear()
    for step in server.polls.values():
        with pytest.raises(ForgeUnavailable, match="only 250 of the hour's 5,000") as caught:
            step()
    assert not github.requests
    server.act()
    assert hosted.statuses(server.seen(first).head, GATE)[-1].state == "success"
    github.advance(caught.value.wait + 1)  # its answers tell the time in whole seconds
    server.round()
    assert hosted.gate(server.seen(second).head) == "success"


@on_github
def test_a_branch_whose_name_is_not_text_hides_no_other(host, start):
    hosted = host(files(config=PUSH))
    server = start(hosted)
    git(hosted.bare, "branch", "release/\udcff", "main")
    tip = hosted.push("release/1", {"a": "1"})
    server.round()
    assert [one.spec.head for one in server.pipelines()] == [tip]
