"""Tells where a rank stands after a failed test, if that can be known.

`session` registers it where there are several ranks. If all of them stand at the same place,
`watch` lets them go on. In any doubt this says nothing, and they are restarted: a message or a
collective that is left over would meet the next test.
"""

from __future__ import annotations

import functools
import hashlib
import json
import sys
import traceback
from collections.abc import Callable
from time import sleep
from typing import Any

import pytest

from ..events import FailedAt, Writer
from . import Wrapper

# Libraries report a failed collective as RuntimeError or OSError, and never as one of these.
_OWN_ERRORS = (
    AssertionError, ArithmeticError, AttributeError, ImportError, LookupError, NameError,
    TypeError, ValueError, pytest.fail.Exception,
)  # fmt: skip
# These pass messages that we cannot count.
_OTHER_LIBRARIES = (
    "mpi4py.MPI", "horovod", "jax", "deep_ep", "nvshmem", "nccl", "cupyx.distributed",
    "tensorrt_llm", "vllm", "sglang",
)  # fmt: skip
_SENDS = ("send", "recv", "recv_anysource")
_INTERRUPTERS = ("pytest_timeout", "torch.distributed")
_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # of gloo and of NCCL
_PAUSES = (0, 0.01, 0.1, 0.2, 0.5)  # NCCL's watchdog sees an end up to 0.1 s late.


class RankPlace:
    def __init__(self, events: Writer) -> None:
        self._events = events
        self._has_sent = False
        self._is_watching_sends = False
        self._groups: set[str] | None = None  # as the test's call began
        self._failure = ""
        self._is_simple = True  # Nothing but the call has failed, and it ran once.

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_protocol(self) -> Wrapper:
        self._has_sent, self._groups, self._failure, self._is_simple = False, None, "", True
        self._watch_sends()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        self._watch_sends()
        self._groups = None if (groups := _torch_groups()) is None else set(groups)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Wrapper:
        outcome = yield
        if call.when == "call" and call.excinfo and not outcome.excinfo:
            groups = _torch_groups()
            # A test that made a group has not come to destroy it.
            has_same_groups = groups is not None and set(groups) == self._groups
            self._is_simple &= has_same_groups and not self._failure
            self._failure = _place_of(call.excinfo.value)
            self._is_simple &= bool(self._failure)
        elif call.excinfo:
            self._is_simple = False
        if call.when == "teardown" and self._failure and self._is_simple:
            self._report()
        elif call.when == "teardown" and self._failure:
            self._events.write(FailedAt("", {}))

    def _report(self) -> None:
        groups = _torch_groups()
        if groups is not None and not (self._has_sent or _has_other_library() or _is_stuck()):
            self._events.write(FailedAt(self._failure, groups))

    def _watch_sends(self) -> None:
        """NCCL leaves messages between two ranks out of a group's count."""
        group = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", None)
        if group and not self._is_watching_sends:
            self._is_watching_sends = True
            for name in (name for name in _SENDS if hasattr(group, name)):
                setattr(group, name, self._noting(getattr(group, name)))

    def _noting(self, send: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(send)
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._has_sent = True
            return send(*args, **kwargs)

        return noting


def _place_of(error: BaseException) -> str:
    """A digest of the lines that raised it. Empty if it may have come from amid a collective."""
    place: list[object] = []
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        frames = list(traceback.walk_tb(cause.__traceback__))
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
        if not isinstance(cause, _OWN_ERRORS) or any(m.startswith(_INTERRUPTERS) for m in modules):
            return ""
        place += [type(cause).__name__, *((frame.f_code.co_name, line) for frame, line in frames)]
        cause = cause.__cause__ or cause.__context__
    return hashlib.sha256(repr(place).encode(errors="replace")).hexdigest()


def _torch_groups() -> dict[str, int] | None:
    """How many collectives each of this rank's process groups has begun. None if unknown."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return {
            f"{group.group_name} {hash(tuple(ranks))}": group._get_sequence_number_for_group()
            for group, ranks in (c10d._world.pg_group_ranks.items() if c10d else ())
        }
    except Exception:  # such as a backend that does not count, or another version of torch
        return None


def _is_stuck() -> bool:
    """Equal counts may be of collectives that do not match, and those never end."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = [getattr(c10d, name) for name in _RECORDERS if hasattr(c10d, name)]
    for pause in _PAUSES:
        sleep(pause)
        try:
            records = [json.loads(dump(onlyActive=True)).get("entries", ()) for dump in dumps]
            if all(entry["retired"] for entries in records for entry in entries):
                return False
        except Exception:  # another version of torch
            break
    return True


def _has_other_library() -> bool:
    if any(name in sys.modules for name in _OTHER_LIBRARIES):
        return True
    if "torch" in sys.modules:  # which may be linked to MPI without using it
        return False
    try:
        with open("/proc/self/maps", "rb") as maps:
            loaded = maps.read()
    except OSError:
        return True
    return any(name in loaded for name in (b"libmpi", b"libnccl", b"libnvshmem"))
