"""Holds what the forge shows and what Slurm ran against what the tests themselves noted."""

import contextlib
import re
import signal
import sqlite3
import time
from collections import Counter, defaultdict

from services.hosted import BOT

from testyard.worker import processes

FAULTS = (
    *("false green", "false red", "lost command", "doubled reply", "doubled job"),
    *("process left", "traceback"),
)
LAST_WORD = re.compile(r"Run \d+ (passed|failed|is incomplete|was cancelled)|[Nn]ot tested")


def reckon(world):
    """Prints the counts. True if there is no fault."""
    _settle(world)
    world.yard.kill(signal.SIGTERM)
    found = defaultdict(list)
    for check in (_gates, _replies, _jobs, _leftovers):
        for fault, where in check(world):
            found[fault].append(where)
    last = [world.hosted.statuses(change.head)[-1:] for change in world.changes]
    gates = Counter(status.state for statuses in last for status in statuses)
    print(f"{len(world.pulls)} pull requests:", dict(Counter(one.habit for one in world.pulls)))
    print(f"{len(last)} heads, {sum(one.is_sound for one in world.changes)} of them sound")
    print(f"{sum(one.runs for one in world.changes)} runs")
    print("gates:", dict(gates))
    errors = (one.description for statuses in last for one in statuses if one.state == "error")
    for text, times in Counter(re.sub(r"^Run \d+ ", "", one) for one in errors).items():
        print(f"  {times}: {text}")
    print("attempts:", dict(_ask(world, "SELECT state, count(*) FROM attempts GROUP BY state")))
    for fault in FAULTS:
        print(f"{fault}: {len(found[fault])}", *found[fault][:10], sep="\n  ")
    return not any(found.values())


def _ask(world, query):
    with contextlib.closing(sqlite3.connect(world.yard.state / "testyard.db", 60)) as database:
        return database.execute(query).fetchall()


def _settle(world):
    """Comments follow their statuses, and Slurm clears up after a node is back."""
    for _ in range(120):
        world.keep_server_up()
        if not (_ask(world, "SELECT id FROM outbox WHERE is_due") or world.cluster.queue()):
            return
        time.sleep(1)


def _notes(world, change):
    """Each test that got to its end, with its attempt's folder."""
    file = world.trace / change.name
    return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []


def _gates(world):
    for change in world.changes:
        states = [status.state for status in world.hosted.statuses(change.head)]
        ran = {test for test, _ in _notes(world, change)}
        if "success" in states and not (change.is_sound and ran == change.tests):
            yield "false green", change
        if "failure" in states and change.is_sound:
            yield "false red", change
        if states[-1:] in ([], ["pending"]):
            yield "lost command", f"{change} has no verdict"


def _replies(world):
    for change in (one for one in world.pulls if one.number):
        runs = change.runs + (change.successor.runs if change.successor else 0)
        said = [one.body for one in world.hosted.comments(change.number) if one.author == BOT]
        helps = sum("Put a command on the first line" in body for body in said)
        if len(said) > runs + change.asks_for_help:
            yield "doubled reply", change
        if helps < change.asks_for_help or sum(map(bool, map(LAST_WORD.search, said))) < runs:
            yield "lost command", f"{change} lacks a reply"


def _jobs(world):
    ended = (world.cluster.folder / "log/jobcomp.log").read_text()
    jobs = set(re.findall(r"JobId=(\d+) .*? Name=(\S+)", ended))
    assert jobs, "Slurm's log names no job"
    for name, times in Counter(name for _, name in jobs).items():
        if times > 1:
            yield "doubled job", f"Slurm ran {name} {times} times"
    lost = _ask(world, "SELECT folder FROM attempts WHERE state = 'lost'")
    lost = {str(world.yard.state / folder) for (folder,) in lost}
    pipelines = dict(_ask(world, "SELECT head, count(*) FROM pipelines GROUP BY head"))
    for change in world.changes:
        notes = _notes(world, change)
        counted = Counter(test for test, folder in set(notes) if folder not in lost)
        # A test that has failed, or was cut short, runs first and again in its place.
        once = [one for one in notes if one[0] == "first"]
        if len(set(once)) < len(once) or max(counted.values(), default=0) > change.runs:
            yield "doubled job", f"{change} ran {notes}"
        if pipelines.get(change.head, 0) > change.runs:
            yield "doubled job", f"{change} has too many pipelines"


def _leftovers(world):
    time.sleep(2)  # for a git or an squeue that the server had just started
    yield from (("process left", processes.command_of(one.pid)) for one in world.processes())
    yield from (("process left", f"{name} in Slurm") for name in world.cluster.queue())
    for trace in re.findall(r"^Traceback.*\n(?: .*\n)*(.*)", world.yard.log.read_text(), re.M):
        yield "traceback", trace
