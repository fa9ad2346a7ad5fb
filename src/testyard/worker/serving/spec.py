"""The part of the job format that describes a serving benchmark."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

MODELS_ROOT = "@MODELS_ROOT@"  # starts a path in the options that only the node can complete


@dataclass(frozen=True)
class Role:
    """A server, the front server, or a client. Its templates are filled in on its node."""

    name: str
    kind: str  # server, ctx, gen, front or client
    command: tuple[Any, ...]
    values: dict[str, Any]
    engine_env: tuple[Any, ...] = ()  # templates of NAME=VALUE
    env: dict[str, str] = field(default_factory=dict)  # the config's, which win
    options: str = ""  # YAML, for the file that `{config}` names
    config: dict[str, Any] = field(default_factory=dict)  # else a template for that file
    health: str = ""
    port: int = 0  # 0: any free one
    ranks: int = 0  # one GPU each
    nodes: int = 1
    first_node: int = 0
    hides_gpus: bool = False
    prefix: str = ""  # of a client's metrics

    @property
    def is_client(self) -> bool:
        return self.kind == "client"


@dataclass(frozen=True)
class Serving:
    roles: tuple[Role, ...]  # in the order in which they start
    gpus_per_node: int
    patience: float  # for each wait
    metrics: tuple[str, ...]  # that each client must print
    times_steps: bool = False  # read the generation workers' step times too
    task_per_rank: bool = False  # under srun; else one a node
    mpi: str = ""
    models_root: str = ""
    model_folders: tuple[str, ...] = ()  # the first must be there; none: the model goes by name
    requirements: tuple[str, ...] = ()  # files to install with the project, if they exist
    auth_option: str = ""  # by which workers and front server get a key that the job makes

    @property
    def nodes(self) -> int:
        return sum(role.nodes for role in self.roles if role.ranks)

    @property
    def gpus_used(self) -> int:
        return sum(role.ranks for role in self.roles)


@dataclass(frozen=True)
class Part:
    """One launch of a role."""

    role: Role
    values: dict[str, Any]  # that only the running job knows, such as the other roles' addresses
    nodes: int = 1
    first_gpu: int = 0  # among those of its node
    gpus: int = 0
    is_alone: bool = True  # the job has one node


def load_serving(fields: dict[str, Any]) -> Serving:
    return Serving(**{**fields, "roles": tuple(Role(**role) for role in fields["roles"])})


def load_part(fields: dict[str, Any]) -> Part:
    return Part(**{**fields, "role": Role(**fields["role"])})
