"""What an hour of polling costs on a large repository, with the default interval and no webhooks.

The forge is the tests' fake GitHub, with a quota of 5,000 requests an hour. The server's polling,
inbox and outbox take turns in this process. Work takes its real time on the fake's clock, which
leaps over the rests. The hour begins after the server's first round.

Each minute, at times drawn from a fixed seed, someone pushes to an open pull request's branch and
a writer overrides another one's gate by a comment. Each tenth minute `main` is pushed to as well.
Both kinds of push have a trigger, and there is a schedule. No pipeline is run.

Every request of polling counts against the target: answers of 304 and git's requests too. A status
is delayed if the forge refuses any request, or if it is not set in the turn that found its comment.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from services.fake_github import FakeGitHub
from services.stepped import INTERVAL, Stepped
from services.yard import files

TRIGGERS = """
[[trigger]]
on = "pull_request"
[[trigger]]
on = "push"
branch = "main"
[[trigger]]
on = "schedule"
cron = "0 3 * * *"
"""
SEED, MINUTES, TARGET = 17, 60, 1000


class Hour:
    def __init__(self, github, hosted):
        self.github, self.hosted = github, hosted
        self.costs = {part: Counter() for part in ("first start", "polling", "acting")}
        self.pushed, self.unanswered = [], {}  # commits; times of comments, by pull request
        self.waits, self.delayed = [], 0

    @contextmanager
    def counting(self, part):
        github = self.github
        api, git = len(github.requests), github.git_requests
        yield
        statuses = [status for _, _, status in github.requests[api:]]
        self.costs[part].update(
            api=len(statuses),
            charged=sum(status != 304 for status in statuses),
            refused=sum(status in (403, 429) for status in statuses),
            git=github.git_requests - git,
        )

    def push(self, branch):
        self.pushed.append(self.hosted.push(branch, {"change": str(len(self.pushed))}))

    def comment(self, number):
        self.hosted.comment(number, '/bot skip --comment "docs only"')
        self.unanswered[number] = self.github.now()

    def script(self, numbers):
        chance, began = random.Random(SEED), self.github.now()
        chosen = iter(chance.sample(numbers, 2 * MINUTES))
        for minute in range(MINUTES):
            acts = [
                partial(self.push, f"crowd-{next(chosen)}"),
                partial(self.comment, next(chosen)),
            ]
            acts += [partial(self.push, "main")] * (minute % 10 == 0)
            yield from ((began + 60 * (minute + chance.random()), act) for act in acts)

    def play(self, server, numbers):
        """Goes on for one more round after the hour, which finds its last changes."""
        github = self.github
        script = sorted(self.script(numbers), key=lambda one: one[0])
        due = dict.fromkeys(server.polls, github.now())
        end = github.now() + 60 * MINUTES
        while due:
            name = min(due, key=due.get)
            when, act = script[0] if script and script[0][0] < due[name] else (due[name], None)
            github.advance(max(0, when - github.now()))
            if act:
                script.pop(0)[1]()
                continue
            with self.counting("polling"):
                rest = server.polls[name]()
            due[name] = github.now() + rest
            if when >= end:
                del due[name]
            self.answer(server)

    def answer(self, server):
        found_at, letters = self.github.now(), server.inbox()
        with self.counting("acting"):
            server.act()
        for number in list(self.unanswered):
            mark = f"/pull/{number}#issuecomment".encode()
            if any(mark in letter.event for letter in letters):
                self.waits.append(found_at - self.unanswered.pop(number))
                self.delayed += (
                    self.hosted.gate(self.hosted.pulls[number]["head"]["sha"]) != "success"
                )


def measure(folder, github, count):
    hosted = github.create_repository(folder / "work", files(config=TRIGGERS))
    numbers, hour, began = hosted.crowd(count), Hour(github, hosted), time.monotonic()
    github.advance(3600)
    with hour.counting("first start"):
        server = Stepped(hosted, folder / "state", clock=github.now)
        server.round()
    hour.play(server, numbers)
    started = {one.spec.head for one in server.pipelines()} & set(hour.pushed)
    refused = sum(cost["refused"] for cost in hour.costs.values())

    print(
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, {time.monotonic() - began:.0f} s"
    )
    print(f"{count} open pull requests, each with a branch")
    print(f"{'':12} {'against the quota':>18} {'with 304s':>10} {'git':>6}")
    for part, cost in hour.costs.items():
        print(f"{part:12} {cost['charged']:18} {cost['api']:10} {cost['git']:6}")
    print(f"{len(started)} of {len(hour.pushed)} pushes started a pipeline")
    spread = f"median {statistics.median(hour.waits):.1f} s, longest {max(hour.waits):.1f} s"
    print(f"{len(hour.waits)} of {MINUTES} comments were found: {spread}")
    print(f"{hour.delayed} statuses were delayed, and {refused} requests refused")
    return (
        hour.costs["polling"]["api"] + hour.costs["polling"]["git"] < TARGET
        and len(started) == len(hour.pushed)
        and max(hour.waits) <= INTERVAL
        and not (hour.unanswered or hour.delayed or refused)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pulls", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="testyard-bench-") as name:
        folder = Path(name)
        with closing(FakeGitHub(folder / "github")) as github:
            return measure(folder, github, options.pulls)


if __name__ == "__main__":
    sys.exit(0 if main() else "a target was missed")
