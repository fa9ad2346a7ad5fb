"""Finds the limits of each case's metrics, from `[[perf.limit]]` and from earlier runs.

`steps.py` puts them in the plan, so that whoever judges the run's events judges alike.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import msgspec
from msgspec import structs

from testyard.core.config.hooks import Baselines
from testyard.core.model.metrics import Direction, Limit, PastValue, Thresholds
from testyard.core.model.stage import Pool, Stage
from testyard.core.model.units import count
from testyard.serving.cases import Case, Client, Server
from testyard.serving.configs import ServingConfigs
from testyard.serving.roles import prefix_of
from testyard.serving.settings import LimitRule
from testyard.worker.ids import matches_name
from testyard.worker.serving.readings import ACCEPTED_LENGTH, KNOWN, STEP_TIMES
from testyard.worker.serving.spec import Serving

_BEFORE_MERGE, _AFTER_MERGE = 0.10, 0.05
_SMOOTHED_DAYS = 3
_GATED = ("token_throughput", "total_token_throughput", ACCEPTED_LENGTH)
_ONLY_WARNS = "FUNCTIONAL-ONLY"
# With other values of these it is another benchmark. Any other option is part of what is tested.
_MAIN_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"),
    *("moe_expert_parallel_size", "enable_attention_dp", "max_batch_size", "max_num_tokens"),
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_config.dtype"),
    *("speculative_config.decoding_type", "speculative_config.max_draft_len"),
    *("speculative_config.num_nextn_predict_layers", "cache_transceiver_config.backend"),
)
# These count only where they are set, so that cases without them keep their stored baselines.
_FURTHER_OPTIONS = (
    *("data_parallel_size", "prefill_context_parallel_size", "decode_context_parallel_size"),
    *("enable_expert_parallel", "kv_cache_dtype", "kv_transfer_config.kv_connector"),
    *("speculative_config.method", "speculative_config.num_speculative_tokens"),
    *("spec_method", "spec_tokens"),
)


def thresholds_of(
    case: Case, serving: Serving, stage: Stage, configs: ServingConfigs, baselines: Baselines
) -> Thresholds:
    rules = rules_for(case, configs.perf.limit)
    gated = {*(STEP_TIMES if serving.times_steps else _GATED), *(r.metric for r in rules)}
    engine, pool = configs.engine_name(stage), configs.project.pool(stage)
    limits = []
    for client in case.clients:
        settings = settings_of(case, client, engine, pool, configs.engines[engine].revision)
        for metric in (one for one in _measured(serving) if one in gated):
            own = [rule for rule in rules if rule.metric == metric]
            limits.append(_limit(prefix_of(case, client), metric, settings, own, baselines))
    leniency = ""
    if baselines.merged:
        leniency = "after a merge a regression only warns"
    elif _ONLY_WARNS in stage.name:
        leniency = f"the stage is {_ONLY_WARNS}"
    feeds = _ONLY_WARNS not in stage.name
    return Thresholds(
        limits=tuple(limits), merged=baselines.merged, feeds_baselines=feeds, leniency=leniency
    )


def _limit(
    prefix: str, metric: str, settings: str, rules: list[LimitRule], baselines: Baselines
) -> Limit:
    def ruled(key: str, default: float | None) -> Any:
        values = (getattr(rule, key) for rule in reversed(rules))
        return next((value for value in values if value is not None), default)

    better = KNOWN[metric].better
    past_values = baselines.past_values(settings, metric)
    merged = [one for one in past_values if one.merged]
    baseline, origin = ruled("baseline", None), "testyard.toml"
    if baseline is None and (used := merged or past_values):
        baseline = baseline_of(used, better) or None
        origin = count(len(used), "post-merge run" if merged else "earlier local run")
    tolerance = ruled("before_merge", _BEFORE_MERGE)
    limit = Limit(
        metric=prefix + metric,
        better=better,
        settings=settings,
        tolerance=ruled("after_merge", _AFTER_MERGE) if baselines.merged else tolerance,
        baseline=baseline,
        origin=origin if baseline else "",
    )
    latest = [one for one in merged if one.run == merged[-1].run]  # one for each stage
    if latest and all(limit.is_missed_by(one.value) for one in latest):
        best = max if better == "higher" else min
        return structs.replace(limit, on_base=best(latest, key=lambda one: one.value))
    return limit


def baseline_of(past_values: Iterable[PastValue], better: Direction) -> float:
    """Near the best that the smoothed daily means have been, so that a slow drift shows too."""
    by_day = defaultdict(list)
    for one in past_values:
        by_day[one.at // 86400].append(one.value)
    days = [fmean(by_day[day]) for day in sorted(by_day)]
    ends = range(1, len(days) + 1)
    smoothed = sorted(fmean(days[max(0, end - _SMOOTHED_DAYS) : end]) for end in ends)
    place = (len(smoothed) - 1) * (0.95 if better == "higher" else 0.05)
    low, high = smoothed[math.floor(place)], smoothed[math.ceil(place)]
    return low + (high - low) * (place % 1)


def settings_of(case: Case, client: Client, engine: str, pool: Pool, revision: int = 0) -> str:
    # Where no GPU is named, each partition may have another.
    gpu = pool.gpu or (pool.found.name if pool.found else (pool.name, pool.partition))
    servers = [(one.kind, one.count, one.ranks, _main_options(one)) for one in case.servers]
    engine = f"{engine} {revision}" if revision else engine
    load = structs.replace(client, name="", env={})
    machine = (gpu, pool.simulated, pool.executor, case.gpus_per_node)
    text = repr((case.name, case.model, engine, machine, servers, msgspec.to_builtins(load)))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _main_options(server: Server) -> list[Any]:
    further = ((key, server.option(key)) for key in _FURTHER_OPTIONS)
    return [*map(server.option, _MAIN_OPTIONS), *(one for one in further if one[1] is not None)]


def rules_for(case: Case, rules: Sequence[LimitRule]) -> list[LimitRule]:
    return [r for r in rules if matches_name(r.cases, case.name) or matches_name(r.cases, case.id)]


def idle_limits(case: Case, serving: Serving, rules: Sequence[LimitRule]) -> list[str]:
    """The metrics that have a limit for the case, and that its engine or its mode lacks."""
    return sorted({rule.metric for rule in rules_for(case, rules)} - set(_measured(serving)))


def _measured(serving: Serving) -> tuple[str, ...]:
    return (*serving.metrics, *STEP_TIMES * serving.times_steps)
