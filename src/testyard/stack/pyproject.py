"""The requirements of a `pyproject.toml`, each with the source that uv takes it from."""

import posixpath
import re
import tomllib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace
from packaging.markers import Marker
from packaging.utils import canonicalize_name

from testyard.core.model.patterns import matches_path
from testyard.stack.environment import Install, Package
from testyard.stack.files import FileSystem
from testyard.stack.requirements import holds, parse_package, taken_from, with_overrides
from testyard.stack.text import Text
from testyard.stack.toml_values import is_true, read_toml, table
from testyard.stack.yaml_values import Node, items, mapping, scalar, strings

LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "pixi.lock")

_Set = tuple[str, str]  # "extra" or "group", and its name


class Pyproject:
    def __init__(self, text: Text, workspace: "Pyproject | None" = None) -> None:
        """A member of a uv workspace inherits the sources and indexes of its root."""
        values = read_toml(text)
        self._project = table(values, "project")
        self._uv = table(values, "tool", "uv")
        self._poetry = table(values, "tool", "poetry", "dependencies")
        self._sources: dict[str, Node] = dict(workspace._sources) if workspace else {}
        self._sources |= {canonicalize_name(k): v for k, v in table(self._uv, "sources").items()}
        self._indexes: list[dict[str, Node]] = [mapping(v) for v in items(self._uv.get("index"))]
        self._indexes += workspace._indexes if workspace else []
        self.required = _packages(self._project.get("dependencies"))
        self.extras = table(self._project, "optional-dependencies")
        self.groups = table(values, "dependency-groups")

    @classmethod
    def in_folder(cls, fs: FileSystem, folder: str) -> "Pyproject":
        text, above = fs.read(f"{folder}/pyproject.toml") or Text(), folder
        while above != (above := posixpath.dirname(above)):
            if root := fs.read(posixpath.join(above, "pyproject.toml")):
                workspace = cls(root)
                is_member = workspace._has_member(posixpath.relpath(folder, above))
                return cls(text, workspace if is_member else None)
        return cls(text)

    def _has_member(self, path: str) -> bool:
        def lists(key: str) -> bool:
            patterns = strings(table(self._uv, "workspace").get(key))
            return any(matches_path(posixpath.normpath(one), path) for one in patterns)

        return lists("members") and not lists("exclude")

    @property
    def default_groups(self) -> list[str]:
        """Those that `uv sync` installs unasked."""
        named = self._uv.get("default-groups", Text("dev"))
        return list(self.groups if named == "all" else strings(named))

    def add_to(
        self, install: Install, extras: Collection[str], groups: Collection[str], with_uv: bool
    ) -> None:
        packages = self.required + self._poetry_pins()
        chosen = self.chosen(extras, groups)
        packages += [package for listed in chosen.values() for package in listed]
        if with_uv:
            overrides = _packages(self._uv.get("override-dependencies"))
            packages = with_overrides(packages, overrides, install)
            packages = [self._sourced(one, chosen, install.python) for one in packages]
            limits = _packages(self._uv.get("constraint-dependencies"))
            packages += [replace(one, is_constraint=True) for one in limits]
            shared = (one for one in self._indexes if not is_true(one.get("explicit")))
            install.indexes += [scalar(one["url"]) for one in shared]
            for key in ("index-url", "extra-index-url", "find-links"):
                install.indexes += strings(self._uv.get(key))
            install.hides_pypi = self._uv.get("index-strategy") != "unsafe-best-match"
        install.packages += packages

    def chosen(self, extras: Collection[str], groups: Collection[str]) -> dict[_Set, list[Package]]:
        """The packages of these extras and groups, and of those that they include."""
        tables = {"extra": self.extras, "group": self.groups}
        listed = {
            (kind, canonicalize_name(k)): v for kind in tables for k, v in tables[kind].items()
        }
        own, found = (
            canonicalize_name(scalar(self._project.get("name"))),
            dict[_Set, list[Package]](),
        )
        pending = [*(("extra", one) for one in extras), *(("group", one) for one in groups)]
        for kind, name in pending:
            if (key := (kind, canonicalize_name(name))) in found:
                continue
            lines = items(listed.get(key))
            found[key] = _packages(lines)
            included = (v for one in lines for v in strings(mapping(one).get("include-group")))
            pending += [("group", one) for one in included]
            for package in (one for one in found[key] if one.name == own and holds(one.marker)):
                named = package.text.partition("[")[2].partition("]")[0]
                pending += [("extra", one) for one in re.findall(r"[\w.-]+", named)]
        return found

    def _sourced(self, package: Package, sets: Collection[_Set], python: str | None) -> Package:
        extras = ["", *(name for kind, name in sets if kind == "extra")]
        for source in map(mapping, items(self._sources.get(package.name))):
            kinds = (kind for kind in ("extra", "group") if kind in source)
            if any((kind, canonicalize_name(scalar(source[kind]))) not in sets for kind in kinds):
                continue
            marker = Marker(scalar(source["marker"])) if "marker" in source else None
            if not any(holds(marker, python, extra) for extra in extras):
                continue
            if "index" not in source:
                return taken_from(package, scalar(source.get("url") or source.get("path")))
            named = (one["url"] for one in self._indexes if one.get("name") == source["index"])
            return replace(package, index=scalar(next(named, Text.unknown("index"))))
        return package

    def _poetry_pins(self) -> list[Package]:
        """Only exact ones: Poetry has a syntax of its own for ranges."""
        found = []
        for name, value in self._poetry.items():
            keys = mapping(value)
            version = scalar(keys.get("version", value))
            is_plain = keys.keys() <= {"version", "source", "extras"}
            if is_plain and re.fullmatch(r"(==)?\d+(\.\d+){2}(\+\w+)?", version):
                package = parse_package(Text(f"{name}=={version.lstrip('=')}", version.source))
                index = Text.unknown("source") if "source" in keys else None
                found += [replace(package, index=index)] if package else []
        return found


def _packages(node: Node | None) -> list[Package]:
    return list(filter(None, map(parse_package, strings(node))))


def lock_in(fs: FileSystem, folder: str) -> str | None:
    return next(filter(None, (fs.origin(f"{folder}/{name}") for name in LOCKS)), None)


@lru_cache(maxsize=16)
def locked_versions(content: str) -> dict[str, str]:
    """From `uv.lock`, with the commit of what comes from git. A broken file locks nothing."""
    versions: dict[str, list[str]] = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        for package in tomllib.loads(content)["package"]:
            commit = re.search(r"#([0-9a-f]{40})", str(package.get("source")))
            if found := f"{package.get('version', '')} {commit[1] if commit else ''}".strip():
                versions.setdefault(str(package["name"]), []).append(found)
    return {name: " or ".join(found) for name, found in versions.items()}
