"""Entry point of the zipapp: `python worker.zip ROLE PATH [ARG...]`."""

import importlib
import os
import sys

ROLES = {
    "supervise": "supervisor",
    "keep": "keeper",
    "pytest": "plugin",
    "prepare": "node.prepare",
    "recheck": "node.recheck",
    "settle": "node.settle",
    "ask-cuda": "node.libcuda",
    "launch": "node.launcher",
    "attach": "node.attach",
    "build-image": "site.image",
}

if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036 - this is the tests' interpreter, of any age
        sys.stderr.write(sys.executable + " is too old: the tests need Python 3.9 or newer.\n")
        sys.exit(4)  # as pytest's usage error
    # Libraries that start the main program again, as `multiprocessing` does, need a real file.
    archive = os.path.dirname(os.path.abspath(__file__))
    globals().update(__file__=archive, __spec__=None)
    sys.path[0] = archive
    loader = importlib.import_module("testyard_worker.loader")
    del sys.path[0]  # Nothing of ours may stay importable for the tests.
    loader.Finder(os.path.join(archive, "testyard_worker")).install()
    role = importlib.import_module("testyard_worker." + ROLES[sys.argv[1]])
    sys.exit(role.main(*sys.argv[2:]))
