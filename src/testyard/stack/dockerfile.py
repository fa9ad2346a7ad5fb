"""Splits a Dockerfile into stages and instructions. Variables are left for a build to expand."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from testyard.core.model.errors import Source
from testyard.stack.text import Text, joined
from testyard.worker.dockerfile import Span, split_instructions

_KEYWORDS = {"ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK"} | {
    *("LABEL", "MAINTAINER", "ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR")
}
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|\S)*))?\s*""")
WORD = r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\$\{[^{}]*\}|\S)+"""


@dataclass(frozen=True)
class Heredoc:
    name: str
    body: Text
    expands: bool


@dataclass(frozen=True)
class Instruction:
    keyword: str
    flags: tuple[tuple[str, Text], ...]
    rest: Text
    heredocs: tuple[Heredoc, ...]
    source: Source

    def flag(self, name: str) -> list[Text]:
        return [value for key, value in self.flags if key == name]

    @property
    def words(self) -> list[Text]:
        return self.rest.pieces(WORD)

    @property
    def exec_form(self) -> list[Text] | None:
        try:
            words = json.loads(self.rest) if self.rest.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        if not words or not all(isinstance(word, str) for word in words):
            return None
        return [Text(word, self.rest.at(max(0, self.rest.find(word)))) for word in words]


@dataclass
class Stage:
    name: str  # its number if it has none
    base: Text
    source: Source
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    preamble: list[Instruction] = field(default_factory=list)  # the ARGs before the first FROM
    stages: list[Stage] = field(default_factory=list)
    problems: list[tuple[Source, str]] = field(default_factory=list)

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.preamble, *(one for stage in self.stages for one in stage.instructions)]

    @property
    def arguments(self) -> set[str]:
        declarations = (one for one in self.instructions if one.keyword == "ARG")
        return {word.partition("=")[0] for one in declarations for word in one.words}

    def stage_named(self, name: str, before: int | None = None) -> int | None:
        stages = enumerate(self.stages[:before])
        return next((at for at, stage in stages if name.lower() in (stage.name, str(at))), None)


def parse_dockerfile(text: Text) -> Dockerfile:
    file = Dockerfile()
    for one in _instructions(text, file.problems):
        if one.keyword == "FROM" and (words := one.words):
            is_named = len(words) == 3 and words[1].upper() == "AS"
            name = words[2].lower() if is_named else str(len(file.stages))
            file.stages.append(Stage(name, words[0], one.source))
        elif one.keyword not in _KEYWORDS or one.keyword == "FROM":
            file.problems.append((one.source, f"{one.keyword[:40]!r} starts no instruction"))
        elif file.stages:
            file.stages[-1].instructions.append(one)
        elif one.keyword == "ARG":
            file.preamble.append(one)
        else:
            file.problems.append((one.source, f"{one.keyword} stands before any FROM"))
    return file


def _instructions(text: Text, problems: list[tuple[Source, str]]) -> Iterator[Instruction]:
    def cut(spans: list[Span]) -> Text:
        return joined(text.cut(*span) for span in spans)

    for spans, heredocs in split_instructions(text):
        line = cut(spans).trimmed()
        if unclosed := [one.name for one in heredocs if one.body is None]:
            problems.append((line.at(0), f"the heredoc {unclosed[0]} is never closed"))
            return
        keyword = line.split()[0]
        rest, flags, at = line.cut(len(keyword)).trimmed(), [], 0
        while flag := _FLAG.match(rest, at):
            flags.append((flag[1], rest.group(flag, 2)))
            at = flag.end()
        bodies = tuple(Heredoc(one.name, cut(one.body or []), one.expands) for one in heredocs)
        yield Instruction(keyword.upper(), tuple(flags), rest.cut(at), bodies, line.at(0))
