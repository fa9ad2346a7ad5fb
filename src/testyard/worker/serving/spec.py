"""The part of the job format that describes a serving benchmark, and its templates.

The planner builds these values, and `role` fills in the templates on the node. Filling takes one
pass, so a value is never read as a template.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

MODELS_ROOT = "@MODELS_ROOT@"  # starts a path in the options that only the node can complete
_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")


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
class RoleLaunch:
    """One launch of a role."""

    role: Role
    values: dict[str, Any]  # that only the running job knows, such as the other roles' addresses
    nodes: int = 1
    first_gpu: int = 0  # among those of its node
    gpus: int = 0
    is_alone: bool = True  # the job has one node


def load_serving(fields: dict[str, Any]) -> Serving:
    return Serving(**{**fields, "roles": tuple(Role(**role) for role in fields["roles"])})


def load_role_launch(fields: dict[str, Any]) -> RoleLaunch:
    return RoleLaunch(**{**fields, "role": Role(**fields["role"])})


def fill_words(template: Iterable[Any], values: Mapping[str, Any]) -> list[str]:
    """A list within it holds only if its first word does: `?NAME` if set, `!NAME` if not."""
    words: list[str] = []
    for word in template:
        if not isinstance(word, str):
            condition, *rest = word
            if bool(values.get(condition[1:])) == (condition[0] == "?"):
                words += fill_words(rest, values)
        elif isinstance(filled := fill(word, values), list):
            words += map(_text, filled)
        else:
            words.append(_text(filled))
    return words


def fill(template: Any, values: Mapping[str, Any]) -> Any:
    """A lone placeholder keeps its value's type. A key whose value is unset is left out."""
    if isinstance(template, dict):
        filled = {key: fill(value, values) for key, value in template.items()}
        return {key: value for key, value in filled.items() if value is not None}
    if not isinstance(template, str):
        return template
    if lone := _PLACEHOLDER.fullmatch(template):
        return values.get(lone[1])
    return _PLACEHOLDER.sub(lambda found: _text(values.get(found[1])), template)


def names_in(template: Any) -> Iterator[str]:
    """Of its placeholders."""
    if isinstance(template, str):
        yield from _PLACEHOLDER.findall(template)
    elif isinstance(template, (dict, list, tuple)):
        for part in template.values() if isinstance(template, dict) else template:
            yield from names_in(part)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
