"""Processor time and peak memory of each reader, at a usual size and at ten times that."""

import gc
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from testyard.bot.grammar import parse_comment
from testyard.core.config.entries import read_durations
from testyard.core.config.lists import read_lists
from testyard.core.engine.events import ShardEvents
from testyard.features import read_config
from testyard.importers.tensorrt_llm.stages import read_table
from testyard.stack.dockerfile import parse_dockerfile
from testyard.stack.text import Text
from testyard.worker import events

MOST = 20  # a square would give 100; small inputs fit the caches, and so flatter the base
ROUNDS = 3


def each(count, line):
    return "".join(line.format(n=n, next=n + 1) for n in range(count))


def reported(path):
    (found := ShardEvents("tests")).open(path.parent)
    found.read()
    assert found.tries
    return found


def stream(count):
    tests = [f"test_a.py::test_b[{n}]" for n in range(count)]
    lines = [events.Collected("pytest", "digest", count, 1, tests)]
    for test in tests:
        lines += [events.Started(test, 60), events.Finished(test, "passed", 1.5)]
    return b"".join(map(events.encode, lines)).decode()


def stages(count):
    stage = '[[stage]]\nname = "s{next}x"\nextends = "t"\nneeds = ["s{n}x"]\ntests = ["a.py"]\n'
    return '[template.t]\nshards = 2\n[[stage]]\nname = "s0x"\n' + each(count, stage)


ID = "tests/test_a.py::TestB::test_c[fp8-{n}]"
HEADER = "stage,platform,test_list,shard_index,shard_count,gpu_count,node_count\n"
# The file, the usual number of items, the text for a number, and the reader.
READERS = [
    ("l.txt", 5000, lambda n: each(n, f"{ID} SKIP (bug 1)\n"), lambda p: read_lists(p, "l")),
    (
        "l.yml",
        5000,
        lambda n: "l:\n- tests:\n" + each(n, f"  - {ID}\n"),
        lambda p: read_lists(p, "l"),
    ),
    ("testyard.toml", 300, stages, lambda p: read_config(p.parent)),
    (
        ".test_durations",
        10_000,
        lambda n: "{" + each(n, f'"{ID}": 1.5,\n') + '"a": 1}',
        lambda p: read_durations(p, "d"),
    ),
    (
        "stages.csv",
        300,
        lambda n: HEADER + each(n, "H100-S{n}-1,h100,l0,1,1,1,1\n"),
        lambda p: read_table(p.read_text(), "s"),
    ),
    (
        "Dockerfile",
        300,
        lambda n: "FROM a\n" + each(n, "RUN --mount=type=cache pip install \\\n  p{n}==1.0\n"),
        lambda p: parse_dockerfile(Text.of_file(p.read_text(), "d")),
    ),
    (
        "comment.md",
        500,
        lambda n: each(n, "> line {n}\n\n"),
        lambda p: parse_comment(p.read_text()),
    ),
    ("events.jsonl", 5000, stream, reported),
]


def cost(path, text, read):
    path.write_text(text)
    times = []
    for _ in range(ROUNDS):
        gc.collect()
        began = time.process_time()
        read(path)
        times.append(time.process_time() - began)
    tracemalloc.start()
    read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(times), peak


def main():
    gc.set_threshold(50_000)  # as the commands do
    ratios = []
    for name, usual, text, read in READERS:
        with tempfile.TemporaryDirectory(prefix="testyard-bench-") as folder:
            small, large = (cost(Path(folder, name), text(n), read) for n in (usual, 10 * usual))
        ratios += [large[0] / small[0], large[1] / small[1]]
        print(
            f"{name:16} {10 * usual:7,} items: {large[0]:6.3f} s ({ratios[-2]:4.1f} times), "
            f"{large[1] / 1e6:5.1f} MB ({ratios[-1]:4.1f} times)"
        )
    return max(ratios) <= MOST


if __name__ == "__main__":
    sys.exit(0 if main() else "a reader grows faster than its input")
