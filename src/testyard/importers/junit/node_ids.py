"""Turns the dotted names of pytest's reports back into the node ids that a run gives."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from testyard.core.model.stage import Stage, as_id
from testyard.importers.junit.reader import NAMELESS, WHOLE_SUITE, JunitCase

_COLLECTED = (".py", ".rst", ".txt", ".md")  # the others hold doctests
_NOT_COLLECTED = ("collection failure", "collection skipped")
_TEST_MODULE = re.compile(r"test_\w*|\w+_test")
_XDIST_GROUP = re.compile(r"^([\w.-]+(?:\[.*\])?)@[^\[\]]*$", re.DOTALL)


class ModuleFiles:
    """A tree's files, found by the dotted names under which pytest reports them."""

    def __init__(self, paths: Iterable[str], project: str) -> None:
        """`paths` and the `project`'s folder are relative to the repository's top."""
        self.project = project
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            if path.endswith(_COLLECTED):
                self._by_name[_dotted(path)].append(path)
                for ending in _endings(_dotted(path)):
                    self._by_ending[ending].append(path)

    def find(self, names: list[str], roots: list[str]) -> str | None:
        """pytest names a file from its own root folder, which is most likely one of `roots`."""
        dotted = ".".join(names)
        for root in roots:
            prefix = "" if root == "." else f"{root}/"
            for path in self._by_name.get(prefix.replace("/", ".") + dotted, []):
                if path.startswith(prefix):
                    return path
        # Else its root is another folder, or --junit-prefix has put words before the name.
        ends = self._by_ending.get(dotted) or [
            path for ending in _endings(dotted) for path in self._by_name.get(ending, [])
        ]
        ours = [path for path in ends if path.startswith(f"{roots[0]}/")] or ends
        return ours[0] if len(ours) == 1 else None


class NodeIds:
    """Turns a case's class and name back into the id that a run of the stage would give it."""

    def __init__(self, files: ModuleFiles, stage: Stage) -> None:
        self._files = files
        self._stage = stage
        self._roots = [stage.root, *stage.roots.values()]
        self._nodes: dict[str, str | None] = {}
        self.guessed: set[str] = set()  # files that the tree does not have

    def node_id(self, case: JunitCase) -> str | None:
        """None if pytest did not write the case."""
        if case.name in (WHOLE_SUITE, NAMELESS):
            return None
        is_collector = not case.classname or is_not_collected(case)
        dotted = plain_name(case) if is_collector else case.classname
        if dotted not in self._nodes:
            self._nodes[dotted] = self._node(dotted.split("."))
        node = None if case.status else self._nodes[dotted]
        return f"{node}::{_without_group(case.name)}" if node and not is_collector else node

    def _node(self, names: list[str]) -> str | None:
        project = self._files.project
        roots = [posixpath.normpath(posixpath.join(project, r)) for r in (*self._roots, ".")]
        ends = range(min(len(names), 100), 0, -1)
        for end in ends:
            if path := self._files.find(names[:end], [*roots, "."]):
                return "::".join([self._id_of(posixpath.relpath(path, project)), *names[end:]])
        for end in ends:
            if _TEST_MODULE.fullmatch(names[end - 1]):
                self.guessed.add(path := "/".join(names[:end]) + ".py")
                return "::".join([path, *names[end:]])
        return None

    def _id_of(self, path: str) -> str:
        ids = {root: as_id(path, root) for root in reversed(self._roots)}
        own = (test for root, test in ids.items() if self._stage.root_of_test(test) == root)
        return next(own, ids[self._stage.root])


def plain_name(case: JunitCase) -> str:
    """As GoogleTest's filter takes it. CTest gives a test's name twice."""
    return ".".join(dict.fromkeys(filter(None, (case.classname, case.name))))


def _dotted(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")


def _endings(dotted: str) -> list[str]:
    names = dotted.split(".")
    return [".".join(names[start:]) for start in range(1, len(names))]


def _without_group(name: str) -> str:
    return _XDIST_GROUP.sub(r"\1", name)


def is_not_collected(case: JunitCase) -> bool:
    return any(mark.message in _NOT_COLLECTED for mark in case.marks)
