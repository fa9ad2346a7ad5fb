"""Which files a change has made run, why, and what the others save. Also what reuse has missed.

A plan's forecast and a run's account are told alike. The bot and the dashboard start from the same
`StageAccount`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from click import style

from testyard.core.model.plan import Plan, StagePlan
from testyard.core.model.results import Miss, UnitResult
from testyard.core.model.units import count, format_duration, some_of
from testyard.core.report.text import one_line

_FORECAST = (
    "This is a forecast. A job runs its files after all if its driver, packages or setup differ,\n"
    "or if a build makes anything but copies of the sources anew."
)
_REASONS_SHOWN = 5


class StageAccount:
    def __init__(self, plan: Plan, stage: StagePlan, units: Sequence[UnitResult]) -> None:
        self.stage, self.units = stage.name, units
        self.gpus = stage.devices * stage.config.nodes
        # If not, everything runs, and the account says what would have been reused.
        self.reuses = plan.request.selection.reuses
        self.is_whole = not units[0].choice.step
        reached = (one for one in units if not (self.reuses and one.fate == "not_run"))
        self.spared = [one for one in reached if not self.reason(one)]
        self.running = [one for one in units if self.reason(one)]
        self.seconds = sum(one.choice.seconds for one in self.spared)

    def reason(self, unit: UnitResult) -> str:
        """Empty if it need not run."""
        if unit.fate == "reused":
            return ""
        if unit.fate == "ran" and self.reuses and not unit.choice.reason:
            return f"its job's driver, packages or setup differ from run {unit.choice.passed_in}'s"
        return one_line(unit.choice.reason)

    def is_reused(self, unit: UnitResult) -> bool:
        return unit.fate == "reused" or (self.reuses and not (unit.fate or unit.choice.reason))

    def names(self, unit: UnitResult) -> tuple[str, ...]:
        return unit.files or ("the whole stage" if self.is_whole else "any other files",)

    @property
    def rows(self) -> list[tuple[str, UnitResult]]:
        """Each file with its unit, and first those that run."""
        spared = (one for one in self.spared if one.files or self.is_whole)
        return [(name, one) for one in (*self.running, *spared) for name in self.names(one)]

    @property
    def causes(self) -> list[tuple[str, str, list[str]]]:
        """Each reason with its fix and its files. Those that cost the most come first."""
        groups = defaultdict(list)
        for one in self.running:
            groups[self.reason(one), one_line(one.choice.fix)].append(one)
        ranked = sorted(groups.items(), key=lambda item: -sum(u.choice.seconds for u in item[1]))
        return [
            (*key, [name for one in units for name in self.names(one)]) for key, units in ranked
        ]

    @property
    def sole_cause(self) -> tuple[str, str] | None:
        """The reason and the fix, if everything runs for one reason."""
        causes = self.causes
        return causes[0][:2] if len(causes) == 1 and not _files(self.spared) else None

    @property
    def summary(self) -> str:
        """It holds no text of the user's."""
        reused = "reused" if self.reuses else "reusable"
        if self.is_whole:
            counts = "affected" if self.running else reused
        else:
            counts = f"{count(_files(self.running), 'file')} affected"
            counts += f", {_files(self.spared):,} {reused}"
        verb, saving = "saves" if self.reuses else "would save", total_saving([self])
        return counts + f", which {verb} {saving}" * bool(saving)


def total_saving(accounts: Sequence[StageAccount]) -> str:
    """Plain time only if no GPU is spared. Empty if nothing is."""
    if gpu_seconds := sum(one.seconds * one.gpus for one in accounts):
        return f"{format_duration(gpu_seconds)} of GPU time"
    seconds = sum(one.seconds for one in accounts)
    return format_duration(seconds) if seconds else ""


def _files(units: Iterable[UnitResult]) -> int:
    return sum(len(one.files) for one in units)


def accounts_of(plan: Plan, units: Iterable[UnitResult]) -> list[StageAccount]:
    by_stage = defaultdict(list)
    for one in units:
        by_stage[one.choice.stage].append(one)
    return [StageAccount(plan, s, by_stage[s.name]) for s in plan.stages if s.name in by_stage]


def account_fields(plan: Plan, units: Iterable[UnitResult]) -> list[dict[str, Any]]:
    return [_stage_fields(one) for one in accounts_of(plan, units)]


def _stage_fields(account: StageAccount) -> dict[str, Any]:
    reused = list(filter(account.is_reused, account.units))
    seconds = sum(one.choice.seconds for one in reused)
    cause, fix = account.sole_cause or ("", "")
    return {
        "stage": account.stage,
        "files": _files(account.units),
        "reused_files": _files(reused),
        "saved_seconds": round(seconds, 3),
        "saved_gpu_hours": round(seconds * account.gpus / 3600, 6),
        "cause": cause,
        "fix": fix,
        "units": [
            {
                "files": one.files,
                "reused": account.is_reused(one),
                "reason": account.reason(one),
                "fix": one_line(one.choice.fix) if account.reason(one) else "",
                "seconds": round(one.choice.seconds, 3),
                "passed_in": one.reused_from or one.choice.passed_in or None,
            }
            for one in account.units
        ],
    }


def forecast_lines(plan: Plan, units: Iterable[UnitResult], verbose: bool) -> Iterator[str]:
    accounts = accounts_of(plan, units)
    for account in accounts:
        yield from _stage_lines(account, _each_file(account), verbose)
    if accounts[1:] and (saving := total_saving(accounts)):
        yield f"In all, reuse saves {saving}."
    if any(one.spared for one in accounts):
        yield from (_FORECAST, "")


def account_lines(plan: Plan, units: Iterable[UnitResult], everything: bool) -> Iterator[str]:
    for account in accounts_of(plan, units):
        if everything:
            yield from _stage_lines(account, _each_file(account), lists_spared=True)
        elif account.reuses:
            yield from _stage_lines(account, _main_causes(account), lists_spared=False)
        elif account.seconds:
            yield from (f"{style(account.stage, bold=True)}: {account.summary}", "")


def _stage_lines(account: StageAccount, why: Iterable[str], lists_spared: bool) -> Iterator[str]:
    yield f"{style(account.stage, bold=True)}: {account.summary}"
    if cause := account.sole_cause:
        yield f"  everything runs: {cause[0]}"
    else:
        yield from why
    fixes = dict.fromkeys(fix for _, fix, _ in account.causes if fix)
    yield from (f"  {fix}" for fix in list(fixes)[: None if lists_spared else _REASONS_SHOWN])
    for name, unit in account.rows if lists_spared else ():
        if not account.reason(unit):
            yield f"  {one_line(name)}: passed in run {unit.reused_from or unit.choice.passed_in}"
    yield ""


def _each_file(account: StageAccount) -> Iterator[str]:
    for unit in account.running:
        yield from (f"  {one_line(name)}: {account.reason(unit)}" for name in account.names(unit))


def _main_causes(account: StageAccount) -> Iterator[str]:
    causes = account.causes
    for reason, _, files in causes[:_REASONS_SHOWN]:
        yield f"  {one_line(some_of(files))}: {reason}"
    if rest := causes[_REASONS_SHOWN:]:
        yield f"  and {count(len(rest), 'more reason')}: testyard show --all"


def miss_lines(misses: Sequence[Miss], limit: int | None) -> Iterator[str]:
    if not misses:
        return
    yield style(f"Failures that reuse would have missed ({len(misses):,})", fg="red", bold=True)
    for one in misses[:limit]:
        yield f"  {one_line(one.test)} ({one.stage}): it would have kept run {one.passed_in}'s pass"
    if limit and misses[limit:]:
        yield f"  and {len(misses) - limit:,} more: testyard show --all"
    if files := some_of(one.file for one in misses if not one.cleared):
        yield f"  From now on no change spares {one_line(files)}. See: testyard misses"
    yield ""
