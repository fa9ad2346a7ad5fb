"""Which rank a process is, by what its launcher left in the environment."""

from __future__ import annotations

from collections.abc import Mapping

# The global and the local rank.
_VARIABLES = {
    "torchrun": [("RANK", "LOCAL_RANK")],
    "mpirun": [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "MPI_LOCALRANKID"),
    ],
    "srun": [("SLURM_PROCID", "SLURM_LOCALID")],
}
_SIZES = {
    "torchrun": ["WORLD_SIZE"],
    "mpirun": ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"],
    "srun": ["SLURM_STEP_NUM_TASKS"],
}
# Slurm's come late: under mpirun or torchrun in a job, every rank inherits the same ones.
BINDING_ORDER = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_RANK",
    "SLURM_LOCALID",
    "RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)


def rank_under(launcher: str, env: Mapping[str, str]) -> tuple[int, int]:
    for names in _VARIABLES[launcher]:
        if all(name in env for name in names):
            return int(env[names[0]]), int(env[names[1]])
    raise LookupError(f"{launcher} did not set {' and '.join(_VARIABLES[launcher][0])}")


def size_under(launcher: str, env: Mapping[str, str]) -> int | None:
    return next((int(env[name]) for name in _SIZES.get(launcher, ()) if name in env), None)


def binding_rank(env: Mapping[str, str]) -> int:
    """The local rank if it is known, and else the global one."""
    for name in BINDING_ORDER:
        if value := env.get(name, "").strip():
            if not (value.isascii() and value.isdecimal()):
                raise LookupError(f"{name} is {value!r}, which is no rank")
            return int(value)
    raise LookupError(f"no rank variable is set: {', '.join(BINDING_ORDER)}")
