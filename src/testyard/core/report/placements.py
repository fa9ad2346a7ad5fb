"""The answers of `which`, for people."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from click import style

from testyard.core.model.stage import Stage
from testyard.core.planning.which import Placement
from testyard.core.report.text import one_line

_LABELS = {"waived": "waived on", "unfit": "unfit on", "no_match": "not on", "no_stage": "nowhere"}
_NAMED = 4


def placement_lines(placements: Sequence[Placement], stages: Mapping[str, Stage]) -> Iterator[str]:
    by_test = defaultdict(list)
    for placement in placements:
        by_test[placement.test].append(placement)
    for test, found in by_test.items():
        yield style(one_line(test), bold=True)
        running = [one for one in found if one.state == "runs"]
        for one in running:
            stage = stages[one.stage]
            when = stage.tier + ", on request" * stage.on_request
            where = f"{style('runs on', fg='green')} {one.stage} ({when})"
            yield f"  {where} in {', '.join(one.shards)}{_because(one)}"
        alike = defaultdict(list)
        for one in found:
            if one.state != "runs":
                alike[one.state != "waived", one.state, _because(one)].append(one.stage)
        for (_, state, because), names in sorted(alike.items(), key=lambda item: item[0][0]):
            listed = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (
                len(names) > _NAMED
            )
            yield f"  {style(_LABELS[state], fg='yellow')} {listed}".rstrip() + because
        if running:
            # Stages rather than shards, whose contents change with history.
            yield f'  /bot run --stage-list "{", ".join(one.stage for one in running)}"'
        else:
            yield f"  {style('It runs on no stage.', fg='red')}"
        yield ""


def _because(placement: Placement) -> str:
    reason = f": {one_line(placement.reason)}" if placement.reason else ""
    return f"{reason} ({placement.source})"
