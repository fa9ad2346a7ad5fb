"""Holds what is really installed against the pins and the fact tables."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from testyard.checks.finding import Finding, Level
from testyard.core.model.errors import Source
from testyard.core.workspace.installed import Installed
from testyard.stack.facts import Facts, cuda_of, version_of
from testyard.stack.pins import Pin, pins_of
from testyard.stack.survey import Survey


def live_findings(installed: Installed, python: str, survey: Survey) -> Iterator[Finding]:
    """Several stacks may stand side by side, so agreeing with any one of them is enough."""
    environments = [build.image for build in survey.builds]
    environments += [setup.environment for setup in survey.setups]
    pins = [pin for one in environments for pin in pins_of(one, survey.facts)]
    cudas = [pin for pin in pins if pin.name in ("wheels", "cuda") and cuda_of(pin.version)]
    torch, here = installed.packages.get("torch"), Source(python)
    if installed.torch_error:
        message = f"torch {torch} cannot be imported: {installed.torch_error}"
        yield Finding("live-torch", Level.ERROR, here, message)
    elif torch and not installed.torch_cuda and not installed.torch_hip:
        message = f"torch {torch} is built for the CPU only, so no test can use a GPU"
        if cudas:
            message += f", but {cudas[0].source} asks for CUDA {cuda_of(cudas[0].version)}"
        level = Level.ERROR if cudas or installed.driver else Level.WARNING
        yield Finding("live-cpu-torch", level, here, message)
    elif not torch and (pinned := [pin for pin in pins if pin.name == "torch"]):
        message = f"torch is not installed, but {pinned[0].source} asks for it"
        yield Finding("live-torch", Level.WARNING, here, message)
    if cuda := cuda_of(installed.torch_cuda or ""):
        yield from _driver(installed, cuda, survey.facts, here)
        if cudas and not any((cuda_of(pin.version) or "")[:2] == cuda[:2] for pin in cudas):
            message = f"torch {torch} is for CUDA {cuda}, but {cudas[0].source} asks for "
            yield Finding("live-drift", Level.ERROR, here, f"{message}{cuda_of(cudas[0].version)}")
    for name, version in installed.packages.items():
        asked = [pin for pin in pins if pin.name == name and pin.version != "unpinned"]
        if asked and not any(_agrees(pin, version) for pin in asked):
            message = f"{name} is {version}, but {asked[0].source} asks for {asked[0].version}"
            yield Finding("live-drift", Level.WARNING, here, message)
    yield from _companions(installed, survey.facts, here)


def _agrees(pin: Pin, version: str) -> bool:
    text = f"=={pin.version}" if pin.version[0].isdigit() else pin.version
    try:
        return SpecifierSet(text).contains(version, prereleases=True)
    except ValueError:  # a pin that depends on something unknown
        return True


def _driver(installed: Installed, cuda: str, facts: Facts, here: Source) -> Iterator[Finding]:
    if not installed.driver:
        message = "nvidia-smi names no driver, so none was held against torch's CUDA"
        yield Finding("live-driver", Level.NOTE, here, message)
        return
    # The floor follows the major, so a release that the table lacks still has one.
    kin = [one for version, one in facts.cuda.items() if version[:2] == cuda[:2]]
    driver, exact = Version(installed.driver), facts.cuda.get(cuda)
    floor = (exact or kin[0]).min_driver if kin else None
    if floor is None:
        message = f"CUDA {cuda} is not in the table. Add it under [[stack.cuda]]"
        yield Finding("unknown-version", Level.NOTE, here, message)
    elif driver < Version(floor):
        message = (
            f"the driver is {installed.driver}, but torch's CUDA {cuda} needs {floor} or newer"
        )
        message += ". Torch still sees a GPU, as compatibility libraries allow" * installed.sees_gpu
        yield Finding(
            "live-driver", Level.WARNING if installed.sees_gpu else Level.ERROR, here, message
        )
    elif exact and exact.toolkit_driver and driver < Version(exact.toolkit_driver):
        message = (
            f"the driver is {installed.driver}, older than the {exact.toolkit_driver} that came "
            f"with CUDA {cuda}: kernels compiled from PTX at run time may fail"
        )
        yield Finding("live-driver", Level.WARNING, here, message)


def _companions(installed: Installed, facts: Facts, here: Source) -> Iterator[Finding]:
    public = {name: version.partition("+")[0] for name, version in installed.packages.items()}
    torch = version_of(public.get("torch", ""))
    release = facts.torch.get(torch) if torch else None
    for name in ("torchvision", "torchaudio", "triton") if release else ():
        known = {version for one in facts.torch.values() for version in getattr(one, name)}
        takes = getattr(release, name)
        if takes and public.get(name) in known - set(takes):
            message = f"{name} is {public[name]}, but torch {torch} takes {' or '.join(takes)}"
            level = Level.WARNING if name == "triton" else Level.ERROR
            yield Finding("torch-companion", level, here, message)
