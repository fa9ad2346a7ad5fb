"""Lays a case out as the roles that the worker starts, each with its nodes and its command.

A case that its engine would not run as the config describes it is refused first. `steps.py` calls
this for the planner, and the worker's `serving` package runs the result.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from testyard.core.model.errors import UsageError
from testyard.core.model.request import Submission
from testyard.core.model.units import count
from testyard.serving.cases import Case, Client, Server, option_name
from testyard.serving.configs import ServingConfigs
from testyard.serving.settings import PLACEHOLDERS, STEP_TIME_METRICS, Engine, placeholders_in
from testyard.worker.serving.readings import ACCEPTED_LENGTH, STANDARD
from testyard.worker.serving.spec import MODELS_ROOT, Role, Serving, fill_words, names_in


def lay_out(case: Case, configs: ServingConfigs, engine_name: str, asked: Submission) -> Serving:
    engine = configs.engines[engine_name]
    check_case(case, engine_name, engine)
    if asked.profile and "profile" not in placeholders_in((*engine.server, *engine.env)):
        fix = "Use {profile} in the engine's server, or drop --capture-nsys."
        raise UsageError(f"the engine {engine_name} would take no profile", fix)
    needs_key = case.is_disaggregated and not configs.predates(engine.auth_option)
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
        models_root=asked.models_root or configs.perf.models_root,
        model_folders=configs.model_folders(case),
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
        path = f"{MODELS_ROOT}/{draft}"
        options["speculative_config"] = speculation | {"speculative_model": path}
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


def check_case(case: Case, name: str, engine: Engine) -> None:
    """Refuses a case that the engine would not run as the config describes it."""
    if case.is_disaggregated and not engine.front:
        fix = f"Add front = [...] under [engine.{name}]."
        raise UsageError(f"the engine {name} has no front server", fix, case.source)
    for key in case.unsupported:
        fix = "testyard runs only the engine's own client. Remove the key, or waive the case."
        raise UsageError(f"{case.name} sets {key}, which asks for other work", fix, case.source)
    for one in case.unread:
        raise UsageError(f"{case.name} sets {one.key}, which nothing reads", one.fix, one.source)
    for server in case.servers:
        if (used := _gpus_used(server, engine)) != server.ranks:
            message = f"{case.name} asks for {count(server.ranks, 'GPU')} for a server, "
            message += f"and the engine {name} would use {used}"
            fix = f"Give its size by {' or '.join(engine.size_options)}."
            raise UsageError(message, fix, server.source)
        for key in map(option_name, engine.refused_options):
            if (value := server.option(key)) is not None and value is not False:
                message = f"{case.name} sets {key}, with which the engine {name} cannot be measured"
                raise UsageError(message, "Remove the key, or waive the case.", server.source)
    for what, key, command in _ignored(case, engine):
        message = f"{case.name} asks for {what}, which the engine {name} would ignore"
        fix = f"Use {{{key}}} in the engine's {command}, or take the setting out of the config."
        raise UsageError(message, fix, case.source)


def _gpus_used(server: Server, engine: Engine) -> int:
    """A command that is told the ranks is trusted to use them."""
    if not engine.size_options or "ranks" in placeholders_in(engine.server):
        return server.ranks
    given = {name: server.option(name) for name in map(option_name, engine.size_options)}
    sizes = {name: size for name, size in given.items() if isinstance(size, int) and size}
    return sizes.get("world_size") or math.prod(sizes.values())


def _ignored(case: Case, engine: Engine) -> Iterator[tuple[str, str, str]]:
    """What is asked for, the placeholder that would pass it on, and the command that lacks it."""
    for client in case.clients:
        values = {name: name for name in PLACEHOLDERS["client"]} | client.values
        values |= {"dataset": client.dataset_file, "gen_only": case.mode == "gen_only"}
        # A template may use a setting only under a condition, as vLLM's does with a dataset.
        words = (*engine.client, *engine.env)
        for what, without in _asked_by(client):
            if fill_words(words, values) == fill_words(words, values | without):
                yield what, next(iter(without)), "client"
    if case.is_disaggregated:
        used = placeholders_in((*engine.front, *engine.env)) | {*names_in(engine.front_config)}
        for key in ("ctx_router", "gen_router"):
            if case.front_values.get(key) and key not in used:
                yield "a router", key, "front"
        if case.front_values.get("extra") and "config" not in used:
            yield "server_config_extra", "config", "front"


def _asked_by(client: Client) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each setting that changes the load, with the values that would stand there without it."""
    if client.dataset_file:
        yield "a dataset", {"dataset": "", "dataset_file": ""}
    elif client.random_range_ratio:
        yield "prompts of varying length", {"random_range_ratio": 0.0}
    if client.is_chat:
        yield f"the backend {client.backend}", {"backend": "openai", "endpoint": ""}
    elif client.use_chat_template:
        what = "a chat template" + " on random prompts" * (not client.dataset_file)
        yield what, {"use_chat_template": False}
    if not client.streaming:
        yield "no streaming", {"streaming": True}
