"""One job of any CI system: what its scripts install, and the builds that they start."""

import itertools
import posixpath
import re
from collections.abc import Mapping

from msgspec import Struct

from testyard.core.model.errors import Source
from testyard.stack.environment import BuildRequest, Install, Setup, StackEnvironment
from testyard.stack.files import CHECKOUT, FileSystem, RepositoryFiles, resolve
from testyard.stack.programs import Programs
from testyard.stack.requirements import parse_package
from testyard.stack.shell.commands import Arguments, Call
from testyard.stack.shell.interpreter import Shell
from testyard.stack.text import UNKNOWN, Text, assigned, joined
from testyard.stack.yaml_values import Node, scalars

MAX_CELLS = 256  # GitHub's own limit

_BUILDERS = ("docker", "podman", "buildah", "nerdctl")
_BUILD_OPTIONS = (
    "-f --file --target --build-arg -t --tag --platform --secret --cache-from --cache-to --label"
    " --progress --builder --network -o --output --build-context --ssh --add-host --shm-size"
    " --ulimit --iidfile --metadata-file --context --dockerfile --destination --allow -m --memory"
)
_NAME = re.compile(r"[\w.-]+")
_PINNED = re.compile(r"(python|py|(?:py)?torch|torchvision|torchaudio|triton|cuda)(?:[-_]?ver\w*)?")


class Discovered(Struct):
    """What the CI files of one repository have asked for so far."""

    repository: RepositoryFiles
    requests: list[BuildRequest] = []
    setups: list[Setup] = []


class CiJob:
    def __init__(self, found: Discovered, name: str, source: Source, by_ci: bool) -> None:
        self.fs = FileSystem.checkout(found.repository)
        self.environment = StackEnvironment(may_generate=True)
        self._programs = Programs(self.environment, self.fs)
        self._found = found
        self._name = name
        self._source = source
        self._by_ci = by_ci

    def shell(self, env: Mapping[str, Text], folder: str = ".") -> Shell:
        return Shell(self.fs, env, resolve(CHECKOUT, folder), self._observe)

    def finish(self, is_file: bool = False) -> None:
        if self.environment.installs or self.environment.base:
            setup = Setup("file" if is_file else "job", self._name, self._source, self.environment)
            self._found.setups.append(setup)

    def _observe(self, call: Call) -> None:
        # A variable may hold several arguments that a later `eval` or `make` would split.
        args = [one for word in call.args for one in _split_option(word)]
        if call.name in _BUILDERS and {"build", "bud"} & {*args[:2]}:
            options = Arguments(args[2 if args[0] in ("buildx", "image") else 1 :], _BUILD_OPTIONS)
            context = next(reversed(options.operands), Text.unknown("context"))
        elif "kaniko" in call.words[0]:
            options = Arguments(args, _BUILD_OPTIONS)
            context = options.last("--context") or Text(".")
        else:
            return self._programs.observe(call)
        file = options.last("-f", "--file", "--dockerfile") or posixpath.join(context, "Dockerfile")
        lines = [
            one if "=" in one else joined([one, Text("="), call.env.get(one, Text.unknown(one))])
            for one in options.all("--build-arg")
        ]
        lines += [one for one in options.operands[:-1] if not one.known]  # more of them, perhaps
        target = options.last("--target")
        return self.request(call.path(file), call.path(context), target, lines, call.source)

    def request(
        self, file: str, context: str, target: Text | None, args: list[Text], source: Source
    ) -> None:
        """`args` are NAME=VALUE; `file` and `context` are paths in the job."""
        dockerfile = self.fs.origin(file) or self._by_its_end(file)
        if not dockerfile:
            return
        folder = self.fs.find(context)
        named = tuple((name, value) for name, value in assigned(args) if _NAME.fullmatch(name))
        request = BuildRequest(
            dockerfile,
            source,
            self._name,
            str(target) if target and target.known else None,
            named,
            folder.origin if folder else None,
            self._by_ci,
            has_all_args=len(named) == len(args),
        )
        self._found.requests.append(request)

    def _by_its_end(self, path: str) -> str | None:
        """For a checkout in another folder, or behind a variable."""
        parts = path.split("/")
        ends = ("/".join(parts[start:]) for start in range(1, len(parts) - (UNKNOWN not in path)))
        return next((end for end in ends if end in self.fs.repository.paths), None)


def _split_option(word: Text) -> list[Text]:
    return word.pieces() if re.match(r"--[\w-]+ ", word) else [word]


def product(axes: Mapping[str, list[Node]]) -> list[dict[str, Node]]:
    combinations = itertools.islice(itertools.product(*axes.values()), MAX_CELLS)
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def flattened(cell: Mapping[str, Node]) -> dict[str, Text]:
    inner = {k: v for value in cell.values() for k, v in scalars(value).items()}
    return inner | scalars(dict(cell))


def cell_name(job: str, cell: Mapping[str, Node]) -> str:
    values = list(dict.fromkeys(v for v in flattened(cell).values() if v.known and 0 < len(v) < 24))
    return f"{job} ({', '.join(values[:6])})" if values else job


def cell_setups(name: str, cell: Mapping[str, Node]) -> list[Setup]:
    """The versions that a cell's keys state, whatever its job does with them."""
    environment, packages, sources = StackEnvironment(), [], []
    for key, value in flattened(cell).items():
        pinned = _PINNED.fullmatch(key.lower())
        if not pinned or not re.fullmatch(r"(cu)?\d[\d.]*", value):
            continue
        sources.append(value.source)
        if pinned[1] == "cuda":
            environment.toolkits.append(value)
        elif pinned[1] in ("py", "python"):
            environment.pythons += [value] if value.startswith("3.") else []
        else:
            series = ".*" if value.count(".") < 2 else ""
            text = f"{pinned[1].removeprefix('py')}=={value}{series}"
            packages.append(parse_package(Text(text, value.source)))
    if not environment.toolkits and not packages:
        return []
    python = next(iter(environment.pythons), None)
    environment.installs.append(Install(sources[0], list(filter(None, packages)), python=python))
    return [Setup("cell", name, min(sources), environment)]
