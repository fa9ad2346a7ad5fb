"""Part of networkx's suite, beside plain pytest, pytest-xdist and pytest-split."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from measuring import (
    PYTEST,
    SPLIT,
    TESTYARD,
    WORK,
    XDIST,
    Command,
    medians,
    parser,
    seconds,
    show_ratio,
    split_groups,
)

SUITE, STATE = WORK / "networkx" / "suite", WORK / "networkx" / "state"
PARTS = ["classes", "generators", "linalg", "algorithms/flow", "algorithms/shortest_paths"]
MODES = ["load", "worksteal", "loadscope", "loadfile"]
ALGORITHMS = ["least_duration", "duration_based_chunks"]


def run(command: Command, state: Path = STATE) -> float:
    targets = [f"networkx/{part}" for part in PARTS]
    return seconds(SUITE, [*command, *targets], TESTYARD_HOME=str(state))


def set_up() -> None:
    """Warms the bytecode caches, and gives pytest-split and testyard their history."""
    shutil.rmtree(SUITE.parent, ignore_errors=True)
    shutil.copytree(Path(find_spec("networkx").origin).parent, SUITE / "networkx")
    (SUITE / "pytest.ini").touch()
    run([*SPLIT, "--store-durations"])
    run([TESTYARD, "run", "-j", "2"])


def without_history() -> float:
    with tempfile.TemporaryDirectory() as state:
        return run([TESTYARD, "run", "-j", "2"], Path(state))


def split(algorithm: str) -> float:
    with ThreadPoolExecutor() as pool:
        return max(pool.map(run, split_groups(2, algorithm)))


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="of xdist")
    options.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    chosen = options.parse_args()
    set_up()
    xdist = {
        f"pytest -n 2 --dist {mode}": partial(run, [*XDIST, "-n", "2", "--dist", mode])
        for mode in chosen.modes
    }
    splits = {f"pytest-split, {name}": partial(split, name) for name in chosen.algorithms}
    contenders = {
        "pytest": partial(run, PYTEST),
        "testyard run -j 1": partial(run, [TESTYARD, "run", "-j", "1"]),
        **splits,
        "testyard run -j 2": partial(run, [TESTYARD, "run", "-j", "2"]),
        **xdist,
        "testyard run -j 2, no history": without_history,
    }
    took = medians(contenders, chosen.rounds)
    best_xdist, best_split = (min(map(took.get, peers)) for peers in (xdist, splits))
    alone, shared = took["testyard run -j 1"], took["testyard run -j 2"]
    cold = took["testyard run -j 2, no history"]
    show_ratio("one process, less 0.5 s, to pytest", (alone - 0.5) / took["pytest"], 1.03)
    show_ratio("2 slots to the best pytest-xdist", shared / best_xdist, 0.95)
    show_ratio("2 slots to the best pytest-split", shared / best_split, 1)
    show_ratio("2 slots, no history, to the best pytest-xdist", cold / best_xdist, 1.15)


if __name__ == "__main__":
    main()
