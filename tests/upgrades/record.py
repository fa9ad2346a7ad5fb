"""Records what a release stores, for every later one to open.

Run it as `python tests/upgrades/record.py NAME`, and commit the file that it writes to `releases/`.
Never change that of an earlier release.
"""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
PROJECT = {
    ".gitignore": "__pycache__\ndist\nhold\nheld\nout\nplan.json\n",
    "testyard.toml": """
[tests]
waivers = "waives.txt"
[pool.h100]
gpu = "H100"
gpus_per_node = 2
simulated = true
[[stage]]
name = "Build"
kind = "build"
command = "mkdir -p dist && echo kernels > dist/built"
artifacts = ["dist/*"]
[[stage]]
name = "Unit"
pool = "h100"
gpus = 1
shards = 2
budget = "10m"
""",
    "waives.txt": "test_a.py::test_waived SKIP (https://bugs.example.org/1)\n",
    "test_a.py": """
import os, time, pytest
@pytest.fixture(scope="module")
def model(): time.sleep(0.05)
@pytest.mark.parametrize("name", ["café", "a b"])
def test_passes(model, name, record_property): record_property("speed (tok/s)", 100)
def test_fails(): print("what it printed"); assert 1 == 2
def test_waived(): pass
def test_holds():
    while os.path.exists("hold"):
        open("held", "w").close(); time.sleep(0.05)
""",
}
# With these, the same files make the same commit, to which a saved plan is tied.
GIT = {"GIT_CONFIG_GLOBAL": os.devnull} | {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "test", "EMAIL": "test@example.org", "DATE": "@0 +0000"}.items()
}


def make_repository(root, files):
    for name, text in files.items():
        (root / name).write_text(text, encoding="utf-8")
    origin = ["remote", "add", "origin", "https://git.example.org/acme/kernels.git"]
    for args in (["init", "-b", "main"], origin, ["add", "-A"], ["commit", "-m", "Begin"]):
        subprocess.run(
            ["git", *args], cwd=root, env=os.environ | GIT, check=True, capture_output=True
        )


def stored_by_this_release(root):
    def start(*args):
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "VIRTUAL_ENV": sys.prefix}
        command = [sys.executable, "-m", "testyard", *args]
        return subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE)

    def answer(*args):
        return json.loads(start(*args, "--json").communicate()[0])

    def under_way(attempts):
        files = root.glob(f".testyard/runs/{attempts}/events.jsonl")
        return [file for file in files if '"Started"' in file.read_text()]

    def text_of(path):
        """Events point into a log, and the database into the events, so their lengths must stay."""
        text = path.read_text()
        for local in (str(root), sys.prefix) if path.suffix in (".log", ".jsonl") else ():
            text = text.replace(local, "." * len(local))
        return text

    make_repository(root, PROJECT)
    assert answer("run")["verdict"] == "failed"
    (root / "hold").touch()
    cancelled = start("run", "--disable-fail-fast")
    # A shard that is interrupted while Python starts would print this machine's paths.
    while not (root / "held").exists() or len(under_way("2-*/Unit-*")) < 2:
        time.sleep(0.05)
    cancelled.send_signal(signal.SIGINT)
    assert cancelled.wait() == 130
    (root / "hold").unlink()
    answer("plan", "--output", "plan.json", "--stage-list", "Unit")
    answer("run-shard", "plan.json", "Unit-1", "--output", "out/Unit-1")
    state = root / ".testyard"
    found = [
        root / "plan.json",
        *state.glob("artifacts/*"),
        *state.glob("runs/*/*/*"),
        *root.glob("out/*/*/*"),
    ]
    kept = [path for path in found if path.is_file() and path.suffix != ".zip"]
    return {
        "project": PROJECT,
        "shown": [answer("show", run) for run in "12"],
        "database": list(sqlite3.connect(state / "testyard.db").iterdump()),
        "files": {str(path.relative_to(root)): text_of(path) for path in kept},
    }


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps(stored_by_this_release(Path(folder).resolve()), indent=1)
    text = text.replace(folder, "<ROOT>").replace(sys.prefix, "<PREFIX>")
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node", text)
    (RELEASES / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
