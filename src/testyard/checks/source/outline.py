"""The names that importing a Python file would bind, and whether there may be more."""

import ast
import re
import sys
import warnings
from pathlib import Path

from msgspec import Struct

GENERATED = "the file may generate tests on import"
STAR_IMPORT = "the file has a star import"
UNPARSED = "the file has a syntax error, or syntax newer than this Python"

_REFLECTIVE = ("globals", "locals", "vars", "setattr", "exec")
_REFLECTION = re.compile(rf"(?<![\w.])(?:{'|'.join(_REFLECTIVE)})\s*\(|__dict__|modules\[|global ")
_ADD_NO_TESTS = {*sys.stdlib_module_names, "pytest", "torch", "numpy", "print", "open"}
_TEST = re.compile(
    rb"""\n(?P<indent>[ \t]*+)(?:async\ )?def\ test\w*\([^()#'"]*\)(?:\ ->\ None)?:\n
    (?P<inner>(?P=indent)[ \t]++)(?P<body>.*(?:\n(?:(?P=indent)[ \t].*|(?=\n)))*+)""",
    re.VERBOSE,
)


class Function(Struct, eq=False):
    line: int
    scope: "Scope"
    arguments: list[str]  # those without a default, which pytest fills
    decorators: list[ast.expr]
    is_async: bool


class Import(Struct, frozen=True):
    module: str  # with the leading dots of a relative import
    name: str = ""


class Value(Struct, eq=False):
    scope: "Scope"
    expression: ast.expr | None = None  # None: it cannot be said what the name ends up as


class Scope(Struct, eq=False):
    """A module or a class."""

    path: Path
    line: int = 0
    parent: "Scope | None" = None
    bases: list[ast.expr] = []
    decorators: list[ast.expr] = []
    members: dict[str, "Member"] = {}
    doubt: str = ""  # why it may have more members than these
    # The rest is filled in for a module alone.
    text: str = ""
    touched: set[str] = set()  # names that import-time code could alter

    @property
    def module(self) -> "Scope":
        return self.parent.module if self.parent else self


Member = Function | Import | Value | Scope


def read_outline(path: Path) -> Scope:
    module = Scope(path)
    try:
        data = path.read_bytes()
        module.text = data.decode(errors="replace")
        tree, parsed = _parse(data)
        _Reader(module, parsed.decode(errors="replace")).read(tree.body, module)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return Scope(path, doubt=UNPARSED)
    return module


def dotted(expression: ast.expr) -> list[str]:
    """`a.b.c` as its names, and nothing for any other expression."""
    if isinstance(expression, ast.Attribute):
        owner = dotted(expression.value)
        return owner and [*owner, expression.attr]
    return [expression.id] if isinstance(expression, ast.Name) else []


class _Reader:
    def __init__(self, module: Scope, text: str) -> None:
        self._module = module
        # Walking every function's body would take longer than parsing it.
        self._may_reflect = bool(_REFLECTION.search(text))

    def read(self, body: list[ast.stmt], scope: Scope) -> None:
        for statement in body:
            match statement:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._function(statement, scope)
                case ast.ClassDef():
                    self._class(statement, scope)
                case ast.Import() | ast.ImportFrom():
                    self._import(statement, scope)
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    self._run(value, scope)
                    _bind(scope, name, Value(scope, value))
                case ast.If(test=ast.Compare(ast.Name(id="__name__"), [ast.Eq()])):
                    self.read(statement.orelse, scope)
                case _:
                    self._other(statement, scope)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope) -> None:
        args = node.args
        names = [one.arg for one in args.args[: len(args.args) - len(args.defaults)]]
        named = zip(args.kwonlyargs, args.kw_defaults, strict=True)
        names += [one.arg for one, default in named if not default]
        is_async = isinstance(node, ast.AsyncFunctionDef)
        _bind(scope, node.name, Function(node.lineno, scope, names, node.decorator_list, is_async))
        if node.name == "__init_subclass__":
            scope.doubt = GENERATED
        # Tests and fixtures run when the collection is over.
        if not self._may_reflect or node.name.startswith("test"):
            return
        is_fixture = any("fixture" in ast.unparse(one) for one in node.decorator_list)
        if not is_fixture and any(map(_reflects, ast.walk(node))):
            self._module.doubt = GENERATED

    def _class(self, node: ast.ClassDef, scope: Scope) -> None:
        inner = Scope(scope.path, node.lineno, scope, node.bases, node.decorator_list)
        if any(dotted(keyword.value)[-1:] != ["ABCMeta"] for keyword in node.keywords):
            inner.doubt = GENERATED
        for decorator in node.decorator_list if self._may_reflect else ():
            self._run(decorator, scope)
        self.read(node.body, inner)
        _bind(scope, node.name, inner)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                _bind(scope, alias.asname or module, Import(module))
            elif alias.name == "*":
                scope.doubt = STAR_IMPORT
            else:
                module = "." * node.level + (node.module or "")
                _bind(scope, alias.asname or alias.name, Import(module, alias.name))

    def _other(self, node: ast.AST, scope: Scope) -> None:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._call(node.value, scope)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self.read([child], scope)
            elif isinstance(child, ast.expr):
                self._run(child, scope)
            else:
                self._other(child, scope)

    def _call(self, call: ast.Call, scope: Scope) -> None:
        """A call made for its effect alone can reach its caller's names through the stack."""
        head, *attributes = dotted(call.func) or [""]
        is_method = isinstance(self._module.members.get(head), Value) and attributes
        if not (is_method or self._package(head) in _ADD_NO_TESTS or self._is_file(call.func)):
            scope.doubt = scope.doubt or GENERATED

    def _package(self, name: str) -> str:
        member = self._module.members.get(name)
        return member.module.partition(".")[0] if isinstance(member, Import) else name

    def _is_file(self, node: ast.expr) -> bool:
        """Whether it begins with `open` or a path, as `(Path(a) / b).mkdir` does."""
        match node:
            case ast.Attribute(value=inner) | ast.Call(func=inner) | ast.BinOp(left=inner):
                return self._is_file(inner)
        return isinstance(node, ast.Name) and self._package(node.id) in ("open", "pathlib")

    def _run(self, expression: ast.expr, scope: Scope) -> None:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._module.touched.add(node.id)
            elif isinstance(node, ast.Name):
                _bind(scope, node.id, Value(scope))
            elif self._may_reflect and _reflects(node):
                self._module.doubt = GENERATED


def _bind(scope: Scope, name: str, member: Member) -> None:
    """Which of two bindings holds may depend on a condition."""
    is_only = scope.members.get(name, member) == member  # the same import twice is one binding
    scope.members[name] = member if is_only else Value(scope)


def _reflects(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in _REFLECTIVE
        case ast.Attribute(attr="__dict__") | ast.Subscript(value=ast.Attribute(attr="modules")):
            return True
        case ast.Global(names=names):
            return any(name.lower().startswith("test") for name in names)
    return False


def _parse(source: bytes) -> tuple[ast.Module, bytes]:
    """The tree, with every line where it was, and the text that it came from.

    The bodies of tests bind no name, and parsing without them is three times as fast.
    """
    short = _TEST.sub(_without_body, source)
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(short), short
        except SyntaxError:  # perhaps a body went on at a lesser indentation
            return ast.parse(source), source


def _without_body(test: re.Match[bytes]) -> bytes:
    body = test["body"]
    quotes = body.count(b'"""'), body.count(b"'''")
    # Indentation means nothing within a long string, so the match may start or end inside one.
    if any(number % 2 for number in quotes) or (any(quotes) and re.search(rb"def |class ", body)):
        return test[0]
    return test[0].removesuffix(body) + b"pass" + b"\n" * body.count(b"\n")
