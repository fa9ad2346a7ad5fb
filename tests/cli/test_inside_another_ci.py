import json
import shutil

import pytest


@pytest.fixture
def planned(project):
    project.config("[tests]\nshards = 2")
    project.tests(
        "def test_1(): note('ran', 1)\ndef test_2(): note('ran', 2); assert noted('ran') > 2"
    )
    project.write(".gitignore", "out\n*.json")
    project.commit()
    matrix = project("plan", "--output", "plan.json", "--matrix").json
    assert list(matrix) == ["include"]
    return [row["shard"] for row in matrix["include"]]


def test_shards_run_apart_and_merge_into_one_verdict(project, planned):
    statuses = [
        project("run-shard", "plan.json", s, "--output", f"out/{s}").status for s in planned
    ]
    assert (planned, statuses) == (["tests-1", "tests-2"], [0, 1])
    merged = project("merge", "plan.json", "out/tests-1", "out/tests-2", "out", "--json")
    assert (merged.status, merged.outcomes) == (1, {"test_1": "passed", "test_2": "failed"})
    assert project("show", "--json").json == merged.json
    assert project.plan().json["stages"][0]["measured"]

    assert project("run-shard", "plan.json", "tests-2", "--output", "out/tests-2").status == 0
    merged = project("merge", "plan.json", "out", "--json")
    assert (merged.status, merged.outcomes["test_2"]) == (0, "flaky")


def test_a_missing_cut_or_foreign_shard_makes_the_merge_incomplete(project, planned):
    def merge(*folders):
        answer = project("merge", "plan.json", *folders, "--json")
        return answer.status, answer.remarks

    (project.trace / "ran").write_text("\n\n")
    for shard in planned:
        project("run-shard", "plan.json", shard, "--output", f"out/{shard}")
    project("plan", "--output", "other.json")
    project("run-shard", "other.json", "tests-2", "--output", "out/other")
    assert merge("out/tests-1", "out/tests-2") == (0, "")
    for folders, told in [
        (["out/tests-1", "out/never-uploaded"], "tests-2 are missing"),
        (["out/tests-1", "out/other"], "not from this plan"),
        (["out"], "not from this plan"),
    ]:
        status, remarks = merge(*folders)
        assert (status, told in remarks) == (3, True)

    shutil.rmtree("out/other")
    (events,) = project.root.glob("out/tests-2/*/events.jsonl")
    events.write_bytes(events.read_bytes()[:-1])
    assert merge("out")[0] == 3


def test_run_shard_refuses_what_the_plan_is_not_for(project, planned):
    def refusal(*arguments):
        answer = project("run-shard", *arguments, "--output", "out")
        assert answer.status == 2
        return answer.stderr

    assert "Did you mean" in refusal("plan.json", "tests-3")
    assert "not a saved plan" in refusal("testyard.toml", "tests-1")
    project.write("new.json", json.dumps({"format": 2}))
    assert "newer testyard" in refusal("new.json", "tests-1")
    project.tests("def test_edited(): pass")
    assert "tracked files differ" in refusal("plan.json", "tests-1")
    project.commit()
    assert "is checked out" in refusal("plan.json", "tests-1")


def test_a_shard_knows_its_commit(project):
    project.tests("def test_a(): note('commit', os.environ['TESTYARD_COMMIT'])")
    commit = project.commit()
    project("plan", "--output", "plan.json")
    project("run-shard", "plan.json", "tests-1", "--output", "out")
    assert project.notes("commit") == [commit]


def pipeline(project, *flags):
    """Returns what `merge` answers."""
    shutil.rmtree("out", ignore_errors=True)
    for row in project("plan", "--output", "plan.json", "--matrix", *flags).json["include"]:
        project("run-shard", "plan.json", row["shard"], "--output", "out")
    return project("merge", "plan.json", "out", "--json")


@pytest.mark.parametrize("first", [lambda project: project.run(), pipeline], ids=["run", "merge"])
def test_other_shards_do_not_lift_a_failure(project, first):
    project.write("state.py", "seen = []")
    project.tests("import state\ndef test_a(): state.seen.append(not noted('mended'))")
    project.tests("import state\ndef test_b(): assert not any(state.seen)", "test_b.py")
    project.write(".gitignore", "out\n*.json\n__pycache__")
    project.commit()
    assert first(project).outcomes["test_b"] == "failed"
    assert pipeline(project, "-j", 2).outcomes["test_b"] == "failed"
    (project.trace / "mended").write_text("\n")
    assert pipeline(project, "-j", 2).status == 0
    assert project("plan", "--output", "plan.json").status == 0
    assert json.loads((project.root / "plan.json").read_text())["saved"]["standing"] == {}


def test_a_failure_that_merge_has_stored_is_not_reused_as_a_pass(project):
    project.tests("def test_a(): assert not noted('broken')")
    project.write(".gitignore", "out\n*.json\n__pycache__")
    project.commit()
    assert project.run().status == 0
    (project.trace / "broken").write_text("\n")
    assert pipeline(project).status == 1
    assert project.run("--reuse-test").outcomes == {"test_a": "failed"}


def test_a_shard_whose_sources_are_edited_while_it_runs_is_no_pass(project):
    project.write("kernel.py", "sound = False")
    project.tests("""
        def test_a(): open("kernel.py", "w").write("sound = True")
        def test_b(): import kernel; assert kernel.sound
    """)
    project.commit()
    merged = pipeline(project)
    assert (merged.status, "written during the run" in merged.remarks) == (3, True)


def test_a_conftest_that_came_after_the_plan_is_no_pass(project):
    project.tests("def test_a(): pass\ndef test_b(): assert False")
    project.commit()
    project("plan", "--output", "plan.json")
    project.write("generated.py", "")
    project.write(
        "conftest.py", "import generated\ndef pytest_collection_modifyitems(items): items.pop()"
    )
    assert project("run-shard", "plan.json", "tests-1", "--output", "out").status == 3
    merged = project("merge", "plan.json", "out", "--json")
    assert (merged.status, merged.remarks.strip()) == (
        3,
        "conftest.py was not there when the plan was made",
    )


def test_a_shard_without_git_has_the_plans_files_too(project, planned):
    def status():
        return project("run-shard", "plan.json", "tests-1", "--output", "out").status

    shutil.rmtree(".git")
    assert status() == 0
    project.tests("def test_1(): pass\ndef test_2(): pass")
    assert status() == 2
    (project.root / "test_a.py").unlink()
    assert status() == 2


def test_a_shard_without_git_refuses_a_changed_file_of_any_kind(project):
    project.tests("def test_a(): assert open('kernel.cu').read().strip() == 'sound'")
    project.write("kernel.cu", "broken")
    project.commit()
    project("plan", "--output", "plan.json")
    shutil.rmtree(".git")
    project.write("kernel.cu", "sound")
    answer = project("run-shard", "plan.json", "tests-1", "--output", "out")
    assert (answer.status, "kernel.cu is not as it was" in answer.stderr) == (2, True)


def test_of_two_artifacts_at_one_path_a_shard_gets_the_one_that_a_run_would(project, tmp_path):
    makers = "".join(
        f'[[stage]]\nname = "{name}"\ncommand = "echo {name} > made"\nartifacts = ["made"]\n'
        for name in "ba"
    )
    user = 'name = "c"\nneeds = ["a"]\nafter = ["b"]\ncommand = "grep b made"'
    project.config(f"{makers}[[stage]]\n{user}")
    project.write(".gitignore", "made")
    project.commit()
    plan, results = tmp_path / "plan.json", tmp_path / "results"
    project("plan", "--output", plan)
    for name in "bac":
        inputs = ["--input", results] * (name == "c")
        answer = project("run-shard", plan, f"{name}-1", "--output", results / name, *inputs)
        assert answer.status == 0, answer
