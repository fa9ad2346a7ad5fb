"""`plan`, `which` and `--help` on made-up lists in the shape of TensorRT-LLM's."""

import json
import random
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from measuring import (
    PYTEST,
    TESTYARD,
    fresh_folder,
    medians,
    output,
    parser,
    seconds,
    show_ratio,
)

from testyard.core.model.history import History, Timing
from testyard.core.model.stage import hardware_of
from testyard.core.store.database import Database
from testyard.core.store.history import save_history
from testyard.features import read_config

STAGES, ENTRIES, STAGES_PER_LIST = 224, 10_000, 8
GPUS = ["A10", "L40S", "H100", "H200", "B200", "GB200", "A30"]
LOAD = "import glob, yaml\nfor name in glob.glob('lists/*.yml'): yaml.safe_load(open(name))"
EXAMPLE = Path(__file__).parent.parent / "examples" / "kernels"
BLOCK = """\
- condition:
    ranges:
      system_gpu_count:
        gte: {gpus}
        lte: {gpus}
    wildcards:
      gpu:
      - '*{gpu}*'
    terms:
      stage: {tier}
      backend: {backend}
  tests:
"""
STAGE = """
[[stage]]
name = "{gpu}-{gpus}_GPUs-{backend}-{tier}-{list}"
pool = "{gpu}"
gpus = {gpus}
list = "{list}"
tier = "{tier}"
backend = "{backend}"
budget = "2h"
"""


def entry(number: int, chance: random.Random) -> str:
    """As in the real lists: most name one case, some a file, and a few pass options."""
    kind, area = chance.random(), f"area_{chance.randrange(12)}"
    if kind < 0.05:
        return f'unittest/{area}/test_ops_{number}.py -m "part{number % 3}"'
    if kind < 0.15:
        return f"unittest/{area}/test_modeling_{number}.py"
    test = f"accuracy/test_{area}.py::TestModel{number % 40}::test_precision_{number}"
    return test + f"[tp{number % 4 + 1}-attn_backend=FLASHINFER-cuda_graph=True]" * (kind < 0.85)


def write_project(name: str, scale: int) -> Path:
    chance = random.Random(scale)
    config = '[tests]\nlists = ["lists/*.yml"]\nwaivers = "waives.txt"\n'
    config += "".join(f'[pool.{gpu}]\nexecutor = "slurm"\ngpu = "{gpu}"\n' for gpu in GPUS)
    files: dict[str, str] = defaultdict(str)
    stages = STAGES * scale
    for at in range(stages):
        file, place = divmod(at, STAGES_PER_LIST)
        keys = {"list": f"l0_{file}", "gpu": GPUS[file % len(GPUS)], "gpus": 1 + 3 * (place % 2)}
        keys["tier"] = ("pre_merge", "post_merge")[place // 2 % 2]
        keys["backend"] = ("pytorch", "tensorrt")[place // 4]
        config += STAGE.format(**keys)
        text = f"version: 0.0.1\nl0_{file}:\n" * (not place) + BLOCK.format(**keys)
        for number in range(at, ENTRIES * scale, stages):
            line = entry(number, chance)
            text += f"  - {line}{' TIMEOUT (90)' * (chance.random() < 0.1)}\n"
            files["waives.txt"] += f"{line} SKIP (a bug)\n" * (chance.random() < 0.02 / scale)
        files[f"lists/l0_{file}.yml"] += text
    folder = fresh_folder(name, files | {"testyard.toml": config})
    write_history(folder, chance)
    return folder


def write_history(folder: Path, chance: random.Random) -> None:
    """Five passes of each entry, of about two minutes."""
    config, histories = read_config(folder), defaultdict(History)
    for stage in config.stages:
        tests = histories[hardware_of(stage, config.pool(stage))].tests
        for one in config.entries(stage):
            usual = chance.lognormvariate(4.5, 1)
            samples = tuple(round(usual * chance.uniform(0.9, 1.1), 6) for _ in range(5))
            tests[one.paths[0]] = Timing(samples)
    (folder / ".testyard").mkdir()
    with Database(folder / ".testyard").write() as connection:
        for hardware, history in histories.items():
            save_history(connection, folder.name, hardware, history)


def main() -> None:
    rounds = parser(__doc__, rounds=5).parse_args().rounds
    usual, tenfold = write_project("plan", 1), write_project("plan-tenfold", 10)
    plan = [TESTYARD, "plan", "--post-merge"]
    stages = json.loads(output(usual, [*plan, "--json"]))["stages"]
    assert len(stages) == STAGES and all(stage["measured"] for stage in stages)
    (test, *_) = (one["id"] for one in stages[0]["shards"][0]["entries"] if "::" in one["id"])
    commands = {
        "yaml.safe_load": (usual, [sys.executable, "-c", LOAD]),
        "testyard plan": (usual, plan),
        "testyard plan, ten times the size": (tenfold, plan),
        "pytest --help": (usual, [PYTEST[0], "--help"]),
        "testyard --help": (usual, [TESTYARD, "--help"]),
        "testyard which, in examples/kernels": (EXAMPLE, [TESTYARD, "which", "test_matmul"]),
        "testyard which": (usual, [TESTYARD, "which", test]),
    }
    took = medians({name: partial(seconds, *one) for name, one in commands.items()}, rounds)
    for name, other, at_most in [
        ("testyard plan", "yaml.safe_load", 0.5),
        ("testyard plan, ten times the size", "testyard plan", 12),
        ("testyard --help", "pytest --help", 0.6),
        ("testyard which, in examples/kernels", "pytest --help", 1.5),
        ("testyard which", "pytest --help", 1.5),
    ]:
        show_ratio(f"{name} to {other}", took[name] / took[other], at_most)


if __name__ == "__main__":
    main()
