"""Executors start jobs on a pool's machines, follow them, and carry their files.

`base.py` says what each must do. The engine calls them, and other packages only ask what one can
do. To add one, subclass `Executor`, name it in `EXECUTORS`, and add that name to `Pool.executor`.
"""

from collections.abc import Mapping

from testyard.core.executors.base import OWN_ACCOUNT, Account, Executor
from testyard.core.executors.local import LocalExecutor
from testyard.core.executors.slurm.executor import SlurmExecutor
from testyard.core.model.stage import Pool

EXECUTORS: dict[str, type[Executor]] = {"local": LocalExecutor, "slurm": SlurmExecutor}


def executor_of(pool: Pool) -> type[Executor]:
    return EXECUTORS[pool.executor]


def make_executors(env: Mapping[str, str], account: Account = OWN_ACCOUNT) -> dict[str, Executor]:
    """One of each kind, by name. Their jobs inherit `env`."""
    return {name: kind(env, account) for name, kind in EXECUTORS.items()}
