"""What became of a run."""

from enum import StrEnum

from msgspec import Struct

from testyard.core.model.metric import Metric
from testyard.worker.events import Caveat


class Outcome(StrEnum):
    PASSED = "passed"
    FLAKY = "flaky"
    REUSED = "reused"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    NOT_RUN = "not_run"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    WAIVED = "waived"
    UNFIT = "unfit"

    @property
    def is_failure(self) -> bool:
        return self in _FAILURES


_FAILURES = frozenset((Outcome.FAILED, Outcome.CRASHED, Outcome.TIMED_OUT))


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    CANCELLED = "cancelled"


class Severity(StrEnum):
    """What a remark does to the verdict."""

    FAILURE = "failure"
    INCOMPLETE = "incomplete"
    MISUSE = "misuse"  # incomplete too, and the user's to fix
    NOTE = "note"


class RemarkKind(StrEnum):
    """For the remarks that other code must recognize."""

    OTHER = ""
    ALLOWED_FAILURE = "allowed_failure"  # the stage did not pass, and has `allow_failure`
    INFRASTRUCTURE = "infrastructure"  # it tells of lost attempts


class Remark(Struct, frozen=True):
    """Something to say about a stage or a run that is no test's result."""

    severity: Severity
    message: str
    stage: str = ""
    detail: str = ""
    partial: bool = False  # it names something that has narrowed or overridden the run
    kind: RemarkKind = RemarkKind.OTHER


def partial_because(cause: str, stage: str = "") -> Remark:
    return Remark(Severity.NOTE, f"the run is partial, since {cause}", stage, partial=True)


class KeptFiles(Struct, frozen=True):
    """A copy of a failed test's `tmp_path`."""

    path: str
    original: str
    whole: bool


class LogSpan(Struct, frozen=True, array_like=True):
    path: str
    offset: int
    length: int


class Result(Struct, frozen=True):
    id: str
    stage: str
    outcome: Outcome
    seconds: float = 0
    attempts: int = 0  # times it ran
    reason: str = ""
    detail: str = ""  # the traceback or the stacks
    shard: str = ""
    leaked: tuple[str, ...] = ()  # commands that it left running
    output: tuple[LogSpan, ...] = ()
    gpu_memory: int | None = None  # the peak in bytes, if it was sampled
    metrics: tuple[Metric, ...] = ()  # of its last try
    retried: float = 0  # the seconds of the tries before it
    tmp_path: KeptFiles | None = None
    caveat: Caveat = ""
    rank: int | None = None  # that failed first, if there are several
    reused_from: int = 0  # the run in which it passed

    @property
    def leading_output(self) -> LogSpan | None:
        """Of the last try, and of the rank that failed first if there are several."""
        log = "" if self.rank is None else f"output-{self.rank}.log"
        spans = [span for span in self.output if span.path.endswith(log)]
        return spans[-1] if spans else None


class Report(Struct, frozen=True, kw_only=True):
    run: int | None = None
    verdict: Verdict
    finished: bool = True
    seconds: float = 0
    tests: tuple[Result, ...] = ()
    remarks: tuple[Remark, ...] = ()

    @property
    def is_misuse(self) -> bool:
        """Wrong use decides the exit status only if no failure or cancelling does."""
        misused = any(remark.severity is Severity.MISUSE for remark in self.remarks)
        return misused and self.verdict is Verdict.INCOMPLETE
