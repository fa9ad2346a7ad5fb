"""Turns a case's class and name back into the id that a run of the stage would give it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from testyard.core.model.stage import Stage, as_id
from testyard.importers.junit.reader import Case

_COLLECTED = (".py", ".rst", ".txt", ".md")  # the others hold doctests
_NOT_COLLECTED = ("collection failure", "collection skipped")
_TEST_MODULE = re.compile(r"test_\w*|\w+_test")
_XDIST_GROUP = re.compile(r"@[^\[\]]*$")


class Files:
    """A tree's files, found by the dotted names under which pytest reports them."""

    def __init__(self, paths: Iterable[str], project: str) -> None:
        """`paths` and the `project`'s folder are relative to the repository's top."""
        self.project = project
        self._by_last_name = defaultdict(list)
        for path in paths:
            if path.endswith(_COLLECTED):
                self._by_last_name[_dotted(path).rpartition(".")[2]].append(path)

    def find(self, names: list[str], roots: list[str]) -> str | None:
        """pytest names a file from its own root folder, which is most likely one of `roots`."""
        dotted, paths = ".".join(names), self._by_last_name.get(names[-1], [])
        for root in roots:
            inside = (path for path in paths if root == "." or path.startswith(f"{root}/"))
            for path in inside:
                if _dotted(path.removeprefix(f"{root}/")) == dotted:
                    return path
        # Else its root is another folder, or --junit-prefix has put words before the name.
        ends = [path for path in paths if _dotted(path).endswith(f".{dotted}")]
        ends = ends or [path for path in paths if dotted.endswith(f".{_dotted(path)}")]
        ours = [path for path in ends if path.startswith(f"{roots[0]}/")] or ends
        return ours[0] if len(ours) == 1 else None


class Namer:
    def __init__(self, files: Files, stage: Stage) -> None:
        self._files = files
        self._stage = stage
        self._roots = [stage.root, *stage.roots.values()]
        self._nodes: dict[str, str | None] = {}
        self.guessed: set[str] = set()  # files that the tree does not have

    def node_id(self, case: Case) -> str | None:
        """None if pytest did not write the case."""
        is_collector = not case.classname or any(m.message in _NOT_COLLECTED for m in case.marks)
        dotted = plain_name(case) if is_collector else case.classname
        if dotted not in self._nodes:
            self._nodes[dotted] = self._node(dotted.split("."))
        node = None if case.status else self._nodes[dotted]
        return f"{node}::{_XDIST_GROUP.sub('', case.name)}" if node and not is_collector else node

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


def plain_name(case: Case) -> str:
    """As GoogleTest's filter takes it. CTest gives a test's name twice."""
    return ".".join(dict.fromkeys(filter(None, (case.classname, case.name))))


def _dotted(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")
