"""The tests of a pytest that a script or a command starts."""

import json
import subprocess
import sys

import pytest

SCRIPTS = '[[stage]]\nname = "s"\nscripts = ["*.sh"]\n'
TWO_RANKS = """
    for rank in 0 1; do RANK=$rank WORLD_SIZE=2 python -m pytest {} & done
    wait
"""
DESTRUCTOR = """
    import ctypes
    def test_a():
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc.abort, None, None)
"""


def outcomes(answer):
    return {name: test["outcome"] for name, test in answer.tests.items()}


def test_a_script_reports_its_tests_however_it_starts_pytest(project):
    project.config(SCRIPTS)
    project.tests("""
        @pytest.fixture(scope="module")
        def model(): time.sleep(0.3)
        def test_a(model, record_property): record_property("speed (tokens/s)", 7)
        @pytest.mark.skip(reason="no hub")
        def test_b(): pass
    """)
    project.write("covered.rc", "[run]\nparallel = true\npatch = subprocess")
    project.write(
        "covered.sh",
        """
        export COVERAGE_RCFILE=covered.rc
        coverage run -m pytest test_a.py && COVERAGE_PROCESS_START=covered.rc python -c pass
        coverage combine && coverage json -o cov.json
        """,
    )
    project.write("sub/.keep", "")
    project.write("uv.sh", "cd sub; uv run --no-project pytest -q ../test_a.py::test_a > ../said")
    project.write("xdist.sh", "PYTHONPATH=. pytest -p xdist -n 2 test_a.py")
    of_mpi = TWO_RANKS.replace("RANK=$rank WORLD_SIZE", "PMI_RANK=$rank PMI_SIZE")
    project.write("ranks.sh", "export RANK=0 WORLD_SIZE=1" + of_mpi.format("test_a.py::test_a"))
    twice = "import pytest; [pytest.main([*o, 'test_a.py::test_a']) for o in ([], ['--co'], [])]"
    project.write("twice.sh", f'python -c "{twice}"')
    project.write("plain.sh", "python -c 'import pytest'; pytest --fixtures test_a.py")
    project.write("env/python", "#!/bin/sh\necho other")
    (project.root / "env/python").chmod(0o755)
    project.write("conda.sh", 'PYTHONPATH=.; PATH=${PATH/:/:$PWD/env:}; [ "$(python -V)" = other ]')

    answer = project.run()

    assert answer.status == 0, answer
    inner = {name: one for name, one in outcomes(answer).items() if "::" in name}
    assert inner == {
        "covered.sh::test_a.py::test_a": "passed",
        "covered.sh::test_a.py::test_b": "skipped",
        "ranks.sh::test_a.py::test_a": "passed",
        "twice.sh::test_a.py::test_a": "passed",
        "twice.sh::test_a.py::test_a[#2]": "passed",
        "uv.sh::test_a.py::test_a": "passed",
        "xdist.sh::test_a.py::test_a": "passed",
        "xdist.sh::test_a.py::test_b": "skipped",
    }
    assert len(answer.tests) == len(inner) + 7
    test = answer.tests["uv.sh::test_a.py::test_a"]
    assert (test["script"], test["metrics"][0]["value"]) == ("uv.sh", 7)
    assert test["seconds"] < 0.3 < answer.tests["uv.sh"]["seconds"]
    assert list(json.loads((project.root / "cov.json").read_text())["files"]) == ["test_a.py"]
    assert "testyard" not in (project.root / "said").read_text()
    costs = project("costs", "--json", "--top", 100).json
    spent = sum(one["seconds"] for one in (*costs["tests"], *costs["fixtures"]))
    of_scripts = sum(one["seconds"] for one in answer.tests.values() if not one["script"])
    assert spent == pytest.approx(of_scripts, abs=0.1)


def test_status_0_is_no_pass_unless_the_tests_inside_make_one(project):
    project.config(SCRIPTS)
    project.tests("""
        def test_skips(): pytest.skip("no GPU")
        def test_fails():
            print("loss is nan")
            assert 0
        def test_exits(): os._exit(0)
        def test_stops(): pytest.exit("enough", 0)
        def test_passes(): pass
        def test_on_rank_0(): assert os.environ["RANK"] == "0"
        def test_aborts(): os.abort()
        def test_slow_rank():
            if os.environ["RANK"] == "0":
                note("waits")
                hold("never")
            while not noted("waits"): time.sleep(0.01)
        def test_dying_rank(): os._exit(1)
        def test_at_exit(): __import__("atexit").register(os.abort)
    """)
    project.write("test_destructor.py", DESTRUCTOR)
    project.write("no_gpu.py", "import pytest\ndef pytest_configure(): pytest.exit('no GPU', 0)")
    project.write("test_broken.py", "import nothing_like_it")
    scripts = {
        "skips": "pytest -k skips test_a.py",
        "piped": "pytest -k fails test_a.py | tail",
        "exits": "pytest test_a.py::test_exits test_a.py::test_passes",
        "stops": "pytest -k stops test_a.py",
        "empty": "pytest -k nothing test_a.py || true",
        "misused": "pytest -k passes test_a.py; pytest --no-such-option || true",
        "broken": "pytest test_broken.py; true",
        "ranks": TWO_RANKS.format("-k on_rank test_a.py"),
        "status": "pytest -k passes test_a.py; exit 3",
        "unseen": "python -E -m pytest -q --color=yes -k skips test_a.py",
        "half": "pytest -VV; python -E -m pytest -k fails test_a.py; pytest -k passes test_a.py",
        "died": "ulimit -c 0; python -E -m pytest -q -k aborts test_a.py | tail",
        "late": "ulimit -c 0; pytest -k at_exit test_a.py | tail",
        "later": "ulimit -c 0; pytest test_destructor.py | tail",
        "left": "sh -c 'sleep 60; pytest -k passes test_a.py' &",
        "early": "python -m pytest -p no_gpu",
        "launcher": """
            export WORLD_SIZE=2
            RANK=0 pytest -k 'slow_rank or dying' test_a.py &
            RANK=1 pytest -k 'slow_rank or dying' test_a.py; kill $!; wait
        """,
    }
    for name, text in scripts.items():
        project.write(f"{name}.sh", text)

    answer = project.run("-j", 2)

    assert {name: answer.tests[f"{name}.sh"]["reason"] for name in scripts} == {
        "skips": "all its tests skipped themselves: no GPU",
        "piped": "1 of its tests did not pass",
        "exits": "1 of its tests did not pass",
        "stops": "1 of its tests did not pass",
        "empty": "its pytest found no tests",
        "misused": "its pytest had status 4, though none of its tests failed",
        "broken": "1 of its tests did not pass",
        "ranks": "1 of its tests did not pass",
        "status": "the command exited with status 3",
        "unseen": "its pytest said: 1 skipped, 9 deselected",
        "half": "its pytest said: 1 failed, 9 deselected",
        "died": "its pytest died",
        "late": "its pytest crashed at exit",
        "later": "its pytest crashed at exit",
        "left": "it ended without waiting for its pytest",
        "early": "its pytest was stopped outside its tests",
        "launcher": "1 of its tests did not pass",
    }
    assert all(answer.tests[f"{name}.sh"]["outcome"] == "failed" for name in scripts)
    assert "loss is nan" in answer.tests["piped.sh::test_a.py::test_fails"]["detail"]
    assert answer.tests["ranks.sh::test_a.py::test_on_rank_0"]["reason"].startswith("rank 1: ")
    assert outcomes(answer)["launcher.sh::test_a.py::test_slow_rank"] == "not_run"
    assert outcomes(answer)["launcher.sh::test_a.py::test_dying_rank"] == "crashed"
    assert outcomes(answer)["exits.sh::test_a.py::test_exits"] == "crashed"
    assert outcomes(answer)["exits.sh::test_a.py::test_passes"] == "not_run"
    assert outcomes(answer)["broken.sh::test_broken.py"] == "failed"


def test_a_script_runs_as_before_where_its_tests_are_not_ours_to_count(project, monkeypatch):
    project.config(SCRIPTS + 'env = { PYTHONPATH = "site" }')
    project.write("site/sitecustomize.py", "import os; os.environ['CUSTOMIZED'] = '1'")
    project.tests("""
        pytest_plugins = "pytester"
        def test_outer(pytester):
            assert os.environ["CUSTOMIZED"] and not any(p.endswith("node/site") for p in sys.path)
            pytester.makepyfile("def test_nested(): assert 0")
            pytester.runpytest().assert_outcomes(failed=1)
            pytester.runpytest_subprocess().assert_outcomes(failed=1)
    """)
    project.tests("def test_b(): pass", "test_b.py")
    project.write("site/quick.py", "import atexit, os; atexit.register(os._exit, 0)")
    project.write("nested.sh", "pytest -q -rA -p quick test_a.py")
    project.write("isolated.sh", "python -I -m pytest test_b.py")

    answer = project.run()

    assert answer.status == 0, answer
    assert list(answer.tests) == ["isolated.sh", "nested.sh::test_a.py::test_outer", "nested.sh"]
    assert "the tests inside isolated.sh could not be seen" in answer.remarks


def test_a_hang_is_put_on_its_test_even_if_the_signal_wakes_it(project):
    project.config('[[stage]]\nname = "c"\ncommand = "pytest; true"\ntimeout = "6s"')
    project.tests("""
        def test_hangs():
            signal.signal(signal.SIGTERM, lambda *_: note("woken.released"))
            hold("woken")
        def test_after(): pass
    """)
    assert outcomes(project.run("c::test_a.py::test_hangs")) == {
        "c::test_a.py::test_hangs": "timed_out",
        "c::test_a.py::test_after": "not_run",
        "c": "timed_out",
    }
    assert "c::test_a.py::test_after\n  runs on c" in project("which", "test_after").stdout


def test_waivers_hold_inside_scripts(project):
    project.config('[tests]\nwaivers = "waives.txt"\n' + SCRIPTS)
    project.tests("""
        def test_a(): note("a")
        def test_b(): assert 0
        def test_c(): note("c")
    """)
    project.write("test_broken.py", "import nothing_like_it\ndef test_d(): pass")
    project.write("one.sh", "pytest -x test_a.py")
    project.write("two.sh", "pytest -k test_c test_a.py::test_c")
    project.write("broken.sh", "pytest test_broken.py")
    project.write(
        "waives.txt",
        """
        test_a.py::test_b XFAIL (known)
        test_broken.py SKIP (bug 1)
        one.sh::test_a.py::test_c SKIP (bug 2)
        one.sh::test_a.py::test_gone SKIP (bug 3)
        """,
    )

    answer = project.run()

    assert answer.status == 0, answer
    assert outcomes(answer) == {
        "broken.sh::test_broken.py": "waived",
        "broken.sh": "waived",
        "one.sh::test_a.py::test_a": "passed",
        "one.sh::test_a.py::test_b": "xfailed",
        "one.sh::test_a.py::test_c": "waived",
        "one.sh": "passed",
        "two.sh::test_a.py::test_c": "passed",
        "two.sh": "passed",
    }
    assert len(project.notes("c")) == 1
    errors = [one for one in project("check", "--json").json["findings"] if "waive" in str(one)]
    assert [(one["rule"], one["line"]) for one in errors] == [("stale-waiver", 4)]
    assert project.plan("--waived").shards == {"s-1": ["broken.sh", "one.sh"]}
    lifted = project("run", "--waived", "one.sh").stdout
    assert "Waived, and passing now (1)\n  one.sh::test_a.py::test_c\n" in lifted
    found = project("which", "test_").stdout
    assert "two.sh::test_a.py::test_c\n  runs on s (pre_merge) in s-1" in found
    assert "broken.sh::test_broken.py\n  waived on s: bug 1" in found


def test_a_retry_of_the_script_shows_which_test_is_flaky(project):
    project.config(SCRIPTS + "retries = 1")
    project.tests("""
        def test_steady(): pass
        def test_flaky():
            note("tries")
            assert noted("tries") > 1
        def test_last(): pass
    """)
    project.tests("def test_b():\n    note('b')\n    noted('b') > 1 or os._exit(1)", "test_b.py")
    project.write("a.sh", "pytest -x test_a.py")
    project.write("b.sh", "pytest -p xdist -p pytest_rerunfailures -n 1 --reruns 1 test_b.py")
    answer = project.run()
    assert answer.status == 0, answer
    assert [(one["outcome"], one["attempts"]) for one in answer.tests.values()] == [
        ("passed", 2),
        ("flaky", 2),
        ("passed", 1),
        ("flaky", 2),
        ("flaky", 2),
        ("passed", 1),
    ]


def test_a_test_that_now_skips_or_is_gone_is_lost_and_its_script_is_not_reused(project):
    project.config("[pool.local]\ngpu = 'H100'\nsimulated = true\n" + SCRIPTS)
    project.tests("""
        def test_a(): pass
        def test_b():
            if noted("broken"): pytest.skip("no kernel")
    """)
    project.tests("def test_c(): pass", "test_c.py")
    project.write("a.sh", 'pytest test_a.py; [ -e "$TRACE/broken" ] || pytest test_c.py')
    project.write("b.sh", "pytest test_c.py")
    project.commit()
    first = project.run()
    assert first.status == 0, first
    assert outcomes(project.run("--reuse-test")) == dict.fromkeys(first.tests, "reused")

    (project.trace / "broken").write_text("\n")
    for answer in (project.run("a.sh"), project.run("--reuse-test")):
        assert answer.json["verdict"] == "incomplete", answer
        assert "no kernel a.sh::test_a.py::test_b" in answer.remarks
        assert "no longer collected a.sh::test_c.py::test_c" in answer.remarks
    assert outcomes(answer)["b.sh::test_c.py::test_c"] == "reused"


def test_a_failure_inside_stands_until_that_test_passes(project):
    project.config(SCRIPTS)
    project.tests("def test_a(): assert noted('mended')")
    project.write("a.sh", '[ -e "$TRACE/absent" ] || pytest')
    project.commit()
    assert project.run().status == 1
    (project.trace / "absent").touch()
    assert "whose failure stands on this tree a.sh::test_a.py::test_a" in project.run().remarks
    (project.trace / "absent").rename(project.trace / "mended")
    (project.trace / "mended").write_text("\n")
    assert project.run("--lf").status == 0
    assert (
        "no tests found in a.sh::test_a.py::test_z"
        in project.run("a.sh::test_a.py::test_z").remarks
    )


def test_a_secret_stays_out_of_the_ids_though_the_script_renames_it(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hf_9fK2mQ7xLp4Zr8Tw")
    project.config(SCRIPTS + 'secrets = ["TOKEN"]')
    project.tests("""
        @pytest.fixture(scope="module", params=[os.environ["KEY"]])
        def key(request): return request.param
        def test_a(key, record_property):
            record_property(key, 1)
            assert not key
    """)
    project.write("a.sh", "export KEY=$TOKEN; unset TOKEN; pytest -p no:cacheprovider")
    project.write("b.sh", "KEY=$TOKEN pytest")
    answer = project.run()
    assert len(answer.tests) == 4
    command = ["grep", "-rl", "9fK2mQ7xLp4", ".testyard", ".pytest_cache"]
    found = subprocess.run(command, capture_output=True)
    assert not found.stdout and "9fK2mQ7xLp4" not in answer.stdout


def test_inner_tests_can_be_turned_off(project):
    project.config(SCRIPTS + "inner_tests = false")
    project.tests("def test_a(): assert 'PYTHONPATH' in os.environ")
    project.write("a.sh", f"! {sys.executable} -m pytest")
    assert outcomes(project.run()) == {"a.sh": "passed"}
