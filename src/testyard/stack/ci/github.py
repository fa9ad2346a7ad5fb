"""Workflows of GitHub Actions and Gitea: each job, in each cell of its matrix.

In a `${{ ... }}` expression, what depends on the event stays unknown.
"""

import posixpath
import re
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from testyard.core.model.errors import Source
from testyard.stack.ci.jobs import MAX_CELLS, CiJob, Discovered, cell_name, cell_setups, product
from testyard.stack.files import CHECKOUT, Unreadable, resolve
from testyard.stack.shell.words import negated
from testyard.stack.text import MAX_LENGTH, Text, assigned, joined
from testyard.stack.yaml_values import Node, items, mapping, read_yaml, scalar, scalars

WORKFLOWS = r"^\.(github|gitea|forgejo)/workflows/[^/]+\.ya?ml$"
Lookup = Callable[[list[str]], Node | None]

_MAX_DEPTH = 3
_MAX_JOBS = 2000
# Steps without any of these neither install, build, nor pass anything on.
_MATTERS = re.compile(r"pip|uv |build|conda|mamba|pixi|GITHUB_(ENV|OUTPUT)|\.sh\b")
_TOKEN = r"'(?:[^']|'')*'|[\w.*-]+|&&|\|\||[=!<>]=|\S"
_PRECEDENCE = (("||",), ("&&",), ("==", "!=", "<", ">", "<=", ">="))


class _Scope(Struct):
    workflow: "_Workflow"
    inputs: Mapping[str, Node]
    matrix: dict[str, Node] = {}
    env: dict[str, Text] = {}
    outputs: dict[str, dict[str, Text]] = {}  # by step

    def lookup(self, path: list[str]) -> Node | None:
        match path:
            case ["matrix", *keys] if keys:
                value: Node = self.matrix
                for key in keys:
                    if isinstance(value, Text):
                        return None
                    value = mapping(value).get(key, self.matrix.get("*", Text()))
                return value
            case ["env", name]:
                return self.env.get(name)
            case ["inputs", name] | ["github", "event", "inputs", name]:
                return self.inputs.get(name)
            case ["steps", step, "outputs", name]:
                return self.outputs.get(step, {}).get(name)
            case ["needs", job, "outputs", name]:
                return self.workflow.outputs(job).get(name)
            case ["github", "workspace"]:
                return Text(CHECKOUT)
        return None

    def text(self, node: Node | None) -> Text:
        return _expand(scalar(node), self.lookup)

    def texts(self, node: Node | None) -> dict[str, Text]:
        return {key: self.text(value) for key, value in scalars(node).items()}

    def value(self, node: Node) -> Node:
        return _evaluate(node, self.lookup) if isinstance(node, Text) and "${{" in node else node

    def may_run(self, part: dict[str, Node]) -> bool | None:
        condition = scalar(part.get("if"))
        if condition and "${{" not in condition:
            condition = joined([Text("${{"), condition, Text(" }}")])
        return _truth(self.value(condition.trimmed())) if condition else True


def read_workflow(found: Discovered, path: str) -> None:
    _Workflow(found, path, {}, [path]).read()


class _Workflow:
    def __init__(
        self, found: Discovered, path: str, inputs: Mapping[str, Node], callers: list[str]
    ) -> None:
        self._repository = found.repository
        self._path = path
        self._found = found
        self._callers = callers
        self._top = mapping(read_yaml(self._repository.text(path), numbers=True))
        self._outputs: dict[str, dict[str, Text]] = {}
        events = mapping(self._top.get("on"))
        # Other events start it without inputs, so the defaults do not say what it builds.
        has_inputs = set(events) <= {"workflow_call", "workflow_dispatch"}
        declared = (mapping(event).get("inputs") for event in events.values() if has_inputs)
        self._inputs = {k: v for one in declared for k, v in _defaults(one).items()} | dict(inputs)

    def read(self) -> None:
        for name in mapping(self._top.get("jobs")):
            self.outputs(name)

    def outputs(self, name: str) -> dict[str, Text]:
        """Reads the job, once."""
        if name not in self._outputs:
            self._outputs[name] = {}
            job = mapping(mapping(self._top.get("jobs")).get(name))
            header = re.search(rf"(?m)^ +{re.escape(name)}:", self._repository.content(self._path))
            source = self._repository.text(self._path).at(header.start() if header else 0)
            with self._repository.reading(source):
                scope = _Scope(self, self._inputs)
                scope.env = scope.texts(self._top.get("env"))
                for cell in _cells(mapping(job.get("strategy")).get("matrix", {}), scope):
                    if len(self._callers) > _MAX_JOBS:
                        break
                    own = _Scope(self, self._inputs, cell, dict(scope.env))
                    self._job(cell_name(name, cell), source, job, own)
                    self._outputs[name] = own.texts(job.get("outputs"))
        return self._outputs[name]

    def _job(self, name: str, source: Source, definition: dict[str, Node], scope: _Scope) -> None:
        self._callers.append(name)
        if scope.may_run(definition) is False and "inputs" not in scalar(definition.get("if")):
            return
        self._found.setups += cell_setups(name, scope.matrix)
        scope.env |= scope.texts(definition.get("env"))
        job = CiJob(self._found, name, source, by_ci=True)
        container = definition.get("container")
        job.environment.base = scope.text(mapping(container).get("image", container)) or None
        steps = items(definition.get("steps")) or [definition]  # a job may call a workflow
        if "windows" in scope.text(definition.get("runs-on")):
            steps = []
        folders = (mapping(mapping(p.get("defaults")).get("run")) for p in (self._top, definition))
        defaults = {key: value for one in folders for key, value in one.items()}
        self._steps(job, [defaults | mapping(step) for step in steps], scope, 0)
        job.finish()

    def _steps(self, job: CiJob, steps: list[dict[str, Node]], scope: _Scope, depth: int) -> None:
        for step in steps:
            runs = scope.may_run(step)
            if runs is False:
                continue
            own = replace(scope, env=scope.env | scope.texts(step.get("env")))
            if "uses" in step:
                self._use(job, scalar(step["uses"]), own.texts(step.get("with")), own, depth)
            elif _MATTERS.search(scalar(step.get("run"))) and "sh" in _shell_of(step):
                files = {name: Text(f"/{name}") for name in ("GITHUB_ENV", "GITHUB_OUTPUT")}
                for path in files.values():
                    job.fs.write(path, Text())
                env = own.env | files | {"GITHUB_WORKSPACE": Text(CHECKOUT)}
                shell = job.shell(env, own.text(step.get("working-directory")))
                shell.guards = () if runs else (scalar(step["if"]),)
                shell.run(own.text(step["run"]))
                scope.env |= _assignments(job.fs.read("/GITHUB_ENV"))
                scope.outputs[scalar(step.get("id"))] = _assignments(job.fs.read("/GITHUB_OUTPUT"))

    def _use(
        self, job: CiJob, uses: Text, given: dict[str, Text], scope: _Scope, depth: int
    ) -> None:
        path = posixpath.normpath(uses) if uses.startswith("./") else None
        actions = [f"{path}/action.{end}" for end in ("yml", "yaml")]
        action = next((one for one in actions if one in self._repository.paths), None)
        if path in self._repository.paths:
            if self._callers.count(path) < MAX_CELLS and path not in (self._path, self._callers[0]):
                self._callers.append(path)
                _Workflow(self._found, path, given, self._callers).read()
        elif action and depth < _MAX_DEPTH:
            top = mapping(read_yaml(self._repository.text(action), numbers=True))
            inner = _Scope(self, _defaults(top.get("inputs")) | given, scope.matrix, scope.env)
            steps = items(mapping(top.get("runs")).get("steps"))
            self._steps(job, list(map(mapping, steps)), inner, depth + 1)
        elif "build-push" in uses or given.keys() & {"build-args", "dockerfile"}:
            context = given.get("context") or "."
            file = given.get("file") or given.get("dockerfile") or f"{context}/Dockerfile"
            lines = [line.trimmed(' "') for line in given.get("build-args", Text()).lines()]
            args = [line for line in lines if line and not line.startswith("#")]
            paths = resolve(CHECKOUT, file), resolve(CHECKOUT, context)
            job.request(*paths, given.get("target"), args, uses.at(0))
        elif "setup-" in uses and (python := given.get("python-version")):
            is_version = re.fullmatch(r"3\.\d+(\.\d+)?", python)
            job.environment.pythons.append(python if is_version else Text.unknown("python"))
        elif "cuda-toolkit" in uses and "cuda" in given:
            job.environment.toolkits.append(given["cuda"])


def _shell_of(step: dict[str, Node]) -> str:
    return re.sub(r"pwsh|powershell", "", scalar(step.get("shell")) or "bash")


def _defaults(inputs: Node | None) -> dict[str, Node]:
    declared = mapping(inputs).items()
    return {name: mapping(one)["default"] for name, one in declared if "default" in mapping(one)}


def _assignments(written: Text | None) -> dict[str, Text]:
    return {str(name): value for name, value in assigned((written or Text()).lines())}


def _cells(node: Node, scope: _Scope) -> list[dict[str, Node]]:
    """Under the key `*` stands what the keys are that a cell does not name."""
    open_ended: dict[str, Node] = {"*": Text.unknown("matrix")}
    matrix = scope.value(node)
    if not isinstance(matrix, dict):
        return [open_ended]
    axes = {key: [scope.value(v) for v in items(scope.value(one))] for key, one in matrix.items()}
    extras, excluded = axes.pop("include", []), axes.pop("exclude", [])
    cells = [
        cell
        for cell in (product(axes) if axes or not extras else [])
        if not any(one and _holds(cell, one, scope) for one in map(mapping, excluded))
    ]
    added = []
    for one in extras:
        extra = {k: scope.value(v) for k, v in one.items()} if isinstance(one, dict) else open_ended
        fitting = [c for c in cells if all(c[k] == v for k, v in extra.items() if k in axes)]
        for cell in fitting:
            cell.update(extra)
        added += [] if fitting else [extra]
    return (cells + added)[:MAX_CELLS]


def _holds(cell: Node | None, wanted: Node, scope: _Scope) -> bool:
    if isinstance(wanted, dict):
        return all(_holds(mapping(cell).get(k), value, scope) for k, value in wanted.items())
    return cell == scope.value(wanted)


def _evaluate(text: Text, lookup: Lookup) -> Node:
    """A text that is one expression may be a list or a mapping."""
    parts: list[Node] = []
    for piece in text.pieces(r"(?s)\$\{\{.*?(?:\}\}(?!\})|$)|(?:[^$]|\$(?!\{\{))+"):
        is_expression = piece.startswith("${{")
        parts.append(_Expression(piece.cut(3, -2), lookup).value() if is_expression else piece)
    if len(parts) == 1:
        return parts[0]
    whole = joined(part if isinstance(part, Text) else Text.unknown("value") for part in parts)
    return whole if len(whole) <= max(len(text), MAX_LENGTH) * 2 else Text.unknown("long")


def _expand(text: Text, lookup: Lookup) -> Text:
    value = _evaluate(text, lookup) if "${{" in text else text
    return value if isinstance(value, Text) else Text.unknown("value", text.at(0))


def _truth(value: Node) -> bool | None:
    if not isinstance(value, Text):
        return True
    return value not in ("", "false", "0") if value.known else None


class _Expression:
    def __init__(self, text: Text, lookup: Lookup) -> None:
        self._tokens = text.pieces(_TOKEN)[::-1]
        self._lookup = lookup
        self._source: Source = text.at(0)
        self._unknown = Text.unknown(text.strip(), self._source)

    def value(self) -> Node:
        value = self._binary(0)
        return self._unknown if self._tokens else value

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in wanted else None

    def _boolean(self, answer: bool | None) -> Text:
        return self._unknown if answer is None else Text(str(answer).lower(), self._source)

    def _binary(self, level: int) -> Node:
        if level == len(_PRECEDENCE):
            return self._single()
        left = self._binary(level + 1)
        while operator := self._take(*_PRECEDENCE[level]):
            right = self._binary(level + 1)
            if operator in ("&&", "||"):
                is_true = _truth(left)
                chosen = left if is_true == (operator == "||") else right
                is_open = is_true is None and (operator == "||" or _truth(right) is not False)
                left = self._unknown if is_open else chosen
            elif operator in ("==", "!=") and (pair := _known(left, right)):
                left = self._boolean((pair[0].lower() == pair[1].lower()) == (operator == "=="))
            else:
                left = self._unknown
        return left

    def _single(self) -> Node:
        token = self._tokens.pop() if self._tokens else self._unknown
        if token == "!":
            return self._boolean(negated(_truth(self._single())))
        if token == "(":
            value = self._binary(0)
            self._take(")")
            return value
        if token.startswith("'"):
            return token.cut(1, -1)
        if self._take("("):
            args = [] if self._take(")") else [self._binary(0)]
            while self._take(","):
                args.append(self._binary(0))
            self._take(")")
            return self._function(token.lower(), args)
        if re.fullmatch(r"true|false|null|[\d.]+", token):
            return Text() if token == "null" else token
        found = self._lookup(token.split("."))
        return Text.unknown(token, self._source) if found is None else found

    def _function(self, name: str, args: list[Node]) -> Node:
        match name, _known(*args):
            case "fromjson", [text]:
                try:
                    return read_yaml(text)
                except Unreadable:
                    return self._unknown
            case "format", [template, *values]:
                named = {f"{{{at}}}": value for at, value in enumerate(values)}
                return joined(named.get(one, one) for one in template.pieces(r"\{\d\}|[^{]+|\{"))
            case "contains", [whole, part]:
                return self._boolean(part.lower() in whole.lower())
            case "startswith", [whole, part]:
                return self._boolean(whole.lower().startswith(part.lower()))
        return self._unknown


def _known(*values: Node) -> list[Text]:
    texts = [value for value in values if isinstance(value, Text) and value.known]
    return texts if len(texts) == len(values) else []
