"""What installing a project brings with it, by its `pyproject.toml` and `uv.lock`."""

import re
import tomllib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from testyard.stack.environment import Install, Package
from testyard.stack.files import Unreadable
from testyard.stack.requirements import parse_package
from testyard.stack.text import Text


@lru_cache(maxsize=16)
def _load(content: str) -> dict[str, Any]:
    return tomllib.loads(content)


class Pyproject:
    def __init__(self, text: Text) -> None:
        self._text = text
        try:
            values = _load(str(text))
        except tomllib.TOMLDecodeError:
            raise Unreadable("it is not valid TOML", text.at(0)) from None
        self._project = values.get("project", {})
        self._uv = values.get("tool", {}).get("uv", {})
        self._poetry = values.get("tool", {}).get("poetry", {}).get("dependencies", {})
        self.extras: dict[str, list[Any]] = self._project.get("optional-dependencies", {})
        self.groups: dict[str, list[Any]] = values.get("dependency-groups", {})

    def add_to(self, install: Install, sets: Collection[str], with_uv: bool) -> None:
        """`sets` names extras and dependency groups."""
        packages = self._packages("dependencies", self._project.get("dependencies", []))
        packages += self._poetry_pins()
        for name in sets:
            packages += self._packages(name, self.extras.get(name) or self.groups.get(name, []))
        if with_uv:
            key = "override-dependencies"
            overrides = self._packages(key, self._uv.get(key, []))
            wanted, overridden = {one.name for one in packages}, {one.name for one in overrides}
            packages = [one for one in packages if one.name not in overridden]
            packages += [replace(one, is_constraint=one.name not in wanted) for one in overrides]
            install.indexes += self._indexes({one.name for one in packages}, sets)
            install.resolves &= not overridden & {"torch", "torchvision", "torchaudio", "triton"}
        install.packages += packages

    def _located(self, value: str, key: str = "") -> Text:
        """tomllib keeps no positions, so look for the string after its key."""
        start = re.search(rf"""(?m)^["']?{re.escape(key)}["']?\s*=""", self._text) if key else None
        quoted = re.compile(rf"""(?m)^[^#\n]*?(["']){re.escape(value.partition('"')[0])}["'\\]""")
        found = quoted.search(self._text, start.start() if start else 0)
        return Text(value, self._text.at(found.start(1) if found else 0))

    def _packages(self, key: str, lines: list[Any]) -> list[Package]:
        found = (parse_package(self._located(one, key)) for one in lines if isinstance(one, str))
        return [package for package in found if package]

    def _poetry_pins(self) -> list[Package]:
        """Only exact ones: Poetry has a syntax of its own for ranges."""
        found = []
        for name, value in self._poetry.items():
            is_plain = isinstance(value, dict) and value.keys() <= {"version", "source", "extras"}
            version = value.get("version") if is_plain else value
            if isinstance(version, str) and re.fullmatch(r"(==)?\d+(\.\d+){2}(\+\w+)?", version):
                source = self._located(version, name).at(0)
                found.append(parse_package(Text(f"{name}=={version.lstrip('=')}", source)))
        return [package for package in found if package]

    def _indexes(self, names: set[str], sets: Collection[str]) -> list[Text]:
        indexes = self._uv.get("index", [])
        chosen = set()
        for name, sources in self._uv.get("sources", {}).items():
            for source in sources if isinstance(sources, list) else [sources]:
                only_for = source.get("extra") or source.get("group")
                marker = Marker(source["marker"]) if "marker" in source else None
                if canonicalize_name(name) in names and only_for in (None, *sets) and holds(marker):
                    chosen.add(source.get("index"))
        used = (one for one in indexes if not one.get("explicit") or one.get("name") in chosen)
        return [self._located(one["url"]) for one in used]


def holds(marker: Marker | None, python: str | None = None) -> bool:
    """On Linux for x86-64, whatever machine does the reading."""
    version = ".".join((python or "3.12").split(".")[:2])
    machine = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    versions = {"python_version": version, "python_full_version": f"{version}.0"}
    try:
        return marker is None or marker.evaluate(machine | versions)
    except (ValueError, KeyError):
        return False


def locked_versions(content: str) -> dict[str, str]:
    """From `uv.lock`, with the commit of what comes from git. A broken file locks nothing."""
    versions: dict[str, list[str]] = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        for package in _load(content)["package"]:
            commit = re.search(r"#([0-9a-f]{40})", str(package.get("source")))
            if found := f"{package.get('version', '')} {commit[1] if commit else ''}".strip():
                versions.setdefault(str(package["name"]), []).append(found)
    return {name: " or ".join(found) for name, found in versions.items()}
