"""Puts the steps that share a range of commits into one finding."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import structs

from testyard.slowdowns.model import Change, Slowdown, State

Positions = Mapping[str, int]  # of commits


def regroup(
    findings: Sequence[Slowdown], new: Iterable[Change], blank: Slowdown, positions: Positions
) -> list[Slowdown]:
    """Each new change joins a finding, or starts one from `blank`."""
    findings = [_summed_up(one, positions) for one in findings]
    tests_first = sorted(new, key=lambda one: one.subject.kind == "stage")  # which follows them
    for change in sorted(tests_first, key=lambda one: positions[one.bad] - positions[one.good]):
        at = next((n for n, one in enumerate(findings) if _belongs(change, one, positions)), None)
        if at is None:
            findings.append(_summed_up(structs.replace(blank, changes=(change,)), positions))
        else:
            grown = structs.replace(findings[at], changes=(*findings[at].changes, change))
            findings[at] = _summed_up(grown, positions)
    return findings


def _span(one: Change | Slowdown, positions: Positions) -> tuple[int, int]:
    """Twice a commit's position is the commit, and one more is the time until the next."""
    first = 2 * positions[one.good] + 1
    return first, max(first, 2 * positions[one.bad])


def _belongs(change: Change, finding: Slowdown, positions: Positions) -> bool:
    """A nightly stage's wide range holds many steps, so overlapping alone proves nothing."""
    if finding.state is State.DISMISSED:
        return False
    subject = change.subject
    others = [one for one in finding.changes if one.subject != subject]
    (start, end), (its_start, its_end) = _span(change, positions), _span(finding, positions)
    if len(others) < len(finding.changes) or max(start, its_start) > min(end, its_end):
        return False
    return any(
        (one.good, one.bad) == (change.good, change.bad)
        or one.subject.stage == subject.stage
        or one.subject.name == subject.name != ""
        for one in others
    )


def _summed_up(finding: Slowdown, positions: Positions) -> Slowdown:
    lasting = (one for one in finding.changes if one.is_certain or not one.has_recovered)
    if not (changes := sorted(lasting, key=_rank)):
        return structs.replace(finding, state=State.DISMISSED)
    good = max((one.good for one in changes), key=positions.__getitem__)
    bad = min((one.bad for one in changes), key=positions.__getitem__)
    if positions[good] > positions[bad]:  # later runs have moved them apart
        good, bad = changes[0].good, changes[0].bad
    state = finding.state
    # An imported stage's series ends with the imports, so it might never show the recovery.
    followed = [one for one in changes if not one.subject.is_imported] or changes
    if all(one.has_recovered for one in followed):
        state = State.RECOVERED
    elif state is State.RECOVERED or (
        state is State.DISMISSED and any(one.is_certain for one in changes)
    ):
        state = State.OPEN
    suspects = positions[bad] - positions[good]
    return structs.replace(
        finding, changes=tuple(changes), good=good, bad=bad, suspects=suspects, state=state
    )


def _rank(change: Change) -> tuple[object, ...]:
    """A stage comes last, since its tests are what can be mended."""
    size = abs(change.after - change.before) / max(abs(change.after), abs(change.before))
    is_stage = change.subject.kind == "stage"
    return change.has_recovered, is_stage, -change.hours_a_week, -size, change.subject
