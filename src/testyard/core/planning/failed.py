"""Narrows a stage's scopes to the tests that failed last time, for `--lf`.

`steps.py` asks it for each entry. The request holds the failures, from `engine/last_failed.py`.
"""

from collections import defaultdict
from collections.abc import Iterable

from testyard.worker.ids import EVERYTHING, narrowest_of, reach_of, scopes_of, without_variant
from testyard.worker.job import VERIFY


class FailedTests:
    def __init__(self, tests: Iterable[str]) -> None:
        self._tests = tests = list(tests)
        # `verify` judges all the tests of its stage.
        scopes = (EVERYTHING if one == VERIFY else reach_of(without_variant(one)) for one in tests)
        self._scopes = dict.fromkeys(scopes)
        self._inside = defaultdict(list)
        for scope in self._scopes:
            for outer in scopes_of(scope):
                self._inside[outer].append(scope)

    def among(self, names: list[str]) -> list[str]:
        """For tests whose names do not nest."""
        return self._tests if names == [EVERYTHING] else [n for n in names if n in self._tests]

    def within(self, scopes: Iterable[str]) -> list[str]:
        parts: list[str] = []
        for scope in scopes:
            parts += [scope] if narrowest_of(scope, self._scopes) else self._inside.get(scope, ())
        return parts
