import shutil
import subprocess
import textwrap

import pytest
from harness import missing


@pytest.fixture
def cmake(project):
    """Writes the project's CMakeLists.txt and configures it. `sh(NAME SCRIPT ...)` adds a test."""
    if not all(map(shutil.which, ("cmake", "ctest", "make"))):
        missing("CMake")
    project.write(".gitignore", "build\nbin\n")
    project.config('[[stage]]\nname = "cpp"\nctest = "build"\n')

    def configure(text=None, *options):
        if text is not None:
            project.write("CMakeLists.txt", START + textwrap.dedent(text))
        command = ["cmake", "-S", project.root, "-B", project.root / "build", *options]
        subprocess.run(command, check=True, capture_output=True)

    return configure


START = """\
cmake_minimum_required(VERSION 3.20)
project(p NONE)
enable_testing()
function(sh name script)
  add_test(NAME "${name}" COMMAND sh -c "${script}")
  set_tests_properties("${name}" PROPERTIES LABELS all ${ARGN})
endfunction()
"""
