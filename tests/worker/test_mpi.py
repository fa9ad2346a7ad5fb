"""Tests that call `MPI_Init`, under real Open MPI and MPICH."""

import os
import subprocess
import sys

import pytest
from harness import Answer
from services.podman import BASE
from services.slurm import POOLS

MEETS = """
    def test_meet():
        mpi.MPI_Barrier(world)
        note("met", f"{RANK}/{SIZE}")
        note("cpus", len(os.sched_getaffinity(0)))
        note("job", os.environ.get("SLURM_JOB_ID"))
"""
FAULTS = """
    def test_crashes():
        if RANK == 1:
            os.abort()
        mpi.MPI_Barrier(world)
"""
OUTCOMES = {"test_crashes": "crashed", "test_meet": "passed"}
both_kinds = pytest.mark.parametrize("kind", ["openmpi", "mpich"])


@both_kinds
def test_ranks_meet_under_mpirun_and_a_ranks_death_costs_one_test(project, mpi, kind):
    project.config('[tests]\nlauncher = "mpirun"\nranks = 2')
    project.tests(mpi.use(kind) + FAULTS + MEETS)
    run = project.run()
    assert (run.outcomes, run.remarks) == (OUTCOMES, ""), run
    assert sorted(project.notes("met")) == ["0/2", "1/2"]
    assert project.notes("cpus") == [str(len(os.sched_getaffinity(0)))] * 2


def test_ranks_meet_under_sruns_pmi2_and_a_ranks_death_costs_one_test(project, slurm, mpi):
    project.config(
        POOLS + '[tests]\npool = "h100"\ngpus = 2\nlauncher = "srun"\n'
        'launcher_args = ["--mpi=pmi2"]\nwrapper = ["isolated"]'
    )
    project.tests(mpi.use("mpich") + FAULTS + MEETS)
    run = project.run()
    assert (run.outcomes, run.remarks) == (OUTCOMES, ""), run
    assert sorted(project.notes("met")) == ["0/2", "1/2"]


@both_kinds
def test_mpirun_starts_its_ranks_in_a_step_of_one_task(project, slurm, mpi, kind):
    """As under pyxis. From its own network, as from a container, mpirun cannot use srun."""
    project.config('[tests]\nlauncher = "mpirun"\nranks = 2')
    project.tests(mpi.use(kind) + MEETS)
    step = ["srun", "--ntasks=1", "--mpi=pmi2", sys.executable, "-m", "testyard", "run", "--json"]
    newer = {"HYDRA_BOOTSTRAP": "slurm", "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher"}
    done = subprocess.run(step, capture_output=True, text=True, env=os.environ | newer, timeout=90)
    run = Answer(done.returncode, done.stdout, done.stderr)
    assert (run.status, sorted(project.notes("met"))) == (0, ["0/2", "1/2"]), run
    assert project.notes("job") == slurm.jobs_of(project, "%i") * 2


def test_mpirun_works_in_a_container_as_root_and_without_ssh(project, podman, mpi):
    project.config(f"""
        [pool.local]
        mounts = ["{project.trace}"]
        container_args = ["--env=TRACE"]
        [tests]
        image = "{BASE}"
        launcher = "mpirun"
        ranks = 3
        setup = '''
            mkdir /opt/bin
            ln -s /usr/bin/{{sh,false,python3}} /opt/bin
            ln -s /usr/bin/mpirun.openmpi /opt/bin/mpirun
            PATH=/opt/bin
        '''
    """)
    project.tests(mpi.use("openmpi") + MEETS)
    run = project.run()
    assert (run.status, sorted(project.notes("met"))) == (0, ["0/3", "1/3", "2/3"]), run


def test_a_job_without_a_launcher_has_slots_for_its_own_mpirun(project, slurm, mpi):
    mpi.use("openmpi")
    # As on a real cluster, the node bears Slurm's name for it, and the job's user is not root.
    on_node = "hostname $SLURMD_NODENAME && exec unshare --map-user=1000 mpirun.openmpi -n 2 true"
    project.config(f"""{POOLS}
        [[stage]]
        name = "s"
        pool = "h100"
        gpus = 2
        command = "isolated unshare --uts sh -c '{on_node}'"
    """)
    run = project.run()
    assert run.status == 0, run
