"""Lays a case out as roles, each with its nodes and its engine's templates."""

from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from testyard.catalog.serving.settings import STEP_TIME_METRICS, placeholders_of_client
from testyard.catalog.serving.shelf import Shelf
from testyard.model.errors import UsageError
from testyard.model.request import Submission
from testyard.model.serving import Case, Client, Engine, Server
from testyard.worker.serving.readings import ACCEPTED_LENGTH, STANDARD
from testyard.worker.serving.spec import MODELS_ROOT, Role, Serving

_ASKED = {
    "dataset": "a dataset",
    "random_range_ratio": "prompts of varying length",
    "use_chat_template": "a chat template",
    "streaming": "no streaming",
}


def lay_out(case: Case, shelf: Shelf, engine_name: str, asked: Submission) -> Serving:
    engine = shelf.engines[engine_name]
    _check(case, engine_name, engine)
    shared = {
        "model_name": case.model,
        "timeout": int(case.patience),
        "concurrency": case.clients[0].concurrency,
        "gen_only": case.mode == "gen_only",
        "no_context": case.is_disaggregated and len(case.servers) == 1,
    }
    roles = [
        *_servers(case, engine, shared, asked),
        *([_front(case, engine, shared, asked)] if case.is_disaggregated else []),
        *(_client(case, client, engine, shared) for client in case.clients),
    ]
    metrics = (*STANDARD, *[ACCEPTED_LENGTH] * case.is_speculative)
    return Serving(
        roles=tuple(roles),
        gpus_per_node=case.gpus_per_node,
        patience=case.patience,
        metrics=tuple(name for name in metrics if name not in engine.lacks),
        times_steps=case.mode == "gen_only" and STEP_TIME_METRICS not in engine.lacks,
        task_per_rank=engine.tasks == "rank",
        mpi=asked.mpi or engine.mpi,
        models_root=asked.models_root or shelf.perf.models_root,
        model_folders=shelf.model_folders(case),
        requirements=engine.requirements,
    )


def _check(case: Case, engine_name: str, engine: Engine) -> None:
    if case.is_disaggregated and not engine.front:
        fix = f"Add front = [...] under [engine.{engine_name}]."
        raise UsageError(f"the engine {engine_name} has no front server", fix, case.source)
    for key in case.unsupported:
        fix = "testyard runs only the engine's own client. Remove the key, or waive the case."
        raise UsageError(f"{case.name} sets {key}, which asks for other work", fix, case.source)
    used = placeholders_of_client(engine)
    used |= {"dataset"} if "dataset_file" in used else set()
    for key in (key for client in case.clients for key in _asked_by(client) if key not in used):
        message = f"{case.name} asks for {_ASKED[key]}, which the engine {engine_name} would ignore"
        fix = f"Use {{{key}}} in the engine's client, or take the setting out of the config."
        raise UsageError(message, fix, case.source)


def _asked_by(client: Client) -> list[str]:
    """The placeholders without which it would send another load than the config describes."""
    asked = {
        "dataset": client.dataset_file,
        "random_range_ratio": client.random_range_ratio and not client.dataset_file,
        "use_chat_template": client.use_chat_template,
        "streaming": not client.streaming,
    }
    return [key for key, is_asked in asked.items() if is_asked]


def _servers(
    case: Case, engine: Engine, shared: dict[str, Any], asked: Submission
) -> Iterator[Role]:
    node = 0
    for server in case.servers:
        for number in range(server.count):
            yield Role(
                name=server.kind if server.kind == "server" else f"{server.kind}-{number}",
                kind=server.kind,
                command=engine.server,
                values={
                    **shared,
                    "ranks": server.ranks,
                    "backend": server.backend,
                    "is_ctx": server.kind == "ctx",
                    "is_gen": server.kind == "gen",
                    "numa_bind": case.numa_bind,
                    "profile": asked.profile.get(server.kind, ""),
                },
                engine_env=engine.env,
                env=server.env,
                options=_options(server),
                health=engine.health,
                ranks=server.ranks,
                nodes=server.nodes,
                first_node=node,
            )
            node += server.nodes


def _options(server: Server) -> str:
    options = dict(server.options)
    speculation = options.get("speculative_config")
    draft = isinstance(speculation, dict) and speculation.get("speculative_model")
    if isinstance(speculation, dict) and isinstance(draft, str) and draft[:1] not in "/":
        options["speculative_config"] = speculation | {
            "speculative_model": f"{MODELS_ROOT}/{draft}"
        }
    return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def _front(case: Case, engine: Engine, shared: dict[str, Any], asked: Submission) -> Role:
    counts = {"ctx_count": 0} | {f"{one.kind}_count": one.count for one in case.servers}
    return Role(
        name="front",
        kind="front",
        command=engine.front,
        values={**shared, **counts, **msgspec.to_builtins(case.front_values, str_keys=True)},
        engine_env=engine.env,
        env=case.front_env,
        config=engine.front_config,
        health=engine.front_health,
        port=asked.front_port,
        hides_gpus=engine.hide_gpus,
    )


def _client(case: Case, client: Client, engine: Engine, shared: dict[str, Any]) -> Role:
    values = {key: to for key, to in msgspec.structs.asdict(client).items() if key != "env"}
    warm_up = case.mode in ("e2e", "ctx_only")
    return Role(
        name=f"client-{client.name}",
        kind="client",
        command=engine.client,
        values={**shared, **values, "requests": client.requests, "warm_up": warm_up},
        engine_env=engine.env,
        env=client.env,
        hides_gpus=engine.hide_gpus,
        prefix=prefix_of(case, client),
    )


def prefix_of(case: Case, client: Client) -> str:
    return f"{client.name}/" if len(case.clients) > 1 else ""
