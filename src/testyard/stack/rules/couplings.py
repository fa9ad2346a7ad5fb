"""Values that a project declares must follow another."""

import re
from collections.abc import Iterator

from testyard.core.model.diagnostic import Level
from testyard.core.model.patterns import matches_path
from testyard.stack.files import Repository
from testyard.stack.model import Coupling, Place
from testyard.stack.rules.claims import Claim
from testyard.stack.text import Text, joined

# Possessive, so that no text in a pull request can make a search take long.
_VALUES = {"{}": r"(\d++(?:\.\d++)*+)", "{word}": r"([\w.+/:@-]++)"}


def coupling_claims(coupling: Coupling, repository: Repository) -> Iterator[Claim]:
    values = {place: _values(place, repository) for place in (coupling.leader, *coupling.followers)}
    for place in (place for place, found in values.items() if not found):
        message = f"this coupling checks nothing: {place.text!r} is not found in {place.file}"
        yield Claim(
            "coupling", Level.WARNING, coupling.source, message, f"{place.file} {place.text}"
        )
    leaders = values[coupling.leader]
    for place in coupling.followers if leaders else ():
        for value in (one for one in values[place] if one not in leaders):
            allowed = " or ".join(dict.fromkeys(leaders))
            message = f"{value} must follow {leaders[0].source}, which has {allowed}"
            message += f": {coupling.reason}" if coupling.reason else ""
            yield Claim("coupling", Level.ERROR, value.source, message, f"{place.text} {value}")


def _values(place: Place, repository: Repository) -> list[Text]:
    expression, values = _expression(place.text), []
    for path in sorted(path for path in repository.paths if matches_path(place.file, path)):
        lines = [one for one in repository.text(path).lines() if not re.match(r"\s*(#|//)", one)]
        text = joined(_under(lines, place.under) if place.under else lines, "\n")
        for found in expression.finditer(text):
            values.append(
                joined((text.group(found, n + 1) for n in range(expression.groups)), ", ")
            )
    return values


def _expression(text: str) -> re.Pattern[str]:
    def plain(part: str) -> str:
        pieces = re.split(r"(\{\}|\{word\}|\s+)", part)
        return "".join(r"\s++" if p.isspace() else _VALUES.get(p) or re.escape(p) for p in pieces)

    first, *rest = map(plain, text.strip().strip("*").split("*"))
    edge = r"(?<!\w)" if re.match(r"\w|\{", text) else ""
    return re.compile(edge + first + "".join(f"(?>.*?{part})" for part in rest))


def _under(lines: list[Text], heading: str) -> Iterator[Text]:
    """The lines that are indented below each line that reads so."""
    outer = None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if outer is not None and (indent > outer or line.isspace()):
            yield line
        else:
            outer = indent if line.strip() == heading.strip() else None
