"""What the user asks of a run.

Commands and the bot make a request from their flags. The planner reads it, and the plan carries it
on to the engine.
"""

import re
import shlex
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field, structs

from testyard.core.model.units import Seconds
from testyard.worker.job import ONLY_DISPLAY

# How much a run covers: all, some stages, some of their tests, or only the waived ones.
Scope = Literal["full", "stages", "tests", "waived"]
_WITH_VALUE = ("-k", "-m", "--deselect", "--ignore", "--ignore-glob")
_ATTACHED = re.compile(r"-[km].+|--(deselect|ignore|ignore-glob)=.*", re.DOTALL)


class Selection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The flags that `plan`, `run` and the bot share."""

    stage_list: tuple[str, ...] = ()
    extra_stage: tuple[str, ...] = ()
    gpu_type: tuple[str, ...] = ()
    test_backend: tuple[str, ...] = ()
    axis: tuple[str, ...] = ()
    tier: tuple[str, ...] = ()
    post_merge: bool = False
    skip_test: bool = False
    add_multi_gpu_test: bool = False
    only_multi_gpu_test: bool = False
    disable_multi_gpu_test: bool = False
    disable_fail_fast: bool = False
    waived: bool = False
    reuse_test: bool = False
    reuse_from: int | None = None
    disable_reuse_test: bool = False
    detailed_log: bool = False
    debug: bool = False
    accept_lost: bool = False

    @property
    def reuses(self) -> bool:
        return bool(self.reuse_test or self.reuse_from) and not self.disable_reuse_test

    @property
    def can_narrow(self) -> bool:
        by_name = self.stage_list or self.gpu_type or self.test_backend or self.axis
        by_size = self.only_multi_gpu_test or self.disable_multi_gpu_test
        return bool(by_name or by_size or self.skip_test or self.waived or self.debug)

    def widened_by(self, other: "Selection") -> "Selection":
        """With all that the other's flags add to a plain run, and none that they take away."""
        named = (*self.extra_stage, *other.extra_stage, *other.stage_list)
        multi_gpu = self.add_multi_gpu_test or other.add_multi_gpu_test or other.only_multi_gpu_test
        return structs.replace(
            self,
            extra_stage=tuple(dict.fromkeys(named)),
            tier=tuple(dict.fromkeys((*self.tier, *other.tier))),
            post_merge=self.post_merge or other.post_merge,
            add_multi_gpu_test=multi_gpu,
            disable_fail_fast=self.disable_fail_fast or other.disable_fail_fast,
            disable_reuse_test=self.disable_reuse_test or other.disable_reuse_test,
            detailed_log=self.detailed_log or other.detailed_log,
        )

    def covers(self, other: "Selection") -> bool:
        """Whether it selects every stage that the other's flags add."""
        wider = self.widened_by(other)
        return (
            set(wider.extra_stage) == set(self.extra_stage)
            and set(wider.tier) == set(self.tier)
            and wider.post_merge == self.post_merge
            and wider.add_multi_gpu_test == self.add_multi_gpu_test
        )


class Submission(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `perf submit` asks for that no key of a stage can say."""

    words: tuple[str, ...] | None = None  # its flags, but for those that select
    models_root: str = ""
    mpi: str = ""
    front_port: int = 0
    profile: dict[str, str] = {}  # the steps to profile, by kind of server
    wheels: tuple[str, ...] = ()


class Display(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What pytest's options ask to be shown of the whole run."""

    verbose: bool = False
    streams: bool = False
    durations: int | None = None  # 0: all
    durations_min: float = 0.005
    report_chars: str = ""
    hides_output: bool = False


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    selection: Selection = Selection()
    targets: tuple[str, ...] = ()  # paths or ids, relative to the project
    pytest_args: tuple[str, ...] = ()
    inherited: dict[str, str] = {}  # the variables of the shell that add to pytest's arguments
    slots: int | None = None
    maxfail: int = 0
    # For `--lf`, by stage. If it is empty nothing has failed, and so all tests run.
    last_failed: dict[str, tuple[str, ...]] | None = None
    seed: int | None = None  # instead of the tree's
    hash_seed: str = ""  # the shell's own `PYTHONHASHSEED`
    display: Display = Display()
    affected: bool = False  # as if every stage had `reuse = "affected"`
    exact_shards: bool = False  # They share no queue, since another CI gives each a machine.
    timeout: Seconds | None = None
    retries: int | None = None
    python: str | None = None
    site: str | None = None
    install_mode: Literal["wheel", "source"] | None = None
    commit: str | None = None  # to test instead of the working tree
    submission: Submission = field(default_factory=Submission)

    @property
    def deselects(self) -> bool:
        """Whether the user's pytest arguments ask for tests to be left out."""
        args = self.all_pytest_args
        return bool(self.last_failed) or len(without_selection(args)) < len(args)

    @property
    def all_pytest_args(self) -> tuple[str, ...]:
        inherited = (word for text in self.inherited.values() for word in words_of(text))
        return (*inherited, *self.pytest_args)

    @property
    def picks_tests(self) -> bool:
        """Whether a stage may run fewer tests than it holds, or run them in another way."""
        return bool(self.names_tests or without_display(self.all_pytest_args) or self.seed)

    @property
    def names_tests(self) -> bool:
        """Whether the plan itself leaves out all but certain tests."""
        return bool(self.targets or self.last_failed or self.selection.waived)

    @property
    def scope(self) -> Scope:
        if self.selection.waived:
            return "waived"
        if self.picks_tests:
            return "tests"
        return "stages" if self.selection.can_narrow else "full"

    @property
    def is_partial(self) -> bool:
        return self.selection.can_narrow or self.picks_tests or self.last_failed is not None


def without_display(args: Iterable[str]) -> list[str]:
    """Drops pytest's options that change only what it prints."""
    return words_of(ONLY_DISPLAY.sub("", shlex.join(args)))


def without_selection(args: Iterable[str]) -> list[str]:
    """Drops pytest's options that only choose tests."""
    rest, words = [], iter(args)
    for word in words:
        if word in _WITH_VALUE:
            next(words, None)
        elif not _ATTACHED.fullmatch(word):
            rest.append(word)
    return rest


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # pytest will say what is wrong with it
        return [text]
