"""Tells by the stack whether a test wants something, or only the machinery around it.

The standard library acts for whoever calls it, so the first frame outside it decides.
"""

from __future__ import annotations

from sys import _getframe

from .paths import Areas

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

OUR_FILE = "<testyard>"  # which all the recorder's code has for its name
USER, MACHINERY, IMPORT, _BETWEEN = "user", "machinery", "import", "between"
# By module and function, where "" stands for the module's other functions.
_STANDARD = {
    "importlib._bootstrap": {"": MACHINERY},
    "importlib._bootstrap_external": {
        "": MACHINERY,
        "get_code": IMPORT,
        "get_data": _BETWEEN,
        "get_source": _BETWEEN,
    },
    "zipimport": {"": MACHINERY, "_get_data": USER},
    "traceback": {"": MACHINERY},
    "warnings": {"": MACHINERY},
    "_py_warnings": {"": MACHINERY},
    "tracemalloc": {"": MACHINERY},
    "site": {"addpackage": USER},
    "linecache": {"checkcache": MACHINERY},
    "inspect": dict.fromkeys(("getframeinfo", "getmodule", "getsourcefile"), MACHINERY),
    "unittest.mock": dict.fromkeys(("_patch_dict", "_unpatch_dict", "_clear_dict"), MACHINERY),
    "runpy": dict.fromkeys(("_get_code_from_file",), IMPORT),
    # These run the user's callables, which may be the standard library's own.
    "threading": {"run": USER},
    "multiprocessing.process": {"run": USER},
    "unittest.case": {"": USER},
}
_TOOLS = ("_pytest", "pytest", "pluggy", "coverage", "pytest_cov", "iniconfig")
# These parts of the tools act for the user, or read what configures the tests.
_OF_TOOLS = {
    "_pytest._py.path": {"": _BETWEEN},
    "_pytest.legacypath": {"": _BETWEEN},
    "_pytest.pytester": {"": USER},
    "_pytest.doctest": {"": USER},
    "_pytest.python_api": {"": USER},
    "_pytest.raises": {"": USER},
    "_pytest.recwarn": {"": USER},
    "_pytest.config.findpaths": {"": USER},
    "_pytest.config.argparsing": {"": USER},
    "_pytest.monkeypatch": {"": MACHINERY, "chdir": USER, "setenv": USER},
    "_pytest.skipping": {"": USER},
    "iniconfig": {"": _BETWEEN},
}
_SCANS = ("importlib.metadata", "importlib_metadata")  # They list each folder on `sys.path`.
_WORKER = {"": MACHINERY, "noting_open_code": _BETWEEN}


class Callers:
    def __init__(self, standard: str, worker: str, areas: Areas) -> None:
        self._standard, self._worker, self._areas = standard + "/", worker, areas
        self._files: dict[str, tuple[str, dict[str, str]]] = {}

    def who(self, is_search: bool = False) -> str:
        frame = outside()
        while frame:
            code = frame.f_code
            module, roles = self._files.get(code.co_filename) or self.about(code.co_filename)
            if is_search and module.startswith(_SCANS):
                return MACHINERY
            if (role := roles.get(code.co_name) or roles.get("", _BETWEEN)) != _BETWEEN:
                return role
            frame = frame.f_back
        return USER

    def about(self, file: str) -> tuple[str, dict[str, str]]:
        """The name of the module, unless it is the project's, and the roles of its functions."""
        if file not in self._files:
            self._files[file] = self._about(file)
        return self._files[file]

    def _about(self, file: str) -> tuple[str, dict[str, str]]:
        if file == OUR_FILE:
            return "testyard", {}
        if file.startswith((self._worker, "<testyard")) or file.endswith("/_testyard_layer.py"):
            return "testyard", _WORKER
        if file.startswith("<frozen "):
            return file[8:-1], _STANDARD.get(file[8:-1], {})
        _, is_installed, rest = file.rpartition("-packages/")
        if is_installed:
            module = _module(rest)
            if module.partition(".")[0] in _TOOLS:
                return module, _OF_TOOLS.get(module, {"": MACHINERY})
            return module, {} if module.startswith(_SCANS) else {"": USER}
        if file.startswith(self._standard) and not self._areas.is_projects(file):
            module = _module(file[len(self._standard) :])
            return module, _STANDARD.get(module, {})
        return "", {"": USER}


def outside() -> FrameType | None:
    """The innermost frame that is not the recorder's."""
    frame: FrameType | None = _getframe(1)
    while frame and frame.f_globals.get("__file__") == OUR_FILE:
        frame = frame.f_back
    return frame


def _module(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
