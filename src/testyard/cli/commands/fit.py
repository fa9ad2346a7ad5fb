import sys
from pathlib import Path
from typing import Any

import click

from testyard.cli import options

_COUNT = click.IntRange(1, 10_000)


@click.command("fit")
@click.option("--model", metavar="DIR", help="A folder, or a name in the Hugging Face cache.")
@click.option("--serving-config", metavar="FILE", help="Take the workers from this file.")
@click.option("--gpu", metavar="NAME", required=True, help="A pool, or a GPU model's name.")
@click.option("--gpus", metavar="N", type=_COUNT, default=1, help="How many GPUs there are.")
@click.option("--workers", "count", metavar="N", type=_COUNT, help="How many copies are loaded.")
@click.option("--tp", metavar="N", type=_COUNT, help="Tensor parallel size of each worker.")
@click.option("--pp", metavar="N", type=_COUNT, help="Pipeline parallel size of each worker.")
@click.option("--layers", metavar="N", type=_COUNT, help="Override the number of layers.")
@click.option("--tokens", metavar="N", type=click.IntRange(1, 1 << 40), help="The KV cache's size.")
@click.option("--dtype", metavar="TYPE", help="The weights' type, such as bfloat16 or fp8.")
@click.option("--kv-dtype", metavar="TYPE", help="The KV cache's type. Default: the model's.")
@click.option("--attn-backend", metavar="NAME", help="Check that the GPU supports this backend.")
@options.site
@options.json_flag
def command(
    serving_config: str | None, gpu: str, gpus: int, site: str | None, as_json: bool, **keys: Any
) -> None:
    """Say whether a model fits on some GPUs. Exits with 1 if it cannot."""
    from testyard.core.report.as_json import document
    from testyard.core.workspace.project import Project
    from testyard.features import features_of, read_config
    from testyard.fit.assessment import Fit, assess
    from testyard.fit.command import WorkerOptions, demand_of, fit_fields, fit_lines, gpus_named
    from testyard.fit.remedies import other_pools, remedies, table_gpus

    config = read_config(Project(Path.cwd()).root, Path(site).absolute() if site else None)
    hardware = gpus_named(gpu, gpus, config.pools)
    demand = demand_of(features_of(config).requirements, serving_config, WorkerOptions(**keys))
    found, ways = assess(demand, hardware), []
    if found.verdict is Fit.CANNOT_FIT:
        places = other_pools(config.pools, hardware) or table_gpus(hardware)
        ways = remedies(demand, hardware, places)
    if as_json:
        click.echo(document(**fit_fields(demand, hardware, found, ways)))
    else:
        click.echo("\n".join(fit_lines(demand, found, ways)))
    sys.exit(1 if found.verdict is Fit.CANNOT_FIT else 0)
