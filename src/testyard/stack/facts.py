"""What is known of torch releases, base images and CUDA drivers. A project's own rows win."""

import csv
import re
from collections.abc import Iterator
from importlib.resources import files

from msgspec import convert
from packaging.version import Version

from testyard.stack.settings import CudaRelease, StackSettings, TorchRelease
from testyard.stack.text import Text
from testyard.worker.ids import matches_name

COMPILED = ("torchvision", "torchaudio", "torchcodec", "xformers")  # against one torch
COMPANIONS = (*COMPILED, "triton")

_LISTS = (*COMPANIONS, "cuda")
_NGC = r"(?:^|/)nvidia/(pytorch|tritonserver|cuda-dl-base|tensorrt):(\d\d\.\d\d)(?!\d)"
_IN_NAME = {
    "cuda": r"(?:(?:^|/)cuda:|cuda[-_]?)(1\d\.\d)(?!\d)|(?<![a-z])cu(?:da)?(1\d\d)(?!\d)",
    "torch": r"(?:pytorch:|torch[-_]?)([12]\.\d+\.\d+)",
    "python": r"(?:(?:^|/)python:|(?<![a-z])py(?:thon)?)(3\.\d+)",
    "tensorrt": r"(?<![a-z])trt(\d+(?:\.\d+)+)",
}


def version_of(text: str) -> Version | None:
    try:
        return Version(text)
    except ValueError:
        return None


def cuda_of(text: str) -> str | None:
    """As `12.8`, from `cu128`, `128`, `12-8` or `12.8.1`; as `12`, from `cu12` or `12x`."""
    found = re.fullmatch(r"(?:cu(?:da)?)?(1\d)(?:[.-]?(\d)(?:\.\d+)*|\.?x)?", text)
    return found and ".".join(filter(None, found.groups()))


def requires_torch(name: str, version: str) -> bool:
    """Whether that release's metadata names its torch, so that a resolver keeps them in step."""
    return name != "torchcodec" and (name, version) != ("torchaudio", "2.11.0")


def needs_same_minor(name: str, version: str) -> bool:
    """Whether its import refuses a torch for another minor version of CUDA."""
    return name == "torchaudio" and Version(version) < Version("2.11.1")


def _rows(name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(files(__package__).joinpath(name).read_text().splitlines())


class Facts:
    def __init__(self, settings: StackSettings) -> None:
        shipped = (
            convert({k: v.split() if k in _LISTS else v for k, v in row.items()}, TorchRelease)
            for row in _rows("torch.csv")
        )
        releases = {Version(one.version): one for one in (*shipped, *settings.torch)}
        self.torch = dict(sorted(releases.items()))
        drivers = (*(CudaRelease(**row) for row in _rows("cuda.csv")), *settings.cuda)
        self.cuda = {one.version: one for one in drivers}
        self._ngc = {row.pop("release"): row for row in _rows("ngc.csv")}
        self._images = settings.images

    def owners(self, name: str) -> dict[str, list[TorchRelease]]:
        """The known versions of a companion, newest first, with the torches that each goes with."""
        found: dict[str, list[TorchRelease]] = {}
        for release in self.torch.values():
            for version in getattr(release, name):
                found.setdefault(version, []).append(release)
        return {version: found[version] for version in sorted(found, key=Version, reverse=True)}

    def pypi_build(self, name: str, version: str) -> str:
        """The CUDA of a companion's wheel on PyPI, or `cpu`. It is empty if unknown."""
        number = Version(version)
        if name == "torchcodec" and number < Version("0.14"):
            return "cpu"
        if name == "xformers" and number >= Version("0.0.36"):
            return ""  # It holds no compiled code.
        cuda = next((one.default_cuda for one in self.owners(name).get(version, ())), "")
        return cuda if needs_same_minor(name, version) else cuda.partition(".")[0]

    def image(self, name: Text) -> dict[str, Text]:
        """Those of cuda, torch, python and tensorrt that an image is known to hold."""
        own = next((one for one in self._images if matches_name(one.name, name)), None)
        if own:
            values = {key: getattr(own, key) for key in _IN_NAME}
            return {key: Text(value, name.source) for key, value in values.items() if value}
        found = {}
        if (ngc := re.search(_NGC, name)) and ngc[2] in self._ngc:
            keys = _IN_NAME if ngc[1] == "pytorch" else ("cuda",)
            row, source = self._ngc[ngc[2]], name.at(ngc.start(2))
            found = {key: Text(row[key], source) for key in keys if row[key]}
        for key, pattern in _IN_NAME.items():
            if match := re.search(pattern, name):
                value = name.group(match, match.lastindex or 0)
                found[key] = Text(cuda_of(value) or "", value.source) if key == "cuda" else value
        return found

    def unknown_release(self, name: Text) -> bool:
        """Whether it is an image that the table is meant for, but lacks."""
        return re.search(_NGC, name) is not None and not self.image(name)
