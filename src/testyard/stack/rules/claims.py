"""A finding before it is known whether someone has silenced it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source, suggest
from testyard.stack.files import Repository
from testyard.stack.text import shown

RULES = (
    *("cuda-mismatch", "cuda-build", "torch-companion", "torch-python", "torch-replaced"),
    *("unpinned-companion", "unknown-version", "missing-include", "unused-build-arg"),
    *("staging-image", "arbitrary-wheel", "coupling", "unreadable"),
)

_SILENCE = re.compile(r"(?:#|//)\s*testyard:\s*ignore\b(?:\[([^\]]*)\])?[\s:-]*(.*)")


@dataclass(frozen=True)
class Claim:
    rule: str
    level: Level
    source: Source
    message: str
    subject: str  # without lines, so that it stays the same when they move
    others: tuple[Source, ...] = ()  # the other places that take part; a command comes first


def settle(claims: Iterable[Claim], repository: Repository) -> list[Diagnostic]:
    """Many builds share a line. It is reported once, as gravely as any of them has it."""
    findings: dict[object, Diagnostic] = {}
    for claim in sorted(claims, key=lambda one: list(Level).index(one.level)):
        if repository.is_excluded(claim.source.path):
            continue
        places = (place for place in (claim.source, *claim.others) if place.line)
        is_silenced = False
        for source, rules, reason in (c for one in places for c in _comments(one, repository)):
            if problem := _problem(rules, reason):
                findings[source] = Diagnostic(
                    "bad-silence", Level.WARNING, source, problem, problem
                )
            is_silenced |= bool(reason) and claim.rule in rules
        if not is_silenced:
            message, subject = shown(claim.message), shown(claim.subject)
            finding = Diagnostic(claim.rule, claim.level, claim.source, message, subject)
            findings.setdefault((claim.rule, claim.source, subject), finding)
    return sorted(findings.values(), key=lambda one: (one.source, one.rule, one.message))


def _problem(rules: list[str], reason: str) -> str | None:
    if not rules or not reason:
        return "this silences nothing. Write: testyard: ignore[RULE] the reason"
    unknown = next((rule for rule in rules if rule not in RULES), None)
    return unknown and f"there is no rule {unknown!r} to silence. {suggest(unknown, RULES)}"


def _comments(source: Source, repository: Repository) -> Iterator[tuple[Source, list[str], str]]:
    """On the line, or in the comments above it, or above the start of a continued line."""
    lines = repository.content(source.path).split("\n")[: source.line]
    for number, line in reversed(list(enumerate(lines, 1))):
        is_comment = line.lstrip().startswith(("#", "//"))
        if number != source.line and not is_comment and not line.rstrip().endswith("\\"):
            break
        if found := _SILENCE.search(line):
            rules = re.findall(r"[\w-]+", found[1] or "")
            yield Source(source.path, number), rules, found[2].strip()
