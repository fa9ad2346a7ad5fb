"""Reads metrics from what a client and the generation workers printed."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple


class Known(NamedTuple):
    label: str
    unit: str
    better: Literal["higher", "lower"]


_THROUGHPUTS = {
    "seq_throughput": Known("Request throughput (req/s)", "req/s", "higher"),
    "token_throughput": Known("Output token throughput (tok/s)", "tok/s", "higher"),
    "total_token_throughput": Known("Total token throughput (tok/s)", "tok/s", "higher"),
    "user_throughput": Known("User throughput (tok/s)", "tok/s", "higher"),
}
_LATENCIES = {
    f"{statistic}_{span}".lower(): Known(f"{statistic} {span} (ms)", "ms", "lower")
    for span in ("TTFT", "ITL", "TPOT", "E2EL")
    for statistic in ("Mean", "Median", "P99")
}
ACCEPTED_LENGTH = "al"
STANDARD = (*_THROUGHPUTS, *_LATENCIES)
STEP_TIMES = tuple(f"{one}_gen_worker_per_iter_device_step_time" for one in ("mean", "median"))
KNOWN = {
    **_THROUGHPUTS,
    **_LATENCIES,
    ACCEPTED_LENGTH: Known("Mean Avg Decoded Tokens per Iter", "tok/step", "higher"),
    **dict.fromkeys(STEP_TIMES, Known("prev_device_step_time", "ms", "lower")),
}

_WARM_UP_STEPS = 5
_DECIMAL = r"\d{1,15}(?:\.\d+)?"


class Unusable(Exception):
    """The message completes the client's name."""


def read_metrics(output: str, wanted: Iterable[str], requests: int) -> dict[str, float]:
    failed = _number(output, "Failed requests") or 0
    done = _number(output, "Successful requests")
    if failed := max(failed, 0 if done is None else requests - done):
        raise Unusable(f"had {failed:g} of {requests} requests fail")
    if "!FAILED REQUESTS!" in output:
        raise Unusable("had requests fail")
    found = {name: _number(output, KNOWN[name].label) for name in wanted}
    if missing := [name for name, value in found.items() if value is None]:
        more = f", nor {len(missing) - 1} more metrics" if missing[1:] else ""
        raise Unusable(f'printed no number for "{KNOWN[missing[0]].label}"{more}')
    return {name: value for name, value in found.items() if value is not None}


def _number(output: str, label: str) -> float | None:
    """After no other word, since "Peak output token throughput" is another metric."""
    line = rf"(?<![a-z] )\b{re.escape(label)}:[ \t]*(\S*)"
    found = re.search(line, output, re.IGNORECASE)
    return float(found[1]) if found and re.fullmatch(_DECIMAL, found[1]) else None


def read_step_times(logs: Iterable[str]) -> dict[str, float]:
    """Each worker's mean and median in the steady state, averaged over the workers."""
    workers = [_steady_state(log) for log in logs]
    if not all(workers):
        raise Unusable("logged no prev_device_step_time; it needs print_iter_log: true")
    return {
        name: statistics.fmean(summarize(times) for times in workers)
        for name, summarize in zip(STEP_TIMES, (statistics.mean, statistics.median))
    }


def _steady_state(log: str) -> list[float]:
    """The steps of the commonest batch size."""
    by_tokens = defaultdict(list)
    for tokens, milliseconds in _steps(log):
        by_tokens[tokens].append(milliseconds)
    size = max(by_tokens, key=lambda n: (n >= 0, len(by_tokens[n]), n), default=0)
    return by_tokens[size]


def _steps(log: str) -> Iterator[tuple[float, float]]:
    idle = set()
    for line in (line for line in log.splitlines() if "prev_device_step_time" in line):
        fields = dict(re.findall(rf"\b(\w+)'? ?[=:] ?({_DECIMAL})", line))
        rank, step = fields.get("global_rank"), float(fields.get("iter", 0))
        if fields.get("num_scheduled_requests") == "0":
            idle.add((rank, step))
        # A line gives the time of the step before, and an idle step's is only a wait.
        is_work = step >= _WARM_UP_STEPS and (rank, step - 1) not in idle
        if is_work and "prev_device_step_time" in fields:
            tokens = float(fields.get("num_generation_tokens", -1))
            yield tokens, float(fields["prev_device_step_time"])
