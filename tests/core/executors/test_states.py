"""What Slurm can say about a job, and that a small cluster cannot be made to say in good time."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from testyard.core.executors.slurm import commands
from testyard.core.executors.slurm.executor import SlurmExecutor
from testyard.core.model.run import Attempt
from testyard.core.model.stage import Pool
from testyard.worker.events import Writer
from testyard.worker.folder import AttemptFolder
from testyard.worker.job import Container, Hardware, Job
from testyard.worker.launch import LaunchContext, enroot_name

ATTEMPT = Attempt(run=1, stage="s", shard="s-1", number=1, folder=Path("/r/1/s-1.1"), handle="7")
STUCK = "stuck in the state NEW_STATE"
TOO_MUCH = "would never start"
FOR_GOOD = [
    *("PartitionTimeLimit", "PartitionConfig", "BadConstraints", "MaxMemPerLimit"),
    *("QOSMaxGRESPerJob", "QOSMaxCpuPerNode", "AssocMaxGRESPerNode", "QOSMaxGRESPerUser"),
    *("QOSMinGRES", "QOSMinCpuNotSatisfied", "QOSNotAllowed", "AccountNotAllowed", "InvalidQOS"),
    *("InvalidAccount", "DependencyNeverSatisfied", "Reservation ci was deleted"),
    "Job's QOS not permitted to use this partition (gpu allows high not normal)",
]
FOR_NOW = [
    *("QOSMaxJobsPerUserLimit", "QOSGrpGRES", "AssocMaxJobsLimit", "MaxGRESPerAccount"),
    *("PartitionDown", "JobHeldUser", "ReqNodeNotAvail, Reserved for maintenance"),
]
DIGEST = "sha256:" + "0f" * 32


class Recorded(SlurmExecutor):
    """Takes each `squeue` answer from a list, 20 seconds after the last.

    In a federation, `&` parts the record of the first cluster from those of its siblings.
    """

    name = commands.job_name(ATTEMPT)

    def __init__(self, states):
        self.now, self._states, self.calls = 0, iter(states), []
        super().__init__({}, clock=lambda: self.now)

    def _call(self, *command):
        self.calls.append(command[0])
        state = next(self._states) if command[0] == "squeue" else ""
        if not state:
            return state
        records = [one.partition(": ") for one in state.split(" & ")]
        if "--sibling" not in command:
            del records[1:]
        return "".join(f"7|{one}|n1|{self.name}|{why or None}\n" for one, _, why in records)

    def status(self, attempts=1):
        self.now += 20
        return self.poll([ATTEMPT] * attempts)[0]


@pytest.mark.parametrize(
    ("states", "seen", "reason"),
    [
        (["RUNNING", "PREEMPTED"], ["running", "gone"], "preempted"),
        (["RUNNING", "TIMEOUT"], ["running", "gone"], "time limit"),
        (["", "COMPLETED"], ["queued", "gone"], "ended"),
        (["CANCELLED by 300025"], ["gone"], "cancelled"),
        (["NODE_FAIL"], ["gone"], "node failed"),
        ([None] * 50 + ["RUNNING"], ["queued"] * 50 + ["running"], ""),
        (["RUNNING", "", "", "", ""], ["running", *["queued"] * 3, "gone"], "no longer knows"),
        (["NEW_STATE"] * 31, ["queued"] * 30 + ["gone"], STUCK),
        (["COMPLETING"] * 4, ["running"] * 3 + ["gone"], "stuck"),
        *(([f"PENDING: {why}"] * 31, ["queued"] * 30 + ["gone"], TOO_MUCH) for why in FOR_GOOD),
        *(([f"PENDING: {why}"] * 40, ["queued"] * 40, why) for why in FOR_NOW),
        (["PENDING: InvalidQOS", "PENDING: Priority"] * 20, ["queued"] * 40, "Priority"),
        (["REVOKED"] * 40, ["queued"] * 40, "another cluster"),
        (["REVOKED & RUNNING & REVOKED", "REVOKED & COMPLETED"], ["running", "gone"], "ended"),
        (["PENDING: Resources & PENDING: PartitionConfig"] * 40, ["queued"] * 40, "Resources"),
    ],
)
def test_each_sequence_of_states_ends_as_it_should(states, seen, reason):
    executor = Recorded(states)
    statuses = [executor.status(attempts=50) for _ in states]
    assert [status.state for status in statuses] == seen
    assert statuses[-1].timed_out == (states[-1] == "TIMEOUT")
    assert reason in statuses[-1].reason
    assert ("scancel" in executor.calls) == (reason in ("no longer knows", STUCK, TOO_MUCH))
    assert executor.calls.count("squeue") == len(states)


def test_a_limit_that_the_users_running_jobs_fill_is_waited_for():
    executor = Recorded(["PENDING: QOSMaxGRESPerUser"] * 40)
    call = executor._call
    executor._call = lambda *command: call(*command) + "6|RUNNING|n2|training|None\n"
    assert {executor.status().state for _ in range(40)} == {"queued"}


def test_another_job_that_got_the_same_id_is_not_cancelled():
    executor = Recorded(["RUNNING"] * 4)
    executor.name = "training"
    assert [executor.status().state for _ in range(4)][-1] == "gone"
    executor.cancel([ATTEMPT])
    assert "scancel" not in executor.calls


@pytest.mark.parametrize("args", [["--exclude=n1"], ["--exclude", "n1"], ["-x", "n1"], ["-xn1"]])
def test_a_pools_own_exclusions_are_found_however_they_are_written(args):
    pool = Pool(name="p", sbatch_args=("--exclusive", *args, "--comment=a -x b"))
    assert commands.excluded_by(pool) == ["n1"]


def test_only_passing_refusals_are_tried_again():
    for passing in (
        "Batch job submission failed: Unable to contact slurm controller (connect failure)",
        "QOSMaxSubmitJobPerUserLimit",
        "AssocGrpSubmitJobsLimit",
        "Rate limit exceeded, please retry momentarily",
        "MaxJobCount limit reached",
        "Message receive failure",
        "Unexpected missing socket error",
        "",
    ):
        assert commands.is_passing_refusal(passing)
    assert not commands.is_passing_refusal("Requested node configuration is not available")
    assert commands.parse_job_id("sbatch: warning: 2 nodes\n41;west\n") == "41"


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("registry.example.org/ci/torch:1", "registry.example.org#ci/torch:1"),
        ("ci/torch:1.2", "ci/torch:1.2"),
        ("/shared/ci.sqsh", "/shared/ci.sqsh"),
        ("./ci.sqsh", "./ci.sqsh"),
        ("docker://nvcr.io/nvidia/pytorch:25.10-py3", "docker://nvcr.io#nvidia/pytorch:25.10-py3"),
        ("docker://nvcr.io#nvidia/pytorch:25.10-py3", "docker://nvcr.io#nvidia/pytorch:25.10-py3"),
        ("docker://ubuntu:24.04", "docker://ubuntu:24.04"),
        ("dockerd://example.org/ci:1", "dockerd://example.org/ci:1"),
        ("docker.io/ci/torch:1", "ci/torch:1"),
        (f"example.org:5000/torch:1.2@{DIGEST}", f"example.org:5000#torch:{DIGEST}"),
        (f"example.org:5000/torch@{DIGEST}", f"example.org:5000#torch:{DIGEST}"),
    ],
)
def test_images_are_named_as_enroot_wants(image, name):
    assert enroot_name(image) == name


def test_srun_is_told_what_it_does_not_take_over(tmp_path, monkeypatch):
    environment = {"SLURM_CPUS_PER_TASK": "16", "SLURM_TASKS_PER_NODE": "2"}
    environment["NVIDIA_DRIVER_CAPABILITIES"] = "all"
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(subprocess, "call", lambda command: 0)  # there is no enroot to tidy up
    container, hardware = Container("python:3.12", "pyxis"), Hardware(gpus=2, mode="checked")
    job = Job("s-1", 0, ".", "python", (), secrets=("KEY",), hardware=hardware, container=container)
    site = LaunchContext(job, AttemptFolder(tmp_path), Writer(tmp_path / "events"))
    site.open()
    task = {"ranks": 2, "folder": "task", "role_launch": None, "launcher_args": ()}
    command = site.command(SimpleNamespace(launcher="srun", **task))
    around_torchrun = site.command(SimpleNamespace(launcher="torchrun", **task))
    site.close()
    assert {"--cpus-per-task=16", "--container-env=KEY"} < set(command)
    assert "--cpus-per-task=32" in around_torchrun
    assert (
        environment["NVIDIA_VISIBLE_DEVICES"] == environment["NVIDIA_DRIVER_CAPABILITIES"] == "all"
    )
