"""Pipelines through real Gitea and Slurm, on loopback, while things break. Needs root."""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from faults import Faults
from reckoning import reckon
from world import running_world

PATIENCE = 300  # seconds in which some pipeline must end
PRIVATE = "SOAK_HAS_PRIVATE_MOUNTS"


def soak(world, faults, options):
    waiting, flying, moved = list(world.pulls), [], time.monotonic()
    while (waiting or flying) and time.monotonic() - moved < PATIENCE:
        faults.step(may_begin=bool(waiting))
        world.keep_server_up()
        if world.is_forge_up:
            if waiting and len(flying) < options.at_once:
                flying.append((waiting[0], world.propose(waiting.pop(0))))
            change, steps = flying.pop(0)  # one a turn, which spares the forge
            try:
                next(steps)
                flying.append((change, steps))
            except StopIteration as end:
                moved = time.monotonic()
                print(f"#{change.number}, {change.habit}: {end.value}", file=sys.stderr)
        time.sleep(0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"pulls": 200, "at-once": 10, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a folder for the server's log and database")
    options = parser.parse_args()
    if os.getuid():
        sys.exit("The soak needs root, to mount the small file system that it fills.")
    if PRIVATE not in os.environ:  # so that the mount ends with this process, however that ends
        os.execvpe("unshare", ["unshare", "--mount", *sys.orig_argv], os.environ | {PRIVATE: "1"})
    with running_world(options.pulls, options.keep) as world:
        began, faults = time.monotonic(), Faults(world, options.seed)
        try:
            soak(world, faults, options)
        finally:
            faults.mend()
        minutes, load = (time.monotonic() - began) / 60, os.getloadavg()[1]
        print(f"{minutes:.1f} minutes on {os.cpu_count()} cores, load {load:.1f}")
        print(", ".join(f"{name}: {times}" for name, times in sorted(faults.counts.items())))
        return reckon(world)


if __name__ == "__main__":
    sys.exit(0 if main() else "the soak found faults")
