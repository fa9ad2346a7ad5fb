"""Says whether an id names a test, and lists a file's tests."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from testyard.checks.source.cases import CaseFinder, Cases
from testyard.checks.source.files import Files
from testyard.checks.source.modules import Modules, Target
from testyard.checks.source.outline import GENERATED, Function, Scope
from testyard.checks.source.settings import Settings, Words, has_name
from testyard.core.model.errors import did_you_mean

COMPUTED_IDS = "the parameter ids are known only once pytest collects them"
COLLECTOR = "a plugin or a conftest.py may collect tests there in its own way"
BOUND_LATE = "what the name stands for is known only on import"

_COLLECTS = re.compile(r"pytest_collect_(file|directory)|pytest_pycollect_make|\.from_parent\(")


@dataclass(frozen=True)
class Absent:
    """Proved to name no test."""

    why: str


@dataclass(frozen=True)
class Unknown:
    why: str


Answer = Absent | Unknown | None  # None: it is there


@dataclass(frozen=True)
class Test:
    names: str  # the id after its file, without parameters
    function: Function
    around: list[Scope]  # innermost first


class Collector:
    """For one root and one set of pytest options."""

    def __init__(self, modules: Modules, cases: CaseFinder, root: Path, args: Words) -> None:
        self.files = Files(modules, root, args)
        self._modules = modules
        self._finder = cases
        self._args = args
        self._listed: dict[Path, list[Test]] = {}
        self._cases: dict[tuple[Function, Scope], Cases | None] = {}

    def cases(self, test: Test) -> Cases | None:
        key = test.function, test.around[0]
        if key not in self._cases:
            self._cases[key] = self._finder.cases(test.function, test.around)
        return self._cases[key]

    def find(self, path: Path, names: str) -> Answer:
        """For a path that exists. `names` is the rest of the id, and may be empty."""
        if path.is_dir():
            return Absent("a folder has no names inside it") if names else self._in_folder(path)
        if path.suffix != ".py":
            return Unknown(COLLECTOR)
        module = self._modules.outline(path)
        answer = self._in_file(module, names) if names else self._has_tests(module)
        if isinstance(answer, Absent) and self._has_collector(module, names):
            return Unknown(COLLECTOR)
        return answer

    def tests(self, path: Path) -> list[Test]:
        """Those that the source shows. There may be more."""
        if path not in self._listed:
            self._listed[path] = list(self._tests([self._modules.outline(path)], ""))
        return self._listed[path]

    def _tests(self, around: list[Scope], prefix: str) -> Iterator[Test]:
        lineage = self._modules.lineage(around[0])
        if "__test__" in lineage.members:  # its value decides, and is usually False
            return
        settings = self.files.settings(around[-1].path.parent)
        for name, member in lineage.members.items():
            if isinstance(member, Function | Scope) and member not in around:
                if self._why_not(name, member, around[0], settings):
                    continue
                if isinstance(member, Function):
                    yield Test(prefix + name, member, around)
                else:
                    yield from self._tests([member, *around], f"{prefix}{name}::")

    def _why_not(self, name: str, member: Target, scope: Scope, settings: Settings) -> str:
        """Why pytest passes over a function or a class."""
        if isinstance(member, Function):
            if any(one.is_fixture for one in self._modules.decorators(member)):
                return f"{name} is a fixture"
            is_unittest = self._modules.lineage(scope).is_unittest
            patterns = ("test", "runTest") if is_unittest else settings.python_functions
            return "" if has_name(name, patterns) else f"{name} does not match python_functions"
        if isinstance(member, Scope) and not (lineage := self._modules.lineage(member)).is_unittest:
            if not has_name(name, settings.python_classes):
                return f"{name} does not match python_classes"
            if "__init__" in lineage.members:
                return f"pytest does not collect {name}, which has an __init__"
        return ""

    def _in_file(self, module: Scope, names: str) -> Answer:
        nodes, bracket, case = names.partition("[")
        settings = self.files.settings(module.path.parent)
        around, parts = [module], nodes.split("::")
        for depth, name in enumerate(parts):
            lineage = self._modules.lineage(around[0])
            if name not in lineage.members:
                return self._not_defined(name, around, parts[:depth], parts[depth:])
            member = self._modules.resolve([name], lineage.owners[name])
            if not isinstance(member, Function | Scope):
                return Unknown(BOUND_LATE)
            if why := self._why_not(name, member, around[0], settings):
                own = self._modules.lineage(member).doubt if isinstance(member, Scope) else ""
                is_marked = "__test__" in _text_around(member)
                doubt = own or lineage.doubt or BOUND_LATE * is_marked
                return Unknown(doubt) if doubt else Absent(why)
            if isinstance(member, Scope):
                around = [member, *around]
            elif depth < len(parts) - 1:
                return Absent(f"{name} is a function, with no names inside it")
            else:
                return self._case(Test(nodes, member, around), case) if bracket else None
        return Absent(f"{name} is a class, and only functions take [...]") if bracket else None

    def _not_defined(
        self, name: str, around: list[Scope], above: list[str], rest: list[str]
    ) -> Answer:
        lineage = self._modules.lineage(around[0])
        if lineage.doubt:
            return Unknown(lineage.doubt)
        if any(self._may_expand(name, scope) for scope in lineage.scopes):
            return Unknown(GENERATED)
        tests = [test.names for test in self.tests(around[-1].path)]
        known = {*tests, *(test.rpartition("::")[0] for test in tests)}
        wanted = "::".join((*above, *rest))
        moved = [one for one in tests if one.rpartition("::")[2] == rest[-1]]
        owner = above[-1] if above else around[-1].path.name
        return Absent(
            f"{owner} has no {name}{did_you_mean(wanted, moved or known, 0 if moved else 0.6)}"
        )

    def _may_expand(self, name: str, scope: Scope) -> bool:
        """Decorators such as `parameterized.expand` put numbered copies beside the original."""
        return any(
            "parameterized" in one.name or (name.startswith(f"{other}_") and not one.is_plain)
            for other, member in scope.members.items()
            if isinstance(member, Function | Scope)
            for one in self._modules.decorators(member)
        )

    def _case(self, test: Test, case: str) -> Answer:
        if not case.endswith("]") or not (cases := self.cases(test)):
            return Unknown(COMPUTED_IDS)
        case, name = case[:-1], test.names.rpartition("::")[2]
        if case in cases.ids:
            return None
        if cases.may_grow and (
            not cases.ids or any(f"-{one}-" in f"-{case}-" for one in cases.ids)
        ):
            return Unknown(COMPUTED_IDS)
        if not cases.ids:
            return Absent(f"{name} is not parametrised")
        near = did_you_mean(f"[{case}]", [f"[{one}]" for one in cases.ids], likeness=0)
        return Absent(f"{name} has no case [{case}]{near}")

    def _has_tests(self, module: Scope) -> Answer:
        if self.tests(module.path):
            return None
        settings = self.files.settings(module.path.parent)
        patterns = (*settings.python_functions, *settings.python_classes)
        doubts = (
            self._modules.lineage(member).doubt
            if isinstance(member, Scope)
            else BOUND_LATE * (not isinstance(member, Function) and has_name(name, patterns))
            for name, member in module.members.items()
        )
        doubt = module.doubt or next(filter(None, doubts), BOUND_LATE * ("__test__" in module.text))
        return Unknown(doubt) if doubt else Absent(f"{module.path.name} defines none")

    def _in_folder(self, folder: Path) -> Answer:
        if self.files.under(folder):
            return None
        others = (
            name == "conftest.py" or not name.endswith((".py", ".pyc"))
            for _, _, names in os.walk(folder)
            for name in names
        )
        has_links = any(path.is_symlink() for path in folder.rglob("*"))
        if any(others) or has_links or self._has_hook(folder):
            return Unknown(COLLECTOR)
        return Absent("no file in that folder matches python_files")

    def _has_collector(self, module: Scope, names: str) -> bool:
        folder = module.path.parent
        texts = (conftest.text for conftest in self._modules.conftests(folder))
        is_odd = not all(part.isidentifier() for part in names.partition("[")[0].split("::"))
        if is_odd and any("_nodeid" in text for text in texts):
            return True
        # A conftest that is handed the list can make up the tests of a file that has none.
        if any("{list_file}" in arg for arg in self._args) and not self.tests(module.path):
            return True
        return self._has_hook(folder, doctests=is_odd or names == module.path.stem)

    def _has_hook(self, folder: Path, doctests: bool = True) -> bool:
        args = (*self._args, *self.files.settings(folder).addopts)
        if doctests and any(arg.startswith("--doctest") for arg in args):
            return True
        return any(_COLLECTS.search(one.text) for one in self._modules.conftests(folder))


def _text_around(member: Function | Scope) -> str:
    return (member.scope if isinstance(member, Function) else member).module.text
