"""Reads a whole repository: every build, CI job, matrix cell and file that pins a version."""

import posixpath
import re
from functools import cached_property

from testyard.core.model.errors import Source
from testyard.stack.builder import Builder
from testyard.stack.ci.assignments import Assignment, install_commands, read_assignments
from testyard.stack.ci.github import WORKFLOWS, read_workflow
from testyard.stack.ci.gitlab import read_pipelines
from testyard.stack.ci.jobs import Found, Job
from testyard.stack.ci.make import MAKEFILES, read_makefile
from testyard.stack.disk import CHECKOUT, Disk
from testyard.stack.dockerfile import Dockerfile, parse_dockerfile
from testyard.stack.environment import Build, Environment, Install, Request, Setup
from testyard.stack.facts import Facts
from testyard.stack.files import FileTree, Repository
from testyard.stack.model import StackSettings
from testyard.stack.pyproject import Pyproject
from testyard.stack.requirements import RequirementFiles
from testyard.stack.text import Text

_DOCKERFILES = r"(?i)(^|[/._-])(docker|container)file([._-][^/]*)?$"
_NOT_DOCKERFILES = (
    r"\.(dockerignore|mdx?|rst|txt|py|go|[jt]s|sh|ya?ml|json|jinja2?|j2|in|tmpl|template|tpl)$"
)
_REQUIREMENTS = r"(requirements|constraints)([^/]*|/[^/]+)\.(txt|in)$"
_SCRIPT_MATTERS = re.compile(r"(?m)^[^#\n]*(\bpip[\d.]* install|\b(docker|podman) (buildx )?build)")
_MODE = re.compile(r"(?i)(?!(true|false|yes|no|on|off|y|n)$)[a-z][a-z_-]*")
_MAX_BUILDS = 500
_MAX_MODES = 12


class Survey:
    def __init__(self, tree: FileTree, settings: StackSettings) -> None:
        self.settings = settings
        self.facts = Facts(settings)
        self.repository = Repository(tree, settings.exclude)
        self._dockerfiles: dict[str, Dockerfile] = {}

    @cached_property
    def assignments(self) -> list[Assignment]:
        return read_assignments(self.repository)

    @cached_property
    def _found(self) -> Found:
        repository, found = self.repository, Found()
        for one in self.settings.builds:
            args = tuple((Text(k, source), Text(value, source)) for k, value, source in one.args)
            path, origin = posixpath.normpath(one.dockerfile), f"stage {one.stage}"
            found.requests.append(
                Request(path, one.source, origin, one.target, args, "", True, True)
            )
        for pattern, read in ((WORKFLOWS, read_workflow), (MAKEFILES, read_makefile)):
            for path in repository.named(pattern):
                with repository.reading(Source(path)):
                    read(repository, path, found)
        read_pipelines(repository, found)
        for path in repository.named(r"\.(ba)?sh$"):
            if _SCRIPT_MATTERS.search(repository.content(path)):
                with repository.reading(Source(path)):
                    job = Job(repository, found, path, Source(path), by_ci=False)
                    job.shell({}).run_file(f"{CHECKOUT}/{path}")
                    job.finish(is_file=True)
        return found

    @cached_property
    def setups(self) -> list[Setup]:
        repository, setups = self.repository, list(self._found.setups)
        for path in repository.named(rf"{_REQUIREMENTS}|(^|/)pyproject\.toml$"):
            with repository.reading(Source(path)):
                for name, install in self._installs_of(path).items():
                    setups.append(
                        Setup("file", name, Source(path), Environment(installs=[install]))
                    )
        for command in install_commands(repository):
            with repository.reading(source := command.at(0)):
                job = Job(repository, Found(setups=setups), source.path, source, by_ci=False)
                job.shell({}).run(command)
                job.finish(is_file=True)
        return setups

    def _installs_of(self, path: str) -> dict[str, Install]:
        installs = {path: Install(Source(path))}
        if not path.endswith(".toml"):
            files = RequirementFiles(Disk.checkout(self.repository), installs[path], {})
            files.read(Text(path), CHECKOUT, True, False)
            return installs
        project = Pyproject(self.repository.text(path))
        project.add_to(installs[path], (), with_uv=True)
        for name in (*project.extras, *project.groups):  # one at a time: they may exclude others
            installs[f"{path}[{name}]"] = install = Install(Source(path))
            project.add_to(install, (name,), with_uv=True)
        return installs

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

    def _builds_of(self, path: str, requests: list[Request]) -> list[Build]:
        file = self.dockerfile(path)
        builds: dict[object, Build] = {}
        reached: set[int] = set()

        def add(request: Request, target: int) -> Build | None:
            key = target, request.args, request.has_all_args, request.context
            if key not in builds and len(builds) < _MAX_BUILDS:
                builder = Builder(self.repository, self.facts, file, request)
                builds[key] = builder.build(target)
                reached.update(builder.reached)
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
        plain = Request(path, Source(path))
        bases = {stage.base.lower() for stage in file.stages}
        for index, stage in reversed(list(enumerate(file.stages))):
            is_spare = index not in reached and stage.name not in bases and stage.instructions
            if (index == last or is_spare) and (build := add(plain, index)):
                for request in self._modes(file, build)[:_MAX_MODES]:
                    add(request, index)
        return list(builds.values())

    def _modes(self, file: Dockerfile, plain: Build) -> list[Request]:
        """The defaults, with one word changed that opens other branches, as INSTALL=pypi does.

        Versions and images are left alone: they change together with other arguments.
        """
        arguments = [one for one in file.arguments if not re.search("IMAGE|TAG|BASE", one.upper())]
        words = [one for one in self.assignments if re.fullmatch(r"[A-Za-z_-]+", one.value)]
        assigned = [(name, one.value) for one in words for name in arguments if one.names(name)]
        offered = [(n, word) for n, word in plain.modes if n in arguments and _MODE.fullmatch(word)]
        return [
            Request(
                plain.request.dockerfile,
                word.at(0),
                f"{name}={word}",
                args=((Text(name), word),),
                is_guess=(name, word) not in assigned,
            )
            for name, word in dict.fromkeys((*sorted(assigned), *offered))
        ]
