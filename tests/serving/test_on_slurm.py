"""The example's server and client on real Slurm. Every figure is measured."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from harness import wait_for
from services.slurm import POOLS

from testyard.worker import processes

AGGREGATED, DISAGGREGATED = "configs/aggregated.yaml::tp4", "configs/disaggregated.yaml::e2e"
RANK = re.compile(r"rank (\d+): pid (\d+), node (\S+), GPUs (\S+), code (.*)")
STAGES = """
[[stage]]
name = "Build"
kind = "build"
command = "python backend.py"
artifacts = ["dist/*.whl"]
[[stage]]
name = "source"
pool = "h100"
benchmarks = ["configs/*.yaml"]
install = "source"
[[stage]]
name = "wheel"
pool = "h100"
benchmarks = ["configs/*.yaml"]
install = "wheel"
needs = ["Build"]
"""


@pytest.fixture
def project_on_slurm(example, slurm):
    config = (example.root / "testyard.toml").read_text().partition("[[stage]]")[0]
    example.config(config + POOLS + STAGES)
    example.commit()
    return example


def edit(project, file, old, new):
    project.write(file, (project.root / file).read_text().replace(old, new))


def ranks(project, pattern):
    logs = project.root.glob(f".testyard/runs/*/{pattern}")
    return sorted(rank for log in logs for rank in RANK.findall(log.read_text()))


def configs_in_use(project):
    logs = project.root.glob(".testyard/runs/*/*/output-*.log")
    return [Path(one) for log in logs for one in re.findall(r"--config (\S+)", log.read_text())]


def test_both_shapes_run_in_both_install_modes_and_a_slower_server_fails(project_on_slurm, slurm):
    project = project_on_slurm
    run = project.run("--post-merge")
    assert (run.status, run.json["counts"]) == (0, {"passed": 5}), run
    for result in run.json["tests"][1:]:
        metrics = {one["name"]: one["value"] for one in result["metrics"]}
        assert len(metrics) == 16
        assert 30 < metrics["token_throughput"] < 4 / 0.05  # four at once, 50 ms a token
    jobs = sorted(slurm.jobs_of(project, "%D %b %T"))
    assert jobs == ["1 gres:gpu:h100:4 COMPLETED"] * 2 + ["2 gres:gpu:h100:2 COMPLETED"] * 2
    for mode, place in (("source", "/tree/src/toyserve/"), ("wheel", "/site-packages/toyserve/")):
        server, gen, ctx = (ranks(project, f"{mode}-*/*-{r}-*") for r in ("server", "gen", "ctx"))
        assert [len(one) for one in (server, gen, ctx)] == [4, 2, 2]
        assert all(place in code for *_, code in (*server, *gen, *ctx))
        assert {rank[2] for rank in gen}.isdisjoint(rank[2] for rank in ctx)

    edit(project, "src/toyserve/__init__.py", "= 0.05", "= 0.065")
    slow = project("perf", "submit", AGGREGATED, "--json")
    assert (slow.status, slow.outcomes) == (1, {"tp4": "failed"}), slow
    assert "below its baseline" in slow.tests[AGGREGATED]["reason"]
    assert slow.json["comparisons"][0]["baseline_from"] == "2 post-merge runs"


def test_killing_a_worker_fails_the_case_at_once_and_frees_the_nodes(
    project_on_slurm, slurm, monkeypatch
):
    project = project_on_slurm
    monkeypatch.setenv("PYTHONPATH", "src")
    edit(project, "configs/disaggregated.yaml", "multi_round: 1", "multi_round: 600")
    edit(project, "testyard.toml", "[engine.toy]", '[engine.toy]\nauth_option = "key"')
    process = project.spawn("perf", "submit", DISAGGREGATED, "--install-mode=none", "--json")
    logs = project.root / ".testyard/runs"
    wait_for(
        lambda: any("iter = 9" in log.read_text() for log in logs.glob("*/*/*-gen-0-0.log")), 120
    )
    (key,) = {file.read_text() for file in logs.glob("*/*/task-*/auth-key")}
    assert [key in file.read_text() for file in configs_in_use(project)] == [True] * 4
    os.kill(int(ranks(project, "*/*-gen-0-0.log")[0][1]), signal.SIGKILL)
    killed = time.monotonic()
    run = project.finish(process)
    assert time.monotonic() - killed < 30  # the client had ten minutes to go
    result = run.tests[DISAGGREGATED]
    assert (run.status, result["reason"]) == (1, "gen-0 (rank 0) was killed by SIGKILL"), run
    assert "prev_device_step_time" in result["detail"]
    assert (slurm.queue(), project.processes()) == ([], [])
    assert not any(key.encode() in file.read_bytes() for file in logs.rglob("*") if file.is_file())


def test_sbatch_runs_the_printed_script_with_six_ranks_on_two_nodes(
    project_on_slurm, slurm, monkeypatch
):
    project = project_on_slurm
    monkeypatch.setenv("PYTHONPATH", "src")
    edit(project, "configs/aggregated.yaml", "parallel_size: 4", "parallel_size: 6")
    edit(project, "configs/aggregated.yaml", "osl: 28", "osl: 2")
    flags = ["--dry-run", "--install-mode=none", "--partition=gpu", "--time=10"]
    script = project.write("job.sh", project("perf", "submit", AGGREGATED, *flags).stdout)
    job = slurm.call("sbatch", "--parsable", str(script)).strip()
    wait_for(lambda: not slurm.queue(), 120)
    assert slurm.jobs_of(project, "%T %l") == ["COMPLETED 10:00"], Path(
        f"slurm-{job}.out"
    ).read_text()
    assert project("show", "--json").outcomes == {"tp4": "passed"}
    found = ranks(project, "*/*-server-*")
    assert [rank[0] for rank in found] == list("012345")
    assert {rank[2] for rank in found} == {"h100-1", "h100-2"}


def test_submit_leaves_out_what_is_meant_for_the_pytest_of_an_imported_stage(bench, slurm):
    bench.config(f"""{POOLS}
[[stage]]
name = "PerfSanity"
pool = "h100"
tests = ["perf/test_perf_sanity.py::test_e2e[aggr-one-tp2]"]
launcher = "srun"
launcher_args = ["--mpi=no-such-plugin"]
wrapper = ["false"]
pytest_ranks = "first"
verify = "false"
todo = ["Make baselines."]
""")
    options = ("--install-mode", "none", "--mpi-type", "none", "--json")
    one_rank = (bench.project.root / "one.yaml").read_text().replace("size: 2", "size: 1")
    bench.project.write("one.yaml", one_rank)
    done = bench.project("perf", "submit", bench.ID, *options)
    assert (done.status, done.outcomes) == (0, {"tp2": "passed"}), done


def test_a_server_whose_step_is_killed_as_by_an_abort_has_crashed(
    project_on_slurm, slurm, monkeypatch
):
    project = project_on_slurm
    monkeypatch.setenv("PYTHONPATH", "src")
    edit(project, "configs/aggregated.yaml", "osl: 28", "osl: 2000")
    process = project.spawn("perf", "submit", AGGREGATED, "--install-mode=none", "--json")
    wait_for(lambda: len(ranks(project, "*/*-server-*")) == 4, 120)
    server = processes.look_up(int(ranks(project, "*/*-server-*")[0][1]))
    os.kill(server.parent, signal.SIGKILL)  # its keeper, so srun kills the others
    run = project.finish(process)
    assert (run.status, run.remarks) == (1, ""), run
    assert "MPI_Abort" in run.tests[AGGREGATED]["reason"]
