"""pytest once a rank."""

import importlib.util
import subprocess
import sys

import pytest
from harness import Answer
from services.mpi import ISOLATED
from services.slurm import POOLS

from testyard.worker.events import Finished, parse

RANKED = POOLS + '[tests]\npool = "h100"\ngpus = 4\nnodes = 2\nlauncher = "srun"\n'
COLLECTIVE = """
    RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    def barrier(name):
        note(name)
        while noted(name) < SIZE:
            time.sleep(0.02)
"""


def test_a_fault_on_one_rank_costs_that_test_and_the_rest_resume(project, slurm, serve):
    project.config(RANKED)
    project.tests(
        COLLECTIVE
        + """
    @pytest.fixture
    def group():
        yield
        barrier("teardown")
    def test_before(): barrier("before")
    def test_one_fails(group):
        if RANK == 2:
            print("what rank 2 saw")
            raise ValueError("the real cause")
        if RANK == 0:
            time.sleep(1)
            raise ConnectionError("a peer went away")
        barrier("never")
    def test_one_crashes():
        if RANK == 3:
            os.abort()
    @pytest.mark.timeout(2)
    def test_one_is_silent():
        while RANK == 1:
            time.sleep(1)
    def test_one_skips():
        if RANK:
            pytest.skip("not here")
    def test_after(): barrier("after")
    """
    )
    run = project.run()
    assert (run.status, run.remarks) == (1, "")
    assert [(test["outcome"], test["reason"][:7]) for test in run.tests.values()] == [
        ("passed", ""),
        ("failed", "rank 2:"),
        ("crashed", "rank 3:"),
        ("timed_out", "rank 1:"),
        ("skipped", "not her"),
        ("passed", ""),
    ]
    detail = run.tests["test_a.py::test_one_fails"]["detail"]
    assert (
        detail.index("the real cause") < detail.index("a peer went away") < detail.rindex("barrier")
    )
    assert "what rank 2 saw" in project("show").stdout
    assert len(list(project.root.glob(".testyard/runs/*/*/output-*.log"))) == 4
    assert (len(project.notes("before")), len(project.notes("after"))) == (4, 4)
    assert not project.processes()
    site = serve()
    assert "Output of rank 2 what rank 2 saw" in site.text("/runs/1")
    assert all(f"rank {rank}" in site.text("/runs/1/files") for rank in range(4))


@pytest.mark.parametrize("change", ["items.reverse()", "items.pop()"])
def test_ranks_that_disagree_about_their_tests_are_no_pass(project, slurm, change):
    project.config(RANKED.replace("gpus = 4", "gpus = 2"))
    hook = f"def pytest_collection_modifyitems(items):\n  if os.environ['RANK'] == '1': {change}"
    project.write("conftest.py", f"import os\n{hook}")
    project.tests("def test_1(): pass\ndef test_2(): pass")
    run = project.run()
    assert run.status in (1, 3)
    assert run.outcomes.get("test_2") != "passed"


def test_a_command_passes_only_if_it_does_on_every_rank(project, slurm):
    stage = '[[stage]]\nname = "{0}"\ncommand = "{1}"\n'
    project.config(
        RANKED + stage.format("all", "true") + stage.format("one", "test $RANK != 3 && sleep 600")
    )
    run = project.run("--disable-fail-fast")
    assert run.outcomes == {"all": "passed", "one": "failed"}
    assert run.tests["one"]["reason"].startswith("rank 3:")


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_local_launchers_start_a_pytest_for_each_gpu(project, mpi, launcher):
    if launcher == "mpirun":
        mpi.use("openmpi")
    elif not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")  # too large to ask of CI
    project.config(
        '[pool.local]\ngpu = "L4"\nsimulated = true\n'
        f'[tests]\ngpus = 2\nbind = true\nlauncher = "{launcher}"'
    )
    project.tests(
        COLLECTIVE
        + """
    def test_fails(): assert RANK == 0
    def test_meet():
        note("devices", f"{RANK}:{os.environ['CUDA_VISIBLE_DEVICES']}")
        barrier("met")
    """
    )
    command = [*ISOLATED, sys.executable, "-m", "testyard", "run", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    run = Answer(done.returncode, done.stdout, done.stderr)
    assert (run.outcomes, run.remarks) == ({"test_fails": "failed", "test_meet": "passed"}, "")
    assert sorted(project.notes("devices")) == ["0:0", "1:1"]


def test_a_failure_that_now_skips_on_every_rank_keeps_its_caveat(project, mpi):
    mpi.use("openmpi")
    project.config('[tests]\nlauncher = "mpirun"\nranks = 2')
    project.tests(
        """
    def test_passes(): pass
    def test_fails():
        if noted("skip"):
            pytest.skip("not now")
        assert False
    """
    )
    project.commit()
    assert project.run().outcomes == {"test_passes": "passed", "test_fails": "failed"}
    (project.trace / "skip").write_text("now\n")
    assert project.run("--reuse-test").outcomes["test_fails"] == "failed"
    (stream,) = project.root.glob(".testyard/runs/2-*/*/events.jsonl")
    events = map(parse, stream.read_bytes().splitlines())
    *_, last = (one for one in events if isinstance(one, Finished) and one.outcome == "failed")
    assert (last.caveat, last.rank is None) == ("failed_before", False)


def test_ranks_are_bound_on_a_node_whose_gpus_slurm_does_not_hand_out(project, slurm, machine):
    machine.has({}, {}, {}, {})
    pool = POOLS.replace("gpu:h100", "").replace("true", "false")
    project.config(pool + '[tests]\npool = "h100"\ngpus = 4\nlauncher = "srun"\nbind = true')
    project.tests("def test_a(): note('devices', os.environ.get('CUDA_VISIBLE_DEVICES'))")
    run = project.run()
    assert sorted(project.notes("devices")) == ["0", "1", "2", "3"], run


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ('launcher = "srun"', "only in a Slurm job"),
        ("nodes = 2", "this one machine"),
        (
            'launcher = "torchrun"\nranks = 2\nenv = { PATH = "/gone" }\npython = "/usr/bin/env"',
            "cannot start torchrun",
        ),
        ('[pool.local]\nsbatch_args = ["--wait-all-nodes=1", "--array=1-4"]', "with --array"),
        ('secrets = ["HOME"]\n[pool.local]\nsbatch_args = ["--export-file=env"]', "not arrive"),
        ("ranks = 2", "no effect without launcher"),
    ],
)
def test_what_cannot_be_launched_is_wrong_use(project, keys, told):
    project.config(f"[tests]\n{keys}")
    answer = project("run")
    assert (answer.status, told in answer.stderr) == (2, True), answer


@pytest.mark.parametrize(
    ("pool", "stage", "told"),
    [
        ('"--ntasks=1"', "", "--ntasks=1 in sbatch_args"),
        ('"--ntasks-per-node", "4"', "", "--ntasks-per-node=4 in sbatch_args"),
        ('"-N2"', "", "--nodes=2 in sbatch_args"),
        ('"--gres=gpu:h100:1"', "", "--gres=gpu:h100:1 in sbatch_args"),
        ('"--gres=nvme:2"', "", "--gres=nvme:2 in sbatch_args"),
        ('"-G", "h100:1"', "", "--gpus=h100:1 in sbatch_args"),
        ("", '"--ntasks=1"', "--ntasks=1 in launcher_args"),
        ("", '"--gpus-per-node=1"', "--gpus-per-node=1 in launcher_args"),
        ('"--gres=gpu:h100:2", "-n2", "--nodes={nodes}"', '"--gpus-per-task=1"', ""),
    ],
)
def test_arguments_must_agree_with_the_stage(project, slurm, pool, stage, told):
    project.config(f"""{POOLS}sbatch_args = [{pool}]
        [[stage]]
        name = "s"
        pool = "h100"
        gpus = 2
        launcher = "srun"
        launcher_args = [{stage}]
        command = "true"
    """)
    answer = project("run")
    assert (answer.status, told in answer.stderr) == (2 if told else 0, True), answer
    assert len(slurm.jobs_of(project)) == (not told)


@pytest.mark.parametrize(("kind", "ranks"), [("openmpi", 3), ("mpich", 1)])
def test_another_number_of_ranks_than_the_stages_runs_nothing(project, mpi, kind, ranks):
    mpi.use(kind)
    more = f'["-np", "{ranks}"]' if kind == "openmpi" else "[]"
    project.config(f'[tests]\nlauncher = "mpirun"\nranks = 2\nlauncher_args = {more}')
    if kind == "mpich":
        mpi.program("mpirun", f"shift 2; exec isolated mpirun.mpich -n {ranks}")
    project.tests("def test_a(): note('ran')")
    answer = project("run")
    assert (answer.status, project.notes("ran")) == (2, []), answer
    assert f"started {ranks} in all, and the stage has 2" in answer.stdout + answer.stderr


def test_gpus_that_slurm_does_not_hand_out_are_not_shared_with_another_job(project, slurm, machine):
    machine.has({}, {}, {}, {})
    pool = POOLS.replace("gpu:h100", "").replace("true", "false")
    project.config(pool + '[[stage]]\nname = "s"\npool = "h100"\ngpus = 2\ncommand = "true"')
    assert (project.run().status, slurm.jobs_of(project, "%h")) == (0, ["NO"])
