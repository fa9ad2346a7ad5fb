"""No order of commands, labels and pull requests gives a green that the results do not."""

import pytest
from harness import wait_for
from services.hosted import OTHER_WRITER, STRANGER
from services.yard import FAIL, HOLD, LABELLED, Pull, files, patiently

NIGHTLY = """
[[stage]]
name = "nightly"
tier = "post_merge"
command = '[ ! -e "$TRACE/broken" ]'
"""
ON_GITHUB = pytest.mark.parametrize("host", ["github"], indirect=True)
ON_GITEA = pytest.mark.parametrize("host", ["gitea"], indirect=True)


def second_pull(pull, base, **options):
    """Of the same head."""
    twin = Pull.__new__(Pull)
    twin.__dict__ |= pull.__dict__
    pull.hosted._publish("twin", pull.head, options.get("user", OTHER_WRITER))
    twin.number = pull.hosted.open_pull("twin", base=base, **{"user": OTHER_WRITER} | options)
    return twin


@ON_GITEA
def test_a_second_run_does_not_pass_a_failure_that_needs_an_earlier_test(yard, host):
    tests = {"test_b.py": "import lib\ndef test_b(): assert not lib.SEEN\n", "lib.py": "SEEN = {}"}
    hosted = host(tests)
    yard.configure(hosted).start()
    pull = Pull(hosted, {"test_a.py": "import lib\ndef test_a(): lib.SEEN[1] = 1\n"})
    pull.ask("/bot run", "Run 1 failed")
    pull.ask("/bot run", "Run 2 failed")
    pull.ask("/bot run --disable-reuse-test", "Run 3 failed")
    hosted.close_pull(pull.number)
    second_pull(pull, "main").ask("/bot run", "Run 4 failed")
    assert pull.gate("failure") and "success" not in pull.states()


@ON_GITEA
def test_a_failure_of_an_extra_stage_stands_until_that_stage_passes(yard, host, project):
    hosted = host(files(config=NIGHTLY))
    yard.configure(hosted, keys="overriders = []").start()
    (project.trace / "broken").touch()
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run --post-merge", "Run 1 failed")
    command = '/bot run --extra-stage "nightly"'
    comment = pull.ask("/bot run", "Run 2 passed")
    assert "`nightly` failed in run 1" in comment and f"\n {command}\n" in comment
    assert pull.gate("failure") == f"nightly failed in run 1, and has not passed since: {command}"
    pull.ask("/bot reuse-pipeline", "may not override")

    # Neither a commit with the same tree nor a move of the base lifts it.
    first = pull.head
    pull.push({})
    pull.ask("/bot run", "Run 3 passed")
    hosted.push("main", {"b.py": "1"})
    pull.ask("/bot run", "Run 4 passed")
    assert pull.gate("failure") and "success" not in pull.states() + pull.states(first)
    pull.push({"a.py": "1"}, start=hosted.push("main", {"c.py": "1"}))  # nor a rebase
    pull.ask("/bot run", "Run 5 passed")
    assert pull.gate("failure") and "success" not in pull.states()

    (project.trace / "broken").unlink()
    pull.ask(command, "Run 6 passed")
    assert pull.gate("success") and hosted.merge(pull.number)


@ON_GITEA
def test_a_partial_run_that_fails_takes_a_green_back_until_an_override(yard, host, project):
    hosted = host(files(config=NIGHTLY))
    yard.configure(hosted).start()
    (project.trace / "broken").touch()
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run", "Run 1 passed")
    pull.ask("/bot run --stage-list nightly", "Run 2 failed")
    assert "nightly failed in run 2" in pull.gate("failure")
    assert "run 2 failed on the same tree" in pull.ask("/bot reuse-pipeline", "**Override.**")
    assert pull.gate("success").startswith("Override by alice")
    pull.ask("/bot run", "Run 3 passed")
    assert pull.gate("success").startswith("Run 3 passed")


def test_what_a_label_adds_holds_for_every_run_while_it_is_on(yard, host, project):
    hosted = host(files(config=NIGHTLY + LABELLED))
    yard.configure(hosted).start()
    (project.trace / "broken").touch()
    pull = Pull(hosted, {"a.py": "1"})
    pull.gate("success")
    hosted.label(pull.number, "full")
    pull.reply("Run 2 failed")
    pull.push({"a.py": "2"})
    pull.reply("Run 3 failed")
    pull.ask("/bot run", "Run 4 failed")
    assert pull.gate("failure") and "success" not in pull.states()

    hosted.unlabel(pull.number, "full")
    pull.ask("/bot run", "Run 5 passed")
    assert "nightly failed" in pull.gate("failure")
    pull.push({"a.py": "3"})
    assert pull.gate("success").startswith("Run 6 passed")


def test_a_pass_against_one_base_does_not_show_on_another(yard, host):
    hosted = host(files())
    yard.configure(hosted).start()
    hosted.push("release", {})
    pull = Pull(hosted, {"a.py": "1"})
    hosted.push("main", {"unit.sh": FAIL})
    twin = second_pull(pull, "release")
    pull.ask("/bot run", "Run 1 failed")
    assert "Into main: Run 1 failed" in twin.ask("/bot run", "Run 2 passed")
    assert pull.gate("failure") and "success" not in pull.states()
    assert not hosted.merge(pull.number)
    hosted.close_pull(pull.number)
    assert pull.gate("success").startswith("Run 2 passed")


def test_a_strangers_twin_neither_blocks_the_first_nor_can_merge(yard, host):
    hosted = host(files())
    yard.configure(hosted).start()
    hosted.push("release", {})
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run", "Run 1 passed")
    pull.gate("success")
    twin = second_pull(pull, "release", user=STRANGER)
    twin.reply("Another pull request has the same head")
    assert pull.states()[-1] == "success" and pull.states().count("pending") <= 1
    assert not hosted.merge(twin.number) and hosted.merge(pull.number)


@ON_GITHUB
def test_a_green_waits_for_the_hold_and_a_writer_can_take_the_twin_up(yard, host, github):
    hosted = host(files())
    yard.configure(hosted, hooks=False).start()
    hosted.push("release", {})
    pull = Pull(hosted, {"a.py": "1"})
    twin = second_pull(pull, "release", user=STRANGER)
    twin.ask("/bot --help", "/bot run")
    github.fail(502, matching="PATCH .*/pulls/")
    pull.say("/bot run")
    assert pull.gate("success") and hosted.pulls[twin.number]["state"] == "closed"

    def reopen():
        hosted.pulls[twin.number]["state"] = "open"
        hosted._changed(twin.number, "reopened", STRANGER)

    reopen()
    patiently(lambda: hosted.pulls[twin.number]["state"] == "closed")
    twin.ask("/bot run", "This pull request is closed")
    reopen()
    assert pull.gate("pending") == "Into release: Not tested against release yet"
    twin.ask(f"/ok to test {pull.head}", "Run 2 passed")
    assert pull.gate("success") and hosted.pulls[twin.number]["state"] == "open"


@ON_GITHUB
def test_a_failed_test_that_skips_needs_an_overriders_word(yard, host, project):
    tests = """
import os, pytest
def test_a(): pass
def test_gpu():
    if os.path.exists(os.environ["TRACE"] + "/away"): pytest.skip("no GPU")
    assert False
"""
    hosted = host({"README": "1"})
    yard.configure(hosted, keys='overriders = ["alice"]').start()
    pull = Pull(hosted, {"test_a.py": tests})
    pull.ask("/bot run", "Run 1 failed")
    (project.trace / "away").touch()
    hosted.push("main", {"README": "2"})
    command = '/bot run --extra-stage "tests" --disable-reuse-test --accept-lost'
    assert command in pull.ask("/bot run", "Run 2 passed")
    pull.ask(command, "Run 3 passed", user=OTHER_WRITER)
    assert "success" not in pull.states()
    pull.ask(command, "Run 4 passed")
    assert pull.gate("success")
    assert any("skip of what failed in run 1" in one["text"] for one in yard.audit(project))


@ON_GITHUB
def test_failures_that_pass_one_by_one_are_lifted(yard, host, project):
    tests = """
import os
def is_mended(name): return os.path.exists(os.environ["TRACE"] + name)
def test_a(): assert is_mended("/a")
def test_b(): assert is_mended("/b")
"""
    hosted = host({"test_a.py": tests})
    yard.configure(hosted).start()
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run --disable-fail-fast", "Run 1 failed")
    (project.trace / "a").touch()
    pull.ask("/bot run --disable-fail-fast", "Run 2 failed")
    (project.trace / "b").touch()
    pull.ask("/bot run", "Run 3 passed")
    assert pull.gate("success")


@ON_GITHUB
def test_a_merge_group_answers_for_the_entries_ahead_of_it(yard, host, project):
    config = 'skip_when_only = ["docs/**"]\n[[trigger]]\non = "merge_group"\n'
    hosted = host(files(config=config))
    yard.configure(hosted).start()
    broken = Pull(hosted, {"unit.sh": HOLD + FAIL})
    docs = Pull(hosted, {"docs/a.md": "1"}, branch="docs")
    hosted.enqueue(broken.number)
    on_top = hosted.enqueue(docs.number)
    wait_for(lambda: len(project.notes("held")) == 2)
    project.release("held")
    assert docs.gate("failure", on_top)
    patiently(lambda: hosted.pulls[docs.number]["merged_at"])
    assert not hosted.pulls[broken.number]["merged_at"]


@ON_GITHUB
def test_a_comment_names_a_flaky_test_and_the_commit_to_approve(yard, host):
    test = "import os\ndef test_a(): assert os.path.exists('tried') or not open('tried', 'w')\n"
    config = "[tests]\nretries = 1\n[[trigger]]\non = 'pull_request'\n"
    hosted = host({"testyard.toml": config, "test_a.py": test})
    yard.configure(hosted).start()
    pull = Pull(hosted, {"a.py": "1"}, user=STRANGER)
    pull.reply(f"`/ok to test {pull.head}`")
    old = pull.head
    pull.reply(f"`/ok to test {pull.push({'a.py': '2'})}`")
    assert old in pull.replies()[0]
    comment = pull.ask(f"/ok to test {pull.head}", "Run 1 passed")
    assert "passed on a retry\n\n- `test_a.py::test_a`" in comment
