"""pytest-cov measures each process, and the run is reported on and judged once."""

import json
import shutil
import signal
import subprocess
import sys

import coverage
import pytest
from harness import wait_for

LIB = """
def a(x=1):
    if x:
        return 1
    return 0
def b():
    return 2
def c():
    return 3
"""
TWO_SHARDS = '[[stage]]\nname = "S"\nshards = 2\n'


@pytest.fixture
def covered(project):
    """Its tests cover 7 of 8 lines, and neither file does so alone."""

    def write(options, config=TWO_SHARDS):
        project.write("pytest.ini", f"[pytest]\naddopts = -p pytest_cov {options}\n")
        project.config(config)
        return project.commit()

    project.write("lib/__init__.py", "")
    project.write("lib/code.py", LIB)
    project.tests("from lib import code\ndef test_a(): code.a()\n")
    project.tests("from lib import code\ndef test_b(): code.b(); code.c()\n", "test_b.py")
    return write


def measured(file):
    """Each file's lines or arcs, by context."""
    data, found = coverage.CoverageData(str(file)), {}
    data.read()
    for context in data.measured_contexts():
        data.set_query_context(context)
        for name in data.measured_files():
            found[name, context] = sorted((data.arcs if data.has_arcs() else data.lines)(name))
    return {key: seen for key, seen in found.items() if seen or not key[1]}


def by_pytest(project):
    subprocess.run([sys.executable, "-m", "pytest"], cwd=project.root, capture_output=True)
    found = measured(project.root / ".coverage")
    project.git("clean", "-fdq")
    return found


def untracked(project):
    names = project.git("ls-files", "--others", "--exclude-standard").split()
    return {name.split("/")[0] for name in names if "__pycache__" not in name}


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--cov", ""),
        ("--cov=lib --cov-branch --cov-context=test -p xdist -n2", "relative_files = true"),
        ("--cov=lib", "patch = subprocess"),
        ("--cov=lib", "concurrency = multiprocessing\nsource = lib"),
    ],
)
def test_the_data_of_private_copies_is_that_of_pytest(project, covered, options, settings):
    project.write("lib/unused.py", "x = 1\n")
    project.write(".coveragerc", f"[run]\n{settings}\n")
    children = """
        import multiprocessing
        from lib import code
        def test_children():
            subprocess.run([sys.executable, "-c", "from lib import code; code.a(0)"], check=True)
            child = multiprocessing.get_context("fork").Process(target=code.a, args=[0])
            child.start(); child.join()
    """
    project.tests(children, "test_c.py")
    covered(options)
    expected = by_pytest(project)
    assert project.run("--commit", "HEAD", "-j", "2").status == 0
    assert measured(project.root / ".coverage") == expected
    assert untracked(project) == {".coverage"}


def test_reports_are_written_once_and_change_no_tree(project, covered):
    project.write("coverage.xml", "tracked")
    kinds = ("term-missing", "xml", "html", "json:out/c.json", "lcov", "markdown-append:sum.md")
    covered("--cov=lib --cov-fail-under=87 " + " ".join(f"--cov-report={k}" for k in kinds))
    answer = project("run")
    assert answer.status == 0 and "changed" not in answer.stdout, answer
    assert "coverage is 88%, which reaches fail_under, 87%" in answer.stdout
    assert "lib/code.py 8 1 88% 4" in " ".join(answer.stdout.split())
    assert 'lines-covered="7"' in (project.root / "coverage.xml").read_text()
    assert json.loads((project.root / "out/c.json").read_text())["totals"]["covered_lines"] == 7
    assert (project.root / "sum.md").read_text().count("TOTAL") == 1
    assert (project.root / "htmlcov/index.html").exists()
    assert "LH:7" in (project.root / "coverage.lcov").read_text()


def test_too_little_fails_and_reuse_does_not_lift_that(project, covered):
    project.write(".coveragerc", "[report]\nfail_under = 88\nprecision = 1\n")
    covered("--cov=lib")
    for flags in ([], ["--reuse-test"]):
        answer = project.run(*flags)
        assert answer.status == 1 and set(answer.outcomes.values()) == {"passed"}, answer
        assert "coverage of 87.5% is less than fail_under, 88%" in answer.remarks
    assert project.run("--", "--no-cov").status == 0
    assert project.run("--", "--cov-precision=0").status == 0


def test_stages_add_up_and_a_run_with_reuse_is_not_judged(project, covered):
    stages = "".join(f'[[stage]]\nname = "{n}"\ntests = ["test_{n}.py"]\n' for n in "ab")
    project.tests("def test_skips(): pytest.skip()\ndef test_ok(): pass\n", "test_c.py")
    project.write(".coveragerc", "[run]\nsource = lib\n")
    covered("--cov-fail-under=87 --cov", stages.replace('b.py"', 'b.py", "test_c.py"'))
    assert project.run().status == 0
    answer = project.run("--reuse-test")
    assert answer.status == 0 and answer.outcomes["test_a"] == "reused", answer
    assert "coverage is partial, since tests are reused: 38%, not judged" in answer.remarks
    assert project.run("test_a.py").status == 1  # as under pytest


def test_passes_that_were_held_to_a_lower_threshold_do_not_lift_a_higher_one(project, covered):
    stages = "".join(f'[[stage]]\nname = "{n}"\ntests = ["test_{n}.py"]\n' for n in "ab")
    covered("--cov=lib", stages + 'args = ["--cov-fail-under=100"]')
    assert project.run("--stage-list", "a").status == 0
    answer = project.run("--reuse-test")
    assert answer.status == 3 and "no run that was held to fail_under" in answer.remarks, answer
    answer = project.run("--reuse-test")
    assert answer.status == 1 and "coverage of 88% is less than" in answer.remarks, answer


@pytest.mark.parametrize(("config", "jobs"), [("", "3"), ("[tests]\nprocesses = 2", "1")])
def test_a_queue_has_pytests_lines_and_cases(project, covered, config, jobs):
    last = """
        import pytest
        from lib import code
        @pytest.fixture(scope="session", autouse=True)
        def last(record_testsuite_property):
            late.append(record_testsuite_property)
            yield
            code.a(0)
        late = []
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish():  # A queue may tear a fixture down as late as this.
            for record in late:
                record("torn", 1)
    """
    project.write("conftest.py", last)
    covered("--cov=lib --cov-branch --cov-fail-under=100 --junitxml=r.xml", config)
    expected = by_pytest(project)
    assert project.run("-j", jobs).status == 0
    assert measured(project.root / ".coverage") == expected
    cases = (project.root / "r.xml").read_text()
    assert (cases.count("<testcase "), cases.count('<property name="torn"')) == (2, 1)


def test_a_run_that_stopped_early_owes_no_total(project, covered):
    project.tests("def test_a(): os.kill(os.getpid(), signal.SIGKILL)")
    covered("--cov=lib --cov-fail-under=87", "")
    answer = project.run("-x")
    assert answer.status == 1 and "Run again" not in answer.remarks, answer


def test_a_crash_or_a_restart_loses_no_line_of_the_tests_before_it(project, covered):
    text = """
        from lib import code
        def test_a(): code.a()
        def test_crash():
            note("tries")
            if noted("tries") == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    project.tests(text)
    spoils = """
        from lib import code
        @pytest.fixture(scope="session")
        def shared():
            yield
            if noted("spoils") == 1:
                code.c()
        def test_spoils(shared):
            note("spoils")
            if noted("spoils") == 1:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        def test_b(): code.b()
    """
    project.tests(spoils, "test_b.py")
    covered("--cov=lib --cov-fail-under=87", "")
    answer = project.run("--retries", "1")
    assert answer.outcomes["test_crash"] == answer.outcomes["test_spoils"] == "flaky"
    assert answer.status == 0 and "coverage is 88%" in answer.remarks, answer


def test_append_and_paths(project, covered):
    project.write(".coveragerc", "[run]\ndata_file = out/data\n[paths]\nlib =\n lib\n */built\n")
    shutil.copytree(project.root / "lib", project.root / "built")
    project.tests("from built import code\ndef test_a(): code.a()\n")
    covered("--cov=lib --cov=built --cov-append", "")
    assert "coverage is 62%" in project.run("test_a.py").remarks
    assert "coverage is 88%" in project.run("--commit", "HEAD", "test_b.py").remarks
    assert not any("built" in name for name, _ in measured(project.root / "out/data"))


def test_resume_judges_the_attempts_together(project, covered):
    text = "from lib import code\ndef test_b(): noted('held') or hold('held'); code.b(); code.c()\n"
    project.tests(text, "test_b.py")
    covered("--cov=lib --cov-fail-under=87", "")
    process = project.spawn("run")
    project.held("held")
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == 130
    wait_for(lambda: not project.processes())
    answer = project("resume", "--json")
    assert answer.status == 0 and "coverage is 88%" in answer.remarks, answer


def test_merge_judges_the_shards_of_other_clones(project, covered, tmp_path, monkeypatch):
    covered("--cov=lib --cov-fail-under=87 --cov-report=xml")
    plan, results = tmp_path / "plan.json", tmp_path / "results"
    project("plan", "--output", plan)
    for shard in ("S-1", "S-2"):
        project.git("clone", ".", clone := tmp_path / shard)
        with monkeypatch.context() as patch:
            patch.chdir(clone)
            assert project("run-shard", plan, shard, "--output", results).status == 0
        shutil.rmtree(clone)
    answer = project("merge", "--json", plan, results)
    assert answer.status == 0 and "coverage is 88%" in answer.remarks, answer
    assert f"<source>{project.root}/lib</source>" in (project.root / "coverage.xml").read_text()

    settings = next(results.glob("*/coverage/*/settings.json"))
    settings.write_text(settings.read_text().replace("{tree}/coverage.xml", "{tree}/../out.xml"))
    answer = project("merge", "--json", plan, results)
    assert answer.status == 3 and "not among the project's files" in answer.remarks, answer
    assert not (project.root.parent / "out.xml").exists()

    settings.with_name("data").write_text("damaged")
    answer = project("merge", "--json", plan, results)
    assert answer.status == 3 and "coverage cannot be combined" in answer.remarks, answer


def test_the_data_is_still_an_artifact_and_holds_no_secret(project, covered, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "hf_Zq81LmPx04TtRw77")
    text = """
        @pytest.mark.parametrize("token", [os.environ["TOKEN"]])
        def test_c(token):
            open("lib/made.py", "w").write(f"token = {token!r}")
            import lib.made
    """
    project.tests(text, "test_c.py")
    config = """
        [[stage]]
        name = "S"
        secrets = ["TOKEN"]
        artifacts = [".coverage"]
        verify = "python -m coverage report --fail-under=87"
    """
    covered("--cov=lib --cov-context=test", config)
    answer = project.run("--commit", "HEAD")
    assert answer.status == 0 and "lib/made.py" in answer.remarks, answer
    kept = [*project.root.glob(".testyard/runs/*/*/coverage/*/*"), project.root / ".coverage"]
    assert len(kept) > 3 and not any(secret.encode() in file.read_bytes() for file in kept)
