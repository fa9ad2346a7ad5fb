"""What a project's files say of its tests."""

import contextlib
import os
import re
from collections import Counter
from fnmatch import fnmatch
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from testyard.core.config.addopts import files_above, pytest_settings
from testyard.core.config.files import Document
from testyard.core.workspace.git import git_list
from testyard.core.workspace.project import Project
from testyard.core.workspace.tree import NOT_COLLECTED

_MAX_BYTES = 1 << 20
_MAX_SEARCHED = 2000  # files of one kind
_GPU = re.compile(r"\.cuda\b|[\"']cuda[\"':]|\b(import|from) (cupy|triton)\b|mark\.\w*gpu")
_STARTS_TESTS = re.compile(r"(?m)^(?![ \t]*(#|echo\b))(?!.*\binstall\b).*\b(pytest|torchrun)\b")
_CTEST = re.compile(r"(?im)^[ \t]*(enable_testing[ \t]*\(|include[ \t]*\([ \t]*CTest\b)")


class Survey:
    def __init__(self, project: Project) -> None:
        self.root, self.top = project.root, project.top or project.root
        self.in_git = bool(project.top)
        self.pytest_file, self.pytest = pytest_settings(files_above(self.root, self.top))

    def text(self, name: str | PurePosixPath) -> str:
        """Empty if there is no such file. What is wrong with one is for its own tool to say."""
        with contextlib.suppress(OSError):
            if (self.root / name).is_file():
                with (self.root / name).open(encoding="utf-8-sig", errors="replace") as file:
                    return file.read(_MAX_BYTES)
        return ""

    @cached_property
    def pyproject(self) -> dict[str, Any]:
        return Document(self.text("pyproject.toml"), "pyproject.toml").values

    def table(self, *path: str) -> dict[str, Any]:
        """Of `pyproject.toml`."""
        found: Any = self.pyproject
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else {}

    def setting(self, name: str) -> list[str]:
        """The words of one of pytest's."""
        value = self.pytest.get(name, "")
        return list(map(str, value)) if isinstance(value, list) else str(value).split()

    @cached_property
    def files(self) -> list[PurePosixPath]:
        """Without those in the folders that pytest passes over."""
        if self.in_git:
            names = git_list(self.root, "ls-files", "--cached", "--others", "--exclude-standard")
        else:
            names = []
            for folder, folders, files in os.walk(self.root):
                folders[:] = [one for one in folders if not NOT_COLLECTED.fullmatch(one)]
                names += (os.path.relpath(f"{folder}/{one}", self.root) for one in files)
        paths = [PurePosixPath(name) for name in sorted(set(names)) if name.isprintable()]
        venvs = [path.parent for path in paths if path.name == "pyvenv.cfg"]
        return [
            path
            for path in paths
            if not any(map(NOT_COLLECTED.fullmatch, path.parts[:-1]))
            if not any(map(path.is_relative_to, venvs))
        ]

    @cached_property
    def test_files(self) -> list[PurePosixPath]:
        """A guess, since only pytest knows what it collects."""
        patterns = self.setting("python_files") or ["test_*.py", "*_test.py"]
        sources = (path for path in self.files if path.suffix == ".py")
        found = [path for path in sources if any(fnmatch(path.name, one) for one in patterns)]
        inside = [
            path for path in found if any(map(path.is_relative_to, self.setting("testpaths")))
        ]
        return inside or found

    @property
    def may_use_pytest(self) -> bool:
        has_conftest = any(path.name == "conftest.py" for path in self.files)
        return bool(self.pytest_file or self.test_files or has_conftest)

    @property
    def test_folders(self) -> Counter[str]:
        """How many test files each has, two levels deep."""
        return Counter("/".join(path.parent.parts[:2]) or "." for path in self.test_files)

    @cached_property
    def gpu_test_files(self) -> list[PurePosixPath]:
        return self._holding(_GPU, self.test_files)

    @cached_property
    def launch_scripts(self) -> list[PurePosixPath]:
        scripts = (path for path in self.files if path.suffix == ".sh")
        own = [path for path in scripts if path.parts[0] not in ("docs", "examples")]
        return self._holding(_STARTS_TESTS, own)

    @cached_property
    def cmake_folder(self) -> PurePosixPath | None:
        """The outermost CMake project that has tests."""
        lists = [path for path in self.files if path.name == "CMakeLists.txt"]
        for inner in sorted(self._holding(_CTEST, lists), key=lambda path: len(path.parts)):
            return next(one for one in reversed(inner.parents) if one / inner.name in lists)
        return None

    @property
    def durations(self) -> str | None:
        """pytest-split's file, if its ids are those of a pytest that starts at the root."""
        for path in (path for path in self.files if path.name == ".test_durations"):
            first = re.search(r'"([^"]+?)::', self.text(path))
            if first and os.path.isfile(self.root / first[1]):
                return str(path)
        return None

    def _holding(self, signs: re.Pattern[str], paths: list[PurePosixPath]) -> list[PurePosixPath]:
        return [path for path in paths[:_MAX_SEARCHED] if signs.search(self.text(path))]
