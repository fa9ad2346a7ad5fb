"""What Slurm can say about a job, and that a small cluster cannot be made to say in good time."""

from pathlib import Path

import pytest

from testyard.executors import slurm_commands
from testyard.executors.slurm import SlurmExecutor
from testyard.model.run import Attempt
from testyard.worker.site.container import enroot_name

ATTEMPT = Attempt(run=1, stage="s", shard="s-1", number=1, folder=Path("/r/1/s-1.1"), handle="7")
STUCK = "stuck in the state NEW_STATE"


class Recorded(SlurmExecutor):
    """Takes each `squeue` answer from a list, 20 seconds after the last."""

    def __init__(self, states):
        self.now, self._states, self.calls = 0, iter(states), []
        super().__init__({}, lambda: self.now)

    def _call(self, *command):
        self.calls.append(command[0])
        state = next(self._states) if command[0] == "squeue" else ""
        return state and f"7|{state}|n1|{slurm_commands.job_name(ATTEMPT)}|None\n"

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
    ],
)
def test_each_sequence_of_states_ends_as_it_should(states, seen, reason):
    executor = Recorded(states)
    statuses = [executor.status(attempts=50) for _ in states]
    assert [status.state for status in statuses] == seen
    assert reason in statuses[-1].reason
    assert ("scancel" in executor.calls) == (reason in ("no longer knows", STUCK))
    assert executor.calls.count("squeue") == len(states)


def test_only_passing_refusals_are_tried_again():
    passing = "Batch job submission failed: Unable to contact slurm controller (connect failure)"
    assert slurm_commands.is_passing_refusal(passing)
    assert slurm_commands.is_passing_refusal("QOSMaxSubmitJobPerUserLimit")
    assert not slurm_commands.is_passing_refusal("Requested node configuration is not available")
    assert slurm_commands.parse_job_id("sbatch: warning: 2 nodes\n41;west\n") == "41"


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("registry.example.org/ci/torch:1", "registry.example.org#ci/torch:1"),
        ("ci/torch:1.2", "ci/torch:1.2"),
        ("/shared/ci.sqsh", "/shared/ci.sqsh"),
        ("./ci.sqsh", "./ci.sqsh"),
    ],
)
def test_images_are_named_as_enroot_wants(image, name):
    assert enroot_name(image) == name
