"""Several processes on one stand-in GPU, which refuses what they cannot have together."""

import shutil

import pytest
from services.machine import EXCLUSIVE, HERE

from testyard.cli.context import CommandContext
from testyard.core.model.history import History, Need, Timing
from testyard.core.store.history import save_history
from testyard.slowdowns import queries

STAGE = '[pool.local]\ngpu = "H100"\n[[stage]]\nname = "unit"\ngpus = 1\n'
HEAD = """
    import torch
    def gib(size):
        return torch.ones(int(size * 1024) << 20, device="cuda")
    def is_shared():
        return "." in os.path.basename(sys.orig_argv[3])  # The task of a slot is named so.
"""


@pytest.fixture
def gpu(project, machine, monkeypatch):
    machine.has({})
    shutil.copy(HERE / "torch_on_stand_ins.py", machine.folder / "torch.py")
    monkeypatch.setenv("PYTHONPATH", str(machine.folder))


def widths(run):
    return {test.partition("::")[2]: result["shared"] for test, result in run.tests.items()}


def history():
    return CommandContext().history("1x H100")


def as_if_long():
    """So that a wave pays for its starts, however slow this machine is."""
    context = CommandContext()
    long = {test: Timing((600,)) for test in history().tests if "small" in test}
    with context.database.write() as connection:
        save_history(connection, context.project.repository, "1x H100", History(long))


def test_auto_measures_alone_then_shares_the_small_and_finds_out_growth(project, gpu, monkeypatch):
    project.config(STAGE)
    project.tests(
        HEAD
        + """
    def test_large():
        gib(60)
    def test_quick():
        gib(1)
        note("peak", torch.cuda.max_memory_allocated() >> 30)
    @pytest.mark.parametrize("n", range(6))
    def test_small(n):
        held = gib(float(os.environ.get("SIZE", 1)) if n == 5 else 1)
        time.sleep(0.05)
    def test_metric(record_property):
        record_property("speed", 1)
    @pytest.mark.alone
    def test_marked():
        pass
    """
    )
    runs = [project.run()]
    assert set(widths(runs[0]).values()) == {0}
    assert project.notes("peak") == ["60"]  # By default the tests see what they would under pytest.
    quick = history().needs["test_a.py::test_quick"]
    assert quick.tensors_mib == 1024 and quick.outside_mib >= 520
    as_if_long()
    runs.append(project.run())
    as_if_long()
    (stage,) = project("costs", "--json").json["stages"]
    assert 0 < stage["sharing_gpu_hours"] <= stage["gpu_hours"]
    assert 'With processes = "auto", unit would save up to' in project("costs").stdout

    peaks = history().peaks
    project.config(STAGE + 'processes = "auto"')
    monkeypatch.setenv("SIZE", "40")
    run = project.run()
    # On a busy machine samples are far apart, and the tests that follow a large one may run alone.
    unsure = {"test_quick", "test_small[0]"}
    alone = {test for test, width in widths(run).items() if not width} - unsure
    assert (run.status, alone) == (0, {"test_large", "test_metric", "test_marked"}), run
    grown = "test_a.py::test_small[5]"
    assert history().needs[grown].tensors_mib == 40 << 10
    assert history().peaks.get(grown) == peaks.get(grown)

    result = run.tests[grown]
    costs = project("costs", "--json").json
    charged = next(one["seconds"] for one in costs["tests"] if one["name"] == grown)
    before = sum(one.tests[grown]["seconds"] for one in runs)
    assert charged == pytest.approx(before + result["seconds"] / result["shared"], abs=0.001)
    assert not costs["total"]["sharing_gpu_hours"]
    with CommandContext().database.read() as connection:
        timed = queries.durations(connection, costs["repository"], "unit", [1, 2, 3], 0)
        assert {number for test, number, _ in timed if test == grown} == {1, 2}


def test_the_test_that_is_refused_runs_alone_now_and_next_time(project, gpu):
    project.config(STAGE + "processes = 2")
    greedy = """
    def test_greedy():
        try:
            held = gib(50)
        finally:
            note("asked")
        while noted("asked") < 2:
            time.sleep(0.02)
    """
    project.tests(HEAD + greedy)
    project.tests(HEAD + greedy, "test_b.py")
    run = project.run()
    (victim,) = (test for test, result in run.tests.items() if not result["shared"])
    assert (run.status, run.json["counts"]) == (0, {"passed": 2}), run
    assert f"{victim}: OutOfMemoryError: CUDA out of memory" in run.remarks
    assert history().needs[victim].alone and not (history().flakes or history().out_of_memory)
    again = project.run()
    assert (again.tests[victim]["shared"], again.remarks) == (0, "")


SET_ASIDE = {
    "fixture": """
    @pytest.fixture(scope="module")
    def model():
        return gib(99 if is_shared() else 1)
    def test_fixture(model): pass
    """,
    "killed": """
    def test_killed():
        if is_shared():
            os.kill(os.getpid(), signal.SIGKILL)
    """,
    "skips": """
    def test_skips():
        if is_shared():
            pytest.skip("needs 60 GiB free")
    """,
    "xfails": """
    @pytest.mark.xfail(raises=RuntimeError)
    def test_xfails():
        gib(99 if is_shared() else 1)
    """,
    "server": """
    def test_server():
        if is_shared():
            subprocess.run("echo CUDA error: out of memory; false", shell=True)
            raise RuntimeError("the server did not start")
    """,
    "leaning": """
    made = []
    def test_makes():
        made.append(gib(99 if is_shared() else 1))
    def test_leans():
        assert made
    """,
    "metric": """
    def test_metric(record_property):
        record_property("speed", 1 if is_shared() else 2)
    """,
}


def test_each_kind_of_shortage_is_set_aside_and_nothing_else(project, gpu):
    project.config(STAGE + "processes = 2\nretries = 0")
    for name, text in SET_ASIDE.items():
        project.tests(HEAD + text, f"test_{name}.py")
    project.tests(
        HEAD
        + """
    def test_wrong():
        assert not is_shared()
    def test_too_large():
        gib(99)
    def test_falls_back():
        try:
            gib(99 if is_shared() else 1)
        except RuntimeError:
            return
        assert False
    """
    )
    run = project.run("--disable-fail-fast")
    failed = {test for test, outcome in run.outcomes.items() if outcome != "passed"}
    assert failed == {"test_wrong", "test_too_large", "test_falls_back"}, run
    assert {run.outcomes[test] for test in failed} == {"failed"}
    assert [test for test, width in widths(run).items() if width] == ["test_wrong"]
    assert [one["value"] for one in run.tests["test_metric.py::test_metric"]["metrics"]] == [2]


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("test_b.py", "gib(99)"),
        ("test_b.py", "pytest.skip('too little memory', allow_module_level=True)"),
        ("test_b.py", "os.kill(os.getpid(), signal.SIGKILL)"),
        ("conftest.py", "gib(99)"),
    ],
)
def test_a_shortage_at_import_costs_no_test(project, gpu, file, code):
    project.config(STAGE + "processes = 2")
    project.tests("def test_a(): pass")
    project.tests("def test_b(): pass", "test_b.py")
    project.tests(HEAD + f"    if is_shared(): {code}\n    def test_b(): pass", file)
    run = project.run()
    assert (run.status, run.outcomes) == (0, {"test_a": "passed", "test_b": "passed"}), run
    assert f"{file}: " in run.remarks


def test_a_file_that_skips_for_its_size_even_alone_does_not_end_sharing(project, gpu):
    project.config(STAGE + "processes = 2")
    project.tests("def test_a(): pass")
    project.tests("pytest.skip('needs 141 GB', allow_module_level=True)", "test_b.py")
    assert [project.run().tests["test_a.py::test_a"]["shared"] for _ in range(2)] == [0, 2]


def test_a_timeout_is_excused_only_if_sharing_can_explain_it(project, gpu):
    project.config(STAGE + 'processes = 2\nretries = 0\ntimeout = "2s"')
    project.tests(HEAD + "    def test_slow(): time.sleep(60 if is_shared() else 0.8)")
    project.tests(HEAD + "    def test_hung(): time.sleep(60 * is_shared())", "test_b.py")
    run = project.run("--disable-fail-fast")
    assert run.outcomes == {"test_slow": "passed", "test_hung": "timed_out"}, run


AFTER_OTHERS = {
    "leak": """
    kept = []
    def test_before(): kept.append(gib(45))
    def test_after(): gib(45)
    """,
    "caught": """
    kept = []
    def test_before(): kept.append(1)
    def test_after():
        with pytest.raises(RuntimeError):
            gib(99)
        assert not kept
    """,
    "beside_a_skip": """
    def test_skips(): pytest.skip("needs 141 GB")
    def test_after(): assert not is_shared()
    """,
}
WHOLE_FILES = 'processes = 2\nargs = ["-pxdist.plugin", "--dist=loadfile"]'


@pytest.mark.parametrize("kind", AFTER_OTHERS)
def test_a_failure_that_sharing_did_not_cause_is_not_lifted_alone(project, gpu, kind):
    project.config(STAGE + WHOLE_FILES)
    project.tests(HEAD + AFTER_OTHERS[kind])
    run = project.run()
    assert (run.status, run.outcomes["test_after"]) == (1, "failed"), run
    assert "set aside" in run.remarks
    assert not history().needs.get("test_a.py::test_after", Need()).alone


def test_a_failure_that_is_set_aside_keeps_its_company_in_the_next_run(project, gpu):
    project.config(STAGE + WHOLE_FILES)
    project.tests(HEAD + AFTER_OTHERS["leak"] + "def test_last(): note('through')")
    stops = "def test_stops():\n    while not noted('through'): time.sleep(0.02)\n    assert False"
    project.tests(stops, "test_b.py")
    assert project.run("-x").outcomes["test_after"] == "not_run"
    assert project.run("test_a.py::test_after").remarks.count("so the failure stands") == 1


def test_a_standing_failure_waits_for_company_that_was_set_aside(project, gpu, monkeypatch):
    project.config(STAGE + WHOLE_FILES)
    project.tests(
        HEAD
        + """
    kept = []
    def test_before():
        kept.append(gib(99 if is_shared() and os.getenv("CROWDED") else 1))
    def test_after():
        assert not kept
    """
    )
    assert project.run().outcomes["test_after"] == "failed"
    monkeypatch.setenv("CROWDED", "1")
    assert project.run().outcomes == {"test_before": "passed", "test_after": "failed"}


@pytest.mark.parametrize(("when", "status"), [("is_shared()", 0), ("True", 1)])
def test_a_process_that_is_killed_as_it_ends_must_end_well_alone(project, gpu, when, status):
    project.config(STAGE + "processes = 2")
    project.tests(
        HEAD
        + f"""
    def test_a():
        if {when}:
            __import__("atexit").register(os.kill, os.getpid(), signal.SIGKILL)
    """
    )
    run = project.run()
    assert (run.status, run.outcomes) == (status, {"test_a": "passed"}), run


def test_a_saved_plan_carries_the_measurements(project, gpu, tmp_path):
    project.config(STAGE + 'processes = "auto"\nshards = 1')
    project.tests(HEAD + "    def test_small_a(): gib(1)\n    def test_small_b(): gib(1)")
    plan = str(tmp_path / "saved.json")
    for width in (0, 2):
        results = str(tmp_path / f"results-{width}")
        project("plan", "--output", plan)
        project("run-shard", plan, "unit-1", "--output", results)
        merged = project("merge", plan, results, "--json")
        assert [one["shared"] for one in merged.json["tests"]] == [width] * 2, merged
        as_if_long()


def test_growth_outside_torch_has_all_that_shared_measured_again(project, gpu, monkeypatch):
    project.config(STAGE + 'processes = "auto"')
    project.tests(
        HEAD
        + """
    @pytest.mark.parametrize("n", range(4))
    def test_small(n):
        if not n and is_shared():
            raise RuntimeError("CUDA error: out of memory")
    """
    )
    assert set(widths(project.run()).values()) == {0}
    as_if_long()
    assert any(widths(project.run()).values())
    assert [bool(n.alone or n.outside_mib is None) for n in history().needs.values()] == [True] * 4


def test_a_gpu_in_exclusive_mode_is_not_shared(project, gpu, machine):
    machine.has(EXCLUSIVE)
    project.config(STAGE + "processes = 2")
    project.tests("def test_a(): pass\ndef test_b(): pass")
    run = project.run()
    assert (run.status, set(widths(run).values())) == (0, {0})
    assert "exclusive compute mode" in run.remarks
