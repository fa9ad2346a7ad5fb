"""The layout of each case, as `perf plan` shows it to people and to scripts."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from click import style

from testyard.core.model.units import count
from testyard.core.report.text import one_line
from testyard.serving.model import Case


def case_lines(cases: Sequence[Case]) -> Iterator[str]:
    for case in cases:
        yield style(one_line(case.name), bold=True)
        gpus = f"{count(case.gpus_held, 'GPU')} held, {case.gpus_used} used"
        kinds = f" of {one_line(' or '.join(case.supported_gpus))}" * bool(case.supported_gpus)
        yield f"  {count(case.nodes, 'node')}{kinds}, {gpus}; model {one_line(case.model)}"
        for one in case.servers:
            size = f"{count(one.ranks, 'rank')} on {count(one.nodes, 'node')}"
            yield f"  {one.kind:<7} {one.count} x {size}"
        for client in case.clients:
            yield (
                f"  client  {client.name}: {count(client.requests, 'request')}, "
                f"{client.concurrency:,} at once, {client.isl:,} tokens in, {client.osl:,} out"
            )
        yield ""
    yield count(len(cases), "case")


def case_fields(case: Case) -> dict[str, Any]:
    return {
        "name": case.name,
        "id": case.id,
        "mode": case.mode,
        "model": case.model,
        "supported_gpus": case.supported_gpus,
        "gpus_per_node": case.gpus_per_node,
        "nodes": case.nodes,
        "gpus_held": case.gpus_held,
        "gpus_used": case.gpus_used,
        "requests": sum(one.requests for one in case.clients),
        "servers": [
            {"role": one.kind, "count": one.count, "ranks": one.ranks, "nodes": one.nodes}
            for one in case.servers
        ],
        "clients": [
            msgspec.structs.asdict(one) | {"requests": one.requests} for one in case.clients
        ],
    }
