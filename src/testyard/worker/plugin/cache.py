"""Keeps the ids that hold a secret out of `.pytest_cache`. `session` and `inner` register it."""

from __future__ import annotations

from typing import Any

import pytest

from ..masking import Mask

_LISTS_OF_IDS = ("cache/nodeids", "cache/lastfailed")


class CacheFilter:
    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        cache: Any = getattr(session.config, "cache", None)
        if cache is None or not self._mask:
            return
        store = cache.set

        def store_without_secrets(key: str, value: Any) -> None:
            if key in _LISTS_OF_IDS:
                ids = [one for one in value if not self._mask.spans(_names(one))]
                value = {one: value[one] for one in ids} if isinstance(value, dict) else ids
            store(key, value)

        cache.set = store_without_secrets


def _names(nodeid: str) -> bytes:
    return nodeid.partition("::")[2].encode(errors="replace")
