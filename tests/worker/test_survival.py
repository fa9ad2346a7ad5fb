"""Whatever a test does to its process costs that one test."""

import pytest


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


@pytest.mark.parametrize(
    "body",
    [
        "ctypes.CDLL(None).sleep(600)",  # which any signal wakes
        "[signal.signal(n, print) for n in signal.valid_signals() - {9, 19}]; signal.pause()",
        "os.kill(os.getppid(), signal.SIGSTOP); time.sleep(1.5); os.kill(os.getppid(), 18)",
    ],
)
def test_past_its_deadline_a_test_has_timed_out_whatever_it_reports(project, body):
    project.tests(f"import ctypes\ndef test_stuck(): {body}\ndef test_next(): note('ran')")
    run = project.run("--timeout", "1s")
    assert (run.status, run.outcomes) == (1, {"test_stuck": "timed_out", "test_next": "passed"})


def test_a_command_that_exits_with_0_when_signalled_has_timed_out(project):
    project.config("""
        [[stage]]
        name = "s"
        timeout = "1s"
        command = "trap 'exit 0' TERM INT USR1 USR2; sleep 600 & wait"
    """)
    assert project.run().outcomes == {"s": "timed_out"}


def test_a_mark_for_the_function_alone_spares_its_fixtures(project):
    project.write("pytest.ini", "[pytest]\naddopts = -p pytest_timeout")
    project.tests("""
        @pytest.fixture
        def model(): time.sleep(0.6)
        @pytest.mark.timeout(0.3, func_only=True)
        def test_a(model): pass
    """)
    assert project.run().status == 0


def test_a_timeout_mark_may_be_infinite(project):
    project.tests("@pytest.mark.timeout(float('inf'))\ndef test_a(): pass")
    run = project.run()
    assert (run.status, run.remarks) == (0, "")


def test_a_conftest_may_leave_by_os_exit_but_hides_nothing_so(project):
    project.write("conftest.py", "import os\ndef pytest_sessionfinish(): os._exit(0)")
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, run.remarks) == (0, "")
    project.tests("def test_b(): assert 0", "test_b.py")
    run = project.run()
    assert (run.status, run.outcomes) == (1, {"test_a": "passed", "test_b": "failed"})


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
        ("import os\ndef pytest_sessionfinish(): os._exit(4)", "status 4 outside any test"),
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


def test_each_error_that_spoils_cuda_gets_a_fresh_process(project):
    project.tests("""
        @pytest.mark.parametrize("text", [
            "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
            "CUDA error: tensor memory not completely freed",
            "CUDA error: the MPS client has been terminated by the server",
            "CUDA error: an async error has occured in external entity outside of CUDA",
            "CUDA_ERROR_CONTAINED",
            "cudaErrorMpsClientTerminated",
            "Cuda failure 721",
            "CUDA error 701, which is not one of them",
            "the last",
        ])
        def test(text):
            note("pid", os.getpid())
            raise RuntimeError(text)
    """)
    project.run()
    pids = project.notes("pid")
    assert (len(pids), len(set(pids)), pids[-2]) == (9, 8, pids[-1])


def test_xfail_covers_a_spoilt_cuda_context_only_in_a_process_of_its_own(project):
    project.tests("""
        def test_bad_kernel(): pass
        @pytest.mark.xfail
        def test_x(): raise RuntimeError("CUDA error: an illegal memory access was encountered")
    """)
    run = project.run()
    assert (run.status, run.outcomes["test_x"]) == (1, "failed")
    assert "test_bad_kernel ran just before" in run.tests["test_a.py::test_x"]["reason"]
    project.config('[tests]\nisolate = "test"')
    run = project.run()
    assert (run.status, run.outcomes["test_x"]) == (0, "xfailed")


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
    assert "only in a fresh process" in run.tests["test_a.py::test_flaky"]["reason"]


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


@pytest.mark.parametrize(
    "options",
    [
        "-p pytest_rerunfailures --reruns 2",
        "-p flaky.flaky_pytest_plugin --force-flaky --max-runs 3",
        "-p pytest_retry.retry_plugin --retries 2",
    ],
)
def test_a_rerun_by_a_plugin_is_flaky_and_never_a_clean_pass(project, options):
    project.tests("""
        def test_flaky(): note("a"); assert noted("a") > 1
        def test_steady(): pass
        def test_broken(): assert 0
        def test_skips():
            note("b")
            assert noted("b") > 1
            pytest.skip()
    """)
    run = project.run("--", *options.split())
    assert list(run.outcomes.values()) == ["flaky", "passed", "failed", "failed"]


def test_a_subtest_that_passes_in_a_rerun_is_flaky(project):
    project.tests("""
        def test_shapes(subtests):
            note("tries")
            for width in (32, 64):
                with subtests.test(width=width):
                    assert width == 32 or noted("tries") > 1
    """)
    run = project.run("--", "-p", "pytest_rerunfailures", "--reruns", "1")
    assert (run.status, run.outcomes) == (0, {"test_shapes": "flaky"})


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
