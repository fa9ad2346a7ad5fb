"""Decides which cases of a build are one test, and gives each test an id of its own.

A test's id is its node id or its plain name. Only tests that would share one get more: where they
stand, as in `forward (in conv)`, and failing that a number, as in `forward #2`.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from testyard.importers.junit.node_ids import NodeIds, is_not_collected, plain_name
from testyard.importers.junit.reader import JunitCase, JunitSuite, Place

IN = " (in "
OWN_PROPERTIES = {"id", "outcome", "attempts"}  # which `--junit` writes

Reports = Mapping[Path, Sequence[JunitSuite]]  # of one stage in one build


class NamedCase(NamedTuple):
    id: str
    case: JunitCase
    is_pytests: bool  # which can write several cases for one test


class Session(NamedTuple):
    """One start of a test runner: a report, or one of pytest's suites in a merged report."""

    suites: Sequence[JunitSuite]
    cases: list[NamedCase]


class _Key(NamedTuple):
    """What tells the tests of one session apart."""

    name: str
    place: Place | None  # None if the name is known to be that of one test
    number: int = 1


class _Origin(NamedTuple):
    place: Place
    report: Path


class _Draft(NamedTuple):
    report: Path
    suites: Sequence[JunitSuite]
    cases: list[NamedCase]
    keys: list[_Key]  # of each case


class Namer:
    """Names one stage's tests, build after build. An id that once said where keeps saying it."""

    def __init__(self, stored: Iterable[str] = ()) -> None:
        self._placed = set(stored)
        self._shared = {_stem(test) for test in self._placed}

    def sessions(self, reports: Reports, nodes: NodeIds) -> list[Session]:
        drafts = [one for item in reports.items() for one in _drafts(*item, nodes)]
        firsts = _first_reports(drafts)
        # A name that is known to be one test's is its id, whatever else there is.
        taken = {key.name for draft in drafts for key in draft.keys if key.place is None}
        origins: dict[str, dict[_Origin, None]] = defaultdict(dict)
        for draft, report in zip(drafts, firsts, strict=True):
            for key in draft.keys:
                if key.place is not None:
                    origins[key.name][_Origin(key.place, report)] = None
        names = {name: self._placed_names(name, list(own)) for name, own in origins.items()}
        ids: dict[tuple[_Key, Path], str] = {}
        numbers = Counter[str]()

        def id_of(key: _Key, report: Path) -> str:
            if key.place is None:
                return key.name
            if (key, report) not in ids:
                test = name = names[key.name][_Origin(key.place, report)]
                while test in taken or (test != name and test in names):
                    numbers[name] += 1
                    test = f"{name} #{numbers[name] + 1}"
                taken.add(test)
                ids[key, report] = test
            return ids[key, report]

        return [
            Session(
                draft.suites,
                [
                    one._replace(id=id_of(key, report))
                    for one, key in zip(draft.cases, draft.keys, strict=True)
                ],
            )
            for draft, report in zip(drafts, firsts, strict=True)
        ]

    def _placed_names(self, name: str, origins: list[_Origin]) -> dict[_Origin, str]:
        """Each says as little as tells it from the others, or as much as it has said before."""
        if len(origins) == 1 and _stem(name) not in self._shared:
            return {origins[0]: name}
        chosen = {origins[0]: name} if len(origins) == 1 else {}
        for labels in _labels(origins):
            counts = Counter(labels)
            for origin, label in zip(origins, labels, strict=True):
                placed = f"{name}{IN}{label})" if label else name
                if counts[label] == 1 and (origin not in chosen or placed in self._placed):
                    chosen[origin] = placed
        self._placed.update(one for one in chosen.values() if one != name)
        self._shared.add(_stem(name))
        return {origin: chosen.get(origin, name) for origin in origins}


def has_namesakes(suites: Iterable[JunitSuite]) -> bool:
    names = [plain_name(case) for suite in suites for case in suite.cases]
    return len(set(names)) < len(names)


def is_own(case: JunitCase) -> bool:
    return case.properties.keys() >= OWN_PROPERTIES


def _stem(test: str) -> str:
    return test.partition(IN)[0]


def _labels(origins: list[_Origin]) -> Iterator[list[str]]:
    """Ever longer: the suites from the inside out, then the source file, then the report's path."""
    places = [origin.place for origin in origins]
    for depth in range(1, max(len(place.suites) for place in places) + 1):
        yield [" > ".join(place.suites[-depth:]) for place in places]
    whole = [list(filter(None, (place.file, *place.suites))) for place in places]
    yield [" > ".join(parts) for parts in whole]
    paths = [origin.report.absolute().parts for origin in origins]
    for depth in range(1, max(map(len, paths))):
        ends = ("/".join(path[-depth:]) for path in paths)
        yield [" > ".join([end, *parts]) for end, parts in zip(ends, whole, strict=True)]


def _drafts(report: Path, suites: Sequence[JunitSuite], nodes: NodeIds) -> Iterator[_Draft]:
    others = []
    for suite in suites:
        cases = _named(suite, nodes)
        if any(one.is_pytests for one in cases):
            yield _Draft(report, [suite], cases, _keys(cases, nodes))
        else:
            others.append((suite, cases))
    if others:
        cases = list(itertools.chain.from_iterable(own for _, own in others))
        yield _Draft(report, [suite for suite, _ in others], cases, _keys(cases, nodes))


def _named(suite: JunitSuite, nodes: NodeIds) -> list[NamedCase]:
    found = [None if is_own(case) else nodes.node_id(case) for case in suite.cases]
    classes = defaultdict(set)
    for case, node in zip(suite.cases, found, strict=True):
        if node and case.classname:
            classes[node].add(case.classname)
    named = []
    for case, node in zip(suite.cases, found, strict=True):
        if is_own(case):
            named.append(NamedCase(case.properties["id"], case, True))
        elif node and len(classes.get(node, ())) < 2:  # pytest spells a class in one way
            named.append(NamedCase(node, case, bool(case.classname) or is_not_collected(case)))
        else:
            named.append(NamedCase(plain_name(case), case, False))
    return named


def _keys(cases: list[NamedCase], nodes: NodeIds) -> list[_Key]:
    keys, seen = [], Counter[_Key]()
    for name, case, is_pytests in cases:
        is_sure = is_pytests and (is_own(case) or name.partition("::")[0] not in nodes.guessed)
        key = _Key(name, None if is_sure else case.place)
        if not is_pytests:
            seen[key] += 1
            key = key._replace(number=seen[key])
        keys.append(key)
    return keys


def _first_reports(drafts: list[_Draft]) -> list[Path]:
    """For each session, the report of the one whose tests it ran again, or else its own.

    Two programs can each have a test of one name, in suites of one name. So a session repeats
    another only if that one, and no other, has all of its tests.
    """
    tests = [{key for key in draft.keys if key.place is not None} for draft in drafts]
    reports = [draft.report for draft in drafts]
    holders: dict[_Key, list[int]] = defaultdict(list)
    by_tests: dict[frozenset[_Key], Path] = {}
    for at in sorted(range(len(drafts)), key=lambda at: -len(tests[at])):
        if (own := frozenset(tests[at])) not in by_tests:
            fewest = min((holders[key] for key in own), key=len, default=[])
            wider = list(itertools.islice((one for one in fewest if own <= tests[one]), 2))
            by_tests[own] = reports[wider[0] if len(wider) == 1 else at]
            for key in own if len(wider) != 1 else ():
                holders[key].append(at)
        reports[at] = by_tests[own]
    return reports
