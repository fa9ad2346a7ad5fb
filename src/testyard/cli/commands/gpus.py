import os
import sys
from typing import TYPE_CHECKING

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.worker.gpus import Gpu


@click.command("gpus")
@options.json_flag
def command(as_json: bool) -> None:
    """List this machine's GPUs, and the nodes that are avoided. Exits with 1 after a fault."""
    from testyard.core.report.as_json import document
    from testyard.core.report.text import one_line
    from testyard.worker import gpus

    try:
        found, error = gpus.probe(), None
    except gpus.ProbeError as failure:
        found, error = [], str(failure)
    visible = list(gpus.visible(found, os.environ).values())
    avoided = _avoided_nodes()
    if error:
        click.echo(f"error: {one_line(error)}", err=True)
    if as_json:
        rows = [{**vars(gpu), "visible": gpu in visible} for gpu in found]
        click.echo(document(gpus=rows, error=error, avoided_nodes=avoided))
    else:
        lines = [_describe(gpu, gpu in visible) for gpu in found]
        lines += [] if found or error else ["No NVIDIA GPU was found."]
        lines += [f"The node {node} is avoided: {why}" for node, why in avoided.items()]
        click.echo("\n".join(map(one_line, lines)))
    sys.exit(1 if error or any(gpu.fault for gpu in visible) else 0)


def _describe(gpu: "Gpu", is_visible: bool) -> str:
    facts = [
        gpu.mig and f"MIG {gpu.mig} {gpu.uuid}",
        f"{gpu.memory_mib:,} MiB" if gpu.memory_mib else "memory unknown",
        gpu.used_mib and f"{gpu.used_mib:,} MiB in use",
        gpu.compute_capability and f"compute capability {gpu.compute_capability}",
        gpu.driver and f"driver {gpu.driver}",
        not is_visible and "hidden by CUDA_VISIBLE_DEVICES",
        gpu.fault and f"FAULTY: {gpu.fault}",
    ]
    return f"{gpu.index}  {gpu.name}: {', '.join(str(fact) for fact in facts if fact)}"


def _avoided_nodes() -> dict[str, str]:
    from testyard.cli.context import CommandContext

    if not (context := CommandContext()).has_state:
        return {}
    from testyard.core.engine.reconciler import avoided_nodes
    from testyard.core.store.runs import Runs

    return avoided_nodes(Runs(context.database))
