"""Reads a whole repository: every build, CI job, matrix cell and file that pins a version.

`Inventory` is what the rules read. `stacks_of` reduces it to the pins that `stack` prints.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from testyard.core.model.errors import Source
from testyard.stack.ci.github import WORKFLOWS, read_workflow
from testyard.stack.ci.gitlab import read_pipelines
from testyard.stack.ci.jobs import CiJob, Discovered
from testyard.stack.ci.make import MAKEFILES, read_makefile
from testyard.stack.conda import cudas_of, is_environment_file, read_environment
from testyard.stack.dockerfile import Builder, Dockerfile, parse_dockerfile
from testyard.stack.environment import (
    Build,
    BuildRequest,
    Install,
    Package,
    Setup,
    StackEnvironment,
)
from testyard.stack.facts import COMPANIONS, Facts, cuda_of
from testyard.stack.files import CHECKOUT, FileSystem, FileTree, RepositoryFiles
from testyard.stack.pixi import Manifest, is_manifest
from testyard.stack.pyproject import Pyproject, lock_in
from testyard.stack.requirements import RequirementFiles, holds
from testyard.stack.settings import StackSettings
from testyard.stack.text import Text

_FILES = r"\.(groovy|properties|env|mk)$|(^|/)(Jenkinsfile[^/]*|[Mm]akefile)$"
_GROOVY = r"\.groovy$|(^|/)Jenkinsfile[^/]*$"
_INSTALL = r"\bpip3? install (?:[\w =.,+:/@*-]|\$\{?[\w.]+\}?)+"
_ASSIGNMENT = re.compile(
    r"""(?m)^[ \t]*(?:#|//).*|\b(?P<name>[A-Za-z_]\w*+)[ \t]*+(?:[?:]?=|:(?=[ "']))[ \t]*+"""
    r"""(?:env\.\w+ *\?: *)?(?:"(?P<a>[^"\n]*)"|'(?P<b>[^'\n]*)'|(?P<c>[^\s"'(\[=]+)[ \t]*$)"""
)
_IMAGE = re.compile(r"[a-z0-9][\w.:-]*(/[\w.-]+)+:[\w][\w.${}-]*")
_DOCKERFILES = r"(?i)(^|[/._-])(docker|container)file([._-][^/]*)?$"
_NOT_DOCKERFILES = (
    r"\.(dockerignore|mdx?|rst|txt|py|go|[jt]s|sh|ya?ml|json|jinja2?|j2|in|tmpl|template|tpl)$"
)
_REQUIREMENTS = r"(requirements|constraints)([^/]*|/[^/]+)\.(txt|in)$"
_MANIFESTS = r"(^|/)(pyproject|pixi)\.toml$"
_CONDA_FILES = r"(?i:env|conda|mamba|requirements|dep(s|endencies)).*\.ya?ml$"
_SCRIPT_MATTERS = re.compile(
    r"(?m)^[^#\n]*(\b(pip[\d.]*|conda|mamba) install|\b(docker|podman) (buildx )?build)"
)
_MODE = re.compile(r"(?i)(?!(true|false|yes|no|on|off|y|n)$)[a-z][a-z_-]*")
_MAX_BUILDS = 500
_MAX_MODES = 12
_ORDER = ("base", "cuda", "python", "torch", *COMPANIONS, "tensorrt")
_INDEX = re.compile(r"(?:^|/)(cu1\d\d)(?:/|$)")


class PlainAssignment(Struct, frozen=True):
    """A name that is given a plain value in Groovy, `.properties`, `.env` or a Makefile."""

    name: str
    value: Text

    @property
    def is_image(self) -> bool:
        return _IMAGE.fullmatch(self.value) is not None

    def names(self, argument: str) -> bool:
        """Groovy would call TORCH_INSTALL_TYPE torchInstallType."""
        return self.name.replace("_", "").lower() == argument.replace("_", "").lower()


class Inventory:
    def __init__(self, tree: FileTree, settings: StackSettings) -> None:
        self.settings = settings
        self.facts = Facts(settings)
        self.repository = RepositoryFiles(tree, settings.exclude)
        self._dockerfiles: dict[str, Dockerfile] = {}

    @cached_property
    def assignments(self) -> list[PlainAssignment]:
        return [
            PlainAssignment(match["name"], text.group(match, match.lastgroup))
            for text in map(self.repository.text, self.repository.named(_FILES))
            for match in _ASSIGNMENT.finditer(text)
            if match["name"] and match.lastgroup
        ]

    @cached_property
    def _found(self) -> Discovered:
        repository, found = self.repository, Discovered(self.repository)
        for one in self.settings.builds:
            args = tuple((Text(k, source), Text(value, source)) for k, value, source in one.args)
            path, origin = posixpath.normpath(one.dockerfile), f"stage {one.stage}"
            found.requests.append(
                BuildRequest(path, one.source, origin, one.target, args, "", True, True)
            )
        for pattern, read in ((WORKFLOWS, read_workflow), (MAKEFILES, read_makefile)):
            for path in repository.named(pattern):
                with repository.reading(Source(path)):
                    read(found, path)
        read_pipelines(found)
        for path in repository.named(r"\.(ba)?sh$"):
            if _SCRIPT_MATTERS.search(repository.content(path)):
                with repository.reading(Source(path)):
                    job = CiJob(found, path, Source(path), by_ci=False)
                    job.shell({}).run_file(f"{CHECKOUT}/{path}")
                    job.finish(is_file=True)
        return found

    @cached_property
    def setups(self) -> list[Setup]:
        repository, setups = self.repository, list(self._found.setups)
        for path in repository.named(f"{_REQUIREMENTS}|{_MANIFESTS}|{_CONDA_FILES}"):
            with repository.reading(Source(path)):
                for name, installs in self._installs_of(path):
                    pythons = [one.python for one in installs[:1] if one.python]
                    environment = StackEnvironment(pythons=pythons, installs=installs)
                    setups.append(Setup("file", name, Source(path), environment))
        for command in self._groovy_installs():
            with repository.reading(source := command.at(0)):
                job = CiJob(Discovered(repository, setups=setups), source.path, source, by_ci=False)
                job.shell({}).run(command)
                job.finish(is_file=True)
        return setups

    def _groovy_installs(self) -> list[Text]:
        """The pip commands within Groovy's strings, each on its own."""
        texts = map(self.repository.text, self.repository.named(_GROOVY))
        lines = (line for text in texts for line in text.lines() if "pip" in line)
        active = (line for line in lines if not line.lstrip().startswith(("//", "*", "#")))
        return [command for line in active for command in line.pieces(_INSTALL)]

    def _installs_of(self, path: str) -> Iterator[tuple[str, list[Install]]]:
        """The environments that a file describes, by name."""
        fs, source = FileSystem.checkout(self.repository), Source(path)
        folder, content = posixpath.dirname(f"{CHECKOUT}/{path}"), self.repository.content(path)
        if path.endswith((".txt", ".in")):
            install = Install(source)
            RequirementFiles(fs, install, {}).read(Text(path), CHECKOUT, True, False)
            yield path, [install]
        elif path.endswith("pyproject.toml"):
            project = Pyproject.in_folder(fs, folder)
            # The extras and groups are taken one at a time, since they may exclude each other.
            sets: list[tuple[list[str], list[str]]] = [([], [])]
            sets += [([one], []) for one in project.extras] + [
                ([], [one]) for one in project.groups
            ]
            for extras, groups in sets:
                install = Install(source, lock=lock_in(fs, folder))
                project.add_to(install, extras, groups, with_uv=True)
                yield path + "".join(f"[{one}]" for one in extras + groups), [install]
        elif path.endswith((".yml", ".yaml")) and is_environment_file(content):
            yield path, read_environment(fs, f"{CHECKOUT}/{path}", Install(source, place=("",)))
        if is_manifest(path, content):
            manifest = Manifest(path, self.repository.text(path))
            blank = Install(source, lock=fs.origin(f"{folder}/pixi.lock"))
            for name in manifest.environments:
                for install in manifest.installs(name, blank):
                    yield f"{path}, environment {name}", [install]

    def dockerfile(self, path: str) -> Dockerfile:
        if path not in self._dockerfiles:
            self._dockerfiles[path] = file = parse_dockerfile(self.repository.text(path))
            for source, reason in file.problems[:1]:
                self.repository.note(source, reason)
        return self._dockerfiles[path]

    @cached_property
    def builds(self) -> list[Build]:
        repository, requests = self.repository, self._found.requests
        named = (p for p in repository.named(_DOCKERFILES) if not re.search(_NOT_DOCKERFILES, p))
        asked = (one.dockerfile for one in requests if not repository.is_excluded(one.dockerfile))
        builds = []
        for path in sorted({*named, *asked} & repository.paths):
            with repository.reading(Source(path)):
                builds += self._builds_of(path, [one for one in requests if one.dockerfile == path])
        return builds

    def _builds_of(self, path: str, requests: list[BuildRequest]) -> list[Build]:
        file = self.dockerfile(path)
        builds: dict[object, Build] = {}
        reached: set[int] = set()

        def add(request: BuildRequest, target: int) -> Build | None:
            key = target, request.args, request.has_all_args, request.context
            if key not in builds and len(builds) < _MAX_BUILDS:
                builder = Builder(self.repository, self.facts, file, request)
                builds[key] = builder.build(target)
                reached.update(builder.layers)
            if key in builds:
                builds[key].origins.append(request)
            return builds.get(key)

        last = len(file.stages) - 1
        for request in requests if file.stages else ():
            target = file.stage_named(request.target) if request.target else last
            if target is None:
                self.repository.note(request.source, f"{path} has no stage {request.target!r}")
            else:
                add(request, target)
        # The defaults are a build of their own, and so is each stage that nothing else reaches.
        plain = BuildRequest(path, Source(path))
        bases = {stage.base.lower() for stage in file.stages}
        for index, stage in reversed(list(enumerate(file.stages))):
            is_spare = index not in reached and stage.name not in bases and stage.instructions
            if (index == last or is_spare) and (build := add(plain, index)):
                for request in self._modes(file, build)[:_MAX_MODES]:
                    add(request, index)
        return list(builds.values())

    def _modes(self, file: Dockerfile, plain: Build) -> list[BuildRequest]:
        """The defaults, with one word changed that opens other branches, as INSTALL=pypi does.

        Versions and images are left alone: they change together with other arguments.
        """
        arguments = [one for one in file.arguments if not re.search("IMAGE|TAG|BASE", one.upper())]
        words = [one for one in self.assignments if re.fullmatch(r"[A-Za-z_-]+", one.value)]
        assigned = [(name, one.value) for one in words for name in arguments if one.names(name)]
        offered = [(n, word) for n, word in plain.modes if n in arguments and _MODE.fullmatch(word)]
        return [
            BuildRequest(
                plain.request.dockerfile,
                word.at(0),
                f"{name}={word}",
                args=((Text(name), word),),
                is_guess=(name, word) not in assigned,
            )
            for name, word in dict.fromkeys((*sorted(assigned), *offered))
        ]


class Pin(Struct, frozen=True):
    name: str
    version: str
    source: Source
    from_base: bool = False


class Stack(Struct, frozen=True):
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


def pins_of(environment: StackEnvironment, facts: Facts) -> list[Pin]:
    pins = {}
    if base := environment.base:
        pins["base"] = Pin("base", base.shown, base.at(base.rfind(":") + 1))
        pins |= {k: Pin(k, str(v), v.source, True) for k, v in facts.image(base).items()}
    for toolkit in environment.toolkits:
        pins["cuda"] = Pin("cuda", cuda_of(toolkit) or toolkit.shown, toolkit.source)
    if tensorrt := environment.tensorrt:
        pins["tensorrt"] = Pin("tensorrt", str(tensorrt), tensorrt.source)
    for python in environment.pythons:
        pins |= {"python": Pin("python", python.shown, python.source)} if python.known else {}
    for install in environment.installs:
        for _, held in cudas_of(install)[:1]:
            pins["cuda"] = Pin("cuda", str(held), held.source)
        for package in wanted(install):
            name = re.sub(r"-cu\d+$", "", package.name)
            is_kept = name in pins and (package.version == "unpinned" or not package.exact)
            if name not in _ORDER[3:] or package.is_constraint:
                continue
            if not is_kept or pins[name].version == "unpinned" != package.version:
                pins[name] = Pin(name, package.version, package.source)
            for cuda in filter(None, map(index_cuda, install.all_indexes)):
                pins["wheels"] = Pin("wheels", str(cuda), cuda.source)
    return [pins[name] for name in (*_ORDER, "wheels") if name in pins]


def stacks_of(inventory: Inventory) -> list[Stack]:
    """Every build, then whatever else pins CUDA or torch. Those that are alike are one."""
    stacks: dict[object, Stack] = {}
    for build in inventory.builds:
        path, pins = build.request.dockerfile, tuple(pins_of(build.image, inventory.facts))
        target = None if build.target.isdecimal() else build.target
        key = path, target, tuple((pin.name, pin.version) for pin in pins)
        old = stacks.get(key, Stack("image", path, pins, target))
        names = tuple(dict.fromkeys(old.built_by + build.built_by))
        stacks[key] = replace(old, built_by_ci=old.built_by_ci or build.by_ci, built_by=names)
    seen = {pin for stack in stacks.values() for pin in stack.pins}
    named = (
        Setup("file", one.name, one.value.source, StackEnvironment(one.value))
        for one in inventory.assignments
        if one.is_image
    )
    for setup in (*inventory.setups, *named):
        pins = tuple(pins_of(setup.environment, inventory.facts))
        telling = {p for p in pins if p.name not in ("base", "python") and p.version != "unpinned"}
        if telling - seen:
            seen |= telling
            stacks[setup.name, pins] = Stack(setup.kind, setup.name, pins)
    return list(stacks.values())
