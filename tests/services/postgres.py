"""A real PostgreSQL on loopback, with a fresh database for each test."""

import glob
import itertools
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import missing

from services.loopback import free_port

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def postgres_server():
    """With the `url` that lacks a database, and a way to `stop` and `start` it."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    if not found:
        missing("PostgreSQL")
    programs, port, password = Path(found).resolve().parent, free_port(), secrets.token_hex(12)
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:

        def call(program, *args):
            command = [programs / program, "-D", "data", *args]
            env = {"PATH": os.environ["PATH"]}
            done = subprocess.run(command, user=user, cwd=folder, env=env, capture_output=True)
            assert done.returncode == 0, done.stderr

        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        call("initdb", "-U", "yard", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -F"
        server = SimpleNamespace(
            url=f"postgresql://yard:{password}@127.0.0.1:{port}",
            start=lambda: call("pg_ctl", "start", "-w", "-l", "log", "-o", options),
            stop=lambda: call("pg_ctl", "stop", "-w", "-m", "fast"),
        )
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    import psycopg

    name = f"test_{next(_numbers)}"
    with psycopg.connect(f"{postgres_server.url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server.url}/{name}"
