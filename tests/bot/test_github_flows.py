"""Flows that need a forge whose deliveries, clock and faults a test controls."""

import re

import pytest
from harness import wait_for
from services.fake_github import APP_ID, APP_LOGIN, app_private_key
from services.hosted import STRANGER
from services.yard import CONFIG, HOLD, PASS, Pull, files

pytestmark = pytest.mark.parametrize("host", ["github"], indirect=True)


def test_late_doubled_and_lost_events(yard, host, github):
    hosted, hooks = host(files()), github.webhooks
    yard.configure(hosted).start()
    pull = Pull(hosted, {"a.py": "reviewed"}, user=STRANGER)
    pull.ask("/bot --help", "/bot run")  # Until it has seen the base, the server doubts that too.
    hooks.paused = True
    pull.say(f"/ok to test {pull.head[:7]}")
    pull.say('/bot skip --comment "looks harmless"')
    late = hooks.deliveries[-2:]
    pull.push({"a.py": "not reviewed"})
    for delivery in (*late[::-1], *late, hooks.deliveries[-1]):
        assert hooks.deliver(delivery) == 202
    pull.reply("may have been pushed after")
    assert "is not this pull request's head" in pull.replies()[1]
    assert not yard.jobs() and pull.states() == []

    github.advance(5)
    edited = pull.say("Looks good.")
    hooks.deliver(hooks.deliveries[-1])
    hosted.edit_comment(edited, "/bot kill")
    pull.say("> /bot kill\n\n```\n/bot kill\n```")
    pull.say(f"/ok to test {pull.head[:7]}")
    for _ in range(2):
        hooks.deliver(hooks.deliveries[-1])
    pull.reply("Run 1 passed")
    assert pull.gate("success") and len(pull.replies()) == 4 and len(yard.jobs()) == 1

    # A skip that was meant for a harmless head does not pass an earlier one that comes back.
    earlier = pull.push({"a.py": "harmful"})
    hooks.deliver(hooks.deliveries[-1])
    github.advance(5)
    pull.push({"a.py": "harmless"})
    hooks.deliver(hooks.deliveries[-1])
    github.advance(5)
    pull.say('/bot skip --comment "harmless"')
    skip = hooks.deliveries[-1]
    hosted._publish("change", earlier, STRANGER)
    hooks.deliver(skip)
    wait_for(lambda: len(pull.replies()) == 5)
    assert "may have been pushed after" in pull.replies()[-1] and pull.states(earlier) == []
    pull.head = earlier
    hooks.paused = False
    github.advance(5)
    pull.ask('/bot skip --comment "reviewed"', "Override")

    # A pass holds only for the base that it was merged into.
    hosted.push("release", {})
    hosted.retarget(pull.number, "release")
    assert pull.gate("pending") == "Not tested against release yet"


def test_a_write_outlasts_a_spell_without_access(yard, host, github, project):
    hosted = host(files(HOLD))
    yard.configure(hosted).start()
    pull = Pull(hosted, {"a.py": "1"})
    pull.say("/bot run")
    pull.gate("pending")
    github.fail(404, matching="POST .*/statuses")
    github.fail(404, matching="GET /repos/[^/]+/[^/]+$")
    project.release("held")
    assert pull.gate("success") and not any(fault.times for fault in github.faults)


def test_a_skip_is_not_moved_to_another_base(yard, host, github):
    hosted, hooks = host(files()), github.webhooks
    yard.configure(hosted).start()
    pull = Pull(hosted, {"a.py": "1"})
    hosted.push("release", {})
    pull.ask("/bot --help", "/bot run")
    hooks.paused = True
    pull.say('/bot skip --comment "it is only main"')
    skip = hooks.deliveries[-1]
    hosted.retarget(pull.number, "release")
    hooks.deliver(skip)
    assert pull.reply("base branch may have been changed") and pull.states() == []


def test_no_reuse_lifts_a_later_failure_without_an_override(yard, host, project):
    slow = f"[[stage]]\nname = 'slow'\ncommand = '''[ ! -e $TRACE/broken ] || {{ {HOLD} }}'''\n"
    hosted = host(files("[ ! -e $TRACE/broken ]", slow))
    yard.configure(hosted, keys="overriders = []").start()
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run", "Run 1 passed")
    (project.trace / "broken").touch()
    pull.ask("/bot run --disable-reuse-test --disable-fail-fast", "**failed**")
    assert "run 2 failed on the same tree" in pull.ask("/bot reuse-pipeline", "may not override")
    assert pull.ask("/bot run --reuse-test 1", "Run 3 failed") and pull.gate("failure")


def test_an_app_outlasts_faults_and_doubles_nothing(yard, host, github):
    hosted = host(files(), private=True)
    yard.config.with_name("app.pem").write_text(app_private_key())
    yard.configure(hosted, keys=f'app_id = {APP_ID}\napp_key_file = "app.pem"').start()
    pull = Pull(hosted, {"a.py": "1"}, bot=APP_LOGIN)
    github.expire_app_tokens()
    github.fail(502, matching="GET .*/permission")
    github.fail(403, headers={"Retry-After": "1"}, matching="POST .*/statuses")
    github.fail(429, headers={"Retry-After": "1"}, matching="POST .*/statuses")
    github.fail(None, matching="POST .*/comments", after=True)
    github.webhooks.paused = True
    for _ in range(99):  # so that the bot's comment is on a second page
        pull.say("Thanks.")
    github.webhooks.paused = False
    pull.ask("/bot run", "Run 1 passed")
    assert pull.gate("success") and len(pull.replies()) == 1
    assert not any(fault.times for fault in github.faults)


def test_the_merged_tree_is_tested_and_its_losses_are_shown(yard, host):
    config = """
        [tests]
        waivers = "waives.txt"
        [[stage]]
        name = "scripts"
        scripts = ["t/*.sh"]
        [[stage]]
        name = "costly"
        command = "true"
        requires_label = "big"
        [[trigger]]
        on = "pull_request"
    """
    scripts = {f"t/{name}.sh": PASS for name in "abcd"}
    hosted = host({"testyard.toml": config, "waives.txt": "t/a.sh SKIP (old)\n", **scripts})
    yard.configure(hosted).start()
    change = {"waives.txt": "t/a.sh SKIP (old)\nt/b.sh SKIP (mine)\n", "t/d.sh": None}
    change["testyard.toml"] = config.replace('requires_label = "big"', 'env = { A = "b" }')
    change["testyard.toml"] += '[[requirement]]\ntests = "t/e.sh"\ngpus = 8'
    pull = Pull(hosted, change)
    assert "waives t/b.sh" in pull.reply("a trigger does not start it")
    assert pull.gate("error")

    hosted.push("main", {"waives.txt": "t/c.sh SKIP (theirs)\n"})
    comment = pull.ask("/bot run", "Run 1 is incomplete")
    assert "1 passed, 2 waived" in comment and "costly needs the label 'big'" in comment
    for loss in ("waives t/b.sh: scripts", "drops t/d.sh", "changes requires_label: costly"):
        assert loss in comment
    assert "changes env: costly" in comment
    assert "changes the hardware that t/e.sh requires" in comment
    assert "waives t/c.sh" not in comment and "success" not in pull.states()

    hosted.label(pull.number, "big")
    pull.ask("/bot run", "Run 2 passed")
    assert pull.gate("success") == "Run 2 passed: 1 passed, 1 reused, 2 waived"
    hosted.push("main", {"t/d.sh": "echo changed\n"})
    pull.ask("/bot run", "conflicts with its base in t/d.sh")
    assert pull.gate("error")


def test_failures_are_labelled_and_grouped(yard, host):
    config = "[tests]\nretries = 1\n[[trigger]]\non = 'push'\nbranch = 'main'\n"
    tests = """
import os, pytest
CHANGED = os.path.exists("changed")
def test_old(): assert 1 == 2
def test_new(): assert not CHANGED, "@alice | /bot kill"
def test_flaky():
    is_first = not os.path.exists("tried")
    open("tried", "w").close()
    assert not (is_first or CHANGED)
def test_hub_was_down():
    is_first = not os.path.exists("asked")
    open("asked", "w").close()
    if is_first and not CHANGED: raise OSError("429 Client Error: Too Many Requests")
    assert not CHANGED
@pytest.mark.parametrize("model", range(12))
def test_download(model):
    if CHANGED: raise OSError(f"429 Client Error: Too Many Requests for model {model}")
"""
    hosted = host({"testyard.toml": config})
    yard.configure(hosted).start()
    base = hosted.push("main", {"test_a.py": tests})
    wait_for(lambda: "failure" in [s.state for s in hosted.statuses(base, "testyard/branch")])
    pull = Pull(hosted, {"changed": ""})
    comment = pull.ask("/bot run", "Run 2 failed")
    for test, label in {
        "old": "also fails on the base (run 1)",
        "new": "new in this change",
        "flaky": "known flaky",
        "hub_was_down": "new in this change",
        "download[0]": "infrastructure",
    }.items():
        assert f"`test_a.py::test_{test}` in `tests`: *{label}*" in comment
    assert "12 failures with one cause" in comment
    assert re.search(r"`testyard run --seed \d+ test_a.py::test_new`", comment)
    assert pull.gate("failure") == "Run 2 failed: 16 failed"


def test_triggers_of_two_repositories(yard, host, project):
    triggers = """
        [[trigger]]
        on = "label"
        label = "test me"
        [[trigger]]
        on = "merge_group"
    """
    nightly = '[[trigger]]\non = "schedule"\ncron = "* * * * * *"\n'
    hosted, other = (
        host(files(config=triggers)),
        host(files('echo ran >> "$TRACE/nightly"', nightly)),
    )
    yard.configure(hosted, other, hooks=False).start()
    wait_for(lambda: project.notes("nightly"))
    other.push("main", files())

    pull = Pull(hosted, {"testyard.toml": CONFIG + '[[trigger]]\non = "pull_request"\n'})
    hosted.label(pull.number, "test me")
    assert "started by the label trigger" in pull.reply("passed after")
    group = hosted.enqueue(pull.number)
    assert pull.gate("success", group) and hosted.fetch("main") == group
    assert len(pull.replies()) == 1
