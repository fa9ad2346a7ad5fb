"""A model's `config.json`, with each value checked as it is asked for."""

import json
from pathlib import Path
from typing import Any

from testyard.core.config.files import read_text
from testyard.core.model.errors import Source, UsageError

_LARGEST = 1 << 31


class NoFormula(Exception):
    """The config is sound, but says too little or is of a kind that we do not know."""


class Config:
    def __init__(self, values: dict[str, Any], name: str, text: str = "") -> None:
        self.values = values
        self._name = name
        self._text = text

    @classmethod
    def read(cls, path: Path, name: str) -> "Config":
        text = read_text(path, name)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            source = Source(name, getattr(error, "lineno", 0))
            message = f"not valid JSON: {getattr(error, 'msg', 'it is too deep or too long')}"
            raise UsageError(message, "Correct it, or download it again.", source) from None
        if not isinstance(values, dict):
            raise UsageError("it must hold a JSON object", "Download it again.", Source(name, 1))
        return cls(values, name, text)

    def number(self, key: str, default: int | None = None, most: int = _LARGEST) -> int:
        """Only a key whose default is zero may be zero."""
        value = self.values.get(key)
        if value is None and default is None:
            raise NoFormula(f"its config has no {key}")
        if value is None:
            return default or 0
        least = int(default != 0)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most:,}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key)
        return default if value is None else bool(value)

    def text(self, key: str) -> str:
        value = self.values.get(key) or ""
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value.lower()

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list):
            raise self.wrong(key, "a list")
        return value

    def part(self, key: str) -> "Config":
        value = self.values.get(key) or {}
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Config(value, self._name, self._text)

    def over(self, defaults: dict[str, Any]) -> "Config":
        return Config(defaults | self.values, self._name, self._text)

    @property
    def language_model(self) -> "Config":
        """A model with a vision tower may keep these keys apart."""
        return self.part("text_config").over(self.values)

    def wrong(self, key: str, expected: str) -> UsageError:
        at = self._text.find(f'"{key}"')
        source = Source(self._name, self._text.count("\n", 0, at) + 1 if at >= 0 else 0)
        return UsageError(f"{key} must be {expected}", "Correct the model's config.", source)
