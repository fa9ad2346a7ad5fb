"""Times every page of `testyard serve` on histories of 1 and of 10 million results, in turns."""

import contextlib
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from dashboard_history import make_history, make_project, test_id
from measuring import TESTYARD, WORK, environment, parser, show_ratio

SIZES = (1_000_000, 10_000_000)
LIMIT, GROWTH = 0.3, 2


def pages(last: int) -> dict[str, str]:
    """`last` is the latest of the ordinary runs."""
    huge, log, test = last + 1, "log?shard=huge-1&file=output.log", test_id(0)
    return {
        "runs": "/",
        "runs of a branch that failed": "/?repository=project&branch=main&verdict=failed",
        "runs of a pull request": "/?repository=project&pull=3",
        "runs, of which none matches": "/?repository=project&verdict=cancelled",
        "commits": "/commits",
        "a red run": f"/runs/{last}",
        "its tests": f"/runs/{last}/tests",
        "a result": f"/runs/{last}/result?stage=unit-0&id={test}",
        "its files": f"/runs/{last}/files",
        "tests": "/tests",
        "a search for tests": "/tests?q=[99999]",
        "a test on eleven stages": f"/test?id={test}",
        "slowdowns": "/slowdowns",
        "a slowdown": f"/slowdowns/{last // 20}",
        "a bisection": f"/bisections/{last // 20}",
        "benchmarks": "/benchmarks",
        "costs": "/costs",
        "waivers": "/waivers",
        "pools": "/pools",
        "audit": "/audit",
        "metrics": "/metrics",
        "100,000 tests: summary": f"/runs/{huge}",
        "100,000 tests: first page": f"/runs/{huge}/tests",
        "100,000 tests: last page": f"/runs/{huge}/tests?page=1000",
        "100,000 tests: search": f"/runs/{huge}/tests?q=[999&sort=slowest",
        "100,000 tests, running: summary": f"/runs/{huge + 1}",
        "100,000 tests, running: last page": f"/runs/{huge + 1}/tests?page=1000",
        "1 GB of log: middle": f"/runs/{huge}/{log}&offset=500000000",
        "1 GB of log: end": f"/runs/{huge}/{log}",
    }


class Server:
    def __init__(self, process: subprocess.Popen[bytes], http: httpx.Client) -> None:
        self._http = http
        self._clock = (~process.pid << 3) | 2  # Linux's name for that process's CPU clock

    def time(self, path: str) -> tuple[float, float]:
        """Seconds on the wall, and of the server's CPU."""
        wall, cpu = time.perf_counter(), time.clock_gettime(self._clock)
        answer = self._http.get(path).raise_for_status()
        if len(answer.content) > 2**20:
            raise SystemExit(f"{path} is not paged: it has {len(answer.content):,} bytes")
        return time.perf_counter() - wall, time.clock_gettime(self._clock) - cpu


@contextlib.contextmanager
def serving(project: Path, home: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, env = [TESTYARD, "serve", "--listen", address], environment(TESTYARD_HOME=str(home))
    http = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=300)
    began = time.perf_counter()
    with http, subprocess.Popen(command, cwd=project, env=env) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    http.get("/healthz")
                    break
                time.sleep(0.2)
            print(
                f"the server of {home.name} results started in {time.perf_counter() - began:.1f} s"
            )
            yield Server(process, http)
        finally:
            process.terminate()


def main() -> None:
    options = parser(__doc__, rounds=7)
    kept = "where the histories are made, or kept from an earlier time (3 GB)"
    options.add_argument("--folder", type=Path, default=WORK / "dashboard", help=kept)
    options.add_argument("--only", default="", help="the pages whose name holds this")
    args = options.parse_args()
    folder = args.folder.absolute()
    project, homes, done = folder / "project", [folder / str(n) for n in SIZES], folder / "made"
    # Several pages show the last day, which in an older history would be empty.
    if not done.exists() or time.time() - done.stat().st_mtime > 6 * 3600:
        for old in (project, *homes):
            shutil.rmtree(old, ignore_errors=True)
        make_project(project)
        for home, size in zip(homes, SIZES, strict=True):
            make_history(project, home, size)
        done.touch()
    paths = [pages(size // 1000) for size in SIZES]
    firsts, walls, ratios = [], [], []
    with serving(project, homes[0]) as small, serving(project, homes[1]) as large:
        print(f"{'milliseconds':36}    1M    10M  ratio    10M: first    CPU, 1M    10M")
        for name in (name for name in paths[0] if args.only in name):
            first, *rounds = (
                (*small.time(paths[0][name]), *large.time(paths[1][name]))
                for _ in range(1 + args.rounds)
            )
            few, few_cpu, many, many_cpu = map(statistics.median, zip(*rounds, strict=True))
            times = (
                f"{1000 * few:5.0f} {1000 * many:6.0f} {many / few:6.2f} {1000 * first[2]:13.0f}"
            )
            print(f"{name:36} {times} {1000 * few_cpu:10.0f} {1000 * many_cpu:6.0f}", flush=True)
            firsts.append(first[2])
            walls.append(many)
            ratios.append(many / few)
    show_ratio("slowest page at 10 million, in seconds", max(walls), LIMIT)
    show_ratio("largest ratio of 10 million to 1 million", max(ratios), GROWTH)
    print(f"slowest first request after the server's start: {max(firsts):.2f} s")


if __name__ == "__main__":
    main()
