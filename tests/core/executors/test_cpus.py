"""A job's CPUs, and the limits that it meets, on real Slurm. An H100's node has 16 for 4 GPUs."""

import os

import pytest
from harness import wait_for
from services.slurm import POOLS

from testyard.core.executors.slurm import cpus as slurm_cpus
from testyard.core.executors.slurm import executor
from testyard.core.model.plan import Resources
from testyard.core.model.stage import Pool

# What Slurm gave the step of the calling task, on its node.
NOTES_CPUS = """command = 'echo $SLURM_CPUS_ON_NODE >> "$TRACE/$TESTYARD_STAGE"'\n"""
TWO_RANKS = 'launcher = "srun"\nranks = 2'


def stage(name, gpus, pool="h100", more=""):
    return f'[[stage]]\nname = "{name}"\npool = "{pool}"\ngpus = {gpus}\n{NOTES_CPUS}{more}\n'


def pool(name, keys):
    return POOLS.replace("pool.h100", f"pool.{name}") + keys + "\n"


def cpus_of(project, *names):
    run = project.run()
    assert (run.status, run.remarks) == (0, ""), run
    return [int(cpus) for name in names for cpus in project.notes(name)]


def test_a_job_has_as_large_a_part_of_a_nodes_cpus_as_of_its_gpus(project, slurm):
    project.config(
        POOLS
        + POOLS.replace("pool.h100", "pool.any").replace("gpu:h100", "gpu")
        + POOLS.replace("pool.h100", "pool.l40s").replace("gpu:h100", "gpu:l40s")
        + "".join(stage(f"on-{gpus}", gpus) for gpus in (0, 1, 4))
        + stage("any", 1, "any")
        + stage("l40s", 1, "l40s")
    )
    assert cpus_of(project, "on-0", "on-1", "on-4", "any", "l40s") == [1, 4, 16, 4, 16]


def test_what_the_site_says_of_cpus_holds(project, slurm):
    default = slurm.partition("JobDefaults=DefCpuPerGPU=3")
    project.config(
        pool("default", f'sbatch_args = ["-p", "{default}"]')
        + pool("task", 'sbatch_args = ["-c2"]')
        + pool("gpu", 'sbatch_args = ["--cpus-per-gpu=5"]')
        + pool("whole", f'partition = "{slurm.partition("OverSubscribe=EXCLUSIVE")}"')
        + "".join(stage(name, 1, name) for name in ("default", "task", "gpu"))
        + stage("whole", 1, "whole", 'launcher = "srun"')
    )
    assert cpus_of(project, "default", "task", "gpu", "whole") == [3, 2, 5, 16]


def test_a_number_of_tasks_is_no_choice_of_cpus(project, slurm):
    project.config(POOLS + 'sbatch_args = ["--ntasks=2"]\n' + stage("s", 4, more=TWO_RANKS))
    assert cpus_of(project, "s") == [16, 16]


@pytest.mark.parametrize("enforced", ["NO", "ALL"])
def test_a_limit_costs_cpus_and_not_the_job(project, own_slurm, enforced):
    """Slurm leaves the job pending, unless it enforces limits: then sbatch refuses it."""
    with open(own_slurm.env["SLURM_CONF"], "a") as config:
        print(f"EnforcePartLimits={enforced}", file=config)
    own_slurm.call("scontrol", "reconfigure")
    limited = own_slurm.partition("DefMemPerCPU=1000", "MaxMemPerNode=5000")
    project.config(POOLS + f'partition = "{limited}"\n' + stage("s", 4, more=TWO_RANKS))
    assert cpus_of(project, "s") == [4, 4]


def test_the_task_that_starts_a_nodes_ranks_has_the_cpus_of_them_all(project, slurm, monkeypatch):
    """Slurm 22.05 reads SRUN_CPUS_PER_TASK as 23.11 reads the job's own SLURM_CPUS_PER_TASK."""
    monkeypatch.setenv("PATH", f"{project.root}{os.pathsep}{os.environ['PATH']}")
    newer = 'SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK PATH=${PATH#*:} exec srun "$@"'
    project.write("srun", f"#!/bin/sh\n{newer}").chmod(0o755)
    project.config(POOLS + stage("wide", 4, more='nodes = 2\nlauncher = "srun"\nsetup = "sh s.sh"'))
    project.write("s.sh", 'echo $SLURM_CPUS_ON_NODE >> "$TRACE/setup"')  # a task a node, too
    assert cpus_of(project, "setup", "wide") == [8] * 6


def test_a_job_that_slurm_would_never_start_is_given_up(project, slurm, monkeypatch):
    monkeypatch.setattr(executor, "_ODD_STATE_PATIENCE", 0)
    small = slurm.partition("MaxMemPerNode=100")
    project.config(POOLS + f'partition = "{small}"\nsbatch_args = ["--mem=1G"]\n' + stage("s", 0))
    run = project.run()
    assert (run.status, "never start its job: MaxMemPerLimit" in run.remarks) == (3, True), run
    wait_for(lambda: not slurm.queue())


@pytest.mark.parametrize(
    ("node", "gres", "cpus"),
    [
        ("CPUEfctv=220 CPUTot=224 ThreadsPerCore=2 Gres=gpu:h100:8(S:0,1)", "gpu", 26),
        ("CPUTot=64 Gres=gpu:h100:2(S:0),gpu:l4:2(S:1),shard:h100:8", "gpu:h100", 16),
        ("CPUTot=144 Gres=(null)", "", 36),
        ("CPUTot=144 Gres=(null)", "gpu", 1),
    ],
)
def test_nodes_that_a_small_cluster_lacks(node, gres, cpus):
    answers = {
        "config": "JobDefaults = (null)",
        "partitions": "PartitionName=p Default=YES",
        "nodes": f"NodeName=n {node} Partitions=q,p Reason=CPUTot=1",
    }
    cluster = slurm_cpus.Cluster.ask(lambda *command: answers[command[-1]])
    pool = Pool(name="p", gres=gres, gpus_per_node=4)
    assert slurm_cpus.cpus_per_task(pool, Resources(nodes=1, devices=1), cluster, {}) == cpus
