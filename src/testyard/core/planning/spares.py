"""Holds some of each slot's work back in small shards, for whichever slot is free first.

Estimates are never exact, and a GPU may be busy when the run begins. Shards start longest first,
so with exact estimates each slot still gets about the work that was planned for it.
"""

from testyard.core.planning.loads import Group, Load, Prices, common_setup

_WORTH = 0.05  # of a slot's time, to be spent on further starts
_LAUNCH = 0.3  # seconds from one shard's end until the next can measure its own start
_TWO_SPARES, _ONE_SPARE = (0.6, 0.27, 0.13), (0.7, 0.3)


def with_spares(loads: list[Load], prices: Prices, measured: bool) -> list[Load]:
    """Where tests have not been timed, a start may cost more than it seems, so one must do."""
    choices: list[tuple[float, ...]] = [_TWO_SPARES, _ONE_SPARE] if measured else [_ONE_SPARE]
    pieces = [piece for load in loads for piece in _pieces(load, prices, choices)]
    return sorted(pieces, key=lambda piece: -piece.seconds) if len(pieces) > len(loads) else loads


def _pieces(load: Load, prices: Prices, choices: list[tuple[float, ...]]) -> list[Load]:
    common = common_setup(load.groups)
    start = sum(common.values())
    for shares in choices:
        if (len(shares) - 1) * (start + _LAUNCH) <= _WORTH * load.seconds:
            room = {Load(): share * (load.seconds - start) for share in shares}
            for group in sorted(_apart(load, prices, set(common)), key=lambda one: -one.alone):
                roomiest = max(room, key=room.__getitem__)
                roomiest.add(group)
                room[roomiest] -= group.alone - start
            return [piece for piece in room if piece.groups]
    return [load]


def _apart(load: Load, prices: Prices, common: set[str]) -> list[Group]:
    """Joins the groups that share a setup, so that a spare repeats none but the common ones."""
    joined: dict[Group, None] = {}
    holder: dict[str, Group] = {}
    for group in load.groups:
        if kin := dict.fromkeys(holder[key] for key in group.shared if key in holder):
            group = Group([unit for one in (*kin, group) for unit in one.units], prices)
        for one in kin:
            del joined[one]
        joined[group] = None
        holder |= dict.fromkeys(group.shared.keys() - common, group)
    return list(joined)
