"""One program that a script would start."""

import re
from dataclasses import dataclass

from testyard.core.model.errors import Source
from testyard.stack.disk import resolve
from testyard.stack.text import Text

UNPARSED = "a statement that was not understood"  # a guard

_WRAPPERS = ("sudo", "env", "exec", "time", "nohup", "nice", "timeout", "retry")
_CONDAS = ("conda", "mamba", "micromamba")


@dataclass(frozen=True)
class Call:
    name: str
    words: list[Text]
    env: dict[str, Text]
    prefix: dict[str, Text]  # the part of `env` that is set for this call alone
    folder: str
    guards: tuple[str, ...]  # the conditions around it that could not be decided
    stdin: Text | None

    @property
    def args(self) -> list[Text]:
        return self.words[1:]

    @property
    def source(self) -> Source:
        return self.words[0].at(0)

    def path(self, word: str) -> str:
        return resolve(self.folder, word)


def unwrap(words: list[Text], prefix: dict[str, Text]) -> tuple[list[Text], dict[str, Text]]:
    """The program behind `sudo`, `env` and their like, and the variables that they set."""
    prefix = dict(prefix)
    while words and words[0].rpartition("/")[2] in _WRAPPERS:
        words = words[1:]
        while words and re.match(r"-|\d+[smh]?$|\w+=", words[0]):
            name, value = words[0].around("=")
            prefix |= {} if value is None else {name: value}
            words = words[2 if words[0] == "-u" else 1 :]
    if words[1:2] == ["run"] and words[0].rpartition("/")[2] in _CONDAS:
        words = words[2:]
        while words and words[0].startswith("-"):
            is_valued = words[0] in ("-n", "--name", "-p", "--prefix") and len(words) > 1
            prefix |= {"VIRTUAL_ENV": words[1]} if is_valued else {}
            words = words[1 + is_valued :]
    return words, prefix
