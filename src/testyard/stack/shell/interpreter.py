"""Walks a script and reports each program that it would start.

Where a condition cannot be decided, every branch is walked under a guard that names the
condition, and variables on which the branches disagree become unknown.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Tree

from testyard.stack.files import FileSystem, Unreadable, resolve
from testyard.stack.shell.commands import UNPARSED, Call, child_script, output_of, unwrap
from testyard.stack.shell.state import Jump, ShellState, Status
from testyard.stack.shell.words import Expander, Value, any_of, decide, matches, negated
from testyard.stack.text import MAX_LENGTH, NO_SOURCE, UNKNOWN, Text, joined

_MAX_STEPS = 20_000
_MAX_STEPS_IN_ALL = 1_000_000
_MAX_DEPTH = 10
_MAX_ROUNDS = 50
_QUESTIONS = {"grep", "which", "command", "type", "hash", "dpkg", "rpm", "nvcc", "nvidia-smi", "ls"}
_TEST_WORD = r"""(?:\\.|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^{}]*\}|"(?:\\.|[^"\\])*"|'[^']*'|\S)+"""
_MAX_HEREDOC_BYTES = 900


class Shell:
    def __init__(
        self, fs: FileSystem, env: Mapping[str, Text], folder: str, observe: Callable[[Call], None]
    ) -> None:
        self._fs = fs
        self._observe = observe
        self._state = ShellState(dict(env), set(env), folder)
        self._expander = Expander(self._lookup, self._substitute, self._set)
        self._script = Text()
        self._stdin: Text | None = None
        self._stdout: list[Text] = []
        self._locals: dict[str, Value | None] = {}
        self._steps = self._depth = 0
        self.guards: tuple[str, ...] = ()
        self.comparisons: list[tuple[Text, Text]] = []  # each value, and what it was held against

    def run(self, script: Text) -> None:
        with suppress(Jump):
            self._run_text(script)

    def start(self, words: list[Text]) -> None:
        with suppress(Jump):
            self._call(words, {})

    def run_file(self, path: str) -> None:
        """As if started with arguments that are not known."""
        self._set("0", Text(path))
        self._set("BASH_SOURCE", Text(path))
        self.run(self._fs.read(path) or Text())

    # Variables

    def _lookup(self, name: str) -> Value | None:
        return self._state.lookup(name)

    def _set(self, name: str, value: Value) -> None:
        self._state.assign(name, value)

    def _substitute(self, command: Text) -> Text:
        with self._captured() as output, self._subshell():
            self._run_text(command)
        return joined(output)

    def _raw(self, node: Node) -> Text:
        return self._script.cut(node.start_byte, node.end_byte)

    def _fields(self, nodes: Sequence[Node]) -> list[Text]:
        spans: list[list[int]] = []
        for node in nodes:  # the parser cuts some words in two
            if spans and spans[-1][1] == node.start_byte:
                spans[-1][1] = node.end_byte
            elif node.type != "comment":
                spans.append([node.start_byte, node.end_byte])
        raws = (self._at_home(self._script.cut(start, end)) for start, end in spans)
        return [one for raw in raws for one in self._expander.fields(raw)]

    def _at_home(self, raw: Text) -> Text:
        if raw.partition("/")[0] == "~" and self._lookup("HOME"):
            return joined([Text('"$HOME"', raw.at(0)), raw.cut(1)])
        return raw

    def _assignment(self, node: Node) -> tuple[str, Value]:
        target, raw = self._raw(node).around("=")
        name, right = target.removesuffix("+").partition("[")[0], node.child_by_field_name("value")
        old = self._lookup(name) if target.endswith("+") else Text()
        old = Text.unknown(name) if old is None else old
        if "[" in target:
            return name, Text.unknown(name)
        if right and right.type == "array":
            kept = old if isinstance(old, list) else [old] if old else []
            return name, kept + self._fields(right.named_children)
        value = self._expander.word(raw or Text())
        if not value.known and (raw or "").lstrip('"').startswith("$("):
            value = Text.unknown(name)  # which says more than the program's name
        return name, joined([*(old if isinstance(old, list) else [old]), value])

    # Scopes

    @contextmanager
    def _captured(self) -> Iterator[list[Text]]:
        outer, self._stdout = self._stdout, []
        try:
            yield self._stdout
        finally:
            self._stdout = outer

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        outer, guards = self._state, self.guards
        self._state = outer.copy()
        try:
            with suppress(Jump):
                yield
        finally:
            self._state, self.guards = outer, guards

    @contextmanager
    def _inside(self, script: Text) -> Iterator[None]:
        outer, self._script = self._script, script
        self._depth += 1
        try:
            yield
        finally:
            self._script = outer
            self._depth -= 1

    def _branches(self, branches: list[tuple[str, Callable[[], object]]]) -> None:
        """Walk each of them from the same state, since any may be the one that is taken."""
        before, guards = self._state, self.guards
        survivors, left_early, jump = [], [], None
        with self._captured() as output:
            for guard, walk in branches:
                self._state, self.guards = before.copy(), (*guards, guard)
                try:
                    walk()
                    survivors.append(self._state)
                except Jump as caught:
                    jump = caught
                    if caught.word != "exit" and not caught.failed:
                        survivors.append(self._state)
                    left_early += [] if caught.failed else [f"not {guard}"]
        self._stdout += [Text.unknown("output")] if output else []
        self._state, self.guards = next(iter(survivors), before), (*guards, *left_early)
        for other in survivors[1:]:
            self._state.absorb(other)
        if jump and not survivors:
            raise jump

    def _perhaps(self, guard: str, walk: Callable[[], object]) -> None:
        self._branches([(guard, walk), (f"not {guard}", lambda: None)])

    # Statements

    def _run_text(self, script: Text) -> Status:
        if self._depth >= _MAX_DEPTH:
            return Status.MAYBE
        root, status = _parse(script), Status.YES
        with self._inside(script):
            for node in root.named_children:
                if node.has_error or root.is_error:
                    start = _first_error(node).start_byte
                    nearby = (*script.sources[start:], *reversed(script.sources))
                    where = next((source for source in nearby if source.path), NO_SOURCE)
                    self._fs.repository.note(where, "its shell syntax is not understood")
                    self._branches([(UNPARSED, partial(self._run, node))])
                else:
                    status = self._run(node)
        return status

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        statuses = [self._run(node) for node in nodes if node.is_named and node.type != "comment"]
        return statuses[-1] if statuses else Status.YES

    def _run(self, node: Node, redirects: Sequence[Node] = ()) -> Status:
        """The parser hangs a redirection on a whole list; it belongs to the last command."""
        self._steps += 1
        self._fs.repository.steps += 1
        if self._steps > _MAX_STEPS or self._fs.repository.steps > _MAX_STEPS_IN_ALL:
            raise Unreadable("it takes too many steps to follow", self._script.at(node.start_byte))
        parts = [child for child in node.named_children if child.type != "comment"]
        own = [part for part in parts if part.type.endswith("_redirect")]
        match node.type:
            case "redirected_statement":
                body = node.child_by_field_name("body")
                return self._run(body, [*own, *redirects]) if body else Status.LIKELY
            case "list" if len(parts) == 2:
                is_and = any(child.type == "&&" for child in node.children)
                return self._list(parts[0], is_and, partial(self._run, parts[1], redirects))
            case "pipeline":
                return self._pipeline(parts, redirects)
            case "command":
                return self._redirected([*own, *redirects], partial(self._command, node))
        if redirects:
            return self._redirected(redirects, lambda _: self._run(node))
        return self._compound(node, parts)

    def _compound(self, node: Node, parts: list[Node]) -> Status:
        match node.type:
            case "variable_assignment":
                self._set(*self._assignment(node))
            case "declaration_command" | "unset_command":
                self._declare(node.children[0].type, parts)
            case "function_definition" if body := node.child_by_field_name("body"):
                self._state.functions[self._raw(parts[0])] = (body, self._script)
            case "negated_command":
                return Status.of(negated(self._run_all(parts).answer))
            case "test_command" | "compound_statement" if node.children[0].type != "{":
                return self._test(self._raw(node))
            case "subshell":
                with self._subshell():
                    self._run_all(parts)
            case "if_statement":
                self._if([node, *(part for part in parts if part.type.endswith("_clause"))])
            case "case_statement" if parts:
                self._case(parts[0], [part for part in parts if part.type == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement" if parts:
                self._loop(node, parts[-1])
            case "compound_statement" | "do_group" | "variable_assignments" | "ERROR":
                return self._run_all(parts)
        return Status.LIKELY

    def _list(self, left: Node, is_and: bool, right: Callable[[], Status]) -> Status:
        first = self._run(left)
        if first is (Status.NO if is_and else Status.YES):
            return first
        if first.answer is not None or (is_and and first is Status.LIKELY):
            second = right()
            return first if first is Status.LIKELY and second is Status.YES else second
        seconds: list[Status] = []
        guard = self._script[max(left.start_byte, left.end_byte - 100) : left.end_byte]
        self._perhaps(guard if is_and else f"not {guard}", lambda: seconds.append(right()))
        return Status.MAYBE if is_and or seconds == [Status.MAYBE] else Status.LIKELY

    def _pipeline(self, parts: list[Node], redirects: Sequence[Node]) -> Status:
        outer = self._stdin
        try:
            for part in parts[:-1]:
                with self._captured() as output, self._subshell():
                    self._run(part)
                self._stdin = joined(output)
            return self._run(parts[-1], redirects) if parts else Status.MAYBE
        finally:
            self._stdin = outer

    def _redirected(self, redirects: Sequence[Node], run: Callable[[list[Text]], Status]) -> Status:
        outer, target, appends = self._stdin, None, False
        more: list[Text] = []  # arguments that stand after a redirection
        followers: list[Node] = []  # what stands on a heredoc's first line, after it
        for node in (one for top in redirects for one in (top, *top.named_children)):
            if node.type == "heredoc_redirect":
                self._stdin = self._heredoc(node)
                followers += node.children_by_field_name("right")
            elif node.type == "herestring_redirect":
                self._stdin = joined(self._fields(node.named_children), " ")
            elif node.type == "file_redirect":
                file, *rest = self._fields(node.children_by_field_name("destination")) or [Text()]
                more += rest
                operator = re.match(r"[\d&]*[<>]*&?", self._raw(node))
                if operator and operator[0] == "<":
                    self._stdin = self._read(file)
                elif operator and operator[0] in (">", ">>", "1>", "&>", ">&"):
                    target, appends = file, operator[0] == ">>"
        try:
            with self._captured() as output:
                status = run(more)
        finally:
            self._stdin = outer
        if target is None:
            self._stdout += output
        elif not target.isdecimal():
            self._write(target, joined(output), appends)
        return self._run_all(followers) if followers else status

    def _heredoc(self, node: Node) -> Text:
        parts = {child.type: self._raw(child) for child in node.children}
        body = parts.get("heredoc_body", Text())
        is_literal = re.search(r"""['"\\]""", parts.get("heredoc_start", ""))
        return body if is_literal else self._expander.word(body, quotes=False)

    def _read(self, file: Text) -> Text | None:
        return self._fs.read(resolve(self._state.folder, file))

    def _write(self, file: Text, content: Text, appends: bool) -> None:
        if self.guards:  # the names of `name=value` lines still hold
            names = content.pieces(r"(?m)^[\w-]+=")
            lines = (joined([name, Text.unknown(name[:-1]), Text("\n")]) for name in names)
            content = joined([*lines, Text.unknown("lines"), Text("\n")])
        content = joined([self._read(file) or Text(), content]) if appends else content
        self._fs.write(resolve(self._state.folder, file), content.cut(0, MAX_LENGTH))

    def _declare(self, keyword: str, parts: list[Node]) -> None:
        for part in parts:
            name: str = self._raw(part)
            value: Value | None = Text() if keyword in ("local", "unset") else None
            if part.type == "variable_assignment":
                name, value = self._assignment(part)
            elif "=" in name:
                name, value = self._expander.word(self._raw(part)).around("=")
            if keyword == "local":
                self._locals.setdefault(name, self._state.variables.get(name))
            if keyword == "export":
                self._state.exported.add(name)
            if value is not None:
                self._set(name, value)

    def _test(self, raw: Text) -> Status:
        if raw.startswith("(("):
            for name in re.findall(r"(\w+)\s*(?:\+\+|--|[-+*]?=(?!=))", raw):
                self._set(name, Text.unknown(name))
            return Status.MAYBE
        raws = [word for word in raw.pieces(f"(?s){_TEST_WORD}")[1:-1] if word != "\\\n"]
        words = [self._expander.word(word) for word in raws]
        if "=~" in raws[:-1] and "$" not in raws[at := raws.index(Text("=~")) + 1].rstrip("$"):
            words[at] = raws[at].trimmed("\"'")  # its backslashes belong to the expression
        if words[1:2] in (["="], ["=="], ["!="]) and len(words) == 3:
            self.comparisons.append((words[0], words[2]))
        return Status.of(decide(words, raw.startswith("[["), self._exists))

    def _exists(self, path: Text) -> bool:
        return self._fs.exists(resolve(self._state.folder, path))

    def _if(self, clauses: list[Node]) -> None:
        if not clauses:
            return
        children = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((at for at, child in enumerate(children) if child.type == "then"), 0)
        answer = self._run_all(children[:then]).answer
        taken, other = partial(self._run_all, children[then:]), partial(self._if, clauses[1:])
        if answer is None:
            guard = " ".join(self._raw(child) for child in children[1:then])
            self._branches([(guard, taken), (f"not {guard}", other)])
        elif answer:
            taken()
        else:
            other()

    def _case(self, subject: Node, cases: list[Node]) -> None:
        value = self._expander.word(self._raw(subject))
        branches: list[tuple[str, Callable[[], object]]] = []
        labels = (label for case in cases for label in case.children_by_field_name("value"))
        self.comparisons += ((value, self._raw(label).trimmed("\"'")) for label in labels)
        for case in cases:
            patterns = case.children_by_field_name("value")
            answer = any_of(matches(value, self._expander.word(self._raw(p))) for p in patterns)
            body = [child for child in case.named_children if child not in patterns]
            if answer and not branches:
                self._run_all(body)
                return
            if answer is not False:
                guard = " ".join([self._raw(subject), value, *map(self._raw, patterns)])
                branches.append((guard, partial(self._run_all, body)))
            if answer:
                break
        else:
            branches.append(("no case", lambda: None))
        self._branches(branches)

    def _loop(self, node: Node, body: Node) -> None:
        variable, guards = node.child_by_field_name("variable"), self.guards
        values = self._fields(node.children_by_field_name("value")) if variable else []
        if variable and not node.children_by_field_name("value"):
            values = self._expander.fields(Text('"$@"'))
        for turn in range(min(len(values), _MAX_ROUNDS) if variable else _MAX_ROUNDS):
            answer = None
            if variable:
                is_known = values[turn].known and "*" not in values[turn]
                name = self._raw(variable)
                self._set(name, values[turn] if is_known else Text.unknown(name))
                answer = True
            elif node.children[0].type == "while":
                answer = self._run_all(node.children_by_field_name("condition")).answer
            try:
                if answer is None:
                    self._perhaps("a loop", partial(self._run, body))
                elif answer:
                    self._run(body)
            except Jump as jump:
                if jump.word not in ("break", "continue"):
                    raise
                answer = jump.word == "continue"
            if not answer or (self.guards != guards and not variable):
                break
        self.guards = guards

    # Commands

    def _command(self, node: Node, more: list[Text]) -> Status:
        assignments = (one for one in node.named_children if one.type == "variable_assignment")
        env = {k: v for k, v in map(self._assignment, assignments) if isinstance(v, Text)}
        nodes = node.children_by_field_name("name") + node.children_by_field_name("argument")
        return self._call(self._fields(nodes) + more, env)

    def _call(self, words: list[Text], prefix: dict[str, Text]) -> Status:
        words, prefix = unwrap(words, prefix)
        if not words:
            return Status.LIKELY
        state, name, args = self._state, posixpath.basename(words[0]), words[1:]
        if words[0] in state.functions:
            return self._function(*state.functions[words[0]], args)
        if (status := self._builtin(words[0], args)) is not None:
            return status
        variables = state.variables.items()
        env = {k: v for k, v in variables if k in state.exported and isinstance(v, Text)} | prefix
        if self._child_shell(words, env):
            return Status.LIKELY
        self._observe(Call(name, words, env, prefix, state.folder, self.guards, self._stdin))
        output = output_of(name, args, self._stdin, self._read)
        self._stdout.append(Text.unknown(name, words[0].at(0)) if output is None else output)
        for file in args if name == "tee" else ():
            if not file.startswith("-"):
                self._write(file, self._stdout[-1], "-a" in args)
        return Status.MAYBE if name in _QUESTIONS or "-c" in args[:1] else Status.LIKELY

    def _builtin(self, name: str, args: list[Text]) -> Status | None:
        match name:
            case "exit" | "return" | "break" | "continue":
                raise Jump(name, failed=name in ("exit", "return") and args not in ([], ["0"]))
            case "true" | ":" | "false":
                return Status.of(name != "false")
            case "test":
                return Status.of(decide(args, False, self._exists))
            case "cd" | "pushd" | "popd" | "shift" | "set":
                self._state.move(name, args)
            case "pwd":
                self._stdout.append(Text(self._state.folder))
            case "read" | "mapfile" | "readarray" | "getopts":
                for word in filter(str.isidentifier, [*args, "OPTARG"]):
                    self._set(word, Text.unknown(word))
                return Status.MAYBE
            case "eval":
                return self._run_text(joined(args, " "))
            case "source" | "." if args:
                return self._source(args)
            case _:
                return None
        return Status.LIKELY

    def _function(self, body: Node, script: Text, args: list[Text]) -> Status:
        if self._depth >= _MAX_DEPTH:
            return Status.MAYBE
        outer = self._state.arguments, self._locals, self.guards
        self._state.arguments, self._locals = args, {}
        try:
            with self._inside(script):
                status = self._run(body)
        except Jump as jump:
            if jump.word == "exit":
                raise
            status = Status.MAYBE if jump.failed else Status.LIKELY
        finally:
            for name, value in self._locals.items():
                self._state.variables.pop(name, None)
                self._state.variables |= {} if value is None else {name: value}
            self._state.arguments, self._locals, self.guards = outer
        return status if status is Status.LIKELY else Status.MAYBE

    def _source(self, args: list[Text]) -> Status:
        script = self._read(args[0])
        if script is None and args[0].endswith("activate"):
            self._set("VIRTUAL_ENV", args[-1])
            self._state.exported.add("VIRTUAL_ENV")
        elif script is not None:
            outer = self._lookup("BASH_SOURCE") or Text()
            self._set("BASH_SOURCE", Text(resolve(self._state.folder, args[0])))
            try:
                self._run_text(script)
            except Jump as jump:
                if jump.word == "exit":
                    raise
            self._set("BASH_SOURCE", outer)
        return Status.LIKELY

    def _child_shell(self, words: list[Text], env: dict[str, Text]) -> bool:
        folder = self._state.folder
        if not (found := child_script(words, env, folder, self._stdin, self._fs)):
            return False
        script, (name, *arguments) = found
        with self._subshell():
            own = {"0": name, "BASH_SOURCE": name}
            self._state = ShellState({**env, **own}, set(env), folder, arguments)
            self._run_text(script)
        return True


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=1024)
def _tree(script: str) -> Tree:
    # One byte for each character, so that positions in the tree are positions in the text.
    plain = re.sub(UNKNOWN + r"\{[^}]*\}", lambda part: "_" * len(part[0]), script)
    return _parser().parse(plain.encode("ascii", "replace") + b"\n")


def _parse(script: Text) -> Node:
    # The parser keeps the names of open heredocs in a buffer of 1 KiB, which it checks loosely.
    openers = re.findall(r"""(?<!<)<<(?!<)-?\s*(?:"[^"\n]*|'[^'\n]*|\S*)""", script)
    if sum(len(opener) + 6 for opener in openers) > _MAX_HEREDOC_BYTES:
        raise Unreadable("it has too many heredocs", script.at(0))
    return _tree(str(script)).root_node


def _first_error(node: Node) -> Node:
    inner = next((child for child in node.children if child.has_error), None)
    return _first_error(inner) if inner and not node.is_error else node
