"""How the server holds a flood of webhooks with many pipelines in flight, all on loopback.

The server is a real process on SQLite. The forge is the tests' fake GitHub, in this process.
"""

import argparse
import contextlib
import hmac
import http.client
import json
import os
import sqlite3
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from harness import wait_for
from services.fake_github import FakeGitHub
from services.yard import SECRET, TRUSTED, Pull, Yard

from testyard.worker import processes

STAGES = """
[[stage]]
name = "long"
pool = "busy"
command = "sleep 900"

[[stage]]
name = "probe"
on_request = true
command = 'date +%s.%N >> "$TRACE/started"'
"""
# The inbox forgets what it has handled, so the benchmark counts that for itself.
COUNTER = """
CREATE TABLE handled (id);
CREATE TRIGGER counting AFTER DELETE ON inbox WHEN CAST(old.event AS TEXT) LIKE '%flood%'
BEGIN INSERT INTO handled VALUES (old.id); END;
"""
CLIENTS, PAYLOAD = 32, 13_000  # bytes, as GitHub's are


def count(yard, what):
    with contextlib.closing(sqlite3.connect(yard.state / "testyard.db", timeout=60)) as database:
        time.sleep(0.2)  # a reader holds up the server's writes
        return database.execute(f"SELECT count(*) FROM {what}").fetchone()[0]


def flood(yard, hosted, pulls, rate, seconds):
    """Comments and changes of pull requests by turns, each due at a fixed time."""
    began = time.monotonic()

    def send(nth):
        pull = hosted.pulls[pulls[nth % len(pulls)].number] | {"title": "flood"}
        event, payload = "pull_request", {"action": "labeled", "pull_request": pull}
        if nth % 2:
            comment = next(iter(hosted.all_comments.values())) | {
                "id": 10**6 + nth,
                "body": "flood",
            }
            issue = {"number": pull["number"], "pull_request": {}}
            event, payload = (
                "issue_comment",
                {"action": "created", "issue": issue, "comment": comment},
            )
        body = json.dumps(payload | {"repository": hosted.summary()}).ljust(PAYLOAD).encode()
        digest = hmac.new(SECRET.encode(), body, "sha256").hexdigest()
        headers = {"X-GitHub-Event": event, "X-Hub-Signature-256": f"sha256={digest}"}
        due = began + nth / rate
        time.sleep(max(0, due - time.monotonic()))
        with contextlib.closing(http.client.HTTPConnection(yard.url[7:], timeout=30)) as connection:
            connection.request("POST", "/webhook", body, headers)
            return connection.getresponse().status, time.monotonic() - due

    with ThreadPoolExecutor(CLIENTS) as clients:
        answers = list(clients.map(send, range(rate * seconds)))
    return answers, time.monotonic() - began


def time_to_job(pull, trace):
    file = trace / "started"
    file.write_text("")
    written = time.time()
    pull.say("/bot run --stage-list probe --disable-reuse-test")
    return float(wait_for(file.read_text)) - written


def measure(folder, github, yard, options):
    hosted = github.create_repository(folder / "work", {"testyard.toml": STAGES})
    pools = f"{TRUSTED}[pool.busy]\ntrusted = true\nmax_parallel = {options.jobs}\n"
    yard.configure(hosted, pools=pools, keys='poll = "30s"').start()
    with contextlib.closing(sqlite3.connect(yard.state / "testyard.db", timeout=60)) as database:
        database.executescript(COUNTER)
    probe = Pull(hosted, {"probe": ""})
    pulls = [Pull(hosted, {"a": str(n)}, branch=f"b{n}") for n in range(options.pipelines)]
    for pull in pulls:
        pull.say("/bot run")
    wait_for(lambda: count(yard, "pipelines WHERE phase = 'running'") == len(pulls), 300)
    quiet = [time_to_job(probe, folder) for _ in range(5)]
    with ThreadPoolExecutor(1) as background:
        flooding = background.submit(flood, yard, hosted, pulls, options.rate, options.seconds)
        busy = []
        while not flooding.done():
            busy.append(time_to_job(probe, folder))
        answers, lasted = flooding.result()
    wait_for(lambda: not count(yard, "inbox"))
    held, handled = sum(status == 202 for status, _ in answers), count(yard, "handled")
    delays = sorted(1000 * delay for _, delay in answers)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(f"{len(pulls)} pipelines in flight: {options.jobs} with a job, the rest queued")
    print(f"{len(answers)} webhooks in {lasted:.2f} s: {held} acknowledged, {handled} handled")
    median, slow = statistics.median(delays), delays[len(delays) * 99 // 100]
    print(f"acknowledged after: median {median:.0f} ms, 99th percentile {slow:.0f} ms")
    for name, times in (("without the flood", quiet), ("during the flood", busy)):
        spread = f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s"
        print(f"comment to job, {name}: {spread} of {len(times)}")
    return len(answers) == held == handled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rate": 200, "seconds": 10, "pipelines": 100, "jobs": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="testyard-bench-") as name:
        folder = Path(name)
        github, yard = FakeGitHub(folder / "github"), Yard(folder)
        yard.env["TRACE"] = name
        try:
            return measure(folder, github, yard, options)
        finally:
            yard.kill()
            processes.end(lambda: processes.carrying("TRACE", name), grace=0)
            github.close()


if __name__ == "__main__":
    sys.exit(0 if main() else "some webhooks were lost")
