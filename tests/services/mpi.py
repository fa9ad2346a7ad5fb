"""Real Open MPI and MPICH. Both listen on every interface, so each gets a network of its own."""

import ctypes.util
import os
import shlex
import shutil
import subprocess

import pytest
from harness import missing

ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LIBRARIES = {"openmpi": "mpi", "mpich": "mpich"}
# For a test file. Open MPI's handles are addresses, and MPICH's are fixed numbers.
BINDING = """
    import atexit, ctypes
    mpi = ctypes.CDLL("{library}", ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == 0
    atexit.register(mpi.MPI_Finalize)
    world = getattr(mpi, "ompi_mpi_comm_world", 0x44000000)
    def ask(function):
        answer = ctypes.c_int()
        function(world, ctypes.byref(answer))
        return answer.value
    RANK, SIZE = ask(mpi.MPI_Comm_rank), ask(mpi.MPI_Comm_size)
"""


class Mpi:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        folder.mkdir()
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.program("isolated", f"exec {shlex.join(ISOLATED)}")

    def use(self, kind):
        """Makes that kind the `mpirun` on PATH. Returns the code with which a test joins in."""
        library = ctypes.util.find_library(LIBRARIES[kind])
        if not (library and shutil.which(f"mpirun.{kind}")):
            missing(kind)
        self.program("mpirun", f"exec isolated mpirun.{kind}")
        return BINDING.format(library=library)

    def program(self, name, command):
        (self._folder / name).write_text(f'#!/bin/sh\n{command} "$@"\n')
        (self._folder / name).chmod(0o755)


@pytest.fixture
def mpi(tmp_path, monkeypatch):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        missing("a network namespace to run MPI in")
    return Mpi(tmp_path / "mpi", monkeypatch)
