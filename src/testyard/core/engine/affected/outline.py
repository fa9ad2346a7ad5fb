"""Tells which functions of a Python file have changed, and whether anything else has.

Syntax trees are compared, so comments and layout do not count. Docstrings are told apart, since
they can be read without a call.
"""

import ast
import hashlib
import sys
import warnings
from collections.abc import Iterator

from msgspec import Struct

_Function = ast.FunctionDef | ast.AsyncFunctionDef
Version = tuple[int, int]


class Outline(Struct, frozen=True, array_like=True):
    """Digests of a file's parts."""

    bodies: dict[str, str]  # by `f` or `Class.f`, each with all that is nested in it
    docstrings: str
    rest: str


def outline_of(source: bytes, python: Version) -> Outline | None:
    """None if that Python, or ours, could not import it."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")  # The tests may make errors of these.
            module = ast.parse(source, feature_version=min(python, sys.version_info[:2]))
            compile(module, "", "exec", dont_inherit=True)
        doubts = [str(one.message) for one in caught]
        doubts += _newer_f_strings(source, module) if python < (3, 12) <= sys.version_info else ()
        bodies: dict[str, str] = {}
        docstrings = []
        for name, function in _functions(module, ""):
            docstrings.append(ast.get_docstring(function, clean=False))
            parts = [bodies.get(name, ""), *map(ast.dump, function.body)]
            bodies[name] = _digest(parts)
            # A caller can tell a generator from a plain function without entering it.
            function.body = [ast.Pass()] * any(map(_yields, function.body))
        for owner in [
            one for one in ast.walk(module) if isinstance(one, ast.Module | ast.ClassDef)
        ]:
            docstrings.append(text := ast.get_docstring(owner, clean=False))
            del owner.body[: text is not None]
        return Outline(bodies, _digest(docstrings), _digest([ast.dump(module), doubts]))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, _Function]]:
    """Those that lie in no other."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _functions(child, prefix)


def _yields(node: ast.AST) -> bool:
    if isinstance(node, _Function | ast.Lambda):
        return False
    is_yield = isinstance(node, ast.Yield | ast.YieldFrom)
    return is_yield or any(map(_yields, ast.iter_child_nodes(node)))


def _newer_f_strings(source: bytes, module: ast.Module) -> Iterator[str]:
    """Before Python 3.12 a field may hold none of these, and `feature_version` does not check."""
    lines = source.splitlines()
    for string in (one for one in ast.walk(module) if isinstance(one, ast.JoinedStr)):
        for field in (one for one in string.values if isinstance(one, ast.FormattedValue)):
            text = lines[field.lineno - 1][field.col_offset : field.end_col_offset]
            if field.lineno != field.end_lineno or any(sign in text for sign in b"\\#"):
                yield ast.dump(field)
            elif b'"' in text or b"'" in text:
                start = lines[string.lineno - 1][string.col_offset :].lstrip(b"rRfF")
                if start[:1] in text or string.lineno != string.end_lineno:
                    yield f"{start[:3]!r} {text!r}"


def _digest(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
