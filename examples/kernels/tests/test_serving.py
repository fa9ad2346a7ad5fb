"""Two habits that real suites have."""

import subprocess
import tempfile
from pathlib import Path


def test_server_starts():
    server = subprocess.Popen(["sleep", "600"], start_new_session=True)
    assert server.poll() is None  # and nobody stops it


def test_first_request():
    cache = Path(tempfile.gettempdir(), "compiled-kernels")
    was_warm = cache.exists()
    cache.touch()
    assert was_warm, "the first request timed out while the kernels compiled"
