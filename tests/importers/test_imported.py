"""What the importers write, on Slurm."""

import os

from services.slurm import POOLS

# Like the original, it tells pytest the number of ranks and hides Slurm's variables from it.
LAUNCH = """#!/bin/bash
echo $SLURM_PROCID >> "$TRACE/ranks"
if [ $SLURM_PROCID = 0 ]; then
    export tllm_mpi_size=$SLURM_NTASKS
    unset ${!SLURM@} ${!PMI@}
    "$@"
fi
"""


def test_a_multi_node_stage_has_a_task_for_each_gpu_and_one_pytest(project, slurm, monkeypatch):
    launch = project.write("bin/trtllm-llmapi-launch", LAUNCH)
    launch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{launch.parent}:{os.environ['PATH']}")
    maps = 'multiNodesConfigs = ["H100-8_GPUs-2_Nodes-PyTorch-1": ["h100", "l0", 1, 1, 8, 2]]'
    project.write("jenkins/L0_Test.groovy", maps)
    project.write("tests/integration/test_lists/test-db/l0.yml", "l0:\n- tests: [test_a.py]")
    test = "def test_a(): note('size', os.environ['tllm_mpi_size'])"
    project.tests(test, "tests/integration/defs/test_a.py")
    config = project("import", "tensorrt-llm", "--print").stdout
    assert "--mpi=pmix" in config
    project.config(config.replace("--mpi=pmix", "--mpi=none"))  # this Slurm lacks PMIx
    project.write("site.toml", POOLS.replace("pool.h100", "pool.H100"))
    run = project.run("--site", "site.toml", "--add-multi-gpu-test")
    assert (run.status, project.notes("size")) == (0, ["8"]), run
    assert sorted(project.notes("ranks")) == [*"01234567"]


def test_the_time_limit_of_a_first_run_covers_the_scripts_timeouts(project, slurm):
    for name, minutes in {"a": 50, "b": 50, "c": 120}.items():
        project.write(f"ci/h100/L0_{name}.sh", f"# CI_TIMEOUT={minutes}\n")
    project("import", "scripts", "ci")
    project.write("site.toml", POOLS)
    assert project.run("--site", "site.toml").status == 0
    assert sorted(slurm.jobs_of(project, "%l")) == ["1:03:00", "1:03:00", "2:30:00"]
