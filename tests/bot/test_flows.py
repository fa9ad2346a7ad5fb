"""The same flows on real Gitea and on the fake GitHub."""

import time

from harness import is_running, wait_for
from services.hosted import OTHER_WRITER, STRANGER
from services.yard import FAIL, HOLD, PASS, Pull, files

POST_MERGE = """
[[stage]]
name = "nightly"
tier = "post_merge"
command = 'echo $TESTYARD_COMMIT >> "$TRACE/post-merge"'

[[trigger]]
on = "push"
branch = "main"
run = "--post-merge"
"""


def test_red_then_green_then_merged(yard, host, project):
    hosted = host(files(config=POST_MERGE))
    yard.configure(hosted).start()
    pull = Pull(hosted, {"unit.sh": FAIL})
    comment = pull.ask("/bot run", "Run 1 failed")
    assert "the kernel is wrong" in comment and "testyard run" in comment
    assert pull.gate("failure") == "Run 1 failed: 1 failed"
    assert not hosted.merge(pull.number)

    pull.push({"unit.sh": PASS + "# mended"})
    assert "cannot pass the gate by itself" in pull.ask(
        "/bot run --stage-list unit", "Run 2 passed"
    )
    assert pull.states() == [] and not hosted.merge(pull.number)
    pull.ask("/bot run", "Run 3 passed")
    assert pull.gate("success") == "Run 3 passed: 1 reused"
    assert len(pull.replies()) == 3
    assert hosted.merge(pull.number)

    merged = hosted.fetch("main")
    assert wait_for(lambda: project.notes("post-merge")) == [merged]
    wait_for(lambda: "success" in [s.state for s in hosted.statuses(merged, "testyard/branch")])
    assert hosted.gate(merged) is None
    greens = [(one["ground"], one["run"]) for one in yard.audit(project) if one["ground"]]
    assert greens == [("run", 3)]


def test_kill_skip_and_a_push_each_stop_the_run(yard, host, project):
    hosted = host(files())
    yard.configure(hosted, keys='overriders = ["Alice"]').start()
    pull = Pull(hosted, {"unit.sh": HOLD})

    def start(nth):
        pull.say("/bot run")
        return wait_for(lambda: project.notes("held")[nth:])[0]

    job = start(0)
    pull.ask("/bot kill", "Cancelled run 1")
    assert "alice killed it" in pull.gate("error")
    wait_for(lambda: not is_running(job))

    job, old = start(1), pull.head
    pull.push({"other": "1"})
    assert "a new commit was pushed" in pull.reply("Run 2 was cancelled")
    assert not is_running(job) and pull.gate("error", old) and pull.states() == []

    job = start(2)
    pull.ask('/bot skip --comment "no"', "not among those who may", user=OTHER_WRITER)
    assert is_running(job)
    pull.ask("/bot skip \u2014comment \u201cdocs only, @bob\u201d", "**Override.**")
    pull.reply("Run 3 was cancelled")  # so the older run has had its last word
    assert pull.gate("success") == "Override by alice, untested: docs only, @bob"
    assert hosted.merge(pull.number)
    assert [(e["ground"], e["who"]) for e in yard.audit(project) if e["ground"]] == [
        ("override", "alice")
    ]


def test_reuse_pipeline_is_an_override_unless_the_trees_are_equal(yard, host, project):
    hosted = host(files())
    yard.configure(hosted, keys='overriders = ["alice"]').start()
    pull = Pull(hosted, {"a.py": "1"})
    pull.ask("/bot run --gpu-type unit", "Run 1 passed")
    pull.ask("/bot reuse-pipeline", "none to reuse")
    pull.ask("/bot run", "Run 2 passed")

    pull.push({})
    pull.ask("/bot reuse-pipeline", "equal tree", user=OTHER_WRITER)
    assert pull.gate("success") == "Reuses run 2, which passed on an equal tree"

    pull.push({"b.py": "2"})
    pull.ask("/bot reuse-pipeline", "may not override", user=OTHER_WRITER)
    assert pull.states() == []
    assert "b.py" in pull.ask("/bot reuse-pipeline", "**Override.**")
    assert pull.gate("success") == "Override by alice: run 2 passed, but since then 1 file changed"
    grounds = [one["ground"] for one in yard.audit(project) if one["ground"]]
    assert grounds == ["run", "reuse", "override"]


def test_a_fork_needs_approval_and_a_writers_word_for_secrets(yard, host, project):
    look = 'echo "${HUB_TOKEN:-none}" | tee -a "$TRACE/saw"\n'
    stages = """secrets = ["HUB_TOKEN"]
        [[stage]]
        name = "after"
        needs = ["unit"]
        command = "true"
        [[stage]]
        name = "lint"
        command = "source unit.sh"
    """
    hosted = host(files(config=stages), private=False)
    yard.env["HUB_TOKEN"] = "hub-3f9a71c2"
    yard.configure(hosted, keys='secrets = ["HUB_TOKEN"]').start()
    pull = Pull(hosted, {"unit.sh": look}, user=STRANGER)
    pull.say(f"/ok to test {pull.head}", user=STRANGER)
    pull.say('/bot skip --comment "trust me"', user=STRANGER)
    pull.ask("/bot run", f"`/ok to test {pull.head}`")
    assert len(pull.replies()) == 2 and "no write access" in pull.replies()[0]
    assert not yard.jobs() and pull.states() == []

    comment = pull.ask(f"/ok to test {pull.head}", "Run 1 is incomplete")
    release = f"/ok to test {pull.head} --with-secrets"
    assert release in comment and "new in this change" not in comment
    assert "unit needs HUB_TOKEN" in comment and "after needs HUB_TOKEN" in comment
    assert pull.gate("error") and project.notes("saw") == ["none"]
    pull.ask(release, "Run 2 passed")
    assert pull.gate("success") and project.notes("saw") == ["none", "hub-3f9a71c2"]
    assert "Approved by alice, with secrets" in [one["text"] for one in yard.audit(project)]

    approved, jobs = pull.head, len(yard.jobs())
    pull.push({"unit.sh": look + "# more"})
    pull.ask(f"/ok to test {approved}", "is not this pull request's head")
    pull.ask("/bot run", "must approve its head")
    assert len(yard.jobs()) == jobs and pull.states() == []
    pull.ask(f"/ok to test {pull.head}", "Run 3 is incomplete")
    assert project.notes("saw")[2:] == ["none"]


def test_polling_alone(yard, host, project):
    hosted = host(files(config=POST_MERGE))
    pull = Pull(hosted, {"a.py": "1"})
    yard.configure(hosted, hooks=False).start()
    pull.ask("/bot rnu", "Did you mean `/bot run`?")
    pull.ask("  /bot run\r\nThanks!", "Run 1 passed")
    assert pull.gate("success") and not project.notes("post-merge")
    assert hosted.merge(pull.number)
    assert wait_for(lambda: project.notes("post-merge")) == [hosted.fetch("main")]
    assert len(pull.replies()) == 2


def test_with_polling_a_skip_does_not_pass_what_was_pushed_after_it(yard, host):
    hosted = host(files())
    pull = Pull(hosted, {"docs.md": "1"})
    yard.configure(hosted, hooks=False).start()
    pull.ask("/bot --help", "/bot run")
    yard.kill()
    pull.say('/bot skip --comment "docs only"')
    written = int(time.time())
    wait_for(lambda: time.time() > written + 1)  # forges count whole seconds
    pull.push({"unit.sh": FAIL})
    yard.start()
    assert pull.reply("may have been pushed after") and pull.states() == []


def test_a_jobs_copy_is_a_repository_without_a_remote_or_the_token(yard, host, project):
    hosted = host(files())
    yard.configure(hosted).start()
    looks = '(git ls-files; git status --short; git remote; cat .git/config) > "$TRACE/git"'
    Pull(hosted, {"unit.sh": f"{looks}; git reset -q --hard"}).ask("/bot run", "Run 1 passed")
    assert project.notes("git")[:3] == ["testyard.toml", "unit.sh", "[core]"]
    assert hosted.token not in "".join(project.notes("git"))


def test_the_comment_the_page_and_the_api_agree_on_stages_and_labels(yard, host):
    idle = '[[stage]]\nname = "idle"\ntests = ["test_a.py::test_old SKIP"]\n'
    hosted = host(files(FAIL, idle + '[[trigger]]\non = "push"\nbranch = "main"\n'))
    yard.configure(hosted).start()
    base = hosted.push("main", {"test_a.py": "def test_old(): pass"})
    wait_for(lambda: "failure" in [s.state for s in hosted.statuses(base, "testyard/branch")])
    pull = Pull(hosted, {"other": "1"})
    comment = pull.ask("/bot run", "also fails on the base")
    pull.gate("failure")
    (run,) = yard.http.get("/api/runs", params={"commit": pull.head[:8]}).json()["runs"]
    stages = yard.http.get(f"/api/runs/{run['run']}").json()["stages"]
    assert [one["state"] for one in stages] == ["nothing_ran", "failed"]
    page, label = yard.http.get(f"/runs/{run['run']}").text, f"base (run {run['run'] - 1})"
    assert "| `idle` | nothing ran |" in comment and "nothing ran" in page
    assert label in comment and label in page
