"""Reads pytest's reports."""

from __future__ import annotations

import re
from unittest import SkipTest

import pytest

from ..events import UNEXPECTED_PASS, XFAIL_NOT_RUN, Caveat, Ending, clip

# After one of these, every CUDA call in the process fails. The texts are those of
# cudaGetErrorString; the names are the runtime's and the driver's. Some programs print the number.
_STICKY_CUDA_ERROR = re.compile(
    r"an illegal memory access|an illegal instruction was encountered|device-side assert"
    r"|unspecified launch failure|misaligned address|hardware stack error"
    r"|invalid program counter|uncorrectable (ECC|NVLink) error"
    r"|the launch timed out and was terminated"
    r"|operation not supported on global/shared address space"
    r"|invalid access of peer GPU memory|tensor memory not completely freed"
    r"|MPS client has been terminated|async error has occurr?ed in external entity"
    r"|cuda_?error_?(illegal_?(address|instruction)|assert|launch_?(fail|timeout)|misaligned"
    r"|hardware_?stack|invalid_?(pc|address_?space)|(ecc|nvlink)_?uncorrectable|contained"
    r"|tensor_?memory_?leak|mps_?client_?terminated|external_?device)"
    r"|cuda (runtime |driver )?(error|failure)[ :=(]+(code[ :=]+)?"
    r"(214|220|226|70[02]|71[04-9]|721|810|911)\b",
    re.IGNORECASE,
)
# torch adds this to every CUDA error, sticky or not.
_TORCH_ADVICE = "to enable device-side assertions"


def sticky_cuda_error(error: BaseException | None) -> str:
    """Its words, if there is one. Looks at messages alone, since a traceback also quotes code."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        texts = [part for part in error.args if isinstance(part, str)] + [getattr(error, "msg", "")]
        # The reason for a skip may well quote the error that it avoids.
        is_reason = isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, SkipTest))
        text = " ".join(map(str, texts)).replace(_TORCH_ADVICE, "")
        if not is_reason and (found := _STICKY_CUDA_ERROR.search(text)):
            return found[0]
        pending += [error.__cause__, error.__context__]
        if type(error).__name__.endswith("ExceptionGroup"):
            pending += getattr(error, "exceptions", ())
    return ""


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return clip(text.removeprefix("Skipped: "), 500)


def failure_reason(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or ["failed"]
    marked = next((line[1:].strip() for line in lines if line.startswith("E ")), "")
    reason = lines[0] if crash or not marked else marked
    return clip(reason if report.when == "call" else f"error in {report.when}: {reason}", 500)


def quiet_ending(report: pytest.TestReport) -> tuple[Ending, str, Caveat] | None:
    """What a report that is no failure says about the whole test, if anything."""
    if report.skipped and hasattr(report, "wasxfail"):
        has_run = not report.wasxfail.startswith(XFAIL_NOT_RUN)
        return "xfailed", clip(report.wasxfail, 500), "" if has_run else "xfail_not_run"
    if report.skipped:
        return "skipped", skip_reason(report), ""
    if report.passed and report.when == "call":
        if hasattr(report, "wasxfail"):
            return "passed", UNEXPECTED_PASS, "unexpected_pass"
        return "passed", "", ""
    return None
