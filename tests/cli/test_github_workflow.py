"""The workflow of `init --github` passes actionlint, and its own scripts give one verdict."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest
from services.actions import WorkflowRun, actionlint, commands_in

from testyard.importers.init.source import source_of

WORKFLOW = ".github/workflows/testyard.yml"
ODD = '-it\'s $(a) "b" }} é'


def test_a_new_project_is_sharded_and_a_missing_shard_is_no_pass(project, tmp_path):
    for name in "abcd":
        test = "@pytest.mark.parametrize('n', range(3))\ndef test_it(n, request):\n"
        note = "    note('ran', os.environ['TESTYARD_SHARD'] + ' ' + request.node.nodeid)"
        project.tests(test + note, f"tests/test_{name}.py")
    project.commit()
    assert project("init", "--github").status == 0
    project.commit()
    run = WorkflowRun(project.root, tmp_path)
    verdict = run.run()
    assert (verdict.result, "12 tests: 12 passed" in verdict.summary) == ("success", True), run.jobs
    shards, tests = zip(*map(str.split, project.notes("ran")), strict=True)
    assert (len(set(shards)), len(tests), len(set(tests))) == (4, 12, 12)

    (packed,) = run.artifacts.pop("testyard-1-results-1-2-1").values()
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        names = {name for path in archive.getnames() for name in path.split("/")[2:]}
    assert names == {
        "testyard-shard.json",
        "events.jsonl",
        "heartbeat",
        "output.log",
        "supervisor.log",
    }
    verdict = run.run(again=["verdict"])
    assert verdict.result == "failure"
    assert "tests-3 are missing" in commands_in(verdict.log)[1][2]
    assert verdict.summary.startswith("## ❌ testyard: incomplete")

    project.config("[tests]\nretries = 'x'")
    project.commit()
    run = WorkflowRun(project.root, tmp_path)
    assert (run.run().result, list(run.jobs)) == ("failure", ["plan", "verdict"])
    assert "testyard.toml:2" in commands_in(run.jobs["plan"].log)[0][2]
    assert actionlint(project.root / WORKFLOW) == ""


def test_stages_follow_each_other_through_a_rerun(project, tmp_path, monkeypatch):
    config = f"""
        [tests]
        skip_when_only = ["docs/**"]
        [pool.h100]
        gpu = "H100"
        gpus_per_node = 1
        [[stage]]
        name = "Build"
        command = '''mkdir .bin; echo "echo built$TOKEN" > .bin/a:b; chmod +x .bin/a:b'''
        artifacts = [".bin/*"]
        [[stage]]
        name = {json.dumps(ODD)}
        shards = 1
        needs = ["Build"]
        secrets = ["TOKEN", "SHARD"]
        [[stage]]
        name = "Kernels"
        pool = "h100"
        packages = ["numpy"]
        on_request = true
        when_changed = ["kernels/**"]
        [[stage]]
        name = "Nightly"
        tier = "nightly"
        after = ["*it*"]
        secrets = ["LATE"]
    """
    # The stages that need a secret, a GPU or no packages are renamed after the workflow is written.
    earlier = config.replace(json.dumps(ODD), '"Unit"').replace("Kernels", "Old")
    project.write("my lib/testyard.toml", earlier)
    test = """
        def test_it():
            note("ran", subprocess.check_output(["sh", "-c", ".bin/a:b"], text=True).strip())
            assert noted("ran") > 1, os.environ["TOKEN"]
    """
    project.tests(test, "my lib/test_a.py")
    project.commit()
    monkeypatch.chdir("my lib")
    assert project("init", "--github").status == 0
    project.write("my lib/testyard.toml", config)
    project.commit()
    run = WorkflowRun(project.root, tmp_path, secrets={"TOKEN": "not-a-real-token-1234"})
    verdict = run.run()
    assert (verdict.result, project.notes("ran")) == ("failure", ["built"]), run.jobs
    _, place, message = commands_in(verdict.log)[1]
    assert (place["file"], message.split("\n")[0]) == ("my lib/test_a.py", "AssertionError: ***")
    assert "real-token" not in str(run.jobs)
    verdict = run.run(again=[f"{ODD}-1", "verdict"])
    assert (verdict.result, "1 passed, 1 flaky" in verdict.summary) == ("success", True), verdict

    project.write("my lib/docs/a.md", "")
    project.commit()
    run = WorkflowRun(project.root, tmp_path, "pull_request")
    assert (run.run().result, list(run.jobs)) == ("success", ["plan", "verdict"]), run.jobs

    def by_hand(job, name, **env):
        (script,) = (s["run"] for s in run.workflow["jobs"][job]["steps"] if s.get("name") == name)
        env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        return subprocess.run(
            ["bash", "-c", script], env=env, capture_output=True, text=True
        ).stdout

    project.write("my lib/kernels/a.cu", "")
    project.commit()
    rows = json.loads(by_hand("plan", "Plan", BASE="HEAD^").split("\n")[0].partition("=")[2])
    needs = {row["stage"]: (row["gpu_runner"], row["own_packages"]) for row in rows["include"]}
    assert needs == {"Build": ("", False), "Kernels": ("h100", True)}
    by_hand("test", "Run the shard", TESTYARD_SHARD="Build-1")
    assert "INCOMPLETE 1 test: 1 passed" in by_hand("verdict", "Merge")

    shard = ("--output", tmp_path / "out", "--", "plan.json", f"{ODD}-1")
    answer = project("run-shard", "--input", tmp_path / "none", *shard)
    assert (answer.status, "Build-1, whose results are missing" in answer.stderr) == (2, True)
    answer = project("plan", "--levels", 1)
    assert (answer.status, answer.stdout, "on level 2" in answer.stderr) == (2, "", True)
    nightly = run.workflow["jobs"]["test-3"]
    assert ("matrix.gpu_runner" in nightly["runs-on"], "secrets.LATE" in str(nightly)) == (
        True,
        True,
    )
    assert actionlint(project.root / WORKFLOW) == ""


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ('requires_label = "gpu"', "waits for a label"),
        ('pool = "far"\ngpus = 16', "2 nodes"),
        ('image = "I"\nneeds = ["I"]\n[[stage]]\nname = "I"\ndockerfile = "D"', "image that I"),
    ],
)
def test_it_refuses_a_stage_that_no_job_could_run(project, keys, told):
    pool = '[pool.far]\nexecutor = "slurm"\ngpus_per_node = 8'
    project.config(f'{pool}\n[[stage]]\nname = "A"\n{keys}')
    answer = project("init", "--github")
    assert (answer.status, told in answer.stderr) == (2, True), answer
    assert "testyard.toml:4" in answer.stderr
    assert not (project.root / ".github").exists()


def test_it_does_not_guess_past_a_broken_pyproject(project):
    project.write("pyproject.toml", "[project]\nname = ?")
    answer = project("init", "--github")
    assert (answer.status, "pyproject.toml:2" in answer.stderr) == (2, True)


def test_it_overwrites_no_workflow(project):
    project.write(WORKFLOW, "# mine")
    assert project("init", "--github").status == 2
    assert (project.root / WORKFLOW).read_text() == "# mine"
    assert not (project.root / "testyard.toml").exists()


def test_testyard_comes_from_a_commit_that_others_can_fetch(project):
    def source(url, **more):
        return source_of(json.dumps({"url": url, **more}))

    from_git = source("https://me:token@example.org:8443/a/b", vcs_info={"commit_id": "abc"})
    assert from_git == "git+https://example.org:8443/a/b@abc"
    commit, clone = project.commit(), project.root.as_uri()
    project.git("remote", "add", "origin", "git@example.org:a/testyard.git")
    assert (source(clone), source_of("{}")) == (None, None)
    project.git("update-ref", "refs/remotes/origin/main", commit)
    assert source(clone) == f"git+https://example.org/a/testyard.git@{commit}"
