"""Several stages: commands, needs, order and fail-fast."""

import pytest


def stage(name, command, **keys):
    lines = [f"{key} = {str(value).replace('True', 'true')}" for key, value in keys.items()]
    return "\n".join(["[[stage]]", f'name = "{name}"', f"command = '''{command}'''", *lines, ""])


def trace(name):
    return f'echo {name} >> "$TRACE/order"'


def test_a_stage_runs_after_what_it_needs_with_its_environment(project):
    project.config(
        '[[stage]]\nname = "unit"\nneeds = ["build"]\ntests = ["test_a.py"]\n'
        + 'env = { MODE = "fast" }\n'
        + stage("build", "python -c 'import pytest' && echo built > made.txt", on_request=True)
    )
    project.tests("def test_a(): assert open('made.txt').read() and os.environ['MODE'] == 'fast'")
    run = project.run("-j", "2")
    assert run.by_stage == {("unit", "test_a.py::test_a"): "passed", ("build", "build"): "passed"}


@pytest.mark.parametrize("command", ["exit 3", "false\ntrue", "false | cat", "kill -SEGV $$"])
def test_what_needs_a_failed_stage_never_runs(project, command):
    project.config(
        stage("build", command)
        + stage("next", trace("next"), needs=["build"])
        + stage("last", trace("last"), needs=["next"])
        + stage("report", trace("report"), after=["build", "l*"])
    )
    run = project.run("--disable-fail-fast")
    assert run.status == 1
    assert [run.outcomes[name] for name in ("next", "last")] == ["not_run"] * 2
    assert "needs build" in run.tests["next"]["reason"]
    assert project.notes("order") == ["report"]


def test_after_waits_for_a_stage_only_if_it_is_selected(project):
    project.config(stage("multi", trace("multi"), after=["one-*"]) + stage("one-gpu", trace("one")))
    assert project.run("-j", "2").status == 0
    assert project.notes("order") == ["one", "multi"]
    assert project.run("--stage-list", "multi").outcomes == {"multi": "passed"}


def test_fail_fast_ends_the_other_stages_but_not_the_failed_one(project):
    project.config(
        '[[stage]]\nname = "unit"\nshards = 2\ntests = ["test_a.py::test_1", "test_a.py::test_2"]\n'
        + stage("slow", trace("slow") + "; sleep 600")
        + stage("later", "true", after=["unit"])
    )
    project.tests("""
        def test_1():
            while not noted("order"):
                time.sleep(0.02)
            assert False
        def test_2():
            import glob
            while not glob.glob(os.environ["TESTYARD_ATTEMPT"] + "/../slow*/cancel"):
                time.sleep(0.02)
    """)
    run = project.run("-j", "3")
    assert run.outcomes == {
        "test_1": "failed",
        "test_2": "passed",
        "slow": "not_run",
        "later": "not_run",
    }
    assert (run.status, "unit failed first" in run.tests["later"]["reason"]) == (1, True)
    assert not project.processes()


def test_a_stage_with_allow_failure_neither_gates_nor_stops_others(project):
    project.config(stage("flaky", "false", allow_failure=True) + stage("unit", "true"))
    run = project.run()
    assert (run.status, run.outcomes) == (0, {"flaky": "failed", "unit": "passed"})
    assert "allow_failure" in run.remarks


def test_fail_on_skip_catches_a_conftest_that_hides_failures(project):
    project.config("[tests]\nfail_on_skip = true")
    project.tests("def test_a(): pass\ndef test_oom(): pytest.skip('out of memory')")
    run = project.run()
    assert (run.status, run.outcomes) == (1, {"test_a": "passed", "test_oom": "failed"})


@pytest.mark.parametrize(("isolate", "count"), [("file", 2), ("test", 3)])
def test_isolate_gives_each_file_or_test_a_process(project, isolate, count):
    project.config(f'[tests]\nisolate = "{isolate}"')
    project.tests("def test_1(): note('pid', os.getpid())\ndef test_2(): note('pid', os.getpid())")
    project.tests("def test_3(): note('pid', os.getpid())", "test_b.py")
    assert project.run().status == 0
    assert (len(project.notes("pid")), len(set(project.notes("pid")))) == (3, count)


def test_each_script_is_one_test_with_its_own_limits(project):
    project.config("""
        [pool.small]
        gpu = "L4"
        gpus_per_node = 2
        simulated = true
        [[stage]]
        name = "scripts"
        pool = "small"
        scripts = ["ci/L0_*"]
        timeout = "1s"
    """)
    project.write("ci/L0_pass $(x).sh", "#!/bin/bash\n# CI_TIMEOUT=50\n# GPU_COUNT=x2\nsleep 1.2")
    project.write("ci/L0_fail.sh", "echo the reason; exit 3")
    project.write("ci/L0_hang.sh", "sleep 600")
    project.write("ci/L0_python.py", "# CI_TIMEOUT=1\nimport sys")
    project.write("ci/L0_greedy.sh", "# GPU_COUNT=8")
    (planned,) = project.plan().json["stages"]
    assert planned["gpus"] == 2
    assert [entry["timeout"] for entry in planned["shards"][0]["entries"]] == [1, 1, 3000, 60]
    run = project.run()
    assert run.outcomes == {
        "ci/L0_greedy.sh": "unfit",
        "ci/L0_fail.sh": "failed",
        "ci/L0_hang.sh": "timed_out",
        "ci/L0_pass $(x).sh": "passed",
        "ci/L0_python.py": "passed",
    }
    assert "the reason" in project("show").stdout
    assert project.run("ci/L0_python.py").status == 0


def test_a_test_that_is_unfit_on_every_stage_is_no_pass(project):
    small = '[[stage]]\nname = "small"\ngpus = 0\nscripts = ["*.sh"]\n'
    project.config(small)
    project.write("fits.sh", "true")
    project.write("greedy.sh", "# GPU_COUNT=8")
    run = project.run()
    assert (run.status, "unfit on every stage" in run.remarks) == (3, True)
    project.config(
        small + '[[stage]]\nname = "big"\ngpus = 8\ntier = "weekly"\nscripts = ["g*.sh"]'
    )
    assert project.run().status == 0


def test_a_script_that_is_gone_is_no_pass(project):
    project.config('[[stage]]\nname = "s"\nscripts = ["here.sh", "gone/*.sh"]')
    project.write("here.sh", "true")
    run = project.run()
    assert (run.status, run.remarks.strip()) == (3, "no script matches gone/*.sh")


def test_path_rules_cannot_turn_a_target_into_a_pass(project):
    project.config('[tests]\nskip_when_only = ["*.md"]')
    project.tests("def test_a(): assert False")
    project.commit()
    project.write("README.md", "")
    assert project.run("--base", "HEAD", "test_a.py").status == 2


def test_a_shard_gets_no_attempt_before_its_pool_has_room_for_it(project):
    commands = {"first": "true", "second": "false", "third": "true"}
    stages = "".join(stage(name, command) for name, command in commands.items())
    project.config(f"[pool.local]\nmax_parallel = 1\n{stages}")
    assert project.run("-j", "3").outcomes["third"] == "not_run"
    folders = project.root.glob(".testyard/runs/*/*")
    assert sorted(one.name for one in folders) == ["first-1.1", "second-1.1"]
