"""The versions that matter most in an environment, each with the place that decides it."""

import re
from dataclasses import dataclass

from testyard.images.environment import Environment, Install, Package
from testyard.images.facts import Facts, cuda_of
from testyard.images.pyproject import holds
from testyard.images.text import Text
from testyard.model.errors import Source

_ORDER = ("base", "cuda", "python", "torch", "torchvision", "torchaudio", "triton", "tensorrt")
_INDEX = re.compile(r"(?:^|/whl/(?:[a-z]+/)?)(cu1\d\d)(?:/|$)")


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    source: Source
    from_base: bool = False


def index_cuda(index: Text) -> Text | None:
    """The CUDA that a wheel index serves, told by its path."""
    found = _INDEX.search(index)
    return found and index.group(found, 1)


def wanted(install: Install) -> list[Package]:
    return [one for one in install.packages if holds(one.marker, install.python)]


def pins_of(environment: Environment, facts: Facts) -> list[Pin]:
    pins = {}
    if base := environment.base:
        pins["base"] = Pin("base", base.shown, base.cut(base.rfind(":") + 1).at(0))
        pins |= {k: Pin(k, str(v), v.source, True) for k, v in facts.image(base).items()}
    for toolkit in environment.toolkits:
        pins["cuda"] = Pin("cuda", cuda_of(toolkit) or toolkit.shown, toolkit.source)
    for python in environment.pythons:
        pins |= {"python": Pin("python", python.shown, python.source)} if python.known else {}
    for install in environment.installs:
        for package in wanted(install):
            name = re.sub(r"-cu\d+$", "", package.name)
            is_kept = name in pins and (package.version == "unpinned" or not package.exact)
            if name not in _ORDER[3:] or package.is_constraint:
                continue
            if not is_kept or pins[name].version == "unpinned":
                pins[name] = Pin(name, package.version, package.source)
            for cuda in filter(None, map(index_cuda, install.indexes)):
                pins["wheels"] = Pin("wheels", str(cuda), cuda.source)
    return [pins[name] for name in (*_ORDER, "wheels") if name in pins]
