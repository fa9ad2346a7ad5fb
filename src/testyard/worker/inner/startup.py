"""Runs at the start of each Python below a script, as the `sitecustomize` that `hook` writes.

It imports nothing until pytest is imported, and must parse on any Python 3.
"""

import os
import sys
from types import ModuleType

FOLDER, WORKER = globals()["FOLDER"], globals()["WORKER"]
PLUGIN = "testyard_inner"


class PytestWatch:
    """Sees each import, and finds no module. It adds us to the plugins that pytest always loads."""

    has_added = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        config = vars(sys.modules.get("_pytest.config", sys))
        if not self.has_added and "default_plugins" in config:
            self.has_added = True
            plugin = sys.modules[PLUGIN] = ModuleType(PLUGIN)
            vars(plugin)["pytest_addoption"] = register
            config["default_plugins"] += (PLUGIN,)


def register(pluginmanager: object) -> None:
    """pytest calls this as it sets up each session."""
    if os.environ.get("TESTYARD_INNER") or os.environ.get("PYTEST_XDIST_WORKER"):
        try:
            plugin = load_plugin()
        except Exception:  # The script must run all the same, and its output then tells of it.
            return
        plugin.InnerPytest(pluginmanager)


def load_plugin() -> ModuleType:
    import importlib
    import zipimport

    if "testyard_worker" not in sys.modules:
        archive = zipimport.zipimporter(WORKER)
        source = archive.get_data("testyard_worker/loader.py")
        loader = ModuleType("loader")
        exec(compile(source, "<testyard>", "exec"), vars(loader))
        loader.install_unseen(archive)
    return importlib.import_module("testyard_worker.plugin.inner")


def give_way() -> None:
    """Runs the `sitecustomize` that ours stands in front of, if there is one."""
    sys.path[:] = [one for one in sys.path if one != FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def leave_coverage() -> None:
    """coverage.py may have started with Python. Its report would fail once our file is gone."""
    running = getattr(sys.modules.get("coverage"), "Coverage", None)
    for one in getattr(running, "_instances", ()):
        measured = getattr(getattr(one, "_collector", None), "data", {})
        measured.pop(os.path.realpath(os.path.join(FOLDER, "sitecustomize.py")), None)


leave_coverage()
if sys.version_info >= (3, 9):  # noqa: UP036 - this is any Python that a script starts
    sys.meta_path.insert(0, PytestWatch())
give_way()
