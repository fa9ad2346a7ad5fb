"""Nodes to keep away from."""

import time

from testyard.core.model.run import Attempt, AttemptState
from testyard.core.store.runs import Runs

AVOIDED_FOR = 3600
_FAULTS_ALLOWED = 1


def avoided_nodes(runs: Runs) -> dict[str, str]:
    """Those that have failed again and again of late, each with its last fault."""
    faults = runs.faults_by_node(since=time.time() - AVOIDED_FOR)
    return {node: reasons[-1] for node, reasons in faults.items() if len(reasons) > _FAULTS_ALLOWED}


def nodes_tried(attempts: list[Attempt]) -> set[str]:
    """Where a shard has lost attempts: the node at fault if that is known, and else all."""
    lost = (attempt for attempt in attempts if attempt.state is AttemptState.LOST)
    return {node for attempt in lost if (node := attempt.faulty_node or attempt.node)}
