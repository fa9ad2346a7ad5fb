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

CONFIG = """
[[stage]]
name = "unit"
pool = "cluster"
tests = ["test_change.py::test_first", "test_change.py::test_second"]
[[stage]]
name = "nightly"
pool = "cluster"
tier = "post_merge"
tests = ["test_change.py::test_nightly"]
[[trigger]]
on = "label"
label = "full"
run = "--post-merge"
"""
HABITS = ("plain", "twice", "plain", "label", "push", "plain", "twice")
POOL = '[pool.cluster]\nexecutor = "slurm"\nsbatch_args = ["--cpus-per-task=4"]\ntrusted = true\n'
# A test passes before the one that may fail, so a run that is cut short has only passes to show.
# That one fails only after the first, so a run that reuses the first would see no failure.
TESTS = """
import os, time
from change import IS_LABELLED, IS_SOUND, NAME

SEEN = []

def note(what):
    with open(os.path.join(os.environ["TRACE"], NAME), "a") as file:
        file.write(f"{what} {os.environ['TESTYARD_ATTEMPT']}\\n")

def test_first():
    SEEN.append(1)
    note("first")

def test_second():
    time.sleep(2)
    note("second")
    assert IS_SOUND or IS_LABELLED or not SEEN

def test_nightly():
    note("nightly")
    assert IS_SOUND
"""


@dataclass
class Change:
    name: str
    is_sound: bool
    asks_for_help: bool = False
    habit: str = "plain"
    head: str = ""
    number: int = 0
    runs: int = 0  # that were asked for on this head
    successor: "Change | None" = None  # the next head of its pull request

    @property
    def tests(self):
        return {"first", "second", *["nightly"] * (self.habit == "label")}


def _first_change(number):
    habit = HABITS[number % len(HABITS)]
    change = Change(f"change-{number}", number % 3 != 1, number % 5 == 0, habit)
    if habit in ("label", "push"):
        change.successor = Change(f"{change.name}-next", number % 2 == 0, habit=habit)
    return change


class World:
    def __init__(self, folder, gitea, cluster, pulls):
        self.gitea, self.cluster, self.is_forge_up = gitea, cluster, True
        self.trace = folder / "trace"
        self.trace.mkdir()
        files = {"testyard.toml": CONFIG, "test_change.py": TESTS}
        self.hosted = gitea.create_repository(folder / "work", files)
        self.pulls = [_first_change(number) for number in range(pulls)]
        self.changes = [*self.pulls, *filter(None, (one.successor for one in self.pulls))]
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
            facts = change.name, change.is_sound, change.habit == "label"
            (work / "change.py").write_text(f"NAME, IS_SOUND, IS_LABELLED = {facts}")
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
        """What its people do, a step at each turn. Returns the last state of the gate."""
        hosted = self.hosted
        change.number = number = hosted.open_pull(change.name)
        if change.asks_for_help:
            hosted.comment(number, "/bot --help")
        if change.habit == "label":
            change.runs += 1
            hosted.label(number, "full")
        else:
            self._ask(change)
        while not hosted.gate(change.head):
            yield
        if change.habit != "push":
            yield from self._verdict(change)
        if change.successor:
            branch, change = change.name, change.successor
            change.number = number
            hosted.git("push", f"+{change.head}:refs/heads/{branch}", user=WRITER)
            # Gitea takes a push in only after it has answered.
            while change.head not in hosted.git(
                "ls-remote", f"refs/pull/{number}/head", user=WRITER
            ):
                yield
        if change.habit != "plain":
            known = hosted.statuses(change.head)
            self._ask(change)
            yield from self._verdict(change, known)
        hosted.close_pull(number)
        return hosted.gate(change.head)

    def _ask(self, change):
        change.runs += 1
        self.hosted.comment(change.number, "/bot run")

    def _verdict(self, change, known=()):
        """A status is sent again if the server could not note that it had sent it."""
        while True:
            new = [one.state for one in self.hosted.statuses(change.head) if one not in known]
            if new and new[-1] != "pending":
                return
            yield

    def processes(self):
        """The server, its jobs, and all that they have started."""
        return processes.carrying("TRACE", str(self.trace))


@contextlib.contextmanager
def running_world(pulls, keep):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="testyard-soak-")))
        state = folder / "state"
        state.mkdir()
        size = f"size={100 + 4 * pulls}m,mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", size, "soak", state], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", state])
        gitea, cluster = map(stack.enter_context, (running_gitea(), running_cluster()))
        world = World(folder, gitea, cluster, pulls)
        stack.callback(processes.end, world.processes, grace=0)
        for file in (world.yard.log, state / "testyard.db") if keep else ():
            os.makedirs(keep, exist_ok=True)
            stack.callback(shutil.copy, file, keep)
        world.yard.start()
        yield world
