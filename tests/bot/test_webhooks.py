"""The limits on webhooks, at smaller values."""

import asyncio

import pytest
from starlette.requests import Request

from testyard.bot import webhooks
from testyard.bot.webhooks import Throttle, TurnedAway

MIB = 1 << 20


async def status_of(gate, *chunks, stalls=False):
    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": left.pop(0), "more_body": stalls or bool(left)}

    left = list(chunks)
    try:
        body = await gate.body_of(Request({"type": "http", "headers": []}, receive))
    except TurnedAway as refusal:
        return refusal.status
    assert body == b"".join(chunks)
    return 202


def test_stalled_bodies_hold_bounded_memory_for_a_bounded_time(monkeypatch):
    monkeypatch.setattr(webhooks, "HELD_LIMIT", 8 * MIB)
    monkeypatch.setattr(webhooks, "BODY_SECONDS", 0.05)
    gate, large = Throttle(), b" " * (2 * MIB)

    async def statuses():
        stalled = [status_of(gate, large, stalls=True) for _ in range(3)]
        during = await asyncio.gather(*stalled, status_of(gate, b"{", b"}"))
        return [*during, await status_of(gate, large, large)]

    assert asyncio.run(statuses()) == [408, 408, 503, 202, 202]


def test_each_repository_has_its_own_share_of_a_minute(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(webhooks.time, "monotonic", lambda: now)
    gate = Throttle()
    for _ in range(webhooks.PER_MINUTE):
        gate.count("busy")
    with pytest.raises(TurnedAway, match="20,000 webhooks"):
        gate.count("busy")
    gate.count("quiet")
    now += 60
    gate.count("busy")
