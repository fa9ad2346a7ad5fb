"""Keeps secrets out of logs and events. Their values are only ever in the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable

NAMES_VARIABLE = "TESTYARD_SECRETS"
_MASK = "***"
_SHORTEST = 4  # a line such as "}" in a key file would blank out everything


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        # By line, since tools indent and re-wrap a secret that has several.
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        self._texts = sorted((one for one in lines if len(one) >= _SHORTEST), key=len, reverse=True)
        self._bytes = [os.fsencode(one) for one in self._texts]
        self._held = b""

    @classmethod
    def of_job(cls) -> Mask:
        return cls(os.environ.get(name, "") for name in os.environ.get(NAMES_VARIABLE, "").split())

    def __bool__(self) -> bool:
        return bool(self._texts)

    def text(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, _MASK)
        return text

    def feed(self, chunk: bytes) -> bytes:
        """Holds back an end that may be a secret's start. An empty chunk lets it go."""
        data, held = self._held + chunk, 0
        for secret in self._bytes:
            data = data.replace(secret, _MASK.encode())
        for secret in self._bytes if chunk else ():
            sizes = range(min(len(secret) - 1, len(data)), held, -1)
            held = next((size for size in sizes if data.endswith(secret[:size])), held)
        self._held = data[len(data) - held :]
        return data[: len(data) - held]
