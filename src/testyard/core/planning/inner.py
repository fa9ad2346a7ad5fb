"""Says which waivers hold for the tests inside a script or a command.

A waiver names such a test by its own id, for every script, or after the name of one script.
`steps.py` asks here, and the worker gets each mark under the test's path in the project.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from testyard.core.model.history import History, inner_key
from testyard.core.model.stage import Stage, in_project
from testyard.core.planning.waivers import Waivers
from testyard.worker.ids import (
    EVERYTHING,
    file_of,
    inner_id,
    is_within,
    narrowest_of,
    script_of,
    without_script,
)
from testyard.worker.job import Mark, Suite


class InnerWaivers:
    def __init__(self, stage: Stage, waivers: Waivers, history: History) -> None:
        self._stage = stage
        self._history = history
        self._general: list[Mark] = []
        self._of_script: dict[str, list[Mark]] = {}
        for mark in waivers.marks([EVERYTHING], [], False) if stage.sees_inner_tests else ():
            if (mark.waived, mark.xfail) == (None, None):
                continue
            if script := script_of(mark.scope, (stage.name, file_of(mark.scope))):
                test = without_script(mark.scope, script)
                self._of_script.setdefault(script, []).append(dataclasses.replace(mark, scope=test))
            else:
                path = in_project(mark.scope, stage.root_of(mark.scope))
                self._general.append(dataclasses.replace(mark, scope=path))

    def _marks(self, script: str) -> list[Mark]:
        return [*self._of_script.get(script, ()), *self._general]

    def suite(self, script: str, lifted: Sequence[str]) -> Suite | None:
        """`lifted` holds the scopes whose waived tests are to run."""
        if not self._stage.sees_inner_tests:
            return None

        def is_lifted(mark: Mark) -> bool:
            own = inner_id(script, mark.scope)
            return any(is_within(own, one) or is_within(one, own) for one in lifted)

        marks = (one for one in self._marks(script) if one.waived is None or not is_lifted(one))
        return Suite(".", ".", scopes=tuple(lifted), marks=tuple(marks))

    def waived_parts(self, script: str, scopes: Sequence[str]) -> Iterator[str]:
        """Of a waiver that names no script, only history can tell which scripts hold the test."""
        waived = {inner_id(script, m.scope) for m in self._marks(script) if m.waived is not None}
        named = (inner_id(script, mark.scope) for mark in self._of_script.get(script, ()))
        known = self._history.members.get(inner_key(script), ())
        for test in dict.fromkeys((*scopes, *named, *known)):
            if narrowest_of(test, waived) and narrowest_of(test, scopes):
                yield test
