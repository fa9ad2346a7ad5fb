"""Refuses a case that its engine would not run as the config describes it."""

import math
from collections.abc import Iterator
from typing import Any

from testyard.core.model.errors import UsageError
from testyard.core.model.units import count
from testyard.serving.model import Case, Client, Engine, Server, option_name
from testyard.serving.settings import PLACEHOLDERS, placeholders_in
from testyard.worker.serving.templates import fill_words, names_in


def check_case(case: Case, name: str, engine: Engine) -> None:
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
