"""Runs attempts as Slurm batch jobs. One `squeue` serves all of them."""

import fcntl
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from testyard.executors import slurm_commands as slurm
from testyard.executors.account import OWN_ACCOUNT, Account
from testyard.executors.protocol import Launch, Refused, Status, Waiting
from testyard.model.run import Attempt
from testyard.worker.folder import AttemptFolder

_ANSWER_PATIENCE = 15
_POLL_SOONEST, _POLL_LATEST = 1.0, 15.0
_ODD_STATE_PATIENCE = 600
_COMPLETING_PATIENCE = 60  # on a dead node it lasts until the node is back
_ACTIVE = {"RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT"}
_ENDINGS = {
    "COMPLETED": "its job ended without finishing",
    "FAILED": "its job failed",
    "CANCELLED": "its job was cancelled in Slurm",
    "TIMEOUT": "its job reached the time limit",
    "PREEMPTED": "its job was preempted",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "a node did not boot",
    "OUT_OF_MEMORY": "its job ran out of host memory",
    "DEADLINE": "its job missed its deadline",
    "REVOKED": "its job was revoked",
}
# Pending for these reasons, a job may have been left no node by those that it avoids.
_NO_NODE = re.compile(
    r"ReqNodeNotAvail|BadConstraints|PartitionNodeLimit|PartitionConfig|Nodes req"
)
# By default Slurm accepts a job that exceeds such a limit, and leaves it pending for good.
_OVER_LIMIT = re.compile(r"Partition(Time|Node)Limit|\w+PerJob(Limit)?$")
# What describes the submitting process and would mislead the job, or would not make one plain job.
_NOT_PASSED_ON = re.compile(
    r"SLURMD?_(?!CONF|JWT|CLUSTERS)|CUDA_VISIBLE_DEVICES$|PMIX?_|SRUN_|SBATCH_(WAIT|ARRAY_INX)$"
)
_UNREACHABLE = "for Slurm's controller to answer"


class SlurmExecutor:
    def __init__(
        self,
        env: Mapping[str, str],
        clock: Callable[[], float] = time.monotonic,
        account: Account = OWN_ACCOUNT,
    ) -> None:
        self._account = account
        self._env = {name: value for name, value in env.items() if not _NOT_PASSED_ON.match(name)}
        if cluster := env.get("SBATCH_CLUSTERS"):  # or squeue and scancel would ask another one
            self._env["SLURM_CLUSTERS"] = cluster
        self._clock = clock
        self._jobs: dict[str, slurm.Job] = {}
        self._listings = 0
        self._is_reachable = True
        self._asked = self._held_back = self._cancelled = -float("inf")
        self._launched = clock()
        self._refusal = ""
        self._missed: dict[str, int] = {}  # the first listing that lacked each job
        self._since: dict[tuple[str, str], float] = {}  # when a job was first seen in a state

    def launch(self, launch: Launch) -> str | Waiting | Refused:
        if self._clock() < self._held_back:
            return Waiting(self._refusal)
        folder = AttemptFolder(launch.attempt.folder)
        script = folder.path / "job.sh"
        script.write_text(slurm.batch_script(folder, sys.executable))
        if exclude := sorted(launch.avoid):
            _fallback(folder.path).write_text(",".join(slurm.excluded_by(launch.stage.pool)))
        job, said = self._submit(launch, slurm.sbatch_command(launch, str(script), exclude))
        if not job and exclude and not slurm.is_passing_refusal(said):
            exclude = []  # a doubtful node is better than none
            job, said = self._submit(launch, slurm.sbatch_command(launch, str(script), exclude))
        if job:
            self._launched = self._clock()
            return job
        if not slurm.is_passing_refusal(said):
            return Refused(f"Slurm refused the job: {said}")
        self._held_back, self._refusal = self._clock() + 5, f"to submit: {said or 'no answer'}"
        return Waiting(self._refusal)

    def _submit(self, launch: Launch, command: list[str]) -> tuple[str | None, str]:
        """sbatch holds a lock on the file that gets its answer, even if we are killed meanwhile."""
        folder = AttemptFolder(launch.attempt.folder)
        with _receipt(folder.path).open("w+") as receipt:
            fcntl.flock(receipt, fcntl.LOCK_EX)
            self._account.hand_over(folder.path)
            try:
                subprocess.run(
                    [*self._account.prefix, *command],
                    env={**self._env, **launch.secrets},
                    stdin=subprocess.DEVNULL,
                    stdout=receipt,
                    stderr=receipt,
                    timeout=_ANSWER_PATIENCE,
                    start_new_session=True,
                )
            except subprocess.TimeoutExpired:
                return None, "unable to contact Slurm's controller"
            except OSError as error:
                return None, f"cannot start sbatch: {error.strerror}"
        said = _receipt(folder.path).read_text(errors="replace")
        return slurm.parse_job_id(said), " ".join(said.replace("sbatch: error:", "").split())

    def find(self, attempt: Attempt) -> str | Waiting | None:
        receipt = _receipt(attempt.folder)
        if not receipt.exists():
            return None
        with receipt.open("r+", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return Waiting("for an earlier sbatch to answer")
            if job := slurm.parse_job_id(file.read()):
                return job
        # An sbatch that got no answer may still have made a job.
        if self._clock() < self._held_back or not self._list():
            self._held_back = max(self._held_back, self._asked + 5)
            return Waiting(self._refusal if self._is_reachable else _UNREACHABLE)
        name = slurm.job_name(attempt)
        found = next((job.id for job in self._jobs.values() if job.name == name), None)
        if not found:
            receipt.unlink()
        return found

    def poll(self, attempts: Sequence[Attempt]) -> list[Status]:
        # Often at first, when jobs start or fail at once. Seldom later, to spare the controller.
        pause = min(max(_POLL_SOONEST, (self._clock() - self._launched) / 30), _POLL_LATEST)
        if attempts and self._clock() - self._asked >= pause:
            self._list()
        return [self._status(attempt) for attempt in attempts]

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        attempts = [one for one in attempts if not self._has_lost_its_id(one)]
        fresh = [one for one in attempts if (one.handle, "cancel") not in self._since]
        if attempts and (fresh or self._clock() - self._cancelled > 5):
            self._since |= {(attempt.handle, "cancel"): 0 for attempt in fresh}
            self._call("scancel", "--quiet", *(attempt.handle for attempt in attempts))
            self._cancelled = self._launched = self._clock()

    def _has_lost_its_id(self, attempt: Attempt) -> bool:
        """Ids are used again in the end, and at once after a controller has lost its state."""
        job = self._jobs.get(attempt.handle)
        return job is not None and job.name != slurm.job_name(attempt)

    def _list(self) -> bool:
        text = self._call(*slurm.SQUEUE)
        self._asked, self._is_reachable = self._clock(), text is not None
        if text is not None:
            self._jobs = {job.id: job for job in slurm.parse_jobs(text)}
            self._listings += 1
            self._since = {key: at for key, at in self._since.items() if key[0] in self._jobs}
            self._missed = {job: at for job, at in self._missed.items() if self._listings < at + 99}
        return self._is_reachable

    def _status(self, attempt: Attempt) -> Status:
        job = self._jobs.get(attempt.handle)
        if not self._is_reachable:  # which says nothing about the job
            return Status("queued", _UNREACHABLE)
        if job is None or self._has_lost_its_id(attempt):
            # One listing may be older than the job, and the next may be empty by mistake.
            if self._listings - self._missed.setdefault(attempt.handle, self._listings) < 3:
                return Status("queued", "in Slurm's queue")
            self.cancel([attempt])  # in case it is only hidden
            return Status("gone", "Slurm no longer knows its job", linger=10)
        self._missed.pop(job.id, None)
        lasted = self._clock() - self._since.setdefault((job.id, job.state), self._clock())
        if job.state == "PENDING":
            if _NO_NODE.match(job.reason) and (fallback := _fallback(attempt.folder)).exists():
                nodes = fallback.read_text()
                self._call("scontrol", "update", f"JobId={job.id}", f"ExcNodeList={nodes}")
                fallback.unlink()
            if _OVER_LIMIT.match(job.reason):
                since = self._since.setdefault((job.id, job.reason), self._clock())
                if self._clock() - since >= _ODD_STATE_PATIENCE:
                    self.cancel([attempt])
                    return Status("gone", f"its job asks for more than Slurm allows: {job.reason}")
            why = "" if job.reason == "None" else f": {job.reason}"
            return Status("queued", f"in Slurm's queue{why}")
        if job.state in _ACTIVE or (job.state == "COMPLETING" and lasted < _COMPLETING_PATIENCE):
            return Status("running", node=job.nodes)
        if job.state not in (*_ENDINGS, "COMPLETING"):
            if lasted < _ODD_STATE_PATIENCE:
                return Status("queued", f"in Slurm's state {job.state}")
            self.cancel([attempt])
        reason = _ENDINGS.get(job.state, f"its job was stuck in the state {job.state}")
        return Status(
            "gone",
            reason + (f" on {job.nodes}" if job.nodes else ""),
            node=job.nodes,
            is_nodes_fault=job.state in ("NODE_FAIL", "BOOT_FAIL"),
            # A job that completed has written all its events, however late NFS shows them.
            linger=70 if job.state == "COMPLETED" else 3,
        )

    def _call(self, *command: str) -> str | None:
        # SQUEUE_PARTITION and its like would hide jobs.
        env = {k: v for k, v in self._env.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
        try:
            done = subprocess.run(
                [*self._account.prefix, *command],
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ANSWER_PATIENCE,
                start_new_session=True,  # Ctrl-C is for us to handle
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout


def _fallback(folder: Path) -> Path:
    """Holds the nodes that stay excluded if avoiding the others leaves the job none."""
    return folder / "always-excluded"


def _receipt(folder: Path) -> Path:
    return folder / "sbatch.out"
