"""What a script's place, name and text say of its tier and its hardware."""

import re
from pathlib import Path, PurePosixPath

from msgspec import Struct

from testyard.core.config.entries import read_script
from testyard.core.config.files import read_text
from testyard.core.model.gpus import find_gpu

_GPU_LIKE = re.compile(r"(a|b|h|l|v|gb|gh|mi|rtx)\d{2,4}[a-z]?", re.IGNORECASE)
# With a fallback, as in "${CUDA_VISIBLE_DEVICES:-0,1}", a script takes the GPUs that it is given.
_DEVICES = re.compile(
    r"""^[^#\n]*?\bCUDA_VISIBLE_DEVICES=["']?(?P<fallback>\$\{CUDA_VISIBLE_DEVICES:?[-=]["']?)?"""
    r"(?P<numbers>[0-9]{1,3}(?:, ?[0-9]{1,3})*)",
    re.MULTILINE,
)


class ScriptFile(Struct, frozen=True):
    path: PurePosixPath  # in the project
    declared: int | None  # by GPU_COUNT
    named: int | None  # the GPUs that it takes for its CUDA_VISIBLE_DEVICES to be valid
    picks_devices: bool

    @property
    def gpus(self) -> int:
        return max((one for one in (self.declared, self.named) if one is not None), default=1)


def read_script_file(root: Path, path: PurePosixPath) -> ScriptFile:
    settings = list(_DEVICES.finditer(read_text(root / path, str(path))))
    numbers = [int(number) for one in settings for number in one["numbers"].split(",")]
    return ScriptFile(
        path=path,
        declared=read_script(root / path, str(path)).gpus,
        named=max(numbers) + 1 if numbers else None,
        picks_devices=any(not one["fallback"] for one in settings),
    )


def tier_of(path: PurePosixPath) -> str:
    found = re.match(r"(L[0-9]+)_", path.name)
    return found[1] if found else ""


def hardware_of(folder: PurePosixPath) -> str:
    """The innermost folder that is named after a GPU."""
    names = reversed(folder.parts)
    return next((name for name in names if find_gpu(name) or _GPU_LIKE.fullmatch(name)), "")
