"""The environments of a `pixi.toml`, or of the `[tool.pixi]` tables of a `pyproject.toml`."""

import re

from msgspec.structs import replace

from testyard.stack.conda import parse_spec, python_of
from testyard.stack.environment import Install, Package
from testyard.stack.pyproject import Pyproject
from testyard.stack.requirements import parse_package, taken_from, with_overrides
from testyard.stack.text import Text, joined
from testyard.stack.toml_values import is_true, read_toml, table
from testyard.stack.yaml_values import Node, items, mapping, scalar, strings

_PLATFORM = "linux-64"
_ADDRESSES = {"path", "git", "url"}
_OVERRIDES = "dependency-overrides"


def is_manifest(path: str, content: str) -> bool:
    is_project = path.endswith("pyproject.toml") and re.search(r"\btool\.pixi\b", content)
    return path.endswith("pixi.toml") or bool(is_project)


class Manifest:
    def __init__(self, path: str, text: Text) -> None:
        self._project = None if path.endswith("pixi.toml") else Pyproject(text)
        self._text = text
        values = read_toml(text)
        self._top = table(values, "tool", "pixi") if self._project else values
        self._workspace = table(self._top, "workspace") or table(self._top, "project")
        self.environments = {"default": list[Node](), **table(self._top, "environments")}

    def installs(self, environment: str, blank: Install) -> list[Install]:
        """One for each of the environment's platforms that is Linux on x86-64."""
        if environment not in self.environments:
            return []
        definition = self.environments[environment]
        own = mapping(definition)
        names = strings(own.get("features") if own else definition)
        features = [own, *(table(self._top, "feature", name) for name in names)]
        listed = self._project.chosen(names, names).values() if self._project else ()
        required = [package for packages in listed for package in packages]
        if not is_true(own.get("no-default-feature")):
            features.append(self._top)
            required += self._project.required if self._project else []
        limits = [strings(one["platforms"]) for one in features if "platforms" in one]
        return [
            self._install(features, name, required, replace(blank, place=(environment, name)))
            for name in _platforms(self._workspace)
            if all(name in one or _PLATFORM in one for one in limits)
        ]

    def _install(
        self,
        features: list[dict[str, Node]],
        platform: str,
        required: list[Package],
        blank: Install,
    ) -> Install:
        def entries(key: str) -> list[tuple[str, Node]]:
            """Features add up. Within one, a narrower target replaces a wider one's entry."""
            found: list[tuple[str, Node]] = []
            for feature in features:
                targets = ("unix", "linux", _PLATFORM, platform)
                layers = (feature, *(table(feature, "target", one) for one in targets))
                found += {k: v for one in layers for k, v in table(one, key).items()}.items()
            return found

        specs = [self._conda(*one) for one in entries("dependencies")]
        specs += [self._conda(*one, is_constraint=True) for one in entries("constraints")]
        conda = list(filter(None, specs))
        options = [table(one, "pypi-options") for one in (*features, self._workspace)]
        install = replace(blank, indexes=_indexes(options), python=python_of(conda))
        install.hides_pypi = all(v.get("index-strategy") != "unsafe-best-match" for v in options)
        pypi = required + self._pypi(entries("pypi-dependencies"))
        overrides = {k: v for one in options[::-1] for k, v in table(one, _OVERRIDES).items()}
        pypi = with_overrides(pypi, self._pypi(list(overrides.items())), install)
        # What conda has installed is not taken from PyPI again.
        installed = {one.name for one in conda if not one.is_constraint}
        install.packages = conda + [one for one in pypi if one.name not in installed]
        return install

    def _conda(self, name: str, value: Node, is_constraint: bool = False) -> Package | None:
        if is_true(mapping(value).get("workspace")):
            value = table(self._workspace, "dependencies").get(name, {})
        keys = mapping(value)
        package = parse_spec(self._requirement(name, value), is_constraint)
        if package and keys.keys() & _ADDRESSES:
            return replace(package, specifier=None)
        return package and replace(
            package,
            index=scalar(keys.get("channel")) or None,
            build=scalar(keys.get("build")) or package.build,
        )

    def _pypi(self, entries: list[tuple[str, Node]]) -> list[Package]:
        packages = []
        for name, value in entries:
            keys = mapping(value)
            if package := parse_package(self._requirement(name, value)):
                if keys.keys() & _ADDRESSES:
                    package = taken_from(package, scalar(keys.get("url") or keys.get("path")))
                packages.append(replace(package, index=scalar(keys.get("index")) or None))
        return packages

    def _requirement(self, name: str, value: Node) -> Text:
        """A key keeps no line. It takes its value's, or else the first that sets such a key."""
        keys = mapping(value)
        version = scalar(keys.get("version", value))
        written = next(filter(None, (version, *strings(list(keys.values())))), None)
        if not written:
            key = re.search(rf"""(?m)^[ \t"']*{re.escape(name)}\b""", self._text)
            written = self._text.cut(key.start() if key else 0)
        parts = [Text(f"{name} ", written.at(0)), Text() if version == "*" else version]
        return joined(parts).trimmed()


def _platforms(workspace: dict[str, Node]) -> list[str]:
    """A platform is a plain name, or a table that may give it another."""
    entries = (mapping(one) or {"platform": one} for one in items(workspace.get("platforms")))
    linux = (one for one in entries if one.get("platform") == _PLATFORM)
    return [scalar(one.get("name")) or _PLATFORM for one in linux]


def _indexes(options: list[dict[str, Node]]) -> list[Text]:
    """The first `index-url` replaces the others. The other lists are joined."""
    main = [one["index-url"] for one in options if "index-url" in one][:1]
    keys = ("extra-index-urls", "find-links")
    more = [entry for one in options for key in keys for entry in items(one.get(key))]
    addresses = (mapping(one).get("url") or mapping(one).get("path") or one for one in more + main)
    return strings(list(addresses))
