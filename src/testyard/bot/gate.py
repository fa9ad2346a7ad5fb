"""The gate, as a pure function of stored facts. The order in which they came plays no part."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from testyard.bot.pipeline import Ending, Order, Phase, Pipeline, Standing
from testyard.bot.standing import is_own, related, rerun_command, standing
from testyard.bot.store.sightings import SeenPull
from testyard.core.model.run import Purpose
from testyard.core.model.units import count
from testyard.forge.values import DESCRIPTION_LIMIT, StatusState

_GROUNDS = {Ending.PASSED: "run", Ending.REUSED: "reuse", Ending.OVERRIDDEN: "override"}
Pulls = Mapping[int, SeenPull]  # the open ones of one head, by number


class Gate(Struct, frozen=True):
    state: StatusState
    text: str
    order: Order  # of the pipeline that it goes by, or of one that is missing
    run: int | None = None
    ground: str = ""  # only if it is green
    unfit: tuple[int, ...] = ()  # the pull requests that must not merge, though it is green


def decide(head: str, pulls: Pulls, pipelines: Sequence[Pipeline]) -> Gate | None:
    """None leaves the status as it is. `pipelines` are those around the head, oldest first.

    A forge keeps one status for a commit, so it is green only if it is for every base that counts.
    """
    of_head = [p for p in pipelines if p.order.head == head and p.order.purpose != Purpose.BRANCH]
    spoken = [one for one in of_head if _has_spoken(one)]
    if not spoken:
        return None
    # Anyone can open a pull request with this head, so a stranger's needs a writer's part.
    counted = {
        n for n, s in pulls.items() if not s.is_strangers or head in (s.approved, s.commanded)
    }
    groups = [one for one in spoken if one.order.purpose is Purpose.MERGE_GROUP]
    groups = [one for one in groups if not counted or one.phase is Phase.RUNNING]
    if pulls and not (counted or groups):
        counted = {min(pulls)}
    counted |= {n for n in pulls for c in counted if pulls[n].author == pulls[c].author}
    gates = [_of_target(one.order, pipelines) for one in groups]
    gates += (_of_pull(number, pulls[number], counted, pipelines) for number in sorted(counted))
    if not gates:  # nothing is left to merge, and a green could only serve another base
        last = _of_target(spoken[-1].order, pipelines)
        return None if last.ground else last
    worst = min(gates, key=_gravity)
    if not worst.ground:
        is_shared = len({one.order.branch for one in gates}) > 1
        text = f"Into {worst.order.branch}: " * is_shared + worst.text
        return structs.replace(worst, text=text)
    others = (n for n in pulls if n not in counted and not pulls[n].is_draft)
    unfit = tuple(n for n in others if not _of_pull(n, pulls[n], counted, pipelines).ground)
    return structs.replace(worst, unfit=unfit)


def decide_branch(head: str, pipelines: Sequence[Pipeline]) -> Gate | None:
    """The status that branch runs give the commit."""
    own = (p for p in pipelines if p.order.head == head and p.order.purpose is Purpose.BRANCH)
    spoken = [one for one in own if _has_spoken(one)]
    return _of_target(spoken[-1].order, pipelines) if spoken else None


def _has_spoken(pipeline: Pipeline) -> bool:
    return pipeline.is_full and bool(pipeline.run or pipeline.conclusion.ending)


def _gravity(gate: Gate) -> int:
    if gate.state is StatusState.PENDING:
        return 0 if gate.run else 3
    return {StatusState.FAILURE: 1, StatusState.ERROR: 2, StatusState.SUCCESS: 4}[gate.state]


def _of_pull(number: int, seen: SeenPull, counted: set[int], pipelines: Sequence[Pipeline]) -> Gate:
    target = Order(
        purpose=Purpose.PULL_REQUEST, head=seen.head, git_ref="", branch=seen.base_ref, pull=number
    )
    # Closing another pull request stops its run, which says nothing against this one.
    heard = [
        structs.replace(one, is_full=False)
        if one.stopped and one.order.pull not in counted and one.conclusion.ending != Ending.FAILED
        else one
        for one in pipelines
    ]
    gate = _of_target(target, heard)
    if gate.ground and not gate.order.selection.covers(seen.asks):
        return Gate(StatusState.PENDING, "A label asks for more than has run: /bot run", target)
    return gate


def _of_target(target: Order, pipelines: Sequence[Pipeline]) -> Gate:
    """For one commit and the branch that it is to join."""
    own = [one for one in pipelines if is_own(one, target)]
    last = next(filter(_has_spoken, reversed(own)), None)
    if last is None:
        return Gate(StatusState.PENDING, f"Not tested against {target.branch} yet", target)
    order, run, (ending, text) = last.order, last.run, _ending_of(last)
    if ending is None:
        return Gate(StatusState.PENDING, text, order, run)
    if ending not in _GROUNDS:
        state = StatusState.FAILURE if ending is Ending.FAILED else StatusState.ERROR
        return Gate(state, text, order, run)
    if stands := standing(target, pipelines):
        return _held_by(stands, last)
    for one in related(target, pipelines):
        if one.stopped and one.phase is Phase.RUNNING:  # so not all its failures are known
            return Gate(StatusState.PENDING, f"Run {one.run} is being stopped", order, one.run)
    run = run or last.conclusion.source
    return Gate(StatusState.SUCCESS, text, order, run, _GROUNDS[ending])


def _ending_of(pipeline: Pipeline) -> tuple[Ending | None, str]:
    if pipeline.stopped:  # even if its run passed after all
        return Ending.ERROR, f"Run {pipeline.run} was cancelled: {pipeline.stopped}"
    conclusion = pipeline.conclusion
    return conclusion.ending, conclusion.text or f"Run {pipeline.run} is under way"


def _held_by(stands: Sequence[Standing], last: Pipeline) -> Gate:
    first = min(stands, key=lambda one: one.fault.is_loss)
    fault, run = first.fault, first.pipeline.run
    state, text = (
        StatusState.FAILURE,
        f"{fault.stage} failed in run {run}, and has not passed since",
    )
    if fault.is_loss:
        lost = count(len({test for one in stands for test in one.fault.tests}), "test")
        state, text = StatusState.ERROR, f"Run {run} did not run {lost} that the base runs"
    advice = f"{text}: {rerun_command(stands, last)}"
    fits = last.order.pull and len(advice) <= DESCRIPTION_LIMIT  # a cut command would mislead
    return Gate(state, advice if fits else text, last.order, run)
