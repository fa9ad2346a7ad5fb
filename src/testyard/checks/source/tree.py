"""A project's files, as the rules ask about them. Paths here are relative to the project."""

import os
import re
from functools import cached_property
from pathlib import Path

from testyard.checks.source.cases import CaseFinder
from testyard.checks.source.collector import Absent, Answer, Collector, Unknown
from testyard.checks.source.modules import Modules
from testyard.checks.source.settings import Words, option_values
from testyard.core.model.errors import did_you_mean
from testyard.core.workspace.git import git

NOT_HERE = "the file is not here, but git ignores it or it is in a submodule"

_VALUED = ("-c", "--config-file", "-o", "--override-ini")


class SourceTree:
    def __init__(self, root: Path, top: Path) -> None:
        self.root = root
        self._top = top
        self._modules = Modules(top)
        self._cases = CaseFinder(self._modules)
        self._collectors: dict[tuple[str, Words], Collector] = {}
        self._missing: dict[tuple[Path, Collector], Answer] = {}

    def path(self, *parts: str) -> Path:
        return Path(os.path.normpath(os.path.join(self.root, *parts)))

    def name(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def collector(self, root: str, args: Words) -> Collector:
        """Command lines that differ only in what they select share one."""
        kept = [word for flag in _VALUED for v in option_values(args, flag) for word in (flag, v)]
        kept += [arg for arg in args if arg.startswith("--doctest") or "{list_file}" in arg]
        key = root, tuple(kept)
        if key not in self._collectors:
            self._collectors[key] = Collector(self._modules, self._cases, self.path(root), key[1])
        return self._collectors[key]

    def find(self, test: str, root: str, args: Words) -> Answer:
        file, _, names = test.partition("::")
        collector, path = self.collector(root, args), self.path(root, file)
        if os.path.exists(path):
            return collector.find(path, names)
        if (path, collector) not in self._missing:
            self._missing[path, collector] = self._not_there(file, path, collector)
        return self._missing[path, collector]

    def _not_there(self, file: str, path: Path, collector: Collector) -> Answer:
        unfetched = any(path.is_relative_to(one) for one in self._empty_submodules)
        if unfetched or (self._has_git and git(self._top, "check-ignore", str(path))):
            return Unknown(NOT_HERE)
        root = collector.files.root
        prefix = len(str(root)) + 1
        known = [str(one)[prefix:] for one in collector.files.under(root)]
        if path.suffix != ".py":
            beside = os.listdir(path.parent) if os.access(f"{path.parent}/.", os.R_OK) else []
            known = [os.path.join(os.path.dirname(file), name) for name in beside]
        moved = [one for one in known if one.rpartition("/")[2] == path.name]
        near = did_you_mean(file, moved or known, 0 if moved else 0.6)
        return Absent(f"there is no {self.name(path)}{near}")

    def is_foreign(self, path: Path) -> bool:
        """Whether a file belongs to a submodule, or is ignored by git."""
        return not self._foreign.isdisjoint((path, *path.parents))

    @cached_property
    def _has_git(self) -> bool:
        return (self._top / ".git").exists()

    @cached_property
    def _foreign(self) -> set[Path]:
        options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
        ignored = (self._has_git and git(self._top, "ls-files", *options)) or ""
        return {*self._submodules, *(self._top / name for name in ignored.split("\0") if name)}

    @cached_property
    def _submodules(self) -> list[Path]:
        file = self._top / ".gitmodules"
        text = file.read_text(errors="replace") if file.is_file() else ""
        return [self._top / name for name in re.findall(r"^\s*path\s*=\s*(.*\S)", text, re.M)]

    @cached_property
    def _empty_submodules(self) -> list[Path]:
        return [path for path in self._submodules if not (path.is_dir() and os.listdir(path))]
