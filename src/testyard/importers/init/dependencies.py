"""How a project's files suggest that its tests' environment is made."""

import ast
import configparser
import contextlib
import re
import shlex
import warnings
from collections.abc import Iterable, Iterator

from msgspec import Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from testyard.importers.init.survey import Survey

DEFAULT_PYTHON = "3.12"
_PYTHONS = (DEFAULT_PYTHON, "3.11", "3.13", "3.10", "3.14", "3.9")
_OF_TESTS, _OF_DEVELOPERS = ("test", "tests", "testing"), ("dev", "devel", "develop", "development")
_KIND = "|".join((*_OF_TESTS, *_OF_DEVELOPERS))
_REQUIREMENTS = re.compile(
    rf"(tests?/)?requirements\.txt|requirements(/_?|[-_.])({_KIND})\.txt"
    rf"|({_KIND})[-_.]requirements\.txt"
)
_PLUGINS = {"--cov": "pytest-cov", "-n": "pytest-xdist", "--numprocesses": "pytest-xdist"}


class Dependencies(Struct, frozen=True, kw_only=True):
    pythons: tuple[str, ...]  # that it allows, the preferred one first
    locker: str = ""  # uv or poetry, if the project has its lock file
    is_package: bool = False
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # of requirements
    others: tuple[str, ...] = ()  # that pytest needs, whatever the project declares

    @property
    def package(self) -> str:
        return f".[{','.join(self.extras)}]" if self.extras else "."

    def entries(self) -> list[str]:
        """For a stage's `packages`."""
        own = [f"-e {self.package}"] * self.is_package
        groups = [f"--group {name}" for name in self.groups if self.locker != "poetry"]
        return [*own, *groups, *(f"-r {file}" for file in self.files), *self.others]

    def commands(self) -> list[str]:
        """For an active virtual environment, with the `locker` on PATH."""
        pip = ["python", "-m", "pip", "install"]
        if self.locker == "uv":
            flags = [*_each("--extra", self.extras), *_each("--group", self.groups)]
            lines = [["uv", "sync", "--locked", "--active", *flags], ["uv", "pip", "install"]]
        elif self.locker:
            flags = [*_each("--extras", self.extras), *_each("--with", self.groups)]
            lines = [["poetry", "install", *flags], pip]
        else:
            lines = [[*pip, "pip>=25.1"]] * bool(self.groups)  # the first that knows groups
            # Apart, since a file with hashes admits no other requirement.
            lines += ([*pip, "-r", file] for file in self.files)
            lines.append(
                [*pip, *["-e", self.package] * self.is_package, *_each("--group", self.groups)]
            )
        lines[-1] += self.others
        return list(map(shlex.join, lines))


def _each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def dependencies_of(survey: Survey) -> Dependencies:
    names = set(map(str, survey.files))
    locker = next((tool for tool in ("uv", "poetry") if f"{tool}.lock" in names), "")
    setup = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error):
        setup.read_string(survey.text("setup.cfg"))
    is_package = "setup.py" in names or bool(survey.table("build-system"))
    is_package |= bool(survey.table("project")) or setup.has_option("metadata", "name")
    extras = {*survey.table("project", "optional-dependencies"), *_extras(survey.text("setup.py"))}
    extras |= {*survey.table("tool", "poetry", "extras")}
    extras |= {*survey.table("tool", "setuptools", "dynamic", "optional-dependencies")}
    extras |= {*setup[section]} if setup.has_section(section := "options.extras_require") else set()
    groups = {*survey.table("dependency-groups")}
    groups |= {*survey.table("tool", "poetry", "group")} if locker == "poetry" else set()
    wanted = _OF_TESTS if (extras | groups).intersection(_OF_TESTS) else _OF_DEVELOPERS
    options = [word.partition("=")[0] for word in survey.setting("addopts")]
    plugins = (name for flag, name in _PLUGINS.items() if any(o.startswith(flag) for o in options))
    return Dependencies(
        pythons=_pythons(survey),
        locker=locker,
        is_package=is_package,
        extras=tuple(name for name in wanted if name in extras and is_package),
        groups=tuple(name for name in wanted if name in groups),
        files=tuple(sorted(filter(_REQUIREMENTS.fullmatch, names))),
        others=tuple(dict.fromkeys(("pytest", *plugins))),
    )


def _extras(setup_py: str) -> Iterator[str]:
    """The keys that it spells out for anything that is named after extras."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(setup_py)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(str(key)), ast.Store()):
                yield from [key] * ("extra" in name.lower())
            case ast.keyword(str(name), value) | ast.Assign([ast.Name(name)], value):
                if "extra" in name.lower() and isinstance(value, ast.Dict):
                    yield from (str(k.value) for k in value.keys if isinstance(k, ast.Constant))


def _pythons(survey: Survey) -> tuple[str, ...]:
    pinned = re.findall(r"^3\.\d+", survey.text(".python-version"))
    in_setup = re.search(r"python_requires *= *[\"']([^\"']*)", survey.text("setup.py"))
    required = survey.table("project").get("requires-python") or (in_setup and in_setup[1])
    try:
        allowed = SpecifierSet(str(required or ""))
    except InvalidSpecifier:
        allowed = SpecifierSet()
    fitting = (one for one in _PYTHONS if f"{one}.99" in allowed)
    return tuple(dict.fromkeys((*pinned, *fitting))) or (DEFAULT_PYTHON,)
