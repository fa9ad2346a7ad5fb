"""Tells by the stack whether a test wants something, or only the machinery around it.

The standard library acts for whoever calls it, so the first frame outside it decides.
"""

from __future__ import annotations

from posix import environ
from sys import _getframe

from .journal import READ
from .paths import Areas

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

OUR_FILE = "<testyard>"  # the `__file__` of all the recorder's modules
USER, MACHINERY, IMPORT, _BETWEEN = "user", "machinery", "import", "between"
MEASURE = "measure"  # It asks for a file's size or time, for whoever calls it.
# Both are machinery when they search. What a reader reads configures the tests.
_READER, _SCANNER = "reader", "scanner"
_COLLECTOR = "collector"
_ONLY_FOR = {_READER: {READ: USER}, _SCANNER: {READ: _BETWEEN}}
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
    "genericpath": dict.fromkeys(("getsize", "getmtime", "getctime"), MEASURE),
    "traceback": {"": MACHINERY},
    "warnings": {"": MACHINERY},
    "_py_warnings": {"": MACHINERY},
    "tracemalloc": {"": MACHINERY},
    "site": {"addpackage": USER},
    "linecache": {"checkcache": MACHINERY},
    "inspect": dict.fromkeys(("getframeinfo", "getmodule", "getsourcefile"), MACHINERY),
    "unittest.mock": dict.fromkeys(("_patch_dict", "_unpatch_dict", "_clear_dict"), MACHINERY),
    "runpy": {"_get_code_from_file": IMPORT},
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
    "_pytest.pathlib": {"": MACHINERY, "scandir": _COLLECTOR},
    "_pytest.pytester": {"": USER},
    "_pytest.doctest": {"": USER},
    "_pytest.python_api": {"": USER},
    "_pytest.raises": {"": USER},
    "_pytest.recwarn": {"": USER},
    "_pytest.config.findpaths": {"": _READER},
    "_pytest.config.argparsing": {"": _READER},
    "_pytest.monkeypatch": {"": MACHINERY, "chdir": USER, "setenv": USER, "delitem": USER},
    "_pytest.skipping": {"": USER},
    "iniconfig": {"": _BETWEEN},
}
_WORKER = {"": MACHINERY, "noting_open_code": _BETWEEN}


class Callers:
    def __init__(self, standard: str, worker: str, areas: Areas) -> None:
        self._standard, self._worker, self._areas = standard + "/", worker, areas
        self._files: dict[str, tuple[str, dict[str, str]]] = {}
        self._is_below_test = b"PYTEST_CURRENT_TEST" in environ

    def who(self, kind: str, frame: FrameType | None = None) -> str:
        """It seldom asks for a frame's code, since that is an audit event too."""
        frame, files = frame or _getframe(1), self._files
        while frame:
            file = frame.f_globals.get("__file__")
            file = file if type(file) is str else frame.f_code.co_filename
            if roles := (files.get(file) or self.about(file))[1]:
                role = roles.get("")
                if len(roles) > 1 or not role:
                    role = roles.get(frame.f_code.co_name, role)
                if role == _COLLECTOR:
                    return USER if self._is_a_tests_own(frame) else MACHINERY
                if role in _ONLY_FOR:
                    role = _ONLY_FOR[role].get(kind, MACHINERY)
                if role and role != _BETWEEN:
                    return role
            frame = frame.f_back
        return USER

    def wants_status(self, call: FrameType) -> bool:
        """Whether the project's own code asks, and so gets more than that the file is there."""
        frame = call.f_back
        while frame and frame.f_code.co_name in ("stat", "lstat"):  # as those of `pathlib`
            frame = frame.f_back
        return bool(frame and not self.about(frame.f_code.co_filename)[0])

    def _is_a_tests_own(self, frame: FrameType | None) -> bool:
        """Whether a test has started the pytest in which this frame lies."""
        sessions = 0
        while frame:
            sessions += frame.f_code.co_name == "wrap_session"
            frame = frame.f_back
        return self._is_below_test or sessions > 1

    def about(self, file: str) -> tuple[str, dict[str, str]]:
        """The name of the module, unless it is the project's, and the roles of its functions."""
        if file not in self._files:
            self._files[file] = self._about(file)
        return self._files[file]

    def _about(self, file: str) -> tuple[str, dict[str, str]]:
        if file in (OUR_FILE, "<frozen importlib, testyard>"):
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
            return module, {"": _SCANNER if module.startswith("importlib_metadata") else USER}
        if file.startswith(self._standard) and not self._areas.is_projects(file):
            module = _module(file[len(self._standard) :])
            is_scanner = module.startswith("importlib.metadata")
            return module, {"": _SCANNER} if is_scanner else _STANDARD.get(module, {})
        if "/_pytest/" in file and not self._areas.is_projects(file):  # as on PYTHONPATH
            module = _module(file[file.rindex("/_pytest/") + 1 :])
            return module, _OF_TOOLS.get(module, {"": MACHINERY})
        return "", {"": USER}


def outside() -> FrameType | None:
    """The innermost frame that is not the recorder's."""
    frame: FrameType | None = _getframe(1)
    while frame and frame.f_globals.get("__file__") == OUR_FILE:
        frame = frame.f_back
    return frame


def _module(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
