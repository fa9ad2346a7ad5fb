"""What a pruning removed."""

from testyard.core.engine.pruning.pruner import Pruned
from testyard.core.model.units import count, format_size


def pruned_summary(pruned: Pruned) -> str:
    """Empty if nothing."""
    whose = f"the files of {count(len(pruned.runs), 'run')}" if pruned.runs else "unused files"
    parts = (
        pruned.paths and f"{whose} ({format_size(pruned.freed_bytes)})",
        pruned.image_tags and count(len(pruned.image_tags), "image tag"),
        pruned.results and f"the results of {count(len(pruned.results), 'run')}",
    )
    return ", ".join(part for part in parts if isinstance(part, str))
