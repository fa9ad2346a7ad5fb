"""Runs at the start of each Python of a launch, as the `sitecustomize` that the package writes.

It leaves no module of its own behind, and must parse on any Python 3.
"""

import builtins
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
else:
    ModuleType = type(sys)

SETTINGS = globals()["SETTINGS"]
FOLDER, WORKER = SETTINGS["site"], SETTINGS["worker"]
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


class Recorders:
    """Loads the recorder's modules where no test can find or patch them, or their built-ins."""

    def __init__(self) -> None:
        import zipimport

        self.archive = zipimport.zipimporter(WORKER)
        self.builtins = dict(vars(builtins), __import__=self.find)
        self.package = ModuleType("footprint")
        vars(self.package)["annotations"] = None

    def find(
        self, name: str, _: object, __: object, wanted: "tuple[str, ...]", level: int
    ) -> ModuleType:
        if name == "__future__":
            return self.package
        if not level:
            return __import__(name)
        for one in [name] if name else wanted:
            if one not in vars(self.package):
                module = vars(self.package)[one] = ModuleType("testyard")
                hidden = {"__file__": "<testyard>", "__tracebackhide__": True}
                vars(module).update(hidden, __builtins__=self.builtins)
                exec(self.code_of(one), vars(module))
        return getattr(self.package, name, self.package)

    def code_of(self, name: str) -> "CodeType":
        """The archive has bytecode for one version of Python. The others keep theirs."""
        import _imp

        file = name + "." + str(sys.implementation.cache_tag) + ".pyc"
        kept = os.path.join(SETTINGS["cache"], file)
        try:
            data = self.archive.get_data("testyard_worker/footprint/__pycache__/" + file)[16:]
        except OSError:
            if not os.path.exists(kept):
                source = self.archive.get_data("testyard_worker/footprint/" + name + ".py")
                with open(kept + str(os.getpid()), "wb") as draft:
                    marshal.dump(compile(source, "<testyard>", "exec"), draft)
                os.replace(draft.name, kept)
            with open(kept, "rb") as stream:
                data = stream.read()
        code = marshal.loads(data)
        # torch.compile passes over the frames of a file whose name begins so.
        vars(_imp)["_fix_co_filename"](code, "<frozen importlib, testyard>")
        return code  # type: ignore[no-any-return]


def take_token() -> str:
    """Leaves the path and the variables as they would have been without us."""
    sys.path[:] = [one for one in sys.path if one != FOLDER]
    sys.path_importer_cache.pop(FOLDER, None)
    token = os.environ.pop(SETTINGS["variable"], "k")
    if token[:1] != "k" and "PYTHONPATH" in os.environ:
        others = [one for one in os.environ["PYTHONPATH"].split(":") if one != FOLDER]
        os.environ["PYTHONPATH"] = ":".join(others)
        if token[:1] == "u" and not others:
            del os.environ["PYTHONPATH"]
    return token[1:]


def record(token: str) -> None:
    try:
        recorder = Recorders().find("recorder", None, None, (), 1)
    except (OSError, ImportError):  # The keeper notices that this Python has not answered.
        return
    recorder.start(SETTINGS, token)


def give_way() -> None:
    """Runs the `sitecustomize` that ours stands in front of. `site` expects the error for none."""
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


def leave_coverage() -> None:
    """coverage.py may have started with Python. Its report would fail once our file is gone."""
    running = getattr(sys.modules.get("coverage"), "Coverage", None)
    for one in getattr(running, "_instances", ()):
        measured = getattr(getattr(one, "_collector", None), "data", {})
        measured.pop(os.path.realpath(os.path.join(FOLDER, "sitecustomize.py")), None)


leave_coverage()
TOKEN = take_token()
if sys.version_info >= (3, 9):  # noqa: UP036 - this is any Python that a script starts
    if SETTINGS["has_inner"]:
        sys.meta_path.insert(0, PytestWatch())
    record(TOKEN)
if globals()["NAME"] == "sitecustomize":
    give_way()
