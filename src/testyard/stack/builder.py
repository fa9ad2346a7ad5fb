"""Carries out a build on paper: the stages that it needs, with their arguments in scope."""

import fnmatch
import posixpath
import re
from dataclasses import dataclass, field, replace

from testyard.core.model.errors import Source
from testyard.stack.disk import Context, Disk, Placed, resolve
from testyard.stack.dockerfile import Dockerfile, Instruction
from testyard.stack.environment import Build, Environment, Request
from testyard.stack.facts import Facts
from testyard.stack.files import Repository
from testyard.stack.programs import Programs
from testyard.stack.shell.interpreter import Shell
from testyard.stack.shell.words import Expander
from testyard.stack.text import HOLE, Text, joined, shown

_PROJECT_FILES = ("pyproject.toml", "setup.py", "requirements.txt")
_TENSORRT = re.compile(r"""(?m)^(?:export )?(?:TRT|TENSORRT)_VER(?:SION)?=["']?(\d+(?:\.\d+)+)""")
_PREDEFINED = re.compile(
    r"(?i:(https?|ftp|no|all)_proxy)|BUILDKIT_\w+|SOURCE_DATE_EPOCH"
    r"|(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)"
)


@dataclass
class _Layer:
    programs: Programs
    variables: dict[str, Text] = field(default_factory=dict)
    folder: str = "/"
    needs: tuple[int, ...] = ()  # the stages that it copies from
    is_root: bool = True

    def copy(self) -> "_Layer":
        return replace(self, programs=self.programs.copy(), variables=dict(self.variables))

    def expand(self, raw: Text) -> Text:
        return Expander(self.variables.get).word(raw)


class Builder:
    def __init__(
        self, repository: Repository, facts: Facts, file: Dockerfile, request: Request
    ) -> None:
        self._repository = repository
        self._facts = facts
        self._file = file
        self._request = request
        self._given = dict(request.args)
        self._context = _context(repository, file, request)
        self._globals: dict[str, Text] = {}
        self._layers: dict[int, _Layer] = {}
        self._defaults: dict[tuple[str, Source], str] = {}  # the argument, by its default
        self._modes: list[tuple[str, Text]] = []

    @property
    def reached(self) -> set[int]:
        return set(self._layers)

    def build(self, target: int) -> Build:
        for instruction in self._file.preamble:
            self._declare(instruction, self._globals)
        stages = {}
        for index in (target, *self._stage(target).needs):
            layer = self._stage(index)
            environment, tree = layer.programs.environment, self._repository.tree
            for path in sorted(layer.programs.disk.used):
                environment.contents["file", path] = tree.digest(path)[:12]
            environment.tensorrt = self._tensorrt(layer)
            stages[self._file.stages[index].name] = environment
        declared = self._file.arguments
        undeclared = [n for n in self._given if n not in declared and not _PREDEFINED.fullmatch(n)]
        return Build(self._request, self._file.stages[target].name, stages, undeclared, self._modes)

    def _tensorrt(self, layer: _Layer) -> Text | None:
        """It mostly comes as an archive, so only a variable tells its version."""
        lines = [joined([Text(f"{name}="), value]) for name, value in layer.variables.items()]
        scripts = (path for path in sorted(layer.programs.disk.used) if path.endswith(".sh"))
        for text in (*lines, *map(self._repository.text, scripts)):
            if found := _TENSORRT.search(text):
                return text.group(found, 1)
        return None

    def _declare(self, instruction: Instruction, scope: dict[str, Text]) -> list[str]:
        names = []
        for word in instruction.words:
            name, default = word.around("=")
            if name in self._given:
                scope[name] = self._given[name]
            elif default is not None:
                scope[name] = Expander(scope.get).word(default)
                self._defaults[scope[name], scope[name].at(0)] = str(name)
            elif name in self._globals:
                scope[name] = self._globals[name]
            elif self._request.has_all_args and not _PREDEFINED.fullmatch(name):
                scope.setdefault(name, Text())
            names.append(str(name))
        return names

    def _stage(self, index: int) -> _Layer:
        if index not in self._layers:
            self._layers[index] = layer = self._start(index)
            for instruction in self._file.stages[index].instructions:
                with self._repository.reading(instruction.source):
                    self._apply(instruction, layer, index)
        return self._layers[index]

    def _start(self, index: int) -> _Layer:
        stage = self._file.stages[index]
        base = Expander(self._globals.get).word(stage.base)
        parent = self._file.stage_named(base, before=index)
        if parent is None:
            environment = Environment(base, contents={("base", "image"): base.shown})
            environment.steps.append((f"FROM {base.shown}", stage.source))
            layer = _Layer(Programs(environment, Disk(self._repository, self._context)))
            if not re.search(r"(^|/)(cuda|ubuntu|python|debian)(:|$)", base):
                # Its files are unknown, and its working folder is a guess.
                layer.programs.disk.is_bare = False
                layer.folder, environment.may_generate = "/workspace", "nvidia/" not in base
                layer.is_root = "nvidia/" in base
            if cuda := self._facts.image(base).get("cuda"):  # as NVIDIA's images set it
                layer.variables["CUDA_VERSION"] = joined([cuda, Text(".0", cuda.source)])
        else:
            layer = self._stage(parent).copy()
        for name in re.findall(r"\$\{?(\w+)", stage.base):
            if name in self._globals:
                layer.programs.environment.contents["arg", name] = self._globals[name].shown
        return layer

    def _apply(self, instruction: Instruction, layer: _Layer, index: int) -> None:
        environment = layer.programs.environment
        step = joined([instruction.rest, *(one.body for one in instruction.heredocs)], " ")
        match instruction.keyword:
            case "ARG":
                names = self._declare(instruction, layer.variables)
                values = {name: shown(layer.variables.get(name, "")) for name in names}
                environment.contents |= {("arg", name): value for name, value in values.items()}
                step = Text(" ".join(f"{name}={value}" for name, value in values.items()))
            case "ENV":
                pairs = {name: layer.expand(raw) for name, raw in _pairs(instruction)}
                layer.variables |= pairs
                environment.contents |= {("env", k): value.shown for k, value in pairs.items()}
            case "WORKDIR":
                layer.folder = resolve(layer.folder, layer.expand(instruction.rest))
            case "USER":
                layer.is_root = layer.expand(instruction.rest).partition(":")[0] in ("root", "0")
            case "COPY" | "ADD":
                self._copy(instruction, layer, index)
            case "RUN":
                self._run(instruction, layer, index)
        environment.steps.append(
            (" ".join([instruction.keyword, *step.split()]), instruction.source)
        )

    def _copy(self, instruction: Instruction, layer: _Layer, index: int) -> None:
        *sources, target = map(layer.expand, instruction.exec_form or instruction.words or [Text()])
        origin = next(map(layer.expand, instruction.flag("from")), None)
        disk, path = layer.programs.disk, resolve(layer.folder, target)
        is_folder = target.endswith(("/", ".")) or len(sources) > 1 or disk.is_folder(path)
        for heredoc in instruction.heredocs:
            expand = Expander(layer.variables.get).word
            body = expand(heredoc.body, quotes=False) if heredoc.expands else heredoc.body
            disk.write(resolve(path, heredoc.name) if is_folder else path, body)
        for source in sources:
            if source.startswith("<<"):
                continue
            if "://" in source or (instruction.keyword == "ADD" and ".t" in source[-8:].lower()):
                layer.programs.environment.contents["file", shown(path)] = source.shown
                layer.programs.environment.may_generate |= not source.endswith(".txt")
            if instruction.flag("parents") or not source.known:
                disk.write(path)
            else:
                self._place(layer, index, origin, source, path, is_folder)

    def _place(
        self, layer: _Layer, index: int, origin: Text | None, old: str, new: str, is_folder: bool
    ) -> None:
        disk, repository = layer.programs.disk, self._repository
        if origin is not None:
            other = self._file.stage_named(origin, before=index)
            if other is None:
                return disk.write(new)
            source = self._stage(other)
            layer.needs = tuple(dict.fromkeys((*layer.needs, other, *source.needs)))
            old = resolve("/", old)
            is_file = is_folder and source.programs.disk.origin(old) is not None
            new = resolve(new, posixpath.basename(old)) if is_file else new
            return disk.transfer(source.programs.disk, old, new)
        paths = _matches(repository, self._context.folder, old)
        for path in paths:
            is_file = path in repository.paths
            if is_file and self._context.hides(path):
                continue
            place = resolve(new, posixpath.basename(path)) if is_file and is_folder else new
            disk.placed.append(Placed(place, path))
            disk.used.update([path] if is_file else [])
        if not paths and "*" not in old:  # CI may make it before the build
            is_file = is_folder and "." in posixpath.basename(old)
            place = resolve(new, posixpath.basename(old)) if is_file else new
            disk.placed += [] if HOLE in place else [Placed(place, lacking=self._lacking(old))]
        return None

    def _lacking(self, source: str) -> str | None:
        """Its path in the repository, unless a submodule or another context may hold it."""
        name = posixpath.normpath(source.lstrip("/"))
        path = posixpath.join(self._context.folder, name)
        is_elsewhere = self._request.context is None and (
            posixpath.dirname(path) not in self._repository.folders
            or any(f"/{one}".endswith(f"/{name}") for one in self._repository.paths)
        )
        return None if is_elsewhere or self._repository.is_closed(path) else path

    def _run(self, instruction: Instruction, layer: _Layer, index: int) -> None:
        disk = layer.programs.disk
        before = len(disk.placed)
        for flag in instruction.flag("mount"):
            mount = {
                str(k): v for k, v in (p.around("=") for p in layer.expand(flag).pieces("[^,]+"))
            }
            target = mount.get("target") or mount.get("dst") or mount.get("destination")
            if target and mount.get("type", "bind") == "bind":
                source, path = (
                    mount.get("source") or mount.get("src"),
                    resolve(layer.folder, target),
                )
                self._place(layer, index, mount.get("from"), source or ".", path, False)
            elif mount.get("type") == "secret":
                disk.write(resolve(layer.folder, target or "/run/secrets"))
        mounts = slice(before, len(disk.placed))
        home = {"HOME": Text("/root", instruction.source)} if layer.is_root else {}
        shell = Shell(disk, home | layer.variables, layer.folder, layer.programs.observe)
        try:
            if words := instruction.exec_form:
                shell.start(words)
            else:
                shell.run(_script(instruction))
        finally:
            del disk.placed[mounts]
        for value, other in shell.comparisons:
            if other != value and (name := self._defaults.get((value, value.at(0)))):
                self._modes.append((name, other))


def _script(instruction: Instruction) -> Text:
    heredocs = instruction.heredocs
    if len(heredocs) == 1 and re.fullmatch(r"<<\S+", instruction.rest):
        is_other = re.match(r"#!(?!.*sh\b)", heredocs[0].body)
        return Text("python") if is_other else heredocs[0].body
    bodies = (part for one in heredocs for part in (one.body, Text(f"{one.name}\n")))
    line = instruction.rest
    if opener := re.match(r"<<\S+", line):  # the parser wants the command first
        line = joined([line.cut(opener.end()), line.group(opener)], " ")
    return joined([line, Text("\n", instruction.source), *bodies])


def _pairs(instruction: Instruction) -> list[tuple[str, Text]]:
    words = instruction.words
    if words and "=" not in words[0]:  # the old form: ENV NAME the rest of the line
        return [(str(words[0]), instruction.rest.cut(len(words[0])).trimmed())]
    pairs = (word.around("=") for word in words)
    return [(name.strip('"'), value) for name, value in pairs if value is not None]


def _matches(repository: Repository, context: str, pattern: str) -> list[str]:
    path = resolve(f"/{context}", pattern.lstrip("/")).lstrip("/")
    if path in repository.paths or path in repository.folders:
        return [path]
    if not re.search(r"[*?[]", path):
        return []
    found = fnmatch.filter([*repository.paths, *repository.folders], path)
    return sorted(one for one in found if one.count("/") == path.count("/"))


def _context(repository: Repository, file: Dockerfile, request: Request) -> Context:
    folder = request.context
    if folder is None:  # take the folder in which most of what is copied exists
        copies = (one for one in file.instructions if one.keyword in ("COPY", "ADD"))
        sources = [word for one in copies if not one.flag("from") for word in one.words[:-1]]
        parts = request.dockerfile.split("/")[:-1]
        above = ["/".join(parts[:end]) for end in range(len(parts) + 1)]
        scores = {f: sum(bool(_matches(repository, f, one)) for one in sources) for f in above}
        is_project = any(f"{above[-1]}/{name}" in repository.paths for name in _PROJECT_FILES)
        folder = max(reversed(above) if is_project else above, key=scores.__getitem__)
    names = (f"{request.dockerfile}.dockerignore", posixpath.join(folder, ".dockerignore"))
    ignore = next((repository.content(name) for name in names if name in repository.paths), "")
    lines = (line.strip() for line in ignore.splitlines())
    return Context(folder, tuple(line for line in lines if line and not line.startswith("#")))
