"""Lays a case out as roles, each with its nodes and its engine's templates."""

from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from testyard.core.model.errors import UsageError
from testyard.core.model.request import Submission
from testyard.serving.model import Case, Client, Engine, Server, option_name
from testyard.serving.refusals import check_case
from testyard.serving.settings import STEP_TIME_METRICS, placeholders_in
from testyard.serving.shelf import Shelf
from testyard.worker.serving.readings import ACCEPTED_LENGTH, STANDARD
from testyard.worker.serving.spec import MODELS_ROOT, Role, Serving


def lay_out(case: Case, shelf: Shelf, engine_name: str, asked: Submission) -> Serving:
    engine = shelf.engines[engine_name]
    check_case(case, engine_name, engine)
    if asked.profile and "profile" not in placeholders_in((*engine.server, *engine.env)):
        fix = "Use {profile} in the engine's server, or drop --capture-nsys."
        raise UsageError(f"the engine {engine_name} would take no profile", fix)
    needs_key = case.is_disaggregated and not shelf.predates(engine.auth_option)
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
        auth_option=engine.auth_option if needs_key else "",
    )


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
                    "sets_kv_transfer": bool(server.option("kv_transfer_config")),
                    "numa_bind": case.numa_bind,
                    "profile": asked.profile.get(server.kind, ""),
                },
                engine_env=engine.env,
                env=server.env,
                options=_options(server, engine),
                health=engine.health,
                ranks=server.ranks,
                nodes=server.nodes,
                first_node=node,
            )
            node += server.nodes


def _options(server: Server, engine: Engine) -> str:
    options = {k: to for k, to in server.options.items() if option_name(k) != engine.auth_option}
    speculation = options.get("speculative_config")
    draft = isinstance(speculation, dict) and speculation.get("speculative_model")
    if isinstance(speculation, dict) and isinstance(draft, str) and draft[:1] not in "/":
        options["speculative_config"] = speculation | {
            "speculative_model": f"{MODELS_ROOT}/{draft}"
        }
    if engine.dashed_options:
        options = {_dashed(str(key)): value for key, value in options.items()}
    return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def _dashed(key: str) -> str:
    """What follows a dot is a key within the option's own table."""
    name, dot, rest = key.partition(".")
    return name.replace("_", "-") + dot + rest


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
    served = case.servers[0].option("served_model_name") or ""
    values = {
        "warm_up": case.mode in ("e2e", "ctx_only"),
        "served_model_name": str(served[0] if isinstance(served, list) else served),
    }
    return Role(
        name=f"client-{client.name}",
        kind="client",
        command=engine.client,
        values={**shared, **client.values, **values},
        engine_env=engine.env,
        env=client.env,
        hides_gpus=engine.hide_gpus,
        prefix=prefix_of(case, client),
    )


def prefix_of(case: Case, client: Client) -> str:
    return f"{client.name}/" if len(case.clients) > 1 else ""
