"""Reads metrics from what a client and the generation workers printed.

`role` picks the figures out of the output, and `benchmark` makes metrics of them. The planner takes
the metrics' names from here.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
_DONE, _FAILED, _ALARM = "Successful requests", "Failed requests", "!FAILED REQUESTS!"
_STEP_TIME = "prev_device_step_time"
_LABELS = (_DONE, _FAILED, *(KNOWN[name].label for name in (*STANDARD, ACCEPTED_LENGTH)))
_OF_A_STEP = {"iter", "global_rank", "num_scheduled_requests", "num_generation_tokens", _STEP_TIME}


class Unusable(Exception):
    """The message completes the client's name."""


def figures_in(output: str, mask: Callable[[str], str]) -> str:
    """All that is read of these whole lines. Only what is no number goes through the mask."""
    lines = [_ALARM] * (_ALARM in output)
    lower = output.lower()
    for label in (label for label in _LABELS if label.lower() in lower):
        words = _words_after(output, label)
        lines += (f"{label}: {w if re.fullmatch(_DECIMAL, w) else mask(w)}" for w in words)
    for line in (line for line in output.splitlines() if _STEP_TIME in line):
        fields = (f"{name} = {to}" for name, to in _fields(line).items() if name in _OF_A_STEP)
        lines.append(", ".join([_STEP_TIME, *fields]))
    return "".join(f"{line}\n" for line in lines)


def read_metrics(output: str, wanted: Iterable[str], requests: int) -> dict[str, float]:
    done = _counts(output, _DONE)[:1]
    if failed := max([0, *_counts(output, _FAILED), *(requests - n for n in done)]):
        raise Unusable(f"had {failed} of {requests} requests fail")
    if _ALARM in output:
        raise Unusable("had requests fail")
    found = {name: _number(output, KNOWN[name].label) for name in wanted}
    if missing := [name for name, value in found.items() if value is None]:
        more = f", nor {len(missing) - 1} more metrics" if missing[1:] else ""
        raise Unusable(f'printed no number for "{KNOWN[missing[0]].label}"{more}')
    if found.get("total_token_throughput") == 0:  # which, as a baseline, would pass anything
        raise Unusable("measured no tokens")
    return {name: value for name, value in found.items() if value is not None}


def _counts(output: str, label: str) -> list[int]:
    """One that cannot be read may hide a failure."""
    words = _words_after(output, label)
    if odd := [word for word in words if not re.fullmatch(r"\d{1,15}(\.0+)?", word)]:
        raise Unusable(f'printed {odd[0][:40]!r} for "{label}", which is no count')
    return [int(float(word)) for word in words]


def _number(output: str, label: str) -> float | None:
    first = next(iter(_words_after(output, label)), "")
    return float(first) if re.fullmatch(_DECIMAL, first) else None


def _words_after(output: str, label: str) -> list[str]:
    """The label follows no other word, since "Peak output token throughput" is another metric."""
    return re.findall(rf"(?<![a-z] )\b{re.escape(label)}:[ \t]*(\S*)", output, re.IGNORECASE)


def read_step_times(logs: Iterable[str]) -> dict[str, float]:
    """Each worker's mean and median in the steady state, averaged over the workers."""
    workers = [_steady_state(log) for log in logs]
    if not all(workers):
        raise Unusable("logged no prev_device_step_time; it needs print_iter_log: true")
    if not all(map(statistics.median, workers)):  # which would beat any baseline
        raise Unusable("logged a prev_device_step_time of 0")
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
    for line in (line for line in log.splitlines() if _STEP_TIME in line):
        fields = _fields(line)
        rank, step = fields.get("global_rank"), float(fields.get("iter", 0))
        if fields.get("num_scheduled_requests") == "0":
            idle.add((rank, step))
        # A line gives the time of the step before, and an idle step's is only a wait.
        is_work = step >= _WARM_UP_STEPS and (rank, step - 1) not in idle
        if is_work and _STEP_TIME in fields:
            tokens = float(fields.get("num_generation_tokens", -1))
            yield tokens, float(fields[_STEP_TIME])


def _fields(line: str) -> dict[str, str]:
    return dict(re.findall(rf"\b(\w+)'? ?[=:] ?({_DECIMAL})", line))
