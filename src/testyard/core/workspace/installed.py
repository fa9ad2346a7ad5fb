"""Asks the tests' interpreter and the driver what is really there."""

import subprocess

import msgspec

from testyard.worker.gpus import driver_version

_SECONDS = 120  # torch can take long to load from a network file system
_MARK = "testyard-installed "
_PROBE = f"""
import json, platform
from importlib import metadata
found = dict(python=platform.python_version(), packages=dict())
for name in ("torch", "torchvision", "torchaudio", "triton", "tensorrt"):
    try:
        found["packages"][name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        pass
try:
    import torch
    found["packages"]["torch"] = str(torch.__version__)
    found.update(torch_cuda=torch.version.cuda, torch_hip=getattr(torch.version, "hip", None))
except Exception as error:
    if "torch" in found["packages"]:
        found["torch_error"] = str(error)[:300] or type(error).__name__
try:
    found["sees_gpu"] = bool(torch.cuda.is_available())
except Exception:
    pass
print("\\n{_MARK}" + json.dumps(found))
"""


class Installed(msgspec.Struct, frozen=True):
    python: str
    packages: dict[str, str]
    torch_cuda: str | None = None
    torch_hip: str | None = None
    torch_error: str | None = None
    sees_gpu: bool = False
    driver: str | None = None


def probe(python: str) -> Installed | None:
    """None if the interpreter gives no answer."""
    try:
        done = subprocess.run(
            [python, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    _, mark, answer = done.stdout.decode(errors="replace").rpartition(_MARK)
    if not mark:
        return None
    installed = msgspec.json.decode(answer.partition("\n")[0], type=Installed)
    return msgspec.structs.replace(installed, driver=driver_version())
