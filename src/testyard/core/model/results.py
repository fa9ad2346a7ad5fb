"""What became of a run: each test's result, the remarks, and the verdict.

The engine makes these values from the events. The store keeps them, and the reports and features
read them.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from testyard.core.model.metrics import Metric
from testyard.core.model.stage import is_simulated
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


PASSES = (Outcome.PASSED, Outcome.FLAKY)  # the test ran in this run, and passed
_UNTRIED = frozenset((Outcome.WAIVED, Outcome.UNFIT, Outcome.SKIPPED))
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
    LOST_ATTEMPT = "infrastructure"
    OUT_OF_ATTEMPTS = "out_of_attempts"  # a shard did not finish, since it lost them all
    UNFINISHED = "unfinished"  # a shard did not finish, for any other reason
    HALTED = "halted"  # by `-x` or a debugger, which is why tests have not run
    NO_TESTS = "no_tests"
    LOST_TESTS = "lost_tests"
    WARNINGS = "warnings"  # pytest's, of the whole run
    COVERAGE = "coverage"  # its detail is coverage's report
    PRUNED = "pruned"  # it tells what is gone of the run


class Remark(Struct, frozen=True):
    """Something to say about a stage or a run that is no test's result."""

    severity: Severity
    message: str
    stage: str = ""
    detail: str = ""
    partial: bool = False  # it names something that has narrowed or overridden the run
    kind: RemarkKind = RemarkKind.OTHER

    @property
    def blames_infrastructure(self) -> bool:
        return self.kind in (RemarkKind.LOST_ATTEMPT, RemarkKind.OUT_OF_ATTEMPTS)

    @property
    def is_of_unfinished_shard(self) -> bool:
        return self.kind in (RemarkKind.UNFINISHED, RemarkKind.OUT_OF_ATTEMPTS, RemarkKind.HALTED)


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


# Values that a run has one of for each test are spared the garbage collector, here and elsewhere.
class Result(Struct, frozen=True, gc=False):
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
    compiled: bool = False  # kernels were added to a lasting cache during its last try
    caveat: Caveat = ""
    rank: int | None = None  # that failed first, if there are several
    reused_from: int = 0  # the run in which it passed
    shared: int = 0  # how many processes ran at once in its last try, or 0 if it ran alone
    script: str = ""  # or the command, if one has run it
    inner_seconds: float = 0  # of a script: what its tests and their fixtures took, in all tries

    @property
    def leading_output(self) -> LogSpan | None:
        """Of the last try, and of the rank that failed first if there are several."""
        log = "" if self.rank is None else f"output-{self.rank}.log"
        spans = [span for span in self.output if span.path.endswith(log)]
        return spans[-1] if spans else None


class UnitChoice(Struct, frozen=True, kw_only=True):
    """Whether a change can affect a unit of a stage with `reuse = "affected"`, and why."""

    stage: str
    step: str  # empty if it speaks for a whole stage that has no units
    files: tuple[str, ...] = ()  # as ids; none for the unit that collects what the others leave
    reason: str = ""  # why it must run, such as "attention.py:softmax changed"
    fix: str = ""  # the key that would spare it
    seconds: float = 0  # that its tests took when they last ran
    passed_in: int = 0  # the run whose results hold, if it need not run


class UnitResult(Struct, frozen=True):
    """What became of a unit. A job may refuse a pass, and an equal tree may spare any unit."""

    choice: UnitChoice
    fate: Literal["ran", "reused", "not_run"] | None = None  # None until its run has ended
    reused_from: int = 0
    found: tuple[str, ...] = ()  # the files that it collected, if its choice names none

    @property
    def files(self) -> tuple[str, ...]:
        return self.choice.files or self.found


class Miss(Struct, frozen=True, kw_only=True):
    """A failure that reuse would have hidden."""

    repository: str
    stage: str
    file: str
    test: str
    run: int
    passed_in: int  # the run that it would have been reused from
    found: float
    cleared: float | None = None
    cleared_by: str | None = None


# A verdict, or else "nothing_ran", and before the run's end "waiting", "running" or "stalled".
StageState = str


def is_idle(results: Iterable[Result]) -> bool:
    """Such a stage holds no run up, and proves nothing either."""
    return all(one.outcome in _UNTRIED for one in results)


def stage_state(verdict: Verdict, is_idle: bool) -> StageState:
    return "nothing_ran" if is_idle and verdict is Verdict.PASSED else verdict.value


class StageStatus(Struct, frozen=True):
    """How a stage stands, as every report tells it."""

    name: str
    state: StageState
    gpu_seconds: float = 0  # for which its jobs have held GPUs


class Report(Struct, frozen=True, kw_only=True):
    run: int | None = None
    verdict: Verdict
    finished: bool = True
    stalled: bool = False  # It is not finished, and no process drives it.
    seconds: float = 0
    tests: tuple[Result, ...] = ()
    remarks: tuple[Remark, ...] = ()
    seed: int = 0
    units: tuple[UnitResult, ...] = ()
    misses: tuple[Miss, ...] = ()
    stages: tuple[StageStatus, ...] = ()

    @property
    def is_misuse(self) -> bool:
        """Wrong use decides the exit status only if no failure or cancelling does."""
        misused = any(remark.severity is Severity.MISUSE for remark in self.remarks)
        return misused and self.verdict is Verdict.INCOMPLETE


class FixtureResult(Struct, frozen=True):
    name: str
    seconds: float  # of all its setups and teardowns, in all shards
    setups: int
    shared: bool = False  # a setup ran beside other processes, and counts as its part of the time


class StageResult(Struct, frozen=True, kw_only=True):
    """What one stage of an ended run came to, and what it cost.

    Times are in seconds of one shard's allocation.
    """

    stage: str
    pool: str  # on which it took the most time
    hardware: str
    gpus: int  # that each shard holds, but for those in `other_sizes`
    shards: int
    verdict: Verdict
    tests: int
    failed: int
    seconds: float  # of all its attempts
    longest: float = 0  # of its shards, which is what the budget limits
    budget: float | None = None
    queued: float = 0
    lost: float = 0  # in attempts that the infrastructure lost
    retried: float = 0  # in tries of a test that were followed by another
    reused: float = 0  # what its reused tests would have taken
    is_whole: bool = False  # all of it ran once and passed, so its time compares with other runs'
    # By other pool: its part of `seconds`, `queued` and `shards`.
    elsewhere: dict[str, tuple[float, float, int]] | None = None
    is_idle: bool = False
    # By each shard that held another number of GPUs on that pool: the number, and its seconds.
    other_sizes: dict[str, tuple[int, float]] | None = None

    @property
    def state(self) -> StageState:
        return stage_state(self.verdict, self.is_idle)

    @property
    def gpu_seconds(self) -> float:
        others = (self.other_sizes or {}).values()
        return self.gpus * self.seconds + sum((gpus - self.gpus) * took for gpus, took in others)

    @property
    def status(self) -> StageStatus:
        return StageStatus(self.stage, self.state, self.gpu_seconds)

    @property
    def is_simulated(self) -> bool:
        return is_simulated(self.hardware)


# The signs, in a failure's text, that something outside the code caused it. A test's own server
# may also time out or answer 500, so such words count only together with HTTPS.
_OUTSIDE = {
    "a model hub could not be reached": r"HfHubHTTPError|LocalEntryNotFoundError"
    r"|couldn't connect to '?https://\S*huggingface|Couldn't reach \S+ on the Hub"
    r"|CAS service error(?!.*\(40[134] )|error occurred while downloading using `hf_transfer`",
    "a remote service is down or limits requests": r"\b(429 Client|50[234] Server) Error"
    r"|HTTP Error (429|50[234])\b|URL returned error: (429|50[234])\b"
    r"|\b(500 Server Error|(Client|Server) error '(429|50[0234])).* for url:? '?https://"
    r"|HTTPSConnectionPool\(.*(timed out|Failed to establish a new connection|Connection reset)"
    r"|(Could not connect to the|timeout on) endpoint URL: \"https://"
    r"|\((SlowDown|ServiceUnavailable)\) when calling|toomanyrequests: |TLS handshake timeout"
    r"|(Cannot connect to host \S+:|Failed to connect to \S+ port )443\b",
    "the network is down": r"Temporary failure in name resolution|Could not resolve host"
    r"|Network is unreachable|NameResolutionError",
    "a disk is full or gone": r"No space left on device|Disk quota exceeded|Stale file handle",
    "a GPU is faulty": r"uncorrectable ECC error|GPU has fallen off the bus",
}
# A test's own server on this machine is no outside dependency.
_OWN = re.compile(r"localhost|127\.0\.0\.1|0\.0\.0\.0")


def outside_cause(reason: str, detail: str = "") -> str | None:
    """Of a traceback only the error lines count, since its source lines may name any error."""
    lines = detail.splitlines()
    errors = [line for line in lines if line.startswith("E ")] or lines[-5:]
    text = "\n".join(line[:1000] for line in (reason, *errors) if not _OWN.search(line))
    return next((cause for cause, signs in _OUTSIDE.items() if re.search(signs, text)), None)
