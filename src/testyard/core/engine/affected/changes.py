"""Holds the files of an earlier run against today's, and says which facts have changed.

A Python file matters to the units that used it. Native code can open any other file unseen, so such
a file matters to all units, unless the stage's `inert` or `inputs` say otherwise.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from testyard.core.config.addopts import CONFIG_FILES
from testyard.core.engine.affected.outline import Outline
from testyard.core.engine.affected.products import ALL, WHEEL
from testyard.core.engine.affected.records import Fact, StageRecord, Use
from testyard.core.engine.affected.sources import Sources, from_top, object_id
from testyard.core.engine.affected.trees import Files
from testyard.core.engine.jobs import IMAGE
from testyard.core.model.patterns import matches_path, matches_paths
from testyard.core.model.plan import StagePlan
from testyard.core.model.stage import in_project
from testyard.core.workspace.tree import TEST_FILE
from testyard.worker.contents.wheel import READ
from testyard.worker.ids import is_within
from testyard.worker.job import Suite

_READ_BY_PYTEST = {*CONFIG_FILES, "conftest.py"}
_MARKS_A_FOLDER = {"__init__.py", "setup.py"}  # as a package, or as pytest's rootdir
_IMPORTABLE = re.compile(r"(\.[\w-]+)?\.(py|pyc|so|pyd)$")
_DOCSTRING = "(a docstring)"  # among the names of the functions that have changed
_LINK = "120000 "


class Cause(Struct, frozen=True):
    """Why a unit must run, and what would spare it."""

    reason: str
    fix: str = ""


class StageFiles(Struct, frozen=True):
    """The files that a stage had in one run."""

    tree: Files
    products: Files


class Changes:
    def __init__(
        self,
        stage: StagePlan,
        record: StageRecord,
        old: StageFiles,
        new: StageFiles,
        sources: Sources,
    ) -> None:
        self._stage, self._record, self._sources = stage, record, sources
        self._versions = old, new
        self._old, self._new = old.tree | old.products, new.tree | new.products
        self.paths = sorted({path for path, _ in self._old.items() ^ self._new.items()})
        self._changed = set(self.paths)
        self._differences: dict[str, str | set[str]] = {}

    def cause_for_all(self, builds: Sequence[StagePlan]) -> Cause | None:
        config, (old, new) = self._stage.config, self._versions
        built = [path for path in self.paths if path in old.products or path in new.products]
        sources = sorted(self._changed.difference(built))
        edits = {self._edit(path) for path in sources}
        binaries = [
            path
            for path in built
            if not (
                self._is_python(path) or self._edit(path) in edits or self._is_of_kind(path, READ)
            )
            if not self._is_declared(path)
        ]
        # A step before the tests may have run or copied a Python file that no test imports.
        may_copy = binaries or config.setup or config.install == "source" or config.packages
        for path in sources:  # A record names where a path ends, and not the links on its way.
            if any(one.tree.get(path, "").startswith(_LINK) for one in self._versions):
                return Cause(f"{self._told(path)}, and is a link")
        for path in (one for one in sources if not self._is_declared(one)):
            if not self._is_python(path):
                why = "in its mode" if path.endswith(".py") else "and is no Python file"
                return Cause(f"{self._told(path)}, {why}", self._fix_for(path))
            name = self._in_project(path)
            is_compiled = any(matches_paths(one.config.made_from, name, False) for one in builds)
            if (binaries and is_compiled) or (may_copy and not self._is_accounted_for(path)):
                why = "and a build or a setup may have used it"
                return Cause(f"{self._told(path)}, {why}", self._fix_for(path))
        if binaries := [one for one in binaries if not (self._mapped and self._is_native(one))]:
            fix = "Give the stage that builds it made_from, so that it is reused."
            return Cause(self._told(binaries[0]), fix)
        return None

    def cause_by_inputs(self, suite: Suite) -> Cause | None:
        for path, tests in self._mapped:
            scopes = [in_project(scope, suite.root) for scope in suite.scopes or ["."]]
            if any(is_within(s, t) or is_within(t, s) for t in tests for s in scopes):
                return Cause(f"{self._told(path)}, and inputs names this for it")
        return None

    def of_fact(self, fact: Fact) -> str:
        """How it has changed, if it has."""
        use, path, name = fact
        if use is Use.FUNCTION:
            found = self._difference(path) if path in self._changed else ""
            is_hit = isinstance(found, set) and name in found
            return f"{self._shown(path)}:{name.removeprefix('*.')} changed" if is_hit else ""
        if use is Use.MODULE:
            found = self._difference(path) if path in self._changed else ""
            if isinstance(found, str):
                return found
            return f"a docstring in {self._told(path)}" if name and _DOCSTRING in found else ""
        if use is Use.LEFT:
            is_back = path in self._new and path not in self._claimed
            return f"{self._shown(path)} is no unit of its own now" if is_back else ""
        cause = self._causes[use].get(path)
        return "" if cause is None else self._told(cause)

    @cached_property
    def _causes(self) -> dict[Use, dict[str, str]]:
        """By use: the paths that have changed for it, each with a file to blame."""
        causes: dict[Use, dict[str, str]] = {use: {} for use in Use}
        old, new = (with_folders(files) for files in (self._old, self._new))
        for path in reversed(self.paths):
            folder, _, name = path.rpartition("/")
            causes[Use.READ].update(dict.fromkeys((path, *folders_above(path)), path))
            if not self._is_python(path):  # Native code may open what Python has only found.
                causes[Use.PROBED][path] = causes[Use.LISTED][folder] = path
            is_new_or_gone = (path in old) != (path in new)
            if name in _READ_BY_PYTEST - {"conftest.py"} or (
                is_new_or_gone and name in _READ_BY_PYTEST | _MARKS_A_FOLDER
            ):
                causes[Use.ABOVE][folder] = path
                if name == "conftest.py" and posixpath.basename(folder).startswith("test"):
                    causes[Use.ABOVE][posixpath.dirname(folder)] = path  # pytest loads it at once.
            if is_new_or_gone and name == "__init__.py":
                causes[Use.SOUGHT][folder] = path
            for entry in (
                one for one in (path, *folders_above(path)) if (one in old) != (one in new)
            ):
                parent = posixpath.dirname(entry)
                causes[Use.PROBED][entry] = causes[Use.LISTED][entry] = path
                causes[Use.LISTED][parent] = causes[Use.SOUGHT][_IMPORTABLE.sub("", entry)] = path
                causes[Use.SCANNED][parent] = path
                if path in new and path not in self._claimed:
                    causes[Use.SEARCHED][parent] = path
        return causes

    @cached_property
    def _claimed(self) -> set[str]:
        """The files that today's plan names as units."""
        suites, prefix = self._stage.suites, self._sources.prefix
        return {from_top(prefix, suite.root, file) for suite in suites for file in suite.only}

    def _difference(self, path: str) -> str | set[str]:
        """The names of the functions that have changed, or else why all who import it must run."""
        if path not in self._differences:
            self._differences[path] = self._compare(path)
        return self._differences[path]

    def _compare(self, path: str) -> str | set[str]:
        if not (path in self._old and path in self._new and self._is_python(path)):
            return self._told(path)
        python, identity = self._record.python, self._old[path]
        old: Outline | None = self._record.outlines.get(object_id(identity))
        old = old or self._sources.outline(identity, python)
        new = self._sources.outline(self._new[path], python, path)
        if not (old and new):
            return f"{self._told(path)}, and cannot be compared"
        if old.rest != new.rest:
            return f"{self._told(path)} outside its functions' bodies"
        names = {name for name, digest in old.bodies.items() if new.bodies.get(name) != digest}
        names |= {f"*.{name.rpartition('.')[2]}" for name in names}
        return names if old.docstrings == new.docstrings else names | {_DOCSTRING}

    def _is_native(self, binary: str) -> bool:
        """Whether a change of a native source may be all that has changed it."""
        is_compiled_python = f"{_IMPORTABLE.sub('', binary)}.py" in self._changed
        identities = (one.get(binary, "") for one in (self._old, self._new))
        return not (is_compiled_python or any(one.startswith(ALL) for one in identities))

    def _is_python(self, path: str) -> bool:
        """A link or a change of mode is more than its text."""
        modes = {
            files[path].rpartition(" ")[0] for files in (self._old, self._new) if path in files
        }
        return path.endswith(".py") and len(modes) == 1 and f"{min(modes)} " != _LINK

    def _is_of_kind(self, product: str, kind: str) -> bool:
        return all(
            one[product].startswith(kind) for one in (self._old, self._new) if product in one
        )

    def _edit(self, path: str) -> tuple[str, str]:
        """A product with the same edit as a source is its copy."""
        return object_id(self._old.get(path, "")), object_id(self._new.get(path, ""))

    def _is_declared(self, path: str) -> bool:
        if path.startswith("<") and any(path in one.products for one in self._versions):
            return False  # The patterns are meant for the tree, though "**" would match this too.
        name, stage = self._in_project(path), self._stage
        is_mapped = any(matches_path(pattern, name) for pattern in stage.config.inputs)
        is_ours = any(matches_path(pattern, name) for pattern in stage.planned_from)
        return is_mapped or is_ours or matches_paths(stage.config.inert, name, in_doubt=False)

    @cached_property
    def _mapped(self) -> list[tuple[str, Sequence[str]]]:
        """A file for each pattern of `inputs` that has changed, with the pattern's tests."""
        found: list[tuple[str, Sequence[str]]] = []
        for pattern, tests in self._stage.config.inputs.items():
            paths = [path for path in self.paths if matches_path(pattern, self._in_project(path))]
            found += [(path, [in_project(test, ".") for test in tests]) for path in paths[:1]]
        return found

    def _is_accounted_for(self, path: str) -> bool:
        """It is a test, or the tests import it or its package, from the tree or as a copy."""
        is_imported = self._is_imported(path) or self._edit(path) in self._imported_edits
        return is_imported or bool(TEST_FILE.search(path))

    def _is_imported(self, path: str) -> bool:
        packages = (f"{folder}/__init__.py" for folder in folders_above(path) if folder)
        return not self._imported.isdisjoint((path, *packages))

    @cached_property
    def _imported(self) -> set[str]:
        return {path for use, path, _ in self._record.facts if use is Use.MODULE}

    @cached_property
    def _imported_edits(self) -> set[tuple[str, str]]:
        """An image holds a copy of `setup.py` too, which has done its work in the build."""
        old, new = self._versions
        built = (path for path in self.paths if path in old.products or path in new.products)
        return {self._edit(path) for path in built if self._is_imported(path)}

    def _in_project(self, path: str) -> str:
        is_built = path.startswith("<")
        return path if is_built else posixpath.relpath(f"/{path}", f"/{self._sources.prefix}")

    def _shown(self, path: str) -> str:
        whole = {WHEEL: "what the wheel installs or requires", IMAGE: "the rest of the image"}
        return whole.get(path) or self._in_project(path).removeprefix(f"{WHEEL}/").removeprefix(
            IMAGE
        )

    def _told(self, path: str) -> str:
        how = "is new" if path not in self._old else "changed" if path in self._new else "is gone"
        return f"{self._shown(path)} {how}"

    def _fix_for(self, path: str) -> str:
        name = json.dumps(self._in_project(path), ensure_ascii=False)
        return f"If it matters to no test, add {name} to inert. If only to some, map it in inputs."


def folders_above(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition("/")[0])


def with_folders(files: Iterable[str]) -> set[str]:
    found = set(files)
    for folder in {path.rpartition("/")[0] for path in found}:
        found.update((folder, *folders_above(folder)))
    return found
