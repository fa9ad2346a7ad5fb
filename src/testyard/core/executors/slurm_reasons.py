"""What the reason of a pending job means. The names are those of Slurm's `job_state_reason.c`."""

import re

# The job may have been left no node by those that it avoids.
NO_NODE = re.compile(r"ReqNodeNotAvail|BadConstraints|PartitionNodeLimit|PartitionConfig|Nodes req")

# By default Slurm accepts such a job, and leaves it pending for good.
_NEVER = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|MaxMemPerLimit"
    r"|\w+Per(Job|Node)(Limit)?$|QOSMin"
    r"|(QOS|Account)NotAllowed|Invalid(QOS|Account)|Reservation(Deleted|Invalid)"
    r"|DependencyNeverSatisfied|JobHoldMaxRequeue"
    # For some of those, squeue prints a sentence instead.
    r"|.*permitted to use this partition|Reservation \S+ (was deleted|is invalid)|.*requeued held$"
)
# A user's jobs share these, so a job exceeds one by itself only if no other runs.
_SHARED = re.compile(r"QOSMax(?!Jobs|Submit)\w+PerUser")
_OF_CPUS = re.compile(r"\w*Max(Cpu|Mem|Billing)|PartitionConfig")


def is_hopeless(reason: str, others_run: bool) -> bool:
    return bool(_NEVER.match(reason) or (_SHARED.match(reason) and not others_run))


def may_pass_with_fewer_cpus(reason: str) -> bool:
    """Memory and billing are often counted by the CPU."""
    return bool(_OF_CPUS.match(reason))
