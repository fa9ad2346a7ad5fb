"""What earlier runs collected. It may be out of date, so it speaks only where source cannot."""

from testyard.checks.source.settings import Words
from testyard.core.config.hooks import HistoryOf
from testyard.core.model.history import collection_key
from testyard.worker.ids import EVERYTHING, nodes_of, scopes_of
from testyard.worker.job import Suite


class Recall:
    def __init__(self, history_of: HistoryOf) -> None:
        self._history_of = history_of
        self._nodes: dict[tuple[str, str], set[str]] = {}

    def last_collection(self, test: str, hardware: str, root: str, args: Words) -> set[str] | None:
        """The tests, classes and files last found in the narrowest entry that holds the test."""
        members = self._history_of(hardware).members
        suite = Suite(root=root, cwd=root, args=args)
        for scope in scopes_of(test) if members else ():
            if (key := collection_key(suite, scope)) in members:
                if (hardware, key) not in self._nodes:
                    found = {scope for one in members[key] for scope in scopes_of(one)}
                    self._nodes[hardware, key] = found
                return self._nodes[hardware, key]
        return None

    def has_run(self, test: str, hardware: str) -> bool:
        if (hardware, EVERYTHING) not in self._nodes:
            tests = self._history_of(hardware).tests
            self._nodes[hardware, EVERYTHING] = {node for one in tests for node in nodes_of(one)}
        return test in self._nodes[hardware, EVERYTHING]
