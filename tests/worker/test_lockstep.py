"""When ranks go on after a failure, and when they are restarted."""

import importlib.util
import subprocess
import sys

import pytest
from harness import Answer
from services.mpi import ISOLATED

CONFIG = '[pool.local]\ngpu = "L4"\nsimulated = true\n[tests]\ngpus = 2\nlauncher = "%s"'
NOTING = """
    RANK = int(os.environ["RANK"])
    @pytest.fixture(autouse=True)
    def process(request):
        if RANK == 0:
            note("ran", f"{request.node.name} {os.getpid()}")
"""
# As much of torch.distributed as the worker reads. The last test holds it against the real one.
STAND_IN = """
    import json, types
    class ProcessGroup:
        count = 0
        def __init__(self):
            self.group_name = str(len(groups))
            groups[self] = {0: 0, 1: 1}
        def _get_sequence_number_for_group(self): return self.count
        def send(self): pass
    groups = {}
    sys.modules["torch.distributed"] = sys.modules["torch.distributed.distributed_c10d"] = (
        types.SimpleNamespace(
            ProcessGroup=ProcessGroup, _world=types.SimpleNamespace(pg_group_ranks=groups)
        )
    )
    world = new_group = None
    @pytest.fixture(scope="session", autouse=True)
    def start():
        global world, new_group
        world, new_group = ProcessGroup(), ProcessGroup
    def collective(): world.count += 1
    def send(): world.send()
    entries = []
    sys.modules["torch._C._distributed_c10d"] = types.SimpleNamespace(
        _dump_fr_trace_json=lambda onlyActive: json.dumps({"entries": entries})
    )
    def unmatched(): collective(); entries.append({"retired": False})
"""
REAL = """
    import torch, torch.distributed as dist
    new_group, pending = dist.new_group, []
    @pytest.fixture(scope="session", autouse=True)
    def start(): dist.init_process_group("gloo")
    def collective():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if "ahead" not in os.environ["PYTEST_CURRENT_TEST"]:
            work.wait()
    def send(): pending.append(dist.isend(torch.ones(1), 1 - RANK))
    def unmatched():
        begin = dist.all_reduce if RANK else lambda *a, **k: dist.broadcast(*a, 0, **k)
        pending.append(begin(torch.ones(1), async_op=True))
"""
TESTS = """
    def test_alike():
        collective()
        assert RANK == 2
    def test_alike_again(): raise ValueError(RANK)
    def test_one_is_ahead():
        if RANK: collective()
        assert False
    def test_other_lines():
        assert RANK == 0
        assert RANK == 1
    def test_a_message_is_left():
        if RANK: send()
        assert False
    def test_the_collectives_differ():
        unmatched()
        assert False
    def test_a_group_is_left():
        new_group()
        assert False
    def test_a_library_fails(): raise RuntimeError("NCCL error")
    def test_teardown_fails(request):
        request.addfinalizer(lambda: 1 / 0)
        assert False
    def test_mpi():
        sys.modules["mpi4py.MPI"] = sys
        assert False
    def test_last(): collective()
"""


@pytest.mark.parametrize(
    ("launcher", "library"), [("mpirun", STAND_IN), ("torchrun", REAL)], ids=["stand-in", "torch"]
)
def test_ranks_go_on_only_if_they_failed_in_step(project, mpi, launcher, library):
    if launcher == "mpirun":
        mpi.use("openmpi")
    elif not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    project.config(CONFIG % launcher)
    project.tests(NOTING + library + TESTS)
    command = [*ISOLATED, sys.executable, "-m", "testyard", "run", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    run = Answer(done.returncode, done.stdout, done.stderr)
    assert (list(run.outcomes.values()), run.remarks) == (["failed"] * 10 + ["passed"], "")
    assert "rank 0" in run.tests["test_a.py::test_alike"]["detail"]
    pids = [line.split()[1] for line in project.notes("ran")]
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 4, 5, 6, 7, 8, 9, 10]


def test_ranks_that_are_out_of_step_do_not_wait_for_their_teardown(project, mpi):
    mpi.use("openmpi")
    project.config(CONFIG % "mpirun" + '\nimport_timeout = "1m"\ntimeout = "1m"')
    tests = """
        @pytest.fixture(scope="session")
        def group():
            yield
            hold("never")
        def test_fails(group): raise RuntimeError("NCCL error")
        def test_last(): pass
    """
    project.tests(tests)
    command = [*ISOLATED, sys.executable, "-m", "testyard", "run", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    run = Answer(done.returncode, done.stdout, done.stderr)
    assert (list(run.outcomes.values()), run.remarks) == (["failed", "passed"], "")
