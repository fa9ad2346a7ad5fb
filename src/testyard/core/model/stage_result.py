"""What one stage of an ended run came to, and what it cost."""

from msgspec import Struct

from testyard.core.model.results import Verdict


class FixtureResult(Struct, frozen=True):
    name: str
    seconds: float  # of all its setups and teardowns, in all shards
    setups: int


class StageResult(Struct, frozen=True, kw_only=True):
    """Times are in seconds of one shard's allocation: multiply by `gpus` for GPU time."""

    stage: str
    pool: str
    hardware: str
    gpus: int  # that each shard holds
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

    @property
    def is_simulated(self) -> bool:
        return self.hardware.startswith("simulated ")
