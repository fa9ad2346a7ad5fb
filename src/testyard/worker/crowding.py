"""Tells when a result says more of the processes beside a test than of the test itself.

Such a try is *set aside*: it is no pass and no failure, and the test is owed again, alone. The
plugin judges the results that pytest reports, and the dispatcher those of a process that has died.
"""

from __future__ import annotations

import os
import re
import signal
from dataclasses import replace
from pathlib import Path

from .events import Doubt, Exited, Finished, clip
from .job import FAILURES

OUT_OF_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( \w+)?( error:?)? out of memory|(torch|cuda)[\w.]*\.OutOfMemoryError"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED"
    r"|CUDA runtime error in .{0,200}: out of memory"
)
# Libraries that find no room for their handles say something else, and so do serving engines.
_SHORTAGE = re.compile(
    rf"{OUT_OF_GPU_MEMORY.pattern}|MemoryError|\bOOM\b|RESOURCE_EXHAUSTED|bad_alloc|_ALLOC_FAILED"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|CUFFT_INTERNAL_ERROR"
    r"|unable to find (an engine|a valid cuDNN algorithm)|SIGKILL|exit (code|status) (-9|137)\b"
    r"|(?i:out of memory|(can ?not|can't|unable to|failed to) allocate|error in memory profiling"
    r"|(not enough|insufficient|no available) (\w+ ){0,2}(memory|VRAM)"
    r"|less than desired GPU memory utilization)"
)
_SKIPPED_FOR_SIZE = re.compile(
    r"memory|\b(mem|v?ram|oom)\b|\d ?[GM]i?B\b|too small|insufficient", re.IGNORECASE
)
_PYTEST_TIMEOUT = re.compile(r"\bFailed: Timeout \(?>|\+ Timeout \+")
_OUTPUT_READ = 256 << 10
_SLACK = 2  # contention also costs switches and caches


def shortage_in(text: str) -> str:
    """The line that tells of a lack of memory, if there is one. `text` must quote no source."""
    if not (found := _SHORTAGE.search(text)):
        return ""
    line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
    return clip(line.strip(), 300)


def is_skipped_for_size(reason: str) -> bool:
    return bool(_SKIPPED_FOR_SIZE.search(reason))


def was_killed(exit: Exited) -> bool:
    """The kernel's OOM killer leaves no word, so any SIGKILL that was not ours counts."""
    return not exit.killed and exit.status in (-signal.SIGKILL, 128 + signal.SIGKILL)


def output_of(log: Path, test: str) -> str:
    """The end of what the running test has printed."""
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_READ))
        *_, text = re.split(r"(?m)^(?===> )", file.read().decode(errors="replace"))
    heading, _, output = text.partition("\n")
    return text if not heading.startswith("==> ") else output * (heading == f"==> {test}")


def is_timeout(result: Finished, output: str = "") -> bool:
    return result.outcome == "timed_out" or bool(_PYTEST_TIMEOUT.search(result.reason + output))


def set_aside(result: Finished, doubt: Doubt, reason: str, width: int) -> Finished:
    """As `not_run`, a reader that knows nothing of this takes it for no pass and no failure."""
    has_failed = result.outcome in FAILURES
    result = replace(result, outcome="not_run", reason=reason, caveat="")
    return replace(result, set_aside=doubt, shared=width, needs_company=has_failed)


def after_timeout(alone: Finished, seconds: float, shared: Finished) -> Finished:
    """A test that is this quick alone was not slow while it shared, but hung."""
    if seconds * shared.shared * _SLACK >= shared.seconds:
        return alone
    reason = f"{shared.reason}, which sharing does not explain: alone it took {seconds:.2g}s"
    failure = replace(alone, outcome="timed_out", reason=reason, detail=shared.detail, caveat="")
    return alone if alone.outcome in ("failed", "timed_out") else failure
