"""What a package was built for, as its version, its address or its index says."""

import re
from urllib.parse import unquote

from msgspec import Struct

from testyard.stack.conda import cudas_of
from testyard.stack.environment import Install, Package
from testyard.stack.facts import COMPILED, cuda_of
from testyard.stack.text import Text

PYPI = "PyPI"

_DEVICE = re.compile(r"(?<![a-z])(?:cu(?:da)?(1\d(?:\.?\d)?)(?!\d)|(cpu|xpu|rocm)(?![a-z]))")
# As torch2.7, torch-2.7.0 or pt27. NGC's torch25.09 is no version of torch.
_TORCH = re.compile(
    r"(?:(?<![^/])torch-|(?<![a-z])(?:(?:py)?torch|pyt|pt)_?)"
    r"(?:([12]\.\d+)|([12]\d{1,3})(?!\.?\d))"
)


class Origin(Struct, frozen=True):
    device: str  # a CUDA such as 12.8 or 12, or cpu, xpu or rocm; PYPI while that depends on more
    where: str
    is_sole: bool = True  # pip does not look on PyPI as well


class TorchTag(Struct, frozen=True):
    """The torch that a wheel or a page is for."""

    text: Text
    series: tuple[str, ...]  # 210 may be 2.10 or 2.1.0


def torch_tag(text: Text) -> TorchTag | None:
    if not (found := _TORCH.search(text)):
        return None
    digits = found[2] or ""
    minors = (one for one in (digits[1:], digits[1:-1]) if one and int(one) < 20)
    series = (found[1],) if found[1] else tuple(f"{digits[0]}.{one}" for one in minors)
    return TorchTag(text.group(found, found.lastindex or 0), series) if series else None


def page_tag(index: Text) -> TorchTag | None:
    return torch_tag(_path_of(index))


def wheel_tag(package: Package) -> TorchTag | None:
    """A wheel's own name is believed before its folder's."""
    if package.name == "torch" or "none-any.whl" in package.text:
        return None
    return torch_tag(package.build or Text()) or torch_tag(_folder_of(package))


def _path_of(address: Text) -> Text:
    host = re.search(r"://[^/]*", address)
    return address.cut(host.end()) if host else address


def _folder_of(package: Package) -> Text:
    wheel = re.search(r"/[^/]*\.whl", package.text)
    return _path_of(package.text.cut(0, wheel.start())) if wheel else Text()


def _device(text: str) -> str | None:
    found = _DEVICE.search(unquote(text))
    return found and (found[2] or cuda_of(found[1]))


def indexes_of(package: Package, install: Install) -> list[Text]:
    """Those that may serve it. A page for one torch has extensions, but not PyTorch's packages."""
    is_extension = package.name not in ("torch", *COMPILED)
    shared = [one for one in install.indexes if bool(page_tag(one)) == is_extension]
    return [package.index] if package.index else shared


def origin_of(package: Package, install: Install) -> Origin | None:
    """None if it is unknown."""
    if device := _device(package.build or "") or _device(_folder_of(package)):
        return Origin(device, "")
    if package.is_conda:
        return _conda_origin(install) if package.name == "torch" else None
    if package.specifier is None or ".whl" in package.text:
        return None
    indexes = indexes_of(package, install)
    devices = {device: one for one in indexes if (device := _device(_path_of(one)))}
    if len(devices) == 1:
        ((device, index),) = devices.items()
        source = index.at(len(index) - 1)
        is_sole = install.hides_pypi or package.index is not None
        return Origin(device, f"by the index at {source}", is_sole)
    # PyPI has only the sources of extensions, which are then built for the torch that is there.
    is_mirrored = all(re.search(r"/simple/?$", one) and one.known for one in indexes)
    if not devices and is_mirrored and package.name in ("torch", *COMPILED):
        return Origin(PYPI, "on PyPI")
    return None


def _conda_origin(install: Install) -> Origin | None:
    """Only these two packages choose the build. Beside any other CUDA, torch may be for the CPU."""
    for package, version in cudas_of(install):
        if package.name == "pytorch-cuda":
            return Origin(str(version), f"by {version.source}")
    cpu = next((one for one in install.packages if one.name == "cpuonly"), None)
    return Origin("cpu", f"by {cpu.source}") if cpu else None
