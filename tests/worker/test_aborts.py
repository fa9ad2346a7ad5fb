"""A launcher ends all its ranks after `MPI_Abort`, and also when Slurm takes the job away."""

import pytest
from services.slurm import POOLS

MPIRUN = '[tests]\nlauncher = "mpirun"\nranks = 2\n'
SRUN = POOLS + '[tests]\npool = "h100"\ngpus = 2\nlauncher = "srun"\n'
PMI2 = SRUN + 'launcher_args = ["--mpi=pmi2"]\nwrapper = ["isolated"]\n'
ABORT = """
    state = []
    def abort():
        if RANK == SIZE - 1:
            mpi.MPI_Abort(world, 3)
            signal.pause()  # MPICH's returns, and leaves the killing to its launcher.
        mpi.MPI_Barrier(world)
"""


@pytest.mark.parametrize("kind", ["openmpi", "mpich", "pmi2", "one rank"])
def test_each_abort_is_its_tests_crash_and_costs_no_attempt(project, mpi, request, kind):
    if kind == "pmi2":
        request.getfixturevalue("slurm")
    project.config({"pmi2": PMI2, "one rank": MPIRUN.replace("2", "1")}.get(kind, MPIRUN))
    project.tests(
        mpi.use("mpich" if kind in ("mpich", "pmi2") else "openmpi")
        + ABORT
        + """
    def test_pollutes(): state.append(1); print('not the victim')
    def test_victim(): state and abort()
    def test_fatal_error():
        if RANK == 0:
            mpi.MPI_Comm_rank(world, None)
        mpi.MPI_Barrier(world)
    def test_last(): mpi.MPI_Barrier(world)
    """
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["passed", "crashed", "crashed", "passed"], run
    assert (run.status, run.remarks) == (1, "")
    victim = run.tests["test_a.py::test_victim"]
    assert kind == "one rank" or "MPI_Abort" in victim["reason"]
    assert "not the victim" not in victim["detail"]


def test_a_failure_whose_hook_aborts_is_told_first(project, mpi):
    project.config(MPIRUN)
    project.write("conftest.py", "def pytest_exception_interact(node): node.module.abort()")
    project.tests(mpi.use("mpich") + ABORT + "    def test_a(): assert RANK == 0")
    run = project.run()
    assert (run.status, run.remarks) == (1, ""), run
    assert run.tests["test_a.py::test_a"]["reason"].startswith("assert 1 == 0")


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("openmpi", "atexit.register(abort); atexit.register(mpi.MPI_Barrier, world)"),
        ("mpich", "atexit.register(abort); atexit.register(mpi.MPI_Barrier, world)"),
        ("openmpi", "atexit.unregister(mpi.MPI_Finalize)"),
    ],
)
def test_what_fails_mpirun_at_exit_fails_the_stage(project, mpi, kind, fault):
    project.config(MPIRUN)
    project.tests(mpi.use(kind) + ABORT + f"    def test_a(): {fault}")
    run = project.run()
    assert (run.status, "outside any test" in run.remarks, "lost" in run.remarks) == (1, 1, 0), run


def test_an_abort_at_import_costs_that_file(project, mpi):
    project.config(MPIRUN)
    project.tests(mpi.use("mpich") + ABORT + "    mpi.MPI_Barrier(world); abort()")
    project.tests("def test_b(): pass", "test_b.py")
    run = project.run()
    assert (sorted(run.outcomes.values()), run.remarks) == (["crashed", "passed"], ""), run


def test_a_command_that_aborts_once_has_crashed(project, mpi):
    project.config(MPIRUN + '[[stage]]\nname = "s"\ncommand = "python once.py"')
    once = '    if not os.path.exists("once"): mpi.MPI_Barrier(world); open("once", "w"); abort()'
    project.write("once.py", "    import os" + mpi.use("mpich") + ABORT + once)
    run = project.run()
    assert (run.outcomes, run.remarks) == ({"s": "crashed"}, ""), run


# A preemption with a grace time signals the steps, and leaves the batch script alone.
@pytest.mark.parametrize("blow", [[], ["--signal=TERM"]])
def test_ranks_that_slurm_ends_cost_an_attempt_and_no_test(project, slurm, blow):
    project.config(SRUN)
    project.tests("""
        def test_a():
            if os.environ["RANK"] == "0" and not noted("a"):
                hold("a")
    """)
    command = project.spawn("run", "--json")
    project.held("a")
    slurm.call("scancel", *blow, *slurm.queue("%i"))
    run = project.finish(command)
    assert (run.outcomes, "lost" in run.remarks) == ({"test_a": "passed"}, True), run


def test_ranks_that_never_start_are_no_commands_crash(project, slurm):
    project.config(SRUN + 'launcher_args = ["--mpi=gone"]\n[[stage]]\nname = "s"\ncommand = "true"')
    run = project.run()
    assert (run.status, run.outcomes) == (3, {"s": "not_run"}), run
    assert "srun did not start" in run.remarks
