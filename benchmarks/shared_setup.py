"""A suite whose cost is shared setup, as when tests load models, on 4 and 8 slots.

Sleeps imitate the loads and the tests, and the GPUs are simulated. Each tool uses the processor
only as it starts, so they run at once, a few seconds apart.
"""

import json
import random
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measuring import (
    TESTYARD,
    XDIST,
    fresh_folder,
    output,
    parser,
    seconds,
    show_median,
    show_ratio,
    split_groups,
)

SLOTS = (4, 8)
MODELS = {"large": 24, "medium": 14, "small": 8, "tiny": 4}  # seconds to load
ERROR = 0.3
LATE = 0.5  # of the time that the run would take with all its slots
STAGGER = 6
NO_HISTORY = "testyard, no history"
OF_THE_BOUND = {"testyard": 1.1, NO_HISTORY: 1.2}  # and 1.25 when disturbed
CONFTEST = f"""\
import json, pathlib, time, pytest

COSTS = json.loads(pathlib.Path(__file__).with_name("costs.json").read_text())

@pytest.fixture(scope="session", params={list(MODELS)})
def checkpoint(request): time.sleep(COSTS[request.param])

@pytest.fixture(scope="module")
def model(request): time.sleep(COSTS[request.node.nodeid])

@pytest.fixture(scope="class")
def server(request): time.sleep(COSTS[request.node.nodeid])

@pytest.fixture
def work(request): return lambda: time.sleep(COSTS[request.node.nodeid])
"""
CONFIG = """\
[pool.local]
simulated = true
gpus_per_node = {slots}

[[stage]]
name = "tests"
gpus = 1

[[stage]]
name = "neighbour"
on_request = true
command = "touch taken; sleep $(cat late)"
"""

Costs = dict[str, float]  # seconds, by test, by fixture's node, and by model
Outcome = tuple[float, float]  # seconds from start to end, and slot-seconds


class Suite:
    def __init__(self, scale: float) -> None:
        self.files: dict[str, str] = defaultdict(str, {"conftest.py": CONFTEST})
        self.costs: Costs = dict(MODELS)
        self.needs: dict[str, str | None] = {}  # each test's shared setup
        self._chance = chance = random.Random(1)
        for file in (f"test_accuracy_{n}.py" for n in range(3)):
            self._add(file, "checkpoint", 4, {f"[{model}]": model for model in MODELS})
        for file in (f"test_model_{n}.py" for n in range(14)):
            self.costs[file] = chance.uniform(3, 16)
            self._add(file, "model", chance.randint(8, 16), {"": file})
        for file in (f"test_serving_{n}.py" for n in range(4)):
            for node in (f"{file}::TestServer{n}" for n in range(3)):
                self.costs[node] = chance.uniform(2, 8)
                self.files[file] += f"class {node.partition('::')[2]}:\n"
                self._add(node, "server", 6, {"": node})
        for file in (f"test_kernels_{n}.py" for n in range(8)):
            self._add(file, "", chance.randint(6, 20), {"": None})
        self.costs = {key: scale * cost for key, cost in self.costs.items()}

    def _add(self, node: str, fixture: str, count: int, cases: dict[str, str | None]) -> None:
        file, in_class, _ = node.partition("::")
        indent, args = ("    ", "self, work") if in_class else ("", "work")
        for n in range(count):
            self.files[file] += f"{indent}def test_{n}({args}, {fixture}): work()\n"
            for case, setup in cases.items():
                self.costs[f"{node}::test_{n}{case}"] = self._chance.uniform(0.1, 0.7)
                self.needs[f"{node}::test_{n}{case}"] = setup

    def misjudged(self, seed: int) -> Costs:
        """All the tests of one setup err the same way, so that their errors do not cancel out."""
        chance = random.Random(seed)
        factors = defaultdict(lambda: 1 + chance.choice((-ERROR, ERROR)))
        subject = {test: setup or test.partition("::")[0] for test, setup in self.needs.items()}
        return {key: cost * factors[subject.get(key, key)] for key, cost in self.costs.items()}

    def bound(self, costs: Costs, slots: int, late: float = 0) -> float:
        """Each setup once, spread perfectly, and no time for starting or collecting."""
        longest = max(costs[test] + costs.get(setup, 0) for test, setup in self.needs.items())
        return max(longest, (sum(costs.values()) + late) / slots)

    def write(self, name: str, costs: Costs, slots: int) -> Path:
        """Under one last name, by which testyard knows its history."""
        files = {"costs.json": json.dumps(costs), "testyard.toml": CONFIG.format(slots=slots)}
        return fresh_folder(f"shared-setup/{name}/suite", self.files | files)

    def durations(self) -> Costs:
        """What `--store-durations` would record at best: a setup counts for its first test."""
        first = {setup: test for test, setup in reversed(self.needs.items()) if setup}
        return {test: self.costs[test] for test in self.needs} | {
            test: self.costs[test] + self.costs[setup] for setup, test in first.items()
        }


def testyard(folder: Path, slots: int, late: float = 0) -> Outcome:
    with ThreadPoolExecutor() as pool:
        if late:
            (folder / "late").write_text(str(late))
            neighbour = pool.submit(output, folder, [TESTYARD, "run", "--stage-list", "neighbour"])
            while not (folder / "taken").exists() and not neighbour.done():
                time.sleep(0.01)
        wall = seconds(folder, [TESTYARD, "run", "-j", str(slots)])
        if late:
            neighbour.result()
    return wall, slots * wall  # as if no slot were given back before the end


def xdist(folder: Path, slots: int, mode: str) -> Outcome:
    wall = seconds(folder, [*XDIST, "-n", str(slots), "--dist", mode])
    return wall, slots * wall


def split(folder: Path, slots: int, algorithm: str) -> Outcome:
    with ThreadPoolExecutor(slots) as pool:
        groups = list(pool.map(partial(seconds, folder), split_groups(slots, algorithm)))
    return max(groups), sum(groups)


def staggered(contenders: dict[str, Callable[[], Outcome]]) -> dict[str, Outcome]:
    with ThreadPoolExecutor(len(contenders)) as pool:
        running = {}
        for name, contender in contenders.items():
            running[name] = pool.submit(contender)
            time.sleep(STAGGER)
        return {name: one.result() for name, one in running.items()}


def peers(suite: Suite, slots: int) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    folder = suite.write(f"peers-{slots}", suite.costs, slots)
    (folder / ".test_durations").write_text(json.dumps(suite.durations()))
    for algorithm in ("least_duration", "duration_based_chunks"):
        yield f"{slots}: pytest-split, {algorithm}", partial(split, folder, slots, algorithm)
    for mode in ("loadfile", "loadscope"):
        yield f"{slots}: xdist, {mode}", partial(xdist, folder, slots, mode)


def one_round(suite: Suite, number: int, state: Path) -> tuple[dict[str, Outcome], Costs]:
    """Each contender's outcome, and the bound for each of testyard's."""
    contenders = dict(pair for slots in SLOTS for pair in peers(suite, slots))
    bounds = {}
    for slots in SLOTS:
        wrong, late = suite.misjudged(number), LATE * suite.bound(suite.costs, slots)
        for case, costs, delay in [
            ("testyard", suite.costs, 0),
            (NO_HISTORY, suite.costs, 0),
            ("testyard, wrong estimates", wrong, 0),
            ("testyard, a late slot", suite.costs, late),
            ("testyard, both", wrong, late),
        ]:
            folder = suite.write(f"testyard-{len(bounds)}", costs, slots)
            if case != NO_HISTORY:
                shutil.copytree(state, folder / ".testyard")
            contenders[f"{slots}: {case}"] = partial(testyard, folder, slots, delay)
            bounds[f"{slots}: {case}"] = suite.bound(costs, slots, delay)
    return staggered(contenders), bounds


def main() -> None:
    options = parser(__doc__, rounds=1)
    options.add_argument("--scale", type=float, default=1, help="a factor for all sleeps")
    chosen = options.parse_args()
    suite = Suite(chosen.scale)
    print(f"{len(suite.needs)} tests; {sum(suite.costs.values()):.0f} s with each setup once")
    first = suite.write("first", suite.costs, max(SLOTS))
    testyard(first, max(SLOTS))
    rounds = [one_round(suite, number, first / ".testyard") for number in range(chosen.rounds)]
    (names, cases), median = rounds[0], statistics.median
    wall = {name: show_median(name, [found[name][0] for found, _ in rounds]) for name in names}
    held = {name: median(found[name][1] for found, _ in rounds) for name in names}
    for slots in SLOTS:
        ours, theirs = f"{slots}: testyard", f"{slots}: pytest-split, least_duration"
        best = min(wall[name] for name in names if name.startswith(f"{slots}: xdist"))
        show_ratio(f"{ours} to least_duration", wall[ours] / wall[theirs], 1 / 2.5)
        show_ratio(f"{ours} to least_duration, slot-seconds", held[ours] / held[theirs], 0.5)
        show_ratio(f"{ours} to the best xdist", wall[ours] / best, 1)
    for case in cases:
        ratio = median(found[case][0] / bounds[case] for found, bounds in rounds)
        show_ratio(f"{case} to the bound", ratio, OF_THE_BOUND.get(case.partition(": ")[2], 1.25))


if __name__ == "__main__":
    main()
