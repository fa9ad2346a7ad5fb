"""Entry point of the copied worker: `python __main__.py ROLE PATH [ARG...]`."""

import gc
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
    here = os.path.dirname(os.path.abspath(__file__))
    # Neither our modules nor the attempt's folder may stay importable for the tests.
    sys.path[:] = [entry for entry in sys.path if entry not in (here, os.path.realpath(here))]
    sys.path.insert(0, os.path.dirname(here))
    gc.disable()  # importing makes many objects and little garbage
    package = importlib.import_module(os.path.basename(here))
    del sys.path[0]
    role = importlib.import_module(package.__name__ + "." + ROLES[sys.argv[1]])
    gc.freeze()
    gc.enable()
    sys.exit(role.main(*sys.argv[2:]))
