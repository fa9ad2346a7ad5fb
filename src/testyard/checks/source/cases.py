"""The cases of a test function, if nothing but its `parametrize` marks can make any."""

import ast
import re
import sys
from dataclasses import dataclass, field

from testyard.checks.source.modules import Decorator, Modules
from testyard.checks.source.outline import (
    STAR_IMPORT,
    UNPARSED,
    Function,
    Import,
    Scope,
    functions_of,
)
from testyard.checks.source.parameters import parametrized

_MAKES_IDS = re.compile(r"pytest_generate_tests|pytest_make_parametrize_id|pytest_plugins|_nodeid")
_OWN_MARKS = ("parametrize", "skip", "skipif", "xfail", "filterwarnings", "usefixtures", "timeout")
_OWN_FIXTURES = re.compile(
    r"self|cls|request|cache|cap(fd|sys)(binary)?|caplog|capteesys|monkeypatch|pytestconfig"
    r"|doctest_namespace|record_property|recwarn|subtests|tmp(_path|dir)(_factory)?"
)


@dataclass(frozen=True)
class Cases:
    ids: list[str]  # none: the function is not parametrised
    may_grow: bool  # an installed plugin could act on its marks, and add a part to each id


@dataclass
class _Fixtures:
    """Those of one class or file."""

    is_open: bool = False  # a hook, or a fixture that is not in sight, may add parameters
    needs: dict[str, list[str]] = field(default_factory=dict)
    varied: set[str] = field(default_factory=set)
    automatic: set[str] = field(default_factory=set)


class CaseFinder:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._fixtures: dict[Scope, _Fixtures] = {}

    def cases(self, function: Function, around: list[Scope]) -> Cases | None:
        """`around` holds its classes, innermost first, and then the file that pytest collects."""
        modules = self._modules
        lineages = [modules.lineage(scope) for scope in around]
        own = modules.decorators(function)
        own += [mark for scope in around for mark in modules.decorators(scope)]
        bases = [base for lineage in lineages for base in lineage.scopes[1:]]
        inherited = [mark for base in bases for mark in modules.decorators(base)]
        marks = [*own, *inherited]
        if (
            any(lineage.doubt or lineage.is_unittest for lineage in lineages)
            or not all(mark.is_plain for mark in marks)
            or any(mark.mark == "parametrize" for mark in inherited)
        ):
            return None
        found = parametrized([mark for mark in own if mark.mark == "parametrize"], modules)
        if found is None:
            return None
        filled, ids = found
        wanted = {*function.arguments, *(name for mark in marks for name in _used_fixtures(mark))}
        scopes = [*around, *bases, *modules.conftests(around[-1].path.parent)]
        if self._may_vary(wanted, filled, list(map(self._fixtures_of, scopes))):
            return None
        foreign = any(mark.mark and mark.mark not in _OWN_MARKS for mark in marks)
        return Cases(ids, foreign or function.is_async)

    def _may_vary(self, wanted: set[str], filled: set[str], known: list[_Fixtures]) -> bool:
        if any(one.is_open for one in known):
            return True
        pending, seen = [*wanted, *(name for one in known for name in one.automatic)], set(filled)
        for name in pending:
            if name not in seen:
                seen.add(name)
                owners = [one for one in known if name in one.needs]
                if any(name in one.varied for one in owners) or not (
                    owners or _OWN_FIXTURES.fullmatch(name)
                ):
                    return True
                pending += [need for one in owners for need in one.needs[name]]
        return False

    def _fixtures_of(self, scope: Scope) -> _Fixtures:
        if scope not in self._fixtures:
            found = self._fixtures[scope] = _Fixtures(_is_open(scope))
            for name, function in functions_of(scope):
                for one in self._modules.decorators(function):
                    keywords = {word.arg for word in one.call.keywords} if one.call else set()
                    if not one.is_fixture:
                        found.is_open |= "autouse" in keywords
                        continue
                    found.is_open |= bool(keywords & {"name", None})
                    found.needs[name] = function.arguments
                    if "params" in keywords:
                        found.varied.add(name)
                    if "autouse" in keywords:
                        found.automatic.add(name)
        return self._fixtures[scope]


def _is_open(scope: Scope) -> bool:
    if scope.doubt in (STAR_IMPORT, UNPARSED):
        return True
    if "pytest_generate_tests" in scope.members or _MAKES_IDS.search(scope.text):
        return True
    # What is imported and never used is there for pytest to find.
    return any(
        scope.module.text.count(name) == 1 + member.module.count(name)
        for name, member in scope.members.items()
        if isinstance(member, Import) and member.name
        if member.module.partition(".")[0] not in sys.stdlib_module_names
    )


def _used_fixtures(mark: Decorator) -> list[str]:
    args = mark.call.args if mark.call and mark.mark == "usefixtures" else []
    return [str(arg.value) if isinstance(arg, ast.Constant) else "" for arg in args]
