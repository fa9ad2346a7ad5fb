"""Asks the tests' interpreter and the driver what is installed, and holds that against the pins."""

import subprocess
from collections.abc import Iterator

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.stack.facts import COMPANIONS, Facts, cuda_of, version_of
from testyard.stack.inventory import Inventory, Pin, pins_of
from testyard.worker.gpus import driver_version

_SECONDS = 120  # torch can take long to load from a network file system
_MARK = "testyard-installed "
_PROBE = f"""
import json, platform
from importlib import metadata
found = dict(python=platform.python_version(), packages=dict())
for name in {("torch", *COMPANIONS, "tensorrt")}:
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


def live_diagnostics(
    installed: Installed, python: str, inventory: Inventory
) -> Iterator[Diagnostic]:
    """Several stacks may stand side by side, so agreeing with any one of them is enough."""
    environments = [build.image for build in inventory.builds]
    environments += [setup.environment for setup in inventory.setups]
    pins = [pin for one in environments for pin in pins_of(one, inventory.facts)]
    cudas = [pin for pin in pins if pin.name in ("wheels", "cuda") and cuda_of(pin.version)]
    torch, here = installed.packages.get("torch"), Source(python)
    if installed.torch_error:
        message = f"torch {torch} cannot be imported: {installed.torch_error}"
        yield Diagnostic("live-torch", Level.ERROR, here, message)
    elif torch and not installed.torch_cuda and not installed.torch_hip:
        message = f"torch {torch} is built for the CPU only, so no test can use a GPU"
        if cudas:
            message += f", but {cudas[0].source} asks for CUDA {cuda_of(cudas[0].version)}"
        level = Level.ERROR if cudas or installed.driver else Level.WARNING
        yield Diagnostic("live-cpu-torch", level, here, message)
    elif not torch and (pinned := [pin for pin in pins if pin.name == "torch"]):
        message = f"torch is not installed, but {pinned[0].source} asks for it"
        yield Diagnostic("live-torch", Level.WARNING, here, message)
    if cuda := cuda_of(installed.torch_cuda or ""):
        yield from _driver(installed, cuda, inventory.facts, here)
        if cudas and not any((cuda_of(pin.version) or "")[:2] == cuda[:2] for pin in cudas):
            message = f"torch {torch} is for CUDA {cuda}, but {cudas[0].source} asks for "
            message += str(cuda_of(cudas[0].version))
            yield Diagnostic("live-drift", Level.ERROR, here, message)
    for name, version in installed.packages.items():
        asked = [pin for pin in pins if pin.name == name and pin.version != "unpinned"]
        if asked and not any(_agrees(pin, version) for pin in asked):
            message = f"{name} is {version}, but {asked[0].source} asks for {asked[0].version}"
            yield Diagnostic("live-drift", Level.WARNING, here, message)
    yield from _companions(installed, inventory.facts, here)


def _agrees(pin: Pin, version: str) -> bool:
    text = f"=={pin.version}" if pin.version[0].isdigit() else pin.version
    try:
        return SpecifierSet(text).contains(version, prereleases=True)
    except ValueError:  # a pin that depends on something unknown
        return True


def _driver(installed: Installed, cuda: str, facts: Facts, here: Source) -> Iterator[Diagnostic]:
    if not installed.driver:
        message = "nvidia-smi names no driver, so none was held against torch's CUDA"
        yield Diagnostic("live-driver", Level.NOTE, here, message)
        return
    # The floor follows the major, so a release that the table lacks still has one.
    kin = [one for version, one in facts.cuda.items() if version[:2] == cuda[:2]]
    driver, exact = Version(installed.driver), facts.cuda.get(cuda)
    floor = (exact or kin[0]).min_driver if kin else None
    if floor is None:
        message = f"CUDA {cuda} is not in the table. Add it under [[stack.cuda]]"
        yield Diagnostic("unknown-version", Level.NOTE, here, message)
    elif driver < Version(floor):
        message = (
            f"the driver is {installed.driver}, but torch's CUDA {cuda} needs {floor} or newer"
        )
        message += ". Torch still sees a GPU, as compatibility libraries allow" * installed.sees_gpu
        level = Level.WARNING if installed.sees_gpu else Level.ERROR
        yield Diagnostic("live-driver", level, here, message)
    elif exact and exact.toolkit_driver and driver < Version(exact.toolkit_driver):
        message = (
            f"the driver is {installed.driver}, older than the {exact.toolkit_driver} that came "
            f"with CUDA {cuda}: kernels compiled from PTX at run time may fail"
        )
        yield Diagnostic("live-driver", Level.WARNING, here, message)


def _companions(installed: Installed, facts: Facts, here: Source) -> Iterator[Diagnostic]:
    public = {name: version.partition("+")[0] for name, version in installed.packages.items()}
    torch = version_of(public.get("torch", ""))
    release = facts.torch.get(torch) if torch else None
    for name in COMPANIONS if release else ():
        takes = getattr(release, name)
        if takes and public.get(name) in facts.owners(name).keys() - takes:
            message = f"{name} is {public[name]}, but torch {torch} takes {' or '.join(takes)}"
            # These two are often built from source, for whichever torch is there.
            level = Level.WARNING if name in ("triton", "xformers") else Level.ERROR
            yield Diagnostic("torch-companion", level, here, message)
