"""The table of GPU models, which pools name, executors recognize and fit takes its sizes from.

Memory is the total that `nvidia-smi` prints, a little more than CUDA offers. A GB10 shares the
host's memory, so its figure is CUDA's.
"""

import csv
import re
from functools import cache
from importlib.resources import files

from msgspec import Struct

from testyard.core.model.units import MIB, Bytes


class GpuModel(Struct, frozen=True):
    name: str
    product: str  # as the driver calls it, without "NVIDIA"
    memory: Bytes
    compute_capability: str | None


@cache
def gpu_models() -> list[GpuModel]:
    rows = csv.reader(files(__package__).joinpath("gpus.csv").read_text().splitlines()[1:])
    return [
        GpuModel(name, product, Bytes(int(mib) * MIB), capability or None)
        for name, product, mib, capability in rows
    ]


@cache
def find_gpu(name: str) -> GpuModel | None:
    wanted = _plain(name)
    return next((m for m in gpu_models() if wanted in (_plain(m.name), _plain(m.product))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("nvidia")
