"""The versions that matter most in an environment, each with the place that decides it."""

import re
from dataclasses import dataclass, replace

from testyard.core.model.errors import Source
from testyard.stack.environment import Environment, Install, Package, Setup
from testyard.stack.facts import Facts, cuda_of
from testyard.stack.pyproject import holds
from testyard.stack.survey import Survey
from testyard.stack.text import Text

_ORDER = ("base", "cuda", "python", "torch", "torchvision", "torchaudio", "triton", "tensorrt")
_INDEX = re.compile(r"(?:^|/)(cu1\d\d)(?:/|$)")


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    source: Source
    from_base: bool = False


@dataclass(frozen=True)
class Stack:
    kind: str  # image, job, cell or file
    name: str
    pins: tuple[Pin, ...]
    target: str | None = None
    built_by_ci: bool = False
    built_by: tuple[str, ...] = ()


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
    if tensorrt := environment.tensorrt:
        pins["tensorrt"] = Pin("tensorrt", str(tensorrt), tensorrt.source)
    for python in environment.pythons:
        pins |= {"python": Pin("python", python.shown, python.source)} if python.known else {}
    for install in environment.installs:
        for package in wanted(install):
            name = re.sub(r"-cu\d+$", "", package.name)
            is_kept = name in pins and (package.version == "unpinned" or not package.exact)
            if name not in _ORDER[3:] or package.is_constraint:
                continue
            if not is_kept or pins[name].version == "unpinned" != package.version:
                pins[name] = Pin(name, package.version, package.source)
            for cuda in filter(None, map(index_cuda, install.indexes)):
                pins["wheels"] = Pin("wheels", str(cuda), cuda.source)
    return [pins[name] for name in (*_ORDER, "wheels") if name in pins]


def stacks_of(survey: Survey) -> list[Stack]:
    """Every build, then whatever else pins CUDA or torch. Those that are alike are one."""
    stacks: dict[object, Stack] = {}
    for build in survey.builds:
        path, pins = build.request.dockerfile, tuple(pins_of(build.image, survey.facts))
        target = None if build.target.isdecimal() else build.target
        key = path, target, tuple((pin.name, pin.version) for pin in pins)
        old = stacks.get(key, Stack("image", path, pins, target))
        names = dict.fromkeys((*old.built_by, *(one.origin for one in build.origins if one.origin)))
        stacks[key] = replace(
            old, built_by_ci=old.built_by_ci or build.by_ci, built_by=tuple(names)
        )
    seen = {pin for stack in stacks.values() for pin in stack.pins}
    named = (
        Setup("file", one.name, one.value.source, Environment(one.value))
        for one in survey.assignments
        if one.is_image
    )
    for setup in (*survey.setups, *named):
        pins = tuple(pins_of(setup.environment, survey.facts))
        telling = {p for p in pins if p.name not in ("base", "python") and p.version != "unpinned"}
        if telling - seen:
            seen |= telling
            stacks[setup.name, pins] = Stack(setup.kind, setup.name, pins)
    return list(stacks.values())
