import shutil
from collections import Counter

import pytest
from packaged import BUILD, write_package


def counts(run):
    return Counter(test["outcome"] for test in run.json["tests"])


def launched(project, run):
    return sorted(
        path.parent.name for path in project.root.glob(f".testyard/runs/{run}-*/*/job.json")
    )


def test_after_one_failure_in_a_thousand_the_next_run_has_one_test_and_no_build(project):
    write_package(project)
    project.config(BUILD + '[[stage]]\nname = "unit"\nneeds = ["Build"]\nshards = 2')
    project.tests("""
        @pytest.mark.parametrize("n", range(1000))
        def test_n(n):
            note("ran", n)
            assert os.listdir("dist")
            assert n != 617 or noted("mended")
    """)
    project.commit()
    assert counts(project.run("-j", "2")) == {"passed": 1000, "failed": 1}
    (project.trace / "ran").unlink()
    shutil.rmtree(project.root / "dist")

    run = project.run("--reuse-test")
    assert (run.status, counts(run)) == (1, {"reused": 1000, "failed": 1})
    assert (project.notes("ran"), len(project.notes("builds"))) == (["617"], 1)
    assert len(launched(project, 2)) == 1

    (project.trace / "mended").write_text("\n")
    run = project.run("--reuse-test")
    assert (run.status, run.json["partial"], len(launched(project, 3))) == (0, False, 1)
    again = counts(run)["passed"]  # those that came before it in its shard
    assert 1 < again < 618

    run = project.run("--reuse-test")
    assert (run.status, counts(run), launched(project, 4)) == (0, {"reused": 1001}, [])
    reasons = Counter(test["reason"] for test in run.json["tests"])
    assert reasons == {"passed in run 1": 1001 - again, "passed in run 3": again}


@pytest.fixture
def passed_once(project):
    project.config('[[stage]]\nname = "s"\ncommand = \'test ! -e "$TRACE/broken"\'')
    project.commit()
    assert project.run().status == 0
    return lambda *flags: project.run(*flags).outcomes["s"]


def test_reuse_is_opt_in_and_the_latest_result_counts(project, passed_once):
    assert passed_once("--reuse-test", "--disable-reuse-test") == "passed"
    assert passed_once("--reuse-from", "1") == "reused"
    (project.trace / "broken").touch()
    assert passed_once() == "failed"
    assert passed_once("--reuse-test") == "failed"
    assert passed_once("--reuse-from", "1") == "failed"
    assert project("run", "--reuse-from", "99").status == 2


def test_any_other_input_forbids_reuse(project, passed_once, monkeypatch, tmp_path):
    project.write("data.txt", "untracked")
    assert passed_once("--reuse-test") == "passed"
    project.commit()
    assert passed_once("--reuse-test") == "reused"
    assert passed_once("--reuse-test", "--timeout", "1m") == "passed"
    (tmp_path / "site.toml").write_text('[pool.local]\ngpu = "L4"\nsimulated = true')
    assert passed_once("--reuse-test", "--site", tmp_path / "site.toml") == "passed"
    (tmp_path / "more/torch-3.0.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "more"))
    assert passed_once("--reuse-test") == "passed"
    shutil.rmtree(project.root / ".git")
    for _ in range(2):
        assert passed_once("--reuse-test") == "passed"


def test_only_clean_passes_are_reused(project):
    project.tests("""
        def test_pass(): pass
        def test_skip(): pytest.skip()
        def test_flaky(): note("n"); assert noted("n") > 1
    """)
    project.commit()
    project.run("--retries", "1")
    run = project.run("--retries", "1", "--reuse-test")
    assert run.outcomes == {"test_pass": "reused", "test_skip": "skipped", "test_flaky": "passed"}
    assert (
        project.run("--retries", "1", "--reuse-test", "--", "-W", "error").outcomes["test_pass"]
        == "passed"
    )


@pytest.mark.parametrize(
    "body",
    [
        "import atexit; atexit.register(os.abort)",  # only running it shows the fault
        "open('test_a.py', 'a').write('# edited')",
    ],
)
def test_a_pass_amid_a_fault_or_an_edit_is_not_reused(project, body):
    project.tests(f"def test_a(): {body}\n")
    project.commit()
    first = project.run()
    assert first.remarks
    project.git("checkout", ".")
    again = project.run("--reuse-test")
    assert (again.outcomes, again.status) == ({"test_a": "passed"}, first.status)


def test_a_build_in_place_is_not_reused_after_another_tree_was_built(project):
    project.config("""
        [[stage]]
        name = "make"
        command = "cp version built"
        [[stage]]
        name = "test"
        needs = ["make"]
        command = "cmp version built"
    """)
    project.write(".gitignore", "built")
    project.commit()
    for version, expected in [("1", "passed"), ("2", "passed"), ("1", "passed"), ("1", "reused")]:
        project.write("version", version)
        assert project.run("--reuse-test").outcomes["make"] == expected


def test_pytests_variables_and_ignored_modules_are_inputs(project, passed_once, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k quick")
    assert passed_once("--reuse-test") == "passed"
    project.write(".git/info/exclude", "*.so\n*.log")
    project.write("build.log", "")
    assert passed_once("--reuse-test") == "reused"
    project.write("kernels.so", "compiled")
    assert passed_once("--reuse-test") == "passed"


def test_reuse_does_not_let_a_skip_lift_a_failure(project):
    project.tests("""
        built = []
        def test_build(): built.append(1)
        def test_use():
            assert not built
            pytest.skip("it depends on test_build")
    """)
    project.commit()
    assert project.run().status == 1
    assert project.run("--reuse-test").outcomes == {"test_build": "passed", "test_use": "failed"}
