"""Sharing out a machine's GPUs, and keeping them clean."""

import pytest
from harness import wait_for
from services.machine import GB10, GB200, GB300, GH200

from testyard.cli.context import CommandContext
from testyard.worker.gpus import probe

POOL = '[pool.local]\ngpu = "H100"\n'
ALLOCATE = """
    def allocate(pid, mib):
        device = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
        with open(os.path.join(os.environ["GPU_STATE"], str(pid)), "w") as file:
            file.write(f"{device} {mib}")
    def used():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query).split()))
"""


def test_without_config_one_process_sees_all_gpus_and_jobs_divide_them(project, machine):
    machine.has({}, {}, {}, {})
    for name in "abcde":
        project.tests(
            """
            def test():
                note("seen", os.environ["CUDA_VISIBLE_DEVICES"])
                while noted("seen") < int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)):
                    time.sleep(0.01)
            """,
            f"test_{name}.py",
        )

    def seen(*flags):
        run = project.run(*flags)
        assert run.status == 0
        devices = project.notes("seen")
        (project.trace / "seen").unlink()
        return set(devices), run.remarks

    assert seen() == ({"0,1,2,3"}, "")
    assert seen("-j", "2") == ({"0,1", "2,3"}, "")
    devices, remarks = seen("-j", "5")
    assert (devices, "only 4 shards" in remarks) == (set("0123"), True)


def test_two_runs_get_disjoint_devices_within_the_users_own(project, machine, monkeypatch):
    faulty, full = {"ecc.errors.uncorrected.volatile.total": "1"}, {"memory.used": "40000"}
    machine.has({}, {}, faulty, {}, {}, full)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,4,2,1,3")
    project.config(POOL + '[[stage]]\nname = "two"\ngpus = 2\n[[stage]]\nname = "one"')
    project.tests("""
        def test_a():
            note("devices", os.environ["CUDA_VISIBLE_DEVICES"])
            note("own", os.environ["MASTER_PORT"])
            note("own", os.environ["TMPDIR"])
            hold("held")
    """)
    commands = []
    for stage in ("two", "one"):
        commands.append(project.spawn("run", "--stage-list", stage))
        wait_for(lambda: len(project.notes("held")) == len(commands))
    assert project.notes("devices") == ["4,1", "3"]
    assert len(set(project.notes("own"))) == 4
    commands.append(project.spawn("run", "--stage-list", "one"))
    assert any("waiting for 1 free GPU" in line for line in commands[-1].stderr)
    project.release("held")
    assert [project.finish(command).status for command in commands] == [0, 0, 0]


@pytest.mark.parametrize(
    ("gpus", "told"),
    [
        ([{}], "needs 2 GPUs, and finds 1"),
        ([{}, {"ecc.errors.uncorrected.volatile.total": "3"}], "3 uncorrected ECC errors"),
        ([{"name": "NVIDIA L40S", "compute_cap": "8.9"}] * 2, "compute capability is 8.9"),
    ],
)
def test_missing_or_unhealthy_gpus_are_no_fault_of_the_tests(project, machine, gpus, told):
    machine.has(*gpus)
    project.config(POOL + '[[stage]]\nname = "s"\ngpus = 2\ntests = ["test_a.py::test_a"]')
    project.tests("def test_a(): note('ran')")
    run = project.run()
    assert (run.status, run.outcomes, project.notes("ran")) == (3, {"test_a": "not_run"}, [])
    assert told in run.remarks
    assert "infrastructure" in run.tests["test_a.py::test_a"]["reason"]


def test_memory_is_back_before_the_next_test_and_peaks_reach_history(project, machine):
    machine.has({})
    project.config(POOL)
    project.tests(
        ALLOCATE
        + """
    def test_leaks():
        allocate(subprocess.Popen(["sleep", "600"]).pid, 50_000)
        assert used()
    def test_crashes():
        assert not used()
        allocate(os.getpid(), 70_000)
        os.abort()
    def test_innocent():
        assert not used()
        allocate(os.getpid(), 1234)
        while '"mib":1234' not in open(os.environ["TESTYARD_ATTEMPT"] + "/events.jsonl").read():
            time.sleep(0.05)
    """
    )
    run = project.run("--timeout", "60s")
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed"]
    assert run.tests["test_a.py::test_innocent"]["gpu_memory"] == 1234 << 20
    peak = CommandContext().history("1x H100").peaks["test_a.py::test_innocent"]
    assert (peak.samples_mib, peak.total_mib) == ((1234,), 81559)


def test_the_page_cache_in_a_grace_gpu_is_neither_a_process_nor_a_leak(project, machine):
    machine.has(GB200)
    project.config('[pool.local]\ngpu = "GB200"')
    project.tests(
        ALLOCATE
        + """
    def test_crashes():
        allocate(os.getpid(), 70_000)
        os.abort()
    def test_innocent():
        allocate(os.getpid(), 1234)
        while '"mib":1234' not in open(os.environ["TESTYARD_ATTEMPT"] + "/events.jsonl").read():
            time.sleep(0.05)
    """
    )
    run = project.run("--timeout", "60s")
    assert (list(run.outcomes.values()), run.remarks) == (["crashed", "passed"], "")


def test_only_a_process_makes_a_grace_gpu_busy(machine):
    server = {"other program": 90_000}
    untold = server | {"used_memory": "[N/A]"}
    # In a container the processes of others are not listed, and an H100 has no page cache.
    machine.has(GH200, GB200, GB300, GB200 | server, GB200 | untold, {"memory.used": "40000"})
    assert [gpu.is_busy for gpu in probe()] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(("keys", "card"), [("", 1), ("gpus = 0", 0)])
def test_the_gpus_that_a_stage_names_itself_are_those_locked(project, machine, keys, card):
    machine.has({}, {})
    own = f'[[stage]]\nname = "own"\n{keys}\nenv = {{ CUDA_VISIBLE_DEVICES = "{card}" }}\n'
    project.config(POOL + own + '[[stage]]\nname = "any"')
    project.tests("def test_a(): note('devices', os.environ['CUDA_VISIBLE_DEVICES']); hold('held')")
    command = project.spawn("run")
    wait_for(lambda: len(project.notes("held")) == 2)
    project.release("held")
    assert (project.finish(command).status, sorted(project.notes("devices"))) == (0, ["0", "1"])


@pytest.mark.parametrize(("gpus", "value"), [(1, ""), (1, "-1"), (2, "0")])
def test_an_env_that_hides_the_stages_gpus_is_an_error(project, gpus, value):
    project.config(POOL + f'[tests]\ngpus = {gpus}\nenv = {{ CUDA_VISIBLE_DEVICES = "{value}" }}')
    answer = project("plan")
    assert (answer.status, f'sets CUDA_VISIBLE_DEVICES="{value}"' in answer.stderr) == (2, True)


def test_the_table_knows_a_gb10(project, machine):
    machine.has(GB10)
    project.config('[pool.local]\ngpu = "GB10"')
    project.tests("def test_a(): pass")
    run = project.run()
    assert (run.status, run.remarks) == (0, "")


def test_a_torch_without_cuda_fails_a_gpu_stage(project, machine):
    machine.has({})
    project.config(POOL)
    project.write("torch/__init__.py", "from . import version")
    project.write("torch/version.py", "__version__ = '2.9.0+cpu'\ncuda = hip = None")
    project.tests("import torch\ndef test_cpu(): pass\ndef test_gpu(): pytest.skip('no cuda')")
    run = project.run()
    assert (run.status, "2.9.0+cpu is built without CUDA" in run.remarks) == (1, True)


def test_a_simulated_pool_numbers_its_gpus_and_never_probes(project, machine):
    machine.has(here="probed")
    project.config(POOL + "simulated = true\ngpus_per_node = 4\n[tests]\ngpus = 2\nshards = 2")
    project.tests("""
        @pytest.mark.parametrize("n", range(2))
        def test_meet(n):
            note("devices", os.environ["CUDA_VISIBLE_DEVICES"])
            while noted("devices") < 2:
                time.sleep(0.02)
    """)
    run = project.run("--timeout", "60s")
    assert (run.status, run.json["simulated"], "probed" in run.stderr) == (0, True, False)
    assert sorted(project.notes("devices")) == ["0,1", "2,3"]
    assert "simulated GPUs" in project("show").stdout
