"""An interpreter of another version than the one that runs the tests."""

import os
import sys
from functools import cache

from harness import missing

from testyard.worker.node.interpreter import find_python

THIS = f"3.{sys.version_info.minor}"


@cache
def other_version():
    for version in {f"3.{minor}": None for minor in (12, 13, 11, 14, 10)}:
        if version != THIS and find_python(version, sys.executable, False, dict(os.environ)):
            return version
    return missing("a second Python")
