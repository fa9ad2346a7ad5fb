"""Sends requests, times each token, and prints the lines that testyard reads."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from toyserve.wire import complete


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", required=True, metavar="HOST:PORT")
    for flag in ("--requests", "--concurrency", "--input-tokens", "--output-tokens"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()

    def request(_):
        """When each token came, in seconds from the start."""
        start, prompt = time.monotonic(), list(range(args.input_tokens))
        try:
            tokens = complete(args.address, prompt, args.output_tokens)
            return [time.monotonic() - start for _ in tokens]
        except (OSError, HTTPException) as error:
            print(f"a request failed: {error!r}")
            return None

    began = time.monotonic()
    with ThreadPoolExecutor(args.concurrency) as pool:
        answers = list(filter(None, pool.map(request, range(args.requests))))
    seconds = time.monotonic() - began
    print(f"Successful requests: {len(answers)}")
    print(f"Failed requests: {args.requests - len(answers)}")
    if answers:
        report(answers, seconds, args.input_tokens)


def report(answers, seconds, input_tokens):
    generated = sum(map(len, answers))
    rates = {
        "Request throughput (req/s)": len(answers) / seconds,
        "Output token throughput (tok/s)": generated / seconds,
        "Total Token throughput (tok/s)": (generated + input_tokens * len(answers)) / seconds,
        "User throughput (tok/s)": statistics.mean(len(one) / one[-1] for one in answers),
    }
    spans = {
        "TTFT": [one[0] for one in answers],
        "TPOT": [(one[-1] - one[0]) / max(1, len(one) - 1) for one in answers],
        "ITL": [one[at] - one[at - 1] for one in answers for at in range(1, len(one))] or [0],
        "E2EL": [one[-1] for one in answers],
    }
    for label, rate in rates.items():
        print(f"{label}: {rate:.2f}")
    for name, times in spans.items():
        print(f"Mean {name} (ms): {statistics.mean(times) * 1000:.2f}")
        print(f"Median {name} (ms): {statistics.median(times) * 1000:.2f}")
        print(f"P99 {name} (ms): {sorted(times)[len(times) * 99 // 100] * 1000:.2f}")


if __name__ == "__main__":
    main()
