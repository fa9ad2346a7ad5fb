"""`verify`: a command that judges what a shard's tests wrote."""

import os
import re
import signal

import pytest
from harness import PRELUDE
from msgspec import structs

from testyard.cli.context import CommandContext
from testyard.core.engine.standing import load_standing
from testyard.worker import processes

# Each process replaces the file when it ends, so only one that ran every test leaves it whole.
CONFTEST = """
    import os
    ran = []
    def pytest_runtest_call(item):
        ran.append(item.name[5:])
    def pytest_sessionfinish():
        with open(os.environ["TESTYARD_OUTPUT_DIR"] + "/ran", "w") as file:
            file.write(" ".join(ran))
"""
JUDGE = """
    names = open(os.environ["TESTYARD_OUTPUT_DIR"] + "/ran").read()
    note("judged", names)
    if "b" in names and noted("regressed") > noted("mended"):
        sys.exit("b is 30% slower")
"""
THREE = "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass\n"


@pytest.fixture
def verified(project):
    def write(tests=THREE, keys=""):
        project.config(f'[tests]\nverify = "python judge.py"\n{keys}')
        project.write("conftest.py", CONFTEST)
        project.tests(JUDGE, "judge.py")
        project.tests(tests)
        project.write(".gitignore", "__pycache__\nout\nplan.json")
        project.commit()

    return write


def mark(project, name):
    (project.trace / name).write_text("\n")


def test_it_runs_once_a_shard_after_the_tests_in_their_environment(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret-of-some-length")
    project.config("""
        [tests]
        shards = 2
        setup = "export FROM_SETUP=1"
        env = { FROM_ENV = "2" }
        secrets = ["TOKEN"]
        args = ["--junitxml={output_dir}/report.xml"]
        verify = '''
        tests=$(grep -o '<testcase' "$TESTYARD_OUTPUT_DIR/report.xml" | wc -l)
        echo $TESTYARD_SHARD $tests $FROM_SETUP $FROM_ENV ${#TOKEN} >> "$TRACE/seen"
        echo "with $TOKEN"
        '''
    """)
    project.tests(THREE + "def test_d(): pass")
    run = project.run()
    assert (run.status, run.outcomes["(verify)"], run.remarks) == (0, "passed", "")
    assert sorted(project.notes("seen")) == ["tests-1 2 1 2 23", "tests-2 2 1 2 23"]
    log = project("logs", 1, "(verify)").stdout
    assert "with " in log and "a-secret" not in log
    assert not list(project.root.glob(".testyard/runs/*/*/output"))


@pytest.mark.parametrize(
    ("command", "outcome", "shown"),
    [
        ("echo too slow; false; true", "failed", "too slow"),
        ("no-such-judge", "failed", "no-such-judge: command not found"),
        ("echo thinking; sleep 600", "timed_out", "thinking"),
        ("echo dying; kill -9 $$", "crashed", "dying"),
    ],
)
def test_one_that_does_not_pass_fails_the_run_and_has_no_retry(project, command, outcome, shown):
    project.config(f'[tests]\ntimeout = "3s"\nretries = 2\nverify = "{command}"')
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, run.outcomes) == (1, {"test_a": "passed", "(verify)": outcome})
    assert run.tests["(verify)"]["attempts"] == 1
    report = project("show").stdout
    assert shown in report and re.search(r"testyard run --seed \d+\n", report)
    assert not project.processes()


def test_its_pass_does_not_stand_in_for_tests(project):
    project.config('[tests]\nverify = "true"')
    project.tests("")
    assert (project.run().status, "no tests found" in project("show").stdout) == (2, True)
    project.tests("def test_a(): pytest.skip()")
    run = project.run()
    assert (run.status, "all its tests skipped themselves" in run.remarks) == (1, True)


@pytest.mark.parametrize("fault", ["assert False", "os.abort()"])
def test_a_retry_runs_the_whole_shard_again_into_an_empty_folder(project, verified, fault):
    tests = f"""
    def test_a():
        note("found", os.listdir(os.environ["TESTYARD_OUTPUT_DIR"]))
    def test_b():
        note("tried")
        if noted("tried") == 1:
            {fault}
    def test_c(): pass
    """
    verified(tests, "retries = 1")
    run = project.run()
    assert (run.status, run.outcomes["test_b"], run.outcomes["(verify)"]) == (0, "flaky", "passed")
    assert (project.notes("judged"), project.notes("found")) == (["a b c"], ["[]", "[]"])


def test_a_test_that_passed_and_skips_in_the_next_round_is_no_pass(project, verified):
    tests = """
    def test_a(): noted("tried") and pytest.skip()
    def test_b(): note("tried"); assert noted("tried") > 1
    """
    verified(tests, "retries = 1")
    run = project.run()
    assert (run.json["verdict"], run.outcomes["test_a"]) == ("incomplete", "not_run")


def test_after_a_failure_that_stays_it_is_not_run(project, verified):
    verified(THREE + "def test_d(): os.abort()\ndef test_e(): pass", "retries = 1")
    run = project.run()
    assert (run.status, run.outcomes["test_e"], project.notes("judged")) == (1, "passed", [])
    assert run.tests["test_a.py::test_d"]["attempts"] == 2
    assert run.tests["(verify)"]["reason"] == "a test of its shard failed"


@pytest.mark.parametrize("first", ["pass", "assert noted('first') > 1"])
def test_a_later_attempt_runs_every_test_again_but_lifts_no_failure(project, verified, first):
    verified(f"def test_a(): note('first'); {first}\ndef test_b(): hold('b')")
    command = project.spawn("run")
    keeper = processes.look_up(project.held("b")).parent
    supervisor = processes.look_up(keeper).parent
    os.killpg(command.pid, signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)
    processes.end(project.processes, grace=0)
    project.release("b")
    run = project("resume", "--json")
    expected = (0, ["a b"]) if first == "pass" else (1, [])
    assert (run.status, project.notes("judged")) == expected


def test_a_run_cancelled_during_it_is_no_pass_and_resume_starts_over(project, verified):
    verified()
    project.write("judge.py", PRELUDE + "hold('judge')\n" + JUDGE.replace("\n    ", "\n"))
    command = project.spawn("run", "--json")
    project.held("judge")
    command.send_signal(signal.SIGINT)
    run = project.finish(command)
    assert (run.status, run.outcomes["(verify)"]) == (130, "not_run")
    project.release("judge")
    assert (project("resume").status, project.notes("judged")) == (0, ["a b c"])


def test_passes_are_reused_only_with_its_own(project, verified):
    verified()
    mark(project, "regressed")
    assert [project.run("--reuse-test").status for _ in range(2)] == [1, 1]
    mark(project, "mended")
    assert set(project.run("--reuse-test").outcomes.values()) == {"passed"}
    assert set(project.run("--reuse-test").outcomes.values()) == {"reused"}
    assert project.notes("judged") == ["a b c"] * 3


def test_a_shard_with_one_test_to_run_reuses_none(project, verified):
    verified(THREE + "def test_d(): pytest.skip()")
    project.run()
    assert project.run("--reuse-test").outcomes["test_a"] == "passed"
    assert project.notes("judged") == ["a b c d"] * 2


def test_its_failure_stands_until_the_whole_stage_passes(project, verified):
    def standing():
        bench = CommandContext()
        next_run = structs.replace(bench.stored_run(None), id=100)
        return list(load_standing(bench.database, next_run).get("tests", ()))

    verified(THREE.replace("test_c", "test_bb"), "shards = 3")
    mark(project, "regressed")
    reason = project.run().tests["(verify)"]["reason"]
    assert reason.endswith("status 1, in tests-2, tests-3")
    # History decides which shard has the test, and the run of that shard adds to history.
    shard = next(name for name, ids in project.plan().shards.items() if "test_a.py::test_a" in ids)
    for narrowed in (["--stage-list", shard], ["test_a.py::test_a"]):
        run = project.run("--reuse-test", *narrowed)
        assert (run.status, standing()) == (0, ["(verify)"]), run
    mark(project, "mended")
    assert (set(project.run("--reuse-test").outcomes.values()), standing()) == ({"passed"}, [])


@pytest.mark.parametrize("key", ['verify = "true"', 'wrapper = ["env"]'])
def test_both_keys_are_inputs_of_reuse(project, key):
    project.write(".gitignore", "__pycache__\ntestyard.toml")
    project.config("[tests]")
    project.tests("def test_a(): pass")
    project.commit()
    project.run()
    project.config(f"[tests]\n{key}")
    outcomes = [project.run("--reuse-test").outcomes["test_a"] for _ in range(2)]
    assert outcomes == ["passed", "reused"]


def test_run_shard_and_merge_honour_it_and_the_wrapper(project, verified):
    tests = "def test_a(): assert os.environ['WRAPPED']\ndef test_b(): assert os.environ['WRAPPED']"
    verified(tests, 'shards = 2\nwrapper = ["env", "WRAPPED=1"]')
    mark(project, "regressed")
    project("plan", "--output", "plan.json")
    shards = [project("run-shard", "plan.json", f"tests-{n}", "--output", "out") for n in (1, 2)]
    merged = project("merge", "plan.json", "out", "--json")
    assert [one.status for one in (*shards, merged)] == [0, 1, 1]
    assert merged.outcomes == {"test_a": "passed", "test_b": "passed", "(verify)": "failed"}


def test_it_judges_scripts_too_and_a_default_passes_over_commands(project):
    project.config("""
        [tests]
        wrapper = ["false"]
        verify = 'ls "$TESTYARD_OUTPUT_DIR" >> "$TRACE/seen"'
        [[stage]]
        name = "scripts"
        scripts = ["*.sh"]
        [[stage]]
        name = "lint"
        command = "true"
    """)
    for name in "ab":
        project.write(f"{name}.sh", f'touch "$TESTYARD_OUTPUT_DIR/{name}"')
    assert project.run().outcomes == dict.fromkeys(["a.sh", "b.sh", "(verify)", "lint"], "passed")
    assert project.notes("seen") == ["a", "b"]


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ('command = "true"\nverify = "true"', "4: a stage cannot have both command and verify"),
        ('benchmarks = ["a"]\nverify = "a"', "4: a stage cannot have both benchmarks and verify"),
        ('dockerfile = "D"\nwrapper = ["a"]', "4: a stage cannot have both dockerfile and wrapper"),
        ('scripts = ["a"]\nwrapper = ["a"]', "4: a stage cannot have both scripts and wrapper"),
        ('verify = "a"\nrestart_after_leak = true', "4: a stage cannot have both verify and"),
        ('verify = " "', "3: verify is empty"),
        ('wrapper = "nsys"', "3: wrapper must be a list"),
        ('wrapper = ["nsys profile"]', "3: 'nsys profile' cannot name a program"),
        ('wrapper = [""]', "3: '' cannot name a program"),
        ('wrapper = ["a"]\npytest_ranks = "first"', "4: pytest_ranks has no effect without launc"),
        ('launcher = "srun"\npytest_ranks = "first"', "4: pytest_ranks has no effect without wrap"),
    ],
)
def test_keys_that_make_no_sense_are_told_with_their_line_and_a_fix(project, keys, error):
    project.config(f'[[stage]]\nname = "s"\n{keys}')
    answer = project("plan")
    message, fix = answer.stderr.splitlines()
    assert (answer.status, f"testyard.toml:{error}" in message, bool(fix)) == (2, True, True)
