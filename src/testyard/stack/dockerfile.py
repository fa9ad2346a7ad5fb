"""Follows a Dockerfile's build without running it: the stages that it needs, and their arguments.

`worker.dockerfile` splits the text into instructions. `shell` follows each RUN.
"""

import fnmatch
import json
import posixpath
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from testyard.core.model.errors import Source
from testyard.stack.environment import Build, BuildRequest, StackEnvironment
from testyard.stack.facts import Facts
from testyard.stack.files import BuildContext, FileSystem, Placed, RepositoryFiles, resolve
from testyard.stack.programs import Programs
from testyard.stack.shell.interpreter import Shell
from testyard.stack.shell.words import Expander
from testyard.stack.text import UNKNOWN, Text, assigned, joined, shown
from testyard.worker.dockerfile import Span, split_instructions

_WORD = r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\$\{[^{}]*\}|\S)+"""

_KEYWORDS = {"ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK"} | {
    *("LABEL", "MAINTAINER", "ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR")
}
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|\S)*))?\s*""")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "requirements.txt")
_TENSORRT = re.compile(r"""(?m)^(?:export )?(?:TRT|TENSORRT)_VER(?:SION)?=["']?(\d+(?:\.\d+)+)""")
_PREDEFINED = re.compile(
    r"(?i:(https?|ftp|no|all)_proxy)|BUILDKIT_\w+|SOURCE_DATE_EPOCH"
    r"|(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)"
)


class Heredoc(Struct, frozen=True):
    name: str
    body: Text
    expands: bool


class Instruction(Struct, frozen=True):
    keyword: str
    flags: tuple[tuple[str, Text], ...]
    rest: Text
    heredocs: tuple[Heredoc, ...]
    source: Source

    def flag(self, name: str) -> list[Text]:
        return [value for key, value in self.flags if key == name]

    @property
    def words(self) -> list[Text]:
        return self.rest.pieces(_WORD)

    @property
    def exec_form(self) -> list[Text] | None:
        try:
            words = json.loads(self.rest) if self.rest.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        if not words or not all(isinstance(word, str) for word in words):
            return None
        return [Text(word, self.rest.at(max(0, self.rest.find(word)))) for word in words]


class BuildStage(Struct):
    name: str  # its number if it has none
    base: Text
    source: Source
    instructions: list[Instruction] = []


class Dockerfile(Struct):
    preamble: list[Instruction] = []  # the ARGs before the first FROM
    stages: list[BuildStage] = []
    problems: list[tuple[Source, str]] = []

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.preamble, *(one for stage in self.stages for one in stage.instructions)]

    @property
    def arguments(self) -> set[str]:
        declarations = (one for one in self.instructions if one.keyword == "ARG")
        return {word.partition("=")[0] for one in declarations for word in one.words}

    def stage_named(self, name: str, before: int | None = None) -> int | None:
        stages = enumerate(self.stages[:before])
        return next((at for at, stage in stages if name.lower() in (stage.name, str(at))), None)


def parse_dockerfile(text: Text) -> Dockerfile:
    file = Dockerfile()
    for one in _instructions(text, file.problems):
        if one.keyword == "FROM" and (words := one.words):
            is_named = len(words) == 3 and words[1].upper() == "AS"
            name = words[2].lower() if is_named else str(len(file.stages))
            file.stages.append(BuildStage(name, words[0], one.source))
        elif one.keyword not in _KEYWORDS or one.keyword == "FROM":
            file.problems.append((one.source, f"{one.keyword[:40]!r} starts no instruction"))
        elif file.stages:
            file.stages[-1].instructions.append(one)
        elif one.keyword == "ARG":
            file.preamble.append(one)
        else:
            file.problems.append((one.source, f"{one.keyword} stands before any FROM"))
    return file


def _instructions(text: Text, problems: list[tuple[Source, str]]) -> Iterator[Instruction]:
    def cut(spans: list[Span]) -> Text:
        return joined(text.cut(*span) for span in spans)

    for spans, heredocs in split_instructions(text):
        line = cut(spans).trimmed()
        if unclosed := [one.name for one in heredocs if one.body is None]:
            problems.append((line.at(0), f"the heredoc {unclosed[0]} is never closed"))
            return
        keyword = line.split()[0]
        rest, flags, at = line.cut(len(keyword)).trimmed(), [], 0
        while flag := _FLAG.match(rest, at):
            flags.append((flag[1], rest.group(flag, 2)))
            at = flag.end()
        bodies = tuple(Heredoc(one.name, cut(one.body or []), one.expands) for one in heredocs)
        yield Instruction(keyword.upper(), tuple(flags), rest.cut(at), bodies, line.at(0))


class _Layer(Struct):
    index: int  # of its stage
    programs: Programs
    variables: dict[str, Text] = {}
    folder: str = "/"
    needs: tuple[int, ...] = ()  # the stages that it copies from
    is_root: bool = True

    def copy(self, index: int) -> "_Layer":
        programs, variables = self.programs.copy(), dict(self.variables)
        return replace(self, index=index, programs=programs, variables=variables)

    def expand(self, raw: Text) -> Text:
        return Expander(self.variables.get).word(raw)


class Builder:
    def __init__(
        self, repository: RepositoryFiles, facts: Facts, file: Dockerfile, request: BuildRequest
    ) -> None:
        self._repository = repository
        self._facts = facts
        self._file = file
        self._request = request
        self._given = dict(request.args)
        self._context = _context(repository, file, request)
        self._globals: dict[str, Text] = {}
        self.layers: dict[int, _Layer] = {}  # the stages that have been built
        self._defaults: dict[tuple[str, Source], str] = {}  # the argument, by its default
        self._modes: list[tuple[str, Text]] = []

    def build(self, target: int) -> Build:
        for instruction in self._file.preamble:
            self._declare(instruction, self._globals)
        stages = {}
        for index in (target, *self._stage(target).needs):
            layer = self._stage(index)
            environment, tree = layer.programs.environment, self._repository.tree
            for path in sorted(layer.programs.fs.used):
                environment.contents["file", path] = tree.digest(path)[:12]
            environment.tensorrt = self._tensorrt(layer)
            stages[self._file.stages[index].name] = environment
        declared = self._file.arguments
        undeclared = [n for n in self._given if n not in declared and not _PREDEFINED.fullmatch(n)]
        return Build(self._request, self._file.stages[target].name, stages, undeclared, self._modes)

    def _tensorrt(self, layer: _Layer) -> Text | None:
        """It mostly comes as an archive, so only a variable tells its version."""
        lines = [joined([Text(f"{name}="), value]) for name, value in layer.variables.items()]
        scripts = (path for path in sorted(layer.programs.fs.used) if path.endswith(".sh"))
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
        if index not in self.layers:
            self.layers[index] = layer = self._start(index)
            for instruction in self._file.stages[index].instructions:
                with self._repository.reading(instruction.source):
                    self._apply(instruction, layer)
        return self.layers[index]

    def _start(self, index: int) -> _Layer:
        stage = self._file.stages[index]
        base = Expander(self._globals.get).word(stage.base)
        parent = self._file.stage_named(base, before=index)
        if parent is None:
            environment = StackEnvironment(base, contents={("base", "image"): base.shown})
            environment.steps.append((f"FROM {base.shown}", stage.source))
            fs = FileSystem(self._repository, self._context)
            layer = _Layer(index, Programs(environment, fs))
            if not re.search(r"(^|/)(cuda|ubuntu|python|debian)(:|$)", base):
                # Its files are unknown, and its working folder is a guess.
                fs.is_bare = False
                layer.folder, environment.may_generate = "/workspace", "nvidia/" not in base
                layer.is_root = "nvidia/" in base
            if cuda := self._facts.image(base).get("cuda"):  # as NVIDIA's images set it
                layer.variables["CUDA_VERSION"] = joined([cuda, Text(".0", cuda.source)])
        else:
            layer = self._stage(parent).copy(index)
        for name in re.findall(r"\$\{?(\w+)", stage.base):
            if name in self._globals:
                layer.programs.environment.contents["arg", name] = self._globals[name].shown
        return layer

    def _apply(self, instruction: Instruction, layer: _Layer) -> None:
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
                self._copy(instruction, layer)
            case "RUN":
                self._run(instruction, layer)
        line = " ".join([instruction.keyword, *step.split()])
        environment.steps.append((line, instruction.source))

    def _copy(self, instruction: Instruction, layer: _Layer) -> None:
        *sources, target = map(layer.expand, instruction.exec_form or instruction.words or [Text()])
        origin = next(map(layer.expand, instruction.flag("from")), None)
        fs, path = layer.programs.fs, resolve(layer.folder, target)
        is_folder = target.endswith(("/", ".")) or len(sources) > 1 or fs.is_folder(path)
        for heredoc in instruction.heredocs:
            expand = Expander(layer.variables.get).word
            body = expand(heredoc.body, quotes=False) if heredoc.expands else heredoc.body
            fs.write(resolve(path, heredoc.name) if is_folder else path, body)
        for source in sources:
            if source.startswith("<<"):
                continue
            if "://" in source or (instruction.keyword == "ADD" and ".t" in source[-8:].lower()):
                layer.programs.environment.contents["file", shown(path)] = source.shown
                layer.programs.environment.may_generate |= not source.endswith(".txt")
            if instruction.flag("parents") or not source.known:
                fs.write(path)
            else:
                self._place(layer, origin, source, path, is_folder)

    def _place(
        self, layer: _Layer, origin: Text | None, old: str, new: str, is_folder: bool
    ) -> None:
        fs, repository = layer.programs.fs, self._repository
        if origin is not None:
            other = self._file.stage_named(origin, before=layer.index)
            if other is None:
                return fs.write(new)
            source = self._stage(other)
            layer.needs = tuple(dict.fromkeys((*layer.needs, other, *source.needs)))
            old = resolve("/", old)
            is_file = is_folder and source.programs.fs.origin(old) is not None
            new = resolve(new, posixpath.basename(old)) if is_file else new
            return fs.transfer(source.programs.fs, old, new)
        paths = _matches(repository, self._context.folder, old)
        for path in paths:
            is_file = path in repository.paths
            if is_file and self._context.hides(path):
                continue
            place = resolve(new, posixpath.basename(path)) if is_file and is_folder else new
            fs.placed.append(Placed(place, path))
            fs.used.update([path] if is_file else [])
        if not paths and "*" not in old:  # CI may make it before the build
            is_file = is_folder and "." in posixpath.basename(old)
            place = resolve(new, posixpath.basename(old)) if is_file else new
            fs.placed += [] if UNKNOWN in place else [Placed(place, lacking=self._lacking(old))]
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

    def _run(self, instruction: Instruction, layer: _Layer) -> None:
        fs = layer.programs.fs
        before = len(fs.placed)
        for flag in instruction.flag("mount"):
            options = (option.around("=") for option in layer.expand(flag).pieces("[^,]+"))
            mount = {str(key): value for key, value in options}
            target = mount.get("target") or mount.get("dst") or mount.get("destination")
            if target and mount.get("type", "bind") == "bind":
                source = mount.get("source") or mount.get("src") or "."
                self._place(layer, mount.get("from"), source, resolve(layer.folder, target), False)
            elif mount.get("type") == "secret":
                fs.write(resolve(layer.folder, target or "/run/secrets"))
        mounts = slice(before, len(fs.placed))
        home = {"HOME": Text("/root", instruction.source)} if layer.is_root else {}
        shell = Shell(fs, home | layer.variables, layer.folder, layer.programs.observe)
        try:
            if words := instruction.exec_form:
                shell.start(words)
            else:
                shell.run(_script(instruction))
        finally:
            del fs.placed[mounts]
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
    return [(name.strip('"'), value) for name, value in assigned(words)]


def _matches(repository: RepositoryFiles, context: str, pattern: str) -> list[str]:
    path = resolve(f"/{context}", pattern.lstrip("/")).lstrip("/")
    if path in repository.paths or path in repository.folders:
        return [path]
    if not re.search(r"[*?[]", path):
        return []
    found = fnmatch.filter([*repository.paths, *repository.folders], path)
    return sorted(one for one in found if one.count("/") == path.count("/"))


def _context(repository: RepositoryFiles, file: Dockerfile, request: BuildRequest) -> BuildContext:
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
    return BuildContext(folder, tuple(line for line in lines if line and not line.startswith("#")))
