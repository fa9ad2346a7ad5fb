"""Whatever a test does to its process costs that one test."""

import pytest
from harness import is_running


def test_crashes_and_deadlocks_cost_one_test_each(project):
    project.tests("""
        import ctypes, threading
        def test_first(): note("ran", "first"); assert False
        def test_segfault():
            print("last words")
            ctypes.string_at(0)
        def test_sigkill(): os.kill(os.getpid(), signal.SIGKILL)
        def test_exit_0(): os._exit(0)
        def test_kills_its_group(): os.killpg(0, signal.SIGKILL)
        def test_pytest_exit(): pytest.exit("enough", returncode=0)
        def wait_in_thread(): time.sleep(600)
        @pytest.mark.timeout(1)
        def test_deadlock():
            threading.Thread(target=wait_in_thread).start()
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)  # and holds the GIL
        def test_last(): note("ran", "last")
    """)
    run = project.run()
    crashers = ["test_segfault", "test_sigkill", "test_exit_0", "test_kills_its_group"]
    assert run.outcomes == {
        "test_first": "failed",
        **dict.fromkeys([*crashers, "test_pytest_exit"], "crashed"),
        "test_deadlock": "timed_out",
        "test_last": "passed",
    }
    assert (run.status, run.remarks) == (1, "")
    assert project.notes("ran") == ["first", "last"]
    assert "SIGSEGV" in run.tests["test_a.py::test_segfault"]["reason"]
    stacks = run.tests["test_a.py::test_deadlock"]["detail"]
    assert "in test_deadlock" in stacks
    assert "in wait_in_thread" in stacks
    shown = project("show").stdout
    assert "last words" in shown
    assert "in test_segfault" in shown
    assert not project.processes()


def test_a_failure_keeps_its_traceback_when_teardown_hangs(project):
    project.tests("""
        @pytest.fixture
        def stuck():
            yield
            time.sleep(600)
        def test_a(stuck): raise ValueError("the real cause")
    """)
    (result,) = project.run("--timeout", "2s").tests.values()
    assert result["outcome"] == "timed_out"
    assert "the real cause" in result["detail"]


def test_files_that_cannot_be_imported_cost_only_themselves(project):
    project.config('[tests]\nimport_timeout = "4s"')
    project.tests("os._exit(0)", "test_crash.py")
    project.tests("import no_such_module", "test_error.py")
    project.tests("time.sleep(600)", "test_hang.py")
    project.tests("pytest.importorskip('no_such_module')", "test_skip.py")
    project.tests("def test_fine(): note('ran')", "test_z.py")
    run = project.run()
    assert run.outcomes == {
        "test_crash.py": "crashed",
        "test_error.py": "failed",
        "test_hang.py": "timed_out",
        "test_skip.py": "skipped",
        "test_fine": "passed",
    }
    assert {test["attempts"] for test in run.tests.values()} == {1}
    assert "no_such_module" in run.tests["test_error.py"]["reason"]
    assert (run.status, run.remarks) == (1, "")


@pytest.mark.parametrize(
    ("conftest", "told"),
    [
        ("import no_such_module", "no_such_module"),
        ("import os; os._exit(0)", "before it had collected"),
        ("def pytest_sessionfinish(session): session.exitstatus = 1", "status 1 outside any test"),
        ("import atexit, os; atexit.register(os.abort)", "SIGABRT outside any test"),
        ("def pytest_collection_modifyitems(): 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_fault_outside_any_test_fails_the_run(project, conftest, told):
    project.write("conftest.py", conftest)
    project.tests("def test_a(): pass")
    answer = project("run")
    assert answer.status == 1, answer
    assert told in answer.stdout


def test_tests_that_pytest_did_not_run_are_no_pass(project):
    project.tests("def test_a(): pass")
    for option in ("--collect-only", "--setup-plan", "--help"):
        assert project("run", "--", option).status == 2
    project.write("conftest.py", "def pytest_runtestloop(): return True")
    run = project.run()
    assert (run.status, run.outcomes) == (3, {"test_a": "not_run"})


def test_a_spoilt_cuda_context_costs_one_test_and_names_the_one_before(project):
    project.tests("""
        spoilt = False
        def launch():
            if spoilt:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        def test_1(): launch()
        def test_2():
            global spoilt
            spoilt = True
            try:
                launch()
            except RuntimeError as error:
                raise ValueError("the engine died") from error
        def test_3(): launch(); note("pid", os.getpid())
        def test_4():
            raise RuntimeError(
                "CUDA error: out of memory. Compile with `TORCH_USE_CUDA_DSA` "
                "to enable device-side assertions."
            )
        def test_5(): launch(); note("pid", os.getpid())
    """)
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "failed", "passed", "failed", "passed"]
    assert "test_a.py::test_1 ran just before" in run.tests["test_a.py::test_2"]["reason"]
    assert len(set(project.notes("pid"))) == 1, "an error that is not sticky needs no restart"


def test_leaked_processes_end_before_the_next_test_and_their_tests_are_named(project):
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
    """)
    run = project.run()
    assert (run.status, run.remarks) == (0, "")
    assert not any(test["leaked"] for test in run.tests.values())
    assert len(set(project.notes("pid"))) == 1


def test_tests_that_hand_a_process_on_can_turn_the_restart_off(project):
    project.config("[tests]\nrestart_after_leak = false")
    project.tests("""
        started = []
        def test_start(): started.append(subprocess.Popen(["sleep", "600"]))
        def test_use(): assert started[0].poll() is None
    """)
    run = project.run()
    assert run.status == 0
    assert run.tests["test_a.py::test_start"]["leaked"] == ["sleep 600"]
    assert not project.processes()


def test_only_a_pass_in_a_fresh_process_lifts_a_failure(project):
    project.tests("""
        def tried(name):
            note(name, os.getpid())
            return noted(name)
        def test_flaky(): assert tried("flaky") > 1
        def test_skips_on_retry():
            if tried("skip") > 1:
                pytest.skip("no GPU")
            assert False
        def test_broken(): assert not tried("broken")
        def test_crashes_once():
            if tried("crash") == 1:
                os._exit(0)
        def test_steady(): tried("steady")
    """)
    run = project.run("--retries", "2")
    assert [(test["outcome"], test["attempts"]) for test in run.tests.values()] == [
        ("flaky", 2),
        ("failed", 2),
        ("failed", 3),
        ("flaky", 2),
        ("passed", 1),
    ]
    assert len(set(project.notes("broken"))) == 3


def test_a_timeout_outlasts_the_retries_that_pass(project):
    project.config('[tests]\nretries = 1\nretry_under = "1s"')
    project.tests("""
        def test_flaky(): note("n"); assert noted("n") > 1
        @pytest.mark.timeout(1.2)
        def test_hangs(): time.sleep(600)
    """)
    run = project.run()
    assert (run.status, run.outcomes) == (1, {"test_flaky": "flaky", "test_hangs": "timed_out"})
    assert run.tests["test_a.py::test_hangs"]["attempts"] == 1


def test_a_rerun_by_a_plugin_is_flaky_and_never_a_clean_pass(project):
    project.tests("""
        def test_flaky(): note("a"); assert noted("a") > 1
        def test_broken(): assert 0
        def test_skips():
            note("b")
            assert noted("b") > 1
            pytest.skip()
    """)
    run = project.run("--", "-p", "pytest_rerunfailures", "--reruns", "2")
    assert run.outcomes == {"test_flaky": "flaky", "test_broken": "failed", "test_skips": "failed"}


def test_a_forked_child_and_an_inner_pytest_report_nothing(project):
    project.tests("def test_inner(): assert False", "inner/check_inner.py")
    project.tests("""
        def test_fork():
            if pid := os.fork():
                os.waitpid(pid, 0)
        def test_starts_pytest():
            assert subprocess.call([sys.executable, "-m", "pytest", "inner/check_inner.py"]) == 1
            assert pytest.main(["inner/check_inner.py"]) == 1
        def test_after(): note("ran")
    """)
    run = project.run()
    assert list(run.outcomes.values()) == ["passed"] * 3
    assert project.notes("ran") == [""]


def test_patching_the_standard_library_does_not_blind_the_worker(project):
    project.tests("""
        import json
        def test_patches():
            sys.stdout = None
            os.getpid = time.monotonic = time.perf_counter = time.time = lambda: 1
            json.dumps = os.write = None
            sys.stdout = sys.__stdout__
        def test_next(): print("\\ud800"); assert False, "\\ud800\\0"
    """)
    assert project.run("--junit", "j.xml").outcomes == {
        "test_patches": "passed",
        "test_next": "failed",
    }


def test_a_gigabyte_of_output_fills_neither_memory_nor_disk(project):
    project.tests("""
        import resource
        def test_chatty():
            print("the beginning")
            line = "x" * (1 << 20)
            for _ in range(1024):
                print(line)
            print("the end")
            assert False
        def test_frugal():
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 300_000
            keeper = open(f"/proc/{os.getppid()}/status").read().split("VmHWM:")[1]
            assert int(keeper.split()[0]) < 100_000
    """)
    assert project.run().outcomes == {"test_chatty": "failed", "test_frugal": "passed"}
    assert sum(file.stat().st_size for file in project.root.rglob("*")) < 10 << 20
    log = project("logs", "test_chatty").stdout
    assert all(text in log for text in ("the beginning", "left out 1,069,", "the end"))
    assert len(project("show").stdout) < 10_000


def test_a_process_that_a_module_fixture_owns_lasts_for_its_module(project):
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


def test_a_flaky_test_does_not_hide_a_plugins_verdict(project):
    hook = "def pytest_sessionfinish(session):\n  if len(session.items) > 1: session.exitstatus = 1"
    project.write("conftest.py", hook)
    project.tests("def test_flaky(): note('n'); assert noted('n') > 1\ndef test_b(): pass")
    run = project.run("--retries", "1")
    assert (run.status, run.outcomes["test_flaky"]) == (1, "flaky")


def test_skips_logs_and_standard_streams_behave_as_under_pytest(project):
    project.write("pytest.ini", "[pytest]\naddopts = --lf")
    project.tests("""
        import io, logging
        @pytest.mark.skip(reason="an illegal memory access on sm90")
        def test_skip(): pass
        def test_input():
            sys.stdout = io.StringIO()
            with pytest.raises(OSError):
                input()
        def test_log():
            assert sys.stdout is sys.__stdout__
            logging.error("what went wrong: %d", 41)
            assert False
    """)
    run = project.run("--retries", "1")
    assert list(run.outcomes.values()) == ["skipped", "passed", "failed"]
    assert "what went wrong: 41" in run.tests["test_a.py::test_log"]["detail"]
    assert "different" not in run.remarks
