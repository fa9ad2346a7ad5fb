"""Which waiver covers what."""

from collections.abc import Iterable
from datetime import date

from testyard.model.entry import Entry
from testyard.worker.ids import nodes_of, scopes_of


def key_of(line: Entry) -> str:
    """A command line is known by its exact text, and anything else by its path."""
    return line.id if line.args else line.paths[0]


def reason_of(waiver: Entry) -> str:
    return f"{waiver.skip or 'no reason given'} ({waiver.source})"


class Waivers:
    """The lines in force on one stage. They match at `::` and `[`; a folder is no prefix."""

    def __init__(self, lines: Iterable[Entry], today: date) -> None:
        self._by_key: dict[str, list[Entry]] = {}
        self._by_scope: dict[str, list[Entry]] = {}
        for line in lines:
            if line.has_expired(today):
                continue
            self._by_key.setdefault(key_of(line), []).append(line)
            for scope in scopes_of(line.paths[0]) if _names_tests(line) else ():
                self._by_scope.setdefault(scope, []).append(line)

    def covering(self, entry: Entry) -> list[Entry]:
        """The lines that speak of all the entry's tests, narrowest and latest first."""
        keys = [entry.id] if entry.args else []
        if len(entry.paths) == 1 and (not entry.args or _is_in_a_file(entry.paths[0])):
            keys += nodes_of(entry.paths[0])
        return [line for key in keys for line in reversed(self._by_key.get(key, ()))]

    def inside(self, scope: str) -> list[Entry]:
        """The lines that speak of tests within the scope, latest first."""
        return self._by_scope.get(scope, [])[::-1]

    def of_test(self, test: str) -> list[Entry]:
        found = (self._by_key.get(node, ()) for node in nodes_of(test))
        return [line for lines in found for line in reversed(lines) if _names_tests(line)]


def _names_tests(line: Entry) -> bool:
    return not line.args and _is_in_a_file(line.paths[0])


def _is_in_a_file(path: str) -> bool:
    return "::" in path or path.endswith(".py")
