"""What every executor must do, each on its real service."""

import random
import signal

import pytest
from harness import wait_for, wait_until_empty
from packaged import BACKEND
from services.cutter import Cutter
from services.sites import ALL, REMOTE

from testyard.cli.context import CommandContext
from testyard.core.store.runs import Runs

STAGES = """
[[stage]]
name = "build"
kind = "build"
gpus = 0
command = "python build.py"
artifacts = ["dist/*.whl"]
[[stage]]
name = "test"
needs = ["build"]
install = "wheel"
secrets = ["TOKEN"]
artifacts = ["report.txt"]
"""
TESTS = """
    def test_wheel():
        import kernels
        note("ran", "wheel")
        assert kernels.ORIGIN == "wheel" and "site-packages" in kernels.__file__
    def test_place():
        note("sees", os.path.exists(%r))
        open("report.txt", "w").write(os.environ["CUDA_VISIBLE_DEVICES"])
    def test_live():
        print("on its way with", os.environ["TOKEN"], flush=True)
        hold("live")
        note("ran", "live")
    def test_failure():
        assert not os.environ["TOKEN"]
    def test_crash():
        os.kill(os.getpid(), signal.SIGSEGV)
    def test_after():
        note("ran", "after")
"""


@pytest.mark.parametrize("site", ALL, indirect=True)
def test_a_wheel_artifacts_live_logs_a_crash_and_a_killed_controller(
    project, site, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "s3cret-of-the-test")
    site.config(STAGES)
    project.write("build.py", BACKEND)
    project.tests(TESTS % str(project.root / ".testyard"))
    command = project.spawn("run")
    project.held("live")
    wait_for(lambda: "on its way with ***" in project("logs").stdout)
    command.kill()
    assert command.wait() == -signal.SIGKILL
    project.release("live")
    wait_for(lambda: "after" in project.notes("ran"))  # with no controller at all

    run = project("resume", "--json")
    passed = dict.fromkeys(
        ("build", "test_wheel", "test_place", "test_live", "test_after"), "passed"
    )
    assert run.outcomes == passed | {"test_failure": "failed", "test_crash": "crashed"}, run
    assert run.status == 1 and "lost" not in run.remarks
    assert project.notes("ran") == ["wheel", "live", "after"]
    assert project.notes("sees") == [str(not site.client)]
    assert project("show", "--artifacts", tmp_path / "out").status == 1
    found = {path.name: path for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert sorted(found) == ["kernels-1.0-py3-none-any.whl", "report.txt"]
    assert found["report.txt"].read_text().isdecimal()
    stored = (path for path in (project.root / ".testyard").rglob("*") if path.is_file())
    assert not [p for p in stored if b"s3cret-of" in p.read_bytes()]
    wait_until_empty(site.leftovers)


@pytest.mark.parametrize("site", ALL, indirect=True)
def test_cancel_ends_what_runs_and_what_waits_and_resume_goes_on(project, site):
    site.config('[[stage]]\nname = "s"\ngpus = 4\nshards = 3')
    for name in "abc":
        project.tests("def test(): hold('held')", f"test_{name}.py")
    command = project.spawn("run")
    project.held("held")
    command.kill()
    command.wait()
    assert project("cancel").status == 0
    assert set(project("show", "--json").outcomes.values()) == {"not_run"}
    database = CommandContext().database
    cut_off = [one for one in Runs(database).attempts(1) if one.began]
    database.close()
    beats = [float((one.folder / "heartbeat").read_text()) for one in cut_off]
    assert beats and [one.ended for one in cut_off] == pytest.approx(beats, abs=0.01, rel=0)
    wait_until_empty(site.leftovers)
    project.release("held")
    run = project("resume", "--json")
    assert (run.status, len(run.tests)) == (0, 3), run


@pytest.mark.parametrize("site", REMOTE, indirect=True)
def test_connections_cut_at_seeded_points_lose_and_double_nothing(
    project, site, tmp_path, monkeypatch, caplog
):
    chance = random.Random(22)
    site.config('[[stage]]\nname = "s"\nshards = 2\nartifacts = ["out.bin"]')
    (project.root / "data.bin").write_bytes(chance.randbytes(9 << 20))
    for name in "ab":
        project.tests(
            f"""
            @pytest.mark.parametrize("n", range(10))
            def test(n, tmp_path):
                print(f"{name}{{n}} " * 20_000)
                open("out.bin", "wb").write(open("data.bin", "rb").read(1 << 20))
                note("ran", f"{name}{{n}}")
                assert os.path.getsize("data.bin") == 9 << 20
            """,
            f"test_{name}.py",
        )
    cutter = Cutter(tmp_path / "cutter", site.client, monkeypatch)
    sizes = {"up": (100, 12_500, 3 << 20, 6 << 20), "down": (10, 400, 5_000, 300_000)}
    cuts = [(way, chance.randint(size // 2, size)) for way in sizes for size in sizes[way] * 2]
    chance.shuffle(cuts)
    cutter.plan(*[("up", 1 << 30)] * site.checks, *cuts)
    run = project.run()
    assert (run.status, run.remarks, caplog.text) == (0, "", ""), run
    assert {test["attempts"] for test in run.tests.values()} == {1}
    assert sorted(project.notes("ran")) == [f"{name}{n}" for name in "ab" for n in range(10)]
    assert project("logs").stdout.count("b7 ") == 20_000
    assert len(cutter.cuts) >= 5, cutter.cuts
    assert any("-up-" in one and int(one.split("-")[2]) > 1 << 20 for one in cutter.cuts)
    wait_until_empty(site.leftovers)
