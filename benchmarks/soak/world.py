"""A forge, a cluster, a server on a small disk, and the people who ask it for runs."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from services.gitea import running_gitea
from services.hosted import WRITER, git
from services.slurm import running_cluster
from services.yard import Yard

from testyard.worker import processes

CONFIG = '[[stage]]\nname = "unit"\npool = "cluster"\n'
POOL = '[pool.cluster]\nexecutor = "slurm"\nsbatch_args = ["--cpus-per-task=4"]\ntrusted = true\n'
# A test passes before the one that may fail, so a run that is cut short has only passes to show.
TESTS = """
import os, time
from change import IS_SOUND, NAME

def note(what):
    with open(os.path.join(os.environ["TRACE"], NAME), "a") as file:
        file.write(f"{what} {os.environ['TESTYARD_ATTEMPT']}\\n")

def test_first():
    note("first")

def test_second():
    time.sleep(2)
    note("second")
    assert IS_SOUND
"""


@dataclass
class Change:
    name: str
    is_sound: bool
    asks_for_help: bool
    head: str = ""
    number: int = 0


class World:
    def __init__(self, folder, gitea, cluster, pipelines):
        self.gitea, self.cluster, self.is_forge_up = gitea, cluster, True
        self.trace = folder / "trace"
        self.trace.mkdir()
        files = {"testyard.toml": CONFIG, "test_change.py": TESTS}
        self.hosted = gitea.create_repository(folder / "work", files)
        self.changes = [Change(f"change-{n}", n % 3 != 1, n % 5 == 0) for n in range(pipelines)]
        self._push_changes()
        self.yard = Yard(folder)
        self.yard.env |= cluster.env | {"TRACE": str(self.trace)}
        self.yard.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        jobs = f'python = "{self.yard.python}"'
        self.yard.configure(self.hosted, jobs=jobs, pools=POOL, keys='poll = "10s"')
        self._started = time.monotonic()

    def _push_changes(self):
        """In one push, since Gitea takes a second for each."""
        work = self.hosted.work
        for change in self.changes:
            git(work, "checkout", "-q", "-b", change.name, "main")
            (work / "change.py").write_text(f"NAME, IS_SOUND = {change.name!r}, {change.is_sound}")
            git(work, "add", "-A")
            git(work, "commit", "-q", "-m", change.name)
            change.head = git(work, "rev-parse", "HEAD")
        self.hosted.git("push", "refs/heads/change-*:refs/heads/change-*", user=WRITER)

    def keep_server_up(self):
        """As systemd does."""
        if self.yard.process.poll() is not None and time.monotonic() - self._started > 5:
            self._started = time.monotonic()
            self.yard.spawn()

    def propose(self, change):
        change.number = self.hosted.open_pull(change.name)
        if change.asks_for_help:
            self.hosted.comment(change.number, "/bot --help")
        self.hosted.comment(change.number, "/bot run")
        return change

    def close_if_ended(self, change):
        gate = self.hosted.gate(change.head)
        if gate in (None, "pending"):
            return None
        self.hosted.close_pull(change.number)
        return gate

    def processes(self):
        """The server, its jobs, and all that they have started."""
        return processes.carrying("TRACE", str(self.trace))


@contextlib.contextmanager
def running_world(pipelines, keep):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="testyard-soak-")))
        state = folder / "state"
        state.mkdir()
        size = f"size={100 + 2 * pipelines}m,mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "soak", state], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", state])
        gitea, cluster = map(stack.enter_context, (running_gitea(), running_cluster()))
        world = World(folder, gitea, cluster, pipelines)
        stack.callback(processes.end, world.processes, grace=0)
        for file in (world.yard.log, state / "testyard.db") if keep else ():
            os.makedirs(keep, exist_ok=True)
            stack.callback(shutil.copy, file, keep)
        world.yard.start()
        yield world
