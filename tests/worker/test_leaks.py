"""Processes that tests leave behind."""

import pytest
from harness import is_running

RESTARTING = "[tests]\nrestart_after_leak = true"


def test_a_leak_is_named_and_ends_with_pytest_which_is_not_restarted(project):
    project.tests("""
        started = []
        @pytest.fixture(scope="session", autouse=True)
        def model(): note("loaded")
        def test_start(): started.append(subprocess.Popen(["sleep", "600"]))
        def test_use(): assert started[0].poll() is None
        def test_none_left(): assert not started
    """)
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "passed", "failed"]
    assert run.tests["test_a.py::test_start"]["leaked"] == ["sleep 600"]
    assert (len(project.notes("loaded")), project.processes()) == (1, [])


def test_with_the_restart_leaked_processes_end_before_the_next_test(project):
    project.config(RESTARTING)
    project.tests("""
        def gone(name):
            pid = open(os.path.join(os.environ["TRACE"], name)).read().split()[0]
            return not os.path.exists(f"/proc/{pid}")
        def test_own_session():
            note("session", subprocess.Popen(["sleep", "601"], start_new_session=True).pid)
        def test_daemon():
            assert gone("session")
            script = "trap '' TERM; env -i setsid sleep 602 & echo $! > \\"$TRACE/daemon\\""
            subprocess.run(["sh", "-c", script])
        def test_tidy():
            assert gone("daemon")
            subprocess.Popen(["sleep", "603"]).terminate()
    """)
    run = project.run()
    assert (run.status, set(run.outcomes.values())) == (0, {"passed"})
    assert [test["leaked"] for test in run.tests.values()] == [["sleep 601"], ["sleep 602"], []]
    assert not any(is_running(*project.notes(name)) for name in ("session", "daemon"))
    assert "test_a.py::test_own_session: sleep 601" in project("show").stdout


def test_the_servers_of_shared_fixtures_and_library_helpers_are_no_leak(project):
    project.config(RESTARTING)
    project.tests("""
        import multiprocessing
        @pytest.fixture(scope="module")
        def server():
            process = subprocess.Popen(["sleep", "600"], start_new_session=True)
            yield process
            process.kill()
            process.wait()
        @pytest.mark.parametrize("number", range(3))
        def test_served(server, number):
            note("pid", os.getpid())
            child = multiprocessing.get_context("spawn").Process(target=print)
            child.start()
            child.join()
            assert (server.poll(), child.exitcode) == (None, 0)
        def test_shares_a_tensor():
            subprocess.Popen(["/torch/bin/torch_shm_manager", "600"], executable="sleep")
        def test_last(): note("pid", os.getpid())
    """)
    run = project.run()
    assert (run.status, run.remarks) == (0, "")
    assert not any(test["leaked"] for test in run.tests.values())
    assert (len(set(project.notes("pid"))), project.processes()) == (1, [])


def test_a_process_that_a_module_fixture_owns_lasts_for_its_module(project):
    project.config(RESTARTING)
    project.tests("""
        @pytest.fixture(scope="module")
        def servers():
            started = []
            yield started
            started[0].kill()
            started[0].wait()
        def test_start(servers): servers.append(subprocess.Popen(["sleep", "600"]))
        def test_query(servers): assert servers[0].poll() is None
    """)
    run = project.run()
    assert (run.status, [test["leaked"] for test in run.tests.values()]) == (0, [[], []])


@pytest.mark.parametrize("is_in_container", [False, True])
def test_only_a_leak_that_holds_gpu_memory_restarts_pytest(project, machine, is_in_container):
    machine.has({})
    if is_in_container:
        machine.hide_pids()
    project.config('[pool.local]\ngpu = "H100"')
    project.tests("""
        import multiprocessing
        def allocate(pid):
            open(os.path.join(os.environ["GPU_STATE"], str(pid)), "w").write("0 5000")
        def test_loader():
            note("pid", os.getpid())
            allocate(os.getpid())
            multiprocessing.Process(target=time.sleep, args=[600], daemon=True).start()
        def test_server():
            note("pid", os.getpid())
            allocate(subprocess.Popen(["sleep", "600"]).pid)
        def test_last(): note("pid", os.getpid())
    """)
    run = project.run()
    first, second, third = project.notes("pid")
    assert (run.status, first == second, second == third) == (0, True, False)
    assert "restarted, since test_a.py::test_server left a process" in run.remarks


def test_a_python_that_never_exits_is_no_pass(project):
    project.config("""
        [[stage]]
        name = "thread"
        tests = ["test_a.py::test_thread"]
        [[stage]]
        name = "child"
        tests = ["test_a.py::test_child"]
    """)
    project.tests("""
        import multiprocessing, threading
        def test_thread(): threading.Thread(target=time.sleep, args=[600]).start()
        def test_child(): multiprocessing.Process(target=time.sleep, args=[600]).start()
    """)
    run = project.run("-j", "2", "--disable-fail-fast")
    hung = {one["stage"] for one in run.json["remarks"] if "pytest would hang" in one["message"]}
    assert (run.status, hung) == (1, {"thread", "child"})
    assert run.tests["test_a.py::test_child"]["leaked"]
