"""The tensors of a checkpoint, from the headers of its safetensors files."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from testyard.core.model.errors import Source, UsageError
from testyard.fit.sizes.config import Config

_MAX_HEADER = 100_000_000  # the format's own limit
_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version "
_Extent = Annotated[int, Meta(ge=0, le=1 << 62)]


class Tensor(Struct, frozen=True):
    dtype: str
    shape: Annotated[tuple[_Extent, ...], Meta(max_length=16)]
    data_offsets: tuple[_Extent, _Extent]

    @property
    def bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


def read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    """Nothing unless the whole checkpoint is at hand. An index's `total_size` may well be wrong."""
    tensors: dict[str, Tensor] = {}
    for file in _files(folder, name):
        if (found := read_header(folder / file, f"{name}/{file}")) is None:
            return {}
        tensors |= found
    return tensors


def _files(folder: Path, name: str) -> list[str]:
    """A folder may hold the same weights twice, in two layouts or precisions."""
    if (folder / _INDEX).is_file():
        index = Config.read(folder / _INDEX, f"{name}/{_INDEX}")
        files = set(map(str, index.part("weight_map").values.values()))
        if any("/" in file or "\0" in file for file in files):
            raise index.wrong("weight_map", "the names of files beside it")
        if files:
            return sorted(files)
    names = sorted(path.name for path in folder.glob("*.safetensors"))
    if "model.safetensors" in names:
        return ["model.safetensors"]
    names = [one for one in names if not one.startswith("adapter")]
    for one in names:
        if shard := re.fullmatch(r"(.*)-\d+-of-(\d+)\.safetensors", one):
            ending = f"-of-{shard[2]}.safetensors"
            shards = [n for n in names if n.startswith(f"{shard[1]}-") and n.endswith(ending)]
            return shards if len(shards) >= int(shard[2]) else []
    return names


def read_header(path: Path, name: str) -> dict[str, Tensor] | None:
    """None if the file has not been downloaded."""

    def damaged(what: str) -> UsageError:
        fix = "Download it again, or remove it to size the model from its config.json."
        return UsageError(f"not a sound safetensors file: {what}", fix, Source(name))

    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if (start := file.read(8)) == _LFS_POINTER:
                return None
            length = int.from_bytes(start, "little")
            data = path.stat().st_size - 8 - length
            if data < 0 or length > _MAX_HEADER:
                limit = "the file holds" if data < 0 else "the format allows"
                raise damaged(f"its header claims more bytes than {limit}")
            fields = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        decode = msgspec.json.Decoder(Tensor).decode
        tensors = {key: decode(raw) for key, raw in fields.items()}
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}", source=Source(name)) from None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise damaged("its header is no JSON table of tensors") from None
    reached = 0
    for begin, end in sorted(tensor.data_offsets for tensor in tensors.values()):
        if not reached <= begin <= end:
            raise damaged("its tensors overlap")
        reached = end
    if reached > data:
        raise damaged(f"it ends {reached - data:,} bytes before its last tensor does")
    return tensors
