"""Adds up what pytest would say around the results: warnings, random seeds, and who deselected.

Each shard's events keep one `Asides`. `with_asides` joins them, so that a report says each thing
once for the whole run.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from testyard.core.model.plan import Plan
from testyard.core.model.results import Remark, RemarkKind, Report, Severity, Verdict
from testyard.core.model.units import count
from testyard.worker import events as ev

_MAX_KEPT = 1000  # of each kind, since the tests can write any number of events
_LISTED = 10
_WARNING_LINES = 4


class Asides:
    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # where each warning came first
        self.of_tests: Counter[str] = Counter()
        self.of_collection: dict[str, int] = {}  # which each process repeats
        self.rules = ev.WarningRules()
        self.seeds: set[tuple[str, str]] = set()
        self.deselecters: set[str] = set()
        self.debuggers: set[int] = set()  # the slots in which one is open, or awaits the terminal
        self.was_debugged = False
        self.quitters: set[int] = set()  # the slots in which one was quit

    def note(self, event: ev.Event, slot: int) -> None:
        match event:
            case ev.Warned():
                self._note_warning(event)
            case ev.WarningRules():
                self.rules = event
            case ev.Seeded() if len(self.seeds) < _LISTED:
                self.seeds.add((event.plugin[:100], event.seed[:100]))
            case ev.Deselected() if len(self.deselecters) < _LISTED:
                self.deselecters.add(event.by[:100])
            case ev.Debugging():
                self.was_debugged = True
                if event.state == "began":
                    self.debuggers.add(slot)
                elif event.state == "ended":
                    self.debuggers.discard(slot)
                else:
                    self.quitters.add(slot)

    def _note_warning(self, event: ev.Warned) -> None:
        message = ev.clip(event.message, 2000)
        if message not in self.places and len(self.places) >= _MAX_KEPT:
            message = ev.OTHER_WARNINGS
        self.places.setdefault(message, ev.clip(event.detail, 500))
        if event.is_of_test:
            self.of_tests[message] += event.count
        else:
            times = event.count + event.is_repeat
            self.of_collection[message] = max(times, self.of_collection.get(message, 0))


def with_asides(plan: Plan, report: Report, by_stage: Mapping[str, Sequence[Asides]]) -> Report:
    every = [one for asides in by_stage.values() for one in asides]
    remarks = [_explained(one, by_stage.get(one.stage, every)) for one in report.remarks]
    remarks += _warning_summary([one for one in every if one.rules.is_shown])
    for plugin, seed in sorted({seed for one in every for seed in one.seeds}):
        hint = f"; repeat it with --seed {seed}" * (seed == str(report.seed))
        remarks.append(Remark(Severity.NOTE, f"{plugin}'s seed is {seed}{hint}"))
    if any(one.was_debugged for one in every):
        message = "the run is partial, since a debugger was open"
        remarks.append(Remark(Severity.NOTE, message, partial=True))
    verdict = report.verdict
    for stage in plan.stages:
        own = by_stage.get(stage.name, ())
        most = min((one.rules.most for one in own if one.rules.most is not None), default=None)
        if most is not None and (total := _counted(own).total()) > most:
            severity = Severity.NOTE if stage.config.allow_failure else Severity.FAILURE
            message = f"{count(total, 'warning')} in all, and --max-warnings allows {most}"
            remarks.append(Remark(severity, message, stage.name))
            if severity is Severity.FAILURE and verdict is not Verdict.CANCELLED:
                verdict = Verdict.FAILED
    return structs.replace(report, verdict=verdict, remarks=tuple(remarks))


def _explained(remark: Remark, asides: Sequence[Asides]) -> Remark:
    if remark.kind is not RemarkKind.NO_TESTS:
        return remark
    who = " and ".join(sorted({name for one in asides for name in one.deselecters}))
    return structs.replace(remark, detail=f"All were deselected by {who}.") if who else remark


def _counted(asides: Sequence[Asides]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for one in asides:
        counts |= Counter(one.of_collection)
    for one in asides:
        counts.update(one.of_tests)
    return counts


def _warning_summary(asides: Sequence[Asides]) -> Iterator[Remark]:
    if not (counts := _counted(asides)):
        return
    places = {message: place for one in reversed(asides) for message, place in one.places.items()}
    named = (item for item in counts.most_common() if item[0] != ev.OTHER_WARNINGS)
    listed, lines = list(named)[:_LISTED], []
    for message, times in listed:
        first, *more = message.strip().splitlines()[:_WARNING_LINES] or [""]
        lines += [first, *(f"  {line}" for line in more if line)]
        if where := places[message]:
            lines.append(f"  in {where}" if times == 1 else f"  {times:,} times, as in {where}")
    if rest := counts.total() - sum(times for _, times in listed):
        lines.append(f"and {rest:,} more: testyard logs")
    message = count(counts.total(), "warning")
    yield Remark(Severity.NOTE, message, detail="\n".join(lines), kind=RemarkKind.WARNINGS)
