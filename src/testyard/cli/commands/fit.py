import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from testyard.cli import options

if TYPE_CHECKING:
    from testyard.core.config.catalog import Catalog
    from testyard.fit.demand import Capabilities, Demand, Gpus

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
    from testyard.features import read_config
    from testyard.fit.assessment import Fit, assess
    from testyard.fit.remedies import other_pools, remedies, table_gpus
    from testyard.fit.report import fit_fields, fit_lines

    catalog = read_config(Project(Path.cwd()).root, Path(site).absolute() if site else None)
    hardware = _gpus(catalog, gpu, gpus)
    demand = _demand(catalog, serving_config, {key: to for key, to in keys.items() if to})
    found, ways = assess(demand, hardware), []
    if found.verdict is Fit.CANNOT_FIT:
        places = other_pools(catalog.pools, hardware) or table_gpus(hardware)
        ways = remedies(demand, hardware, places)
    if as_json:
        click.echo(document(**fit_fields(demand, hardware, found, ways)))
    else:
        click.echo("\n".join(fit_lines(demand, found, ways)))
    sys.exit(1 if found.verdict is Fit.CANNOT_FIT else 0)


def _gpus(catalog: "Catalog", name: str, number: int) -> "Gpus":
    from testyard.core.model.errors import UsageError, suggest
    from testyard.core.model.gpus import find_gpu, gpu_models
    from testyard.fit.demand import Gpus, gpus_in

    pools = {key: pool for key, pool in catalog.pools.items() if pool.has_gpus}
    if name in pools:
        return gpus_in(pools[name], number)
    if model := find_gpu(name):
        return Gpus(number, model.name, model.memory, model.compute_capability)
    names = [*pools, *(one.name for one in gpu_models())]
    kin = [one for one in names if one.lower().startswith(f"{name.lower()}-")]
    fix = f"{suggest(name, kin or names)} For another GPU, name a pool that gives gpu_memory."
    raise UsageError(f"there is no GPU or pool {name!r}", fix)


def _demand(catalog: "Catalog", serving_config: str | None, keys: dict[str, Any]) -> "Demand":
    from testyard.core.model.errors import UsageError
    from testyard.features import features_of
    from testyard.fit.demand import Demand
    from testyard.fit.requirements import check_dtypes, make_worker
    from testyard.fit.served_workers import read_served_workers
    from testyard.fit.size import UnknownSize
    from testyard.fit.sizes.shelf import FOLDERS, Shelf

    check_dtypes(keys)
    shelf = Shelf([Path.cwd(), *features_of(catalog).requirements.folders])
    served = read_served_workers(Path(serving_config), serving_config) if serving_config else [{}]
    workers = []
    for own in (one | keys for one in served):
        if not own.get("model"):
            raise UsageError("no model is named", "Give --model DIR.")
        if not shelf.find(own["model"]):
            fix = f"Give --model a folder with a config.json, or add its parent to {FOLDERS}."
            raise UsageError(f"the model {own['model']!r} is in no folder or cache here", fix)
        workers.append(make_worker(own, shelf))
        if isinstance(size := workers[-1].size, UnknownSize) and size.fault:
            raise size.fault
    return Demand(workers=tuple(workers), backends=_backends(catalog, serving_config))


def _backends(catalog: "Catalog", serving_config: str | None) -> "dict[str, Capabilities]":
    """Those of `[fit]`, or of a requirement for the same serving config."""
    from testyard.features import features_of

    for one in features_of(catalog).requirements.all if serving_config else ():
        path = one.serving_config and (catalog.root / one.serving_config.value).resolve()
        if path == Path(serving_config or "").resolve():
            return one.backends
    return features_of(catalog).requirements.backends
