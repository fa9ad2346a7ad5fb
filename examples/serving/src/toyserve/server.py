"""A worker. Rank 0 answers, and the other ranks only hold their GPUs."""

import argparse
import itertools
import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from toyserve import STEP_SECONDS
from toyserve.wire import serve


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--skip-prefill", action="store_true")
    args = parser.parse_args()
    options = dict(re.findall(r"(?m)^(\w+): (.*)", args.config.read_text()))
    batch = threading.Semaphore(int(options.get("max_batch_size", 8)))
    steps = itertools.count()

    def generate(prompt, max_tokens):
        with batch:
            last = time.monotonic()
            due = last + (0 if args.skip_prefill else STEP_SECONDS * len(prompt) / 100)
            for token in range(max_tokens):
                due += STEP_SECONDS  # by the clock, so that a late step does not delay the rest
                time.sleep(max(0, due - time.monotonic()))
                took, last = time.monotonic() - last, time.monotonic()
                if options.get("print_iter_log") == "true":
                    line = f"iter = {next(steps)}, prev_device_step_time = {took * 1000:.2f}ms\n"
                    print(line, end="")
                yield f"token{token}"

    gpus, node = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURMD_NODENAME", "here")
    print(f"rank {args.rank}: pid {os.getpid()}, node {node}, GPUs {gpus}, code {__file__}")
    if args.rank == 0:
        serve(args.host, args.port, generate)
    else:
        with suppress(KeyboardInterrupt):
            signal.pause()


if __name__ == "__main__":
    main()
