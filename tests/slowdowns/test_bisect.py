"""`bisect` on real repositories."""

import signal

import pytest
from harness import PRELUDE
from packaged import BACKEND, BUILD
from services.podman import BASE

from testyard.core.model.errors import UsageError
from testyard.core.workspace.checkout import check_out
from testyard.core.workspace.git import commits_between

DOCKERFILE = f"FROM {BASE}\nENV NCCL_DEBUG=WARN\nENV COPIES=%d\n"
IN_AN_IMAGE = """
[pool.local]
runtime = "podman"
mounts = ["%s"]
container_args = ["--env", "TRACE"]
[[stage]]
name = "Image"
kind = "build"
dockerfile = "Dockerfile"
[[stage]]
name = "unit"
needs = ["Image"]
image = "Image"
"""


def test_a_dockerfile_change_among_60_commits_is_found_and_an_outside_cause_is_not_blamed(
    history, project, podman
):
    project.config(IN_AN_IMAGE % project.trace)
    project.tests("""
        def test_slow():
            time.sleep(0.3 * max(int(os.environ["COPIES"]), 5 * noted("busy")))
        def test_other():
            note("other")
    """)
    changes = {0: {"Dockerfile": DOCKERFILE % 1}, 37: {"Dockerfile": DOCKERFILE % 5}}
    for commits in (1, 1, 1, 58, 1, 1):
        history.grow(commits, changes)
        assert project.run().status == 0
    commits = history.commits
    change = "Dockerfile: env COPIES: 1 -> 5"
    finding = history.findings()[0]
    assert finding["changes"][0]["subject"]["name"] == "test_a.py::test_slow"
    assert (history.range_of(finding), finding["image_changes"]) == ((2, 60), [change])
    assert [one["kind"] for one in finding["differences"]] == ["image"]

    project.write("test_a.py", "uncommitted, and no Python")
    status = project.git("status", "--porcelain")
    answer = project("bisect", "test_a.py::test_slow")
    assert (answer.status, f"CULPRIT {commits[37]}" in answer.stdout) == (0, True), answer
    assert change in answer.stdout and f"with {commits[37][:10]} reverted" in answer.stdout
    assert (project.git("status", "--porcelain"), project.git("rev-parse", "HEAD")) == (
        status,
        commits[-1],
    )
    assert len(project.notes("other")) == 6
    (bisection,) = history.findings()[0]["bisections"]
    sides = [one["role"] for one in bisection["evidence"] if one["suspect"] == commits[37]]
    assert sides[:6] == ["without", "with"] * 3

    (project.trace / "busy").write_text("\n")
    answer = project("bisect", "test_a.py::test_slow", "--good", commits[1], "--json")
    assert (answer.json["conclusion"], answer.json["commit"]) == ("environment", None), answer
    assert answer.json["reason"] == "The good commit is now as slow as the bad one."


def test_a_failure_is_found_past_a_broken_build_and_a_kill_with_each_commits_own_wheel(
    history, project
):
    project.config(BUILD + '[[stage]]\nname = "unit"\nneeds = ["Build"]\n')
    project.tests("""
        def test_a():
            note("samples")
            if noted("samples") == 3:
                hold("third")
            sys.path.insert(0, "dist/kernels-1.0-py3-none-any.whl")
            assert __import__("kernels").ORIGIN == "wheel"
    """)
    wrong = BACKEND.replace("'wheel'", "'wrong'")
    backends = {
        0: BACKEND,
        2: "no Python",
        3: BACKEND,
        4: wrong,
        5: wrong.replace("wrong", "worse"),
    }
    history.grow(6, {number: {"backend.py": text} for number, text in backends.items()})
    command = ("bisect", "test_a.py::test_a", "--good", history.commits[0], "--json")
    process = project.spawn(*command)
    project.held("third")
    process.send_signal(signal.SIGKILL)
    project.finish(process)
    project.release("third")

    answer = project(*command).json
    assert (answer["bisection"], answer["commit"]) == (1, history.commits[4]), answer
    assert answer["question"]["symptom"] == "failure"
    assert answer["samples"] == len(project.notes("samples"))
    reasons = [one["reason"] for one in answer["evidence"] if one["value"] is None]
    assert reasons[0].startswith("Build failed")
    assert reasons[1:] == ["the revert conflicts in backend.py"]
    trees = {one["commit"] for one in answer["evidence"] if one["has_run"]}
    assert len(project.notes("builds")) == len(trees)


def test_a_suspect_is_tried_though_the_test_is_waived_and_the_config_is_new(history, project):
    test = PRELUDE + "@pytest.fixture(scope='module')\ndef model(): time.sleep(%s)\n"
    test += "def test_a(model, record_property): record_property('speed', %d)\n"
    changes = {0: {"test_a.py": test % (0, 900)}, 2: {"test_a.py": test % (0, 600)}}
    history.grow(4, changes)
    project.config('[tests]\nwaivers = "waives.txt"\n[[stage]]\nname = "unit"\n')
    project.write("waives.txt", "test_a.py::test_a SKIP (too slow)")
    command = ("bisect", "test_a.py::test_a", "--metric", "speed", "--better", "higher", "--json")
    answer = project(*command, "--suspect", history.commits[2]).json
    assert (answer["commit"], answer["before"], answer["after"]) == (history.commits[2], 900, 600)
    assert answer["samples"] == 6
    assert project.plan().status == 0 and history.findings("--all") == []


def test_a_slow_fixture_is_found_though_its_revert_breaks_the_test(history, project):
    test = PRELUDE + "@pytest.fixture(scope='module')\ndef model(): time.sleep(%s)\n"
    test += "def test_a(model): time.sleep(0.05)\n"
    slow = {"test_a.py": test % 0.7, "added.txt": ""}
    later = {"conftest.py": "def pytest_runtest_call(): open('added.txt')"}
    history.grow(3, {0: {"test_a.py": test % 0.1}, 1: slow, 2: later})
    answer = project("bisect", "test_a.py::test_a", "--suspect", history.commits[1], "--json").json
    assert (answer["commit"], answer["question"]["symptom"]) == (history.commits[1], "duration")
    assert answer["question"]["fixture"].startswith("model")


def test_a_good_commit_on_a_merged_branch_gives_way_to_where_that_branch_began(history, project):
    history.grow(2)
    project.git("switch", "-c", "release", history.commits[0])
    release = project.commit()
    project.git("switch", "main")
    project.git("merge", "--no-ff", "--no-edit", "release")
    merge = project.git("rev-parse", "HEAD")
    assert commits_between(project.root, release, merge) == (*history.commits, merge)


def test_a_partial_clone_gives_whole_checkouts_or_none(history, project, tmp_path):
    history.grow(2, {0: {"data": "old"}, 1: {"data": "new"}})
    project.git("config", "uploadpack.allowFilter", "true")
    project.git("clone", "--filter=blob:none", project.root.as_uri(), clone := tmp_path / "clone")
    check_out(clone, history.commits[0], tmp_path / "whole")
    assert (tmp_path / "whole/data").read_text() == "old"
    project.git("config", "remote.origin.url", tmp_path / "gone", cwd=clone)
    with pytest.raises(UsageError):
        check_out(clone, history.commits[0], tmp_path / "short")


def test_wrong_use_is_refused_before_anything_runs(history, project):
    project.config('[[stage]]\nname = "unit"\ntests = ["test_a.py"]\n')
    project.tests("def test_a(): note('ran')")
    history.grow(2, {0: {"test_b.py": ""}})
    old, new = history.commits
    for args, told in [
        (["test_a.py", "--good", new, "--bad", old], "does not come before"),
        (["test_a.py", "--good", "nonsense"], "'nonsense' is no commit here"),
        (["test_a.py"], "Name a commit from before the change with --good"),
        (["test_b.py", "--good", old], "no stage runs test_b.py"),
        (["test_a.py", "--good", old, "--stage", "unti"], "unit"),
        (["test_a.py", "--suspect", old], "has no parent"),
        (["--slowdown", "7"], "there is no slowdown 7"),
    ]:
        answer = project("bisect", *args)
        assert (answer.status, told in answer.stderr) == (2, True), answer
    assert project.notes("ran") == []


def test_a_test_inside_a_script_is_followed_alone_though_it_is_waived(history, project):
    project.config('[[stage]]\nname = "s"\nscripts = ["a.sh"]\nwaivers = "waives.txt"')
    project.write("a.sh", "pytest -x test_a.py")
    project.write("waives.txt", "test_a.py::test_first SKIP\ntest_a.py::test_sought SKIP")
    tests = "def test_first(): assert 0\ndef test_sought(): assert %d\ndef test_last(): assert 0"
    history.grow(2, {0: {"test_a.py": tests % 1}, 1: {"test_a.py": tests % 0}})
    name = "a.sh::test_a.py::test_sought"
    answer = project("bisect", name, "--good", history.commits[0], "--failure", "--json")
    assert (answer.json["conclusion"], answer.json["commit"]) == ("culprit", history.commits[1])
