"""Processes that pull from one queue: the shards of `-j`, and the slots of `processes`."""

import os
import shutil
import signal
from collections import Counter

import pytest
from harness import PRELUDE, wait_for

WAYS = {"-j": ("", ["-j", 2]), "processes": ("[tests]\nprocesses = 2\n", [])}
COUNTING = (
    PRELUDE
    + """
note("imports", os.getpid())
def pytest_runtest_call(item): note("calls", item.name)
"""
)
# Each returns only once the other has begun, so they pass only in two processes.
MEETING = """
    def meet(name):
        note("met", name)
        while noted("met") < 2: time.sleep(0.01)
"""


@pytest.fixture(params=WAYS)
def two(request, project):
    """The flags that give the project two processes."""
    config, flags = WAYS[request.param]
    project.config(config)
    project.write("conftest.py", COUNTING)
    return [*flags, "--timeout", "60s"]


def test_two_processes_start_and_no_more_and_each_test_runs_once(project, two):
    for name in "abcd":
        project.tests(
            f"""
            @pytest.fixture(scope="module")
            def model(): note("loads", "{name}"); time.sleep(0.3)
            @pytest.mark.parametrize("n", range(5))
            def test_{name}(model, n): pass
            """,
            f"test_{name}.py",
        )
    project.tests("pytest.skip('not here', allow_module_level=True)", "test_e.py")
    for runs in (1, 2):
        run = project.run(*two)
        assert Counter(run.outcomes.values()) == {"passed": 20, "skipped": 1}
        assert {test["attempts"] for test in run.tests.values()} == {1}
        assert len(project.notes("imports")) == 2 * runs
        assert set(Counter(project.notes("calls")).values()) == {runs}
        assert Counter(project.notes("loads")) == dict.fromkeys("abcd", runs)


def test_an_idle_process_takes_over_tests_that_history_took_for_quick(project, two):
    project.tests(
        MEETING
        + """
    @pytest.mark.parametrize("n", range(2))
    def test(n): noted("slow") and meet(n)
    """
    )
    assert project.run(*two).status == 0
    (project.trace / "slow").write_text("\n")
    assert project.run(*two).outcomes == {"test[0]": "passed", "test[1]": "passed"}


def test_untimed_files_that_share_no_setup_keep_pytests_order(project):
    project.write("conftest.py", PRELUDE + 'def pytest_runtest_call(item): note("in", item.name)')
    for size, name in enumerate("abcd", 1):
        tests = "".join(f"\n    def test_{name}{n}(self): meet()" for n in range(size))
        meet = 'def meet():\n    while noted("in") < 2: time.sleep(0.01)\n'
        source = f"import unittest\n{meet}class Test(unittest.TestCase):{tests}"
        project.tests(source, f"test_{name}.py")
    assert project.run("-j", 2).status == 0
    assert sorted(project.notes("in")[:2]) == ["test_a0", "test_b0"]


def test_a_queue_leaves_a_state_folder_that_can_be_copied(project, tmp_path):
    project.tests("def test_1(): pass\ndef test_2(): pass")
    assert project.run("-j", 2).status == 0
    copy = shutil.copytree(project.root / ".testyard", tmp_path / "copy")
    assert list(copy.rglob("*.begun"))


def test_the_longest_go_first_and_a_session_fixture_keeps_its_tests_together(project):
    project.write(
        "conftest.py",
        PRELUDE
        + """
@pytest.fixture(scope="session", params=["small", "large"])
def model(request):
    note("loads", request.param)
    time.sleep(0.5)
def pytest_runtest_call(item): note(f"process {os.getpid()}", item.name)
""",
    )
    for name in "ab":
        project.tests(f"def test_{name}(model): pass", f"test_{name}.py")
    project.tests("def test_quick(): pass", "test_0.py")
    for runs in (1, 2):
        assert project.run("-j", 2).status == 0
        assert Counter(project.notes("loads")) == {"small": runs, "large": runs}
    sequences = [file.read_text().split() for file in project.trace.glob("process *")]
    assert all(one[0] != "test_quick" or len(one) == 1 for one in sequences)


def test_a_crash_costs_one_test_and_a_retry_lifts_it(project, two):
    project.tests("""
        def test_1(): pass
        def test_2():
            if not noted("crashed"): note("crashed"); os._exit(1)
        def test_3(): pass
        def test_4(): assert False
    """)
    project.tests("def test_5(): pass", "test_b.py")
    outcomes = project.run(*two, "--retries", 1).outcomes
    assert [outcomes[f"test_{n}"] for n in (1, 2, 3, 4, 5)] == [
        *("passed", "flaky", "passed", "failed", "passed")
    ]
    assert Counter(project.notes("calls")) == Counter(f"test_{n}" for n in (1, 2, 2, 3, 4, 4, 5))


def test_the_queue_survives_when_everything_is_killed(project, two):
    for name in "ab":
        project.tests(
            f"""
            def test_{name}1(): hold("{name}")
            def test_{name}2(): pass
            """,
            f"test_{name}.py",
        )
    command = project.spawn("run", *two)
    project.held("a"), project.held("b")
    victims = project.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in victims:
            os.kill(process.pid, number)
    project.finish(command)
    project.release("a"), project.release("b")
    run = project("resume", "--json")
    assert (run.status, Counter(run.outcomes.values())) == (0, {"passed": 4})
    assert Counter(project.notes("calls")) == {
        "test_a1": 2,
        "test_b1": 2,
        "test_a2": 1,
        "test_b2": 1,
    }


def test_a_cancel_names_the_tests_that_were_left_in_the_queue(project, two):
    for name in "abc":
        project.tests(f"def test_{name}(): hold('held')", f"test_{name}.py")
    command = project.spawn("run", "--json", *two)
    wait_for(lambda: len(project.notes("held")) == 2)
    command.send_signal(signal.SIGINT)
    run = project.finish(command)
    assert (run.status, Counter(run.outcomes.values())) == (130, {"not_run": 3})
    project.release("held")
    assert Counter(project("resume", "--json").outcomes.values()) == {"passed": 3}


def test_a_test_that_two_shards_took_is_no_pass(project):
    project.tests(
        MEETING
        + """
    import json
    @pytest.mark.parametrize("n", range(2))
    def test(n):
        meet(n)
        events = os.path.join(os.environ["TESTYARD_ATTEMPT"], "events.jsonl")
        step = next(e["step"] for e in map(json.loads, open(events)) if e["event"] == "Took")
        took = {"event": "Took", "step": step, "tests": ["test_a.py::test[0]"]}
        print(json.dumps(took), file=open(events, "a"))
    """
    )
    run = project.run("-j", 2)
    assert run.status == 3 and "its shards took 3 of the 2 tests" in run.remarks


def test_a_listed_test_that_is_missing_shows_whichever_shard_would_have_owned_it(project):
    project.tests("def test_1(): pass")
    project.config("""
        [pool.local]
        max_parallel = 1
        [[stage]]
        name = "s"
        tests = ["test_a.py::test_1", "test_a.py::test_gone"]
    """)
    project.write("conftest.py", COUNTING)
    run = project.run("-j", 2)
    assert (run.status, run.outcomes) == (3, {"test_1": "passed", "test_gone": "not_run"})
    assert len(project.notes("imports")) == 1


def test_a_shard_does_not_wait_for_a_gpu_once_the_queue_is_empty(project):
    project.tests("def test_1(): pass\ndef test_2(): pass")
    project.config("""
        [pool.local]
        simulated = true
        gpus_per_node = 2
        [[stage]]
        name = "tests"
        [[stage]]
        name = "neighbour"
        on_request = true
        tests = ["held.py"]
    """)
    project.tests("def test(): hold('gpu')", "held.py")
    neighbour = project.spawn("run", "--stage-list", "neighbour")
    project.held("gpu")
    assert project.run("-j", 2).outcomes == {"test_1": "passed", "test_2": "passed"}
    project.release("gpu")
    assert project.finish(neighbour).status == 0


def test_scripts_and_command_lines_are_pulled_too(project):
    for name in "abc":
        project.write(f"{name}.sh", f'echo {name} >> "$TRACE/scripts"; [ {name} != b ]')
        project.tests(f"def test_{name}(): pass", f"test_{name}.py")
    project.write("conftest.py", COUNTING)
    project.config("""
        [[stage]]
        name = "scripts"
        scripts = ["*.sh"]
        [[stage]]
        name = "lines"
        tests = ["test_a.py -k a", "test_b.py -k b", "test_c.py -k c"]
    """)
    run = project.run("-j", 2, "--disable-fail-fast")
    assert Counter(run.outcomes.values()) == {"passed": 5, "failed": 1}
    assert sorted(project.notes("scripts")) == ["a", "b", "c"]
    assert sorted(project.notes("calls")) == ["test_a", "test_b", "test_c"]


def test_a_session_fixture_that_fails_in_its_teardown_fails_the_run(project, two):
    project.tests("""
        @pytest.fixture(scope="session")
        def server():
            yield
            raise RuntimeError("still serving")
        def test_1(server): hold("first")
    """)
    project.tests(
        """
        def test_2():
            while not noted("first"): time.sleep(0.01)
            note("first.released")
            time.sleep(0.2)
        def test_3(): pass
        """,
        "test_b.py",
    )
    run = project.run(*two)
    assert run.status == 1 and "still serving" in run.stdout


@pytest.mark.parametrize("plugins", ["", "-p xdist.plugin --dist load"])
def test_processes_are_told_apart_as_under_xdist(project, two, plugins):
    project.write("pytest.ini", f"[pytest]\naddopts = --strict-markers {plugins}")
    project.tests(
        MEETING
        + """
    @pytest.mark.parametrize("n", range(2))
    def test(n, worker_id, testrun_uid, tmp_path_factory, request):
        meet(n)
        env = os.environ
        assert worker_id == env["PYTEST_XDIST_WORKER"] == request.config.workerinput["workerid"]
        assert testrun_uid == env["PYTEST_XDIST_TESTRUNUID"]
        assert env["PYTEST_XDIST_WORKER_COUNT"] == "2"
        note("own", f"{worker_id} {env['TESTYARD_PORT']} {tmp_path_factory.getbasetemp()}")
        note("common", f"{testrun_uid} {tmp_path_factory.getbasetemp().parent}")
    @pytest.mark.xdist_group("known")
    def test_marked(): pass
    """
    )
    assert project.run(*two).status == 0
    names, ports, folders = zip(*map(str.split, project.notes("own")), strict=True)
    assert (sorted(names), len(set(ports)), len(set(folders))) == (["gw0", "gw1"], 2, 2)
    (common,) = set(project.notes("common"))
    assert not os.path.exists(common.split()[1])


def test_stages_that_run_side_by_side_have_different_ids_and_a_lone_process_is_master(project):
    project.tests(
        MEETING + "    def test(worker_id): noted('two') and meet(0); note('ids', worker_id)"
    )
    project.config("[tests]\nshards = 1\n[[stage]]\nname = 'a'\n[[stage]]\nname = 'b'")
    assert project.run().status == 0
    (project.trace / "two").write_text("\n")
    assert project.run("-j", 2).status == 0
    assert sorted(project.notes("ids")) == ["gw0", "gw1", "master", "master"]


@pytest.mark.parametrize(
    ("config", "options", "mark"),
    [
        ("", "", "pytest.mark.xdist_group('kernels')"),
        ("[tests]\nshards = 2", "", "pytest.mark.xdist_group(name='kernels')"),
        ("", "-p xdist.plugin --dist loadfile", "[]"),
        ("", "-p xdist.plugin --dist loadscope", "[]"),
    ],
)
def test_what_xdist_keeps_in_one_process_stays_in_one(project, config, options, mark):
    project.config(config)
    project.write("pytest.ini", f"[pytest]\naddopts = {options}")
    project.tests(f"""
        pytestmark, kernels = {mark}, set()
        def test_register(): kernels.add("add"); time.sleep(1)
        def test_lookup(): assert kernels
    """)
    assert project.run("-j", 2).status == 0


def test_processes_goes_with_no_key_that_needs_one_process(project):
    project.config("[[stage]]\nname = 's'\nprocesses = 2\nverify = 'true'")
    answer = project("plan")
    assert answer.status == 2 and "testyard.toml:3" in answer.stderr
    project.config("[tests]\nprocesses = 2\n[[stage]]\nname = 's'\nverify = 'true'")
    assert project("plan").status == 0


def test_x_stops_both_processes_and_no_test_runs_twice(project, two):
    project.tests(MEETING + "    def test_fails(): meet(0); assert False\n    def test_1(): pass")
    project.tests(
        MEETING + "    def test_held(): meet(1); hold('b')\n    def test_2(): pass", "test_b.py"
    )
    project.write("pytest.ini", "[pytest]\naddopts = -p xdist.plugin --dist loadfile")
    run = project.run(*two, "-x")
    assert Counter(run.outcomes.values()) == {"failed": 1, "not_run": 3}
    assert sorted(project.notes("calls")) == ["test_fails", "test_held"]


def test_x_changes_nothing_if_all_pass(project, two):
    project.tests("def test_1(): pass\ndef test_2(): pass")
    assert project.run(*two, "-x").status == 0
    assert sorted(project.notes("calls")) == ["test_1", "test_2"]


def test_x_starts_no_test_after_a_collection_error(project, two):
    project.tests("def test_1(): pass\ndef test_2(): pass")
    project.tests("import nothing", "test_b.py")
    assert (project.run(*two, "-x").status, project.notes("calls")) == (1, [])


def test_an_option_of_one_process_gets_its_note(project, two):
    project.tests("def test_1(): pass\ndef test_2(): pass")
    assert "--log-file holds for each" in project.run(*two, "--", "--log-file=log").remarks


def test_an_idle_process_does_not_sit_on_a_lock_that_another_needs(project, two):
    lock = """
import fcntl
@pytest.fixture(scope="session", autouse=True)
def database():
    note("met")
    while noted("met") < 2: time.sleep(0.01)
    with open(os.path.join(os.environ["TRACE"], "lock"), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
"""
    project.write("conftest.py", PRELUDE + lock)
    for name in "ab":
        project.tests(f"def test_{name}1(): pass\ndef test_{name}2(): pass", f"test_{name}.py")
    run = project.run(*two, "--timeout", "15s")
    assert (Counter(run.outcomes.values()), "set aside" in run.remarks) == ({"passed": 4}, False)


@pytest.mark.parametrize("plugins", ["", "-p xdist.plugin -p pytest_cov.plugin --cov=."])
def test_a_conftest_and_its_fixtures_talk_as_a_controller_and_its_worker(project, plugins):
    project.config("[tests]\nprocesses = 2\nrestart_after_leak = true")
    project.write("pytest.ini", f"[pytest]\naddopts = {plugins}")
    hooks = """
@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node): node.workerinput["port"] = node.gateway.id
@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node): note("reported", node.workeroutput["ran"])
@pytest.fixture(scope="session")
def port(pytestconfig):
    yield pytestconfig.workerinput["port"]
    note("closed", pytestconfig.workerinput["port"])
"""
    project.write("conftest.py", PRELUDE + hooks)
    project.tests("""
        pytestmark = pytest.mark.xdist_group("one")
        def test_1(port, worker_id, pytestconfig):
            assert port == worker_id
            pytestconfig.workeroutput["ran"] = "test_1"
            subprocess.Popen(["sleep", "60"])
        def test_2(port): pass
    """)
    run = project.run()
    assert (run.status, project.notes("reported"), len(project.notes("closed"))) == (
        0,
        ["test_1"],
        2,
    )


def test_a_hang_that_was_set_aside_stands_with_its_company(project):
    project.config("[tests]\nprocesses = 2")
    project.tests("""
        def test_spoils(): os.environ["SPOILT"] = "1"
        @pytest.mark.timeout(2)
        def test_victim(): note("began"); time.sleep(60 * ("SPOILT" in os.environ))
    """)
    project.tests("def test_busy():\n    while not noted('began'): time.sleep(0.02)", "test_b.py")
    for _ in range(2):
        assert project.run().outcomes["test_victim"] == "timed_out"


def test_a_fake_file_system_does_not_reach_the_queue(project, two):
    project.tests("""
        import fcntl
        @pytest.fixture
        def fs(monkeypatch):
            "As pyfakefs does, it also replaces what modules have imported by name."
            real = (os.fstat, os.write, os.pread, fcntl.lockf)
            for module in list(sys.modules.values()):
                for name, value in list(getattr(module, "__dict__", {}).items()):
                    if any(value is one for one in real):
                        monkeypatch.setattr(module, name, None)
        def test_1(fs): pass
        def test_2(fs): pass
    """)
    assert project.run(*two).outcomes == {"test_1": "passed", "test_2": "passed"}


def test_the_loop_of_a_conftest_doubles_no_test(project):
    loop = """
@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    for item in session.items: item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return True
"""
    project.write("conftest.py", COUNTING + loop)
    project.tests("@pytest.mark.parametrize('n', range(4))\ndef test(n): pass")
    run = project.run("-j", 2)
    assert (len(run.outcomes), len(project.notes("calls"))) == (4, 4)
    assert run.remarks.count("pytest_runtestloop") == 1 and "of conftest" in run.remarks
