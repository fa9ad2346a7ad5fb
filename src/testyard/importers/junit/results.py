"""One result for each test, however often the reports name it, under the id that a run gives."""

import contextlib
import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import structs

from testyard.core.model.metrics import Metric
from testyard.core.model.results import PASSES, Outcome, Result
from testyard.core.model.stage import Stage, as_id
from testyard.importers.junit.reader import Ending, JunitCase, JunitSuite
from testyard.worker.events import Measured
from testyard.worker.masking import Aliases, alias_of, conftests_above
from testyard.worker.metrics import metrics_of

_COLLECTED = (".py", ".rst", ".txt", ".md")  # the others hold doctests
_NOT_COLLECTED = ("collection failure", "collection skipped")
_TEST_MODULE = re.compile(r"test_\w*|\w+_test")
_XDIST_GROUP = re.compile(r"@[^\[\]]*$")
_OWN_PROPERTIES = {"id", "outcome", "attempts"}  # which `--junit` writes
_NOT_TRIED = (Outcome.NOT_RUN, Outcome.REUSED, Outcome.WAIVED, Outcome.UNFIT)


class ModuleFiles:
    """A tree's files, found by the dotted names under which pytest reports them."""

    def __init__(self, paths: Iterable[str], project: str) -> None:
        """`paths` and the `project`'s folder are relative to the repository's top."""
        self.project = project
        self._by_last_name = defaultdict(list)
        for path in paths:
            if path.endswith(_COLLECTED):
                self._by_last_name[_dotted(path).rpartition(".")[2]].append(path)

    def find(self, names: list[str], roots: list[str]) -> str | None:
        """pytest names a file from its own root folder, which is most likely one of `roots`."""
        dotted, paths = ".".join(names), self._by_last_name.get(names[-1], [])
        for root in roots:
            inside = (path for path in paths if root == "." or path.startswith(f"{root}/"))
            for path in inside:
                if _dotted(path.removeprefix(f"{root}/")) == dotted:
                    return path
        # Else its root is another folder, or --junit-prefix has put words before the name.
        ends = [path for path in paths if _dotted(path).endswith(f".{dotted}")]
        ends = ends or [path for path in paths if dotted.endswith(f".{_dotted(path)}")]
        ours = [path for path in ends if path.startswith(f"{roots[0]}/")] or ends
        return ours[0] if len(ours) == 1 else None


class NodeIds:
    """Turns a case's class and name back into the id that a run of the stage would give it."""

    def __init__(self, files: ModuleFiles, stage: Stage) -> None:
        self._files = files
        self._stage = stage
        self._roots = [stage.root, *stage.roots.values()]
        self._nodes: dict[str, str | None] = {}
        self.guessed: set[str] = set()  # files that the tree does not have

    def node_id(self, case: JunitCase) -> str | None:
        """None if pytest did not write the case."""
        is_collector = not case.classname or any(m.message in _NOT_COLLECTED for m in case.marks)
        dotted = _plain_name(case) if is_collector else case.classname
        if dotted not in self._nodes:
            self._nodes[dotted] = self._node(dotted.split("."))
        node = None if case.status else self._nodes[dotted]
        return f"{node}::{_XDIST_GROUP.sub('', case.name)}" if node and not is_collector else node

    def _node(self, names: list[str]) -> str | None:
        project = self._files.project
        roots = [posixpath.normpath(posixpath.join(project, r)) for r in (*self._roots, ".")]
        ends = range(min(len(names), 100), 0, -1)
        for end in ends:
            if path := self._files.find(names[:end], [*roots, "."]):
                return "::".join([self._id_of(posixpath.relpath(path, project)), *names[end:]])
        for end in ends:
            if _TEST_MODULE.fullmatch(names[end - 1]):
                self.guessed.add(path := "/".join(names[:end]) + ".py")
                return "::".join([path, *names[end:]])
        return None

    def _id_of(self, path: str) -> str:
        ids = {root: as_id(path, root) for root in reversed(self._roots)}
        own = (test for root, test in ids.items() if self._stage.root_of_test(test) == root)
        return next(own, ids[self._stage.root])


def _plain_name(case: JunitCase) -> str:
    """As GoogleTest's filter takes it. CTest gives a test's name twice."""
    return ".".join(dict.fromkeys(filter(None, (case.classname, case.name))))


def _dotted(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")


def results_of(suites: Iterable[JunitSuite], stage: str, ids: NodeIds) -> list[Result]:
    """A test that a later suite has again was retried, as when a CI runs a shard once more."""
    results: dict[str, Result] = {}
    for suite in sorted(suites, key=lambda one: one.began or 0):
        for test, result in _of_suite(suite, stage, ids).items():
            results[test] = _retried(results[test], result) if test in results else result
    return list(results.values())


def _of_suite(suite: JunitSuite, stage: str, ids: NodeIds) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for case in suite.cases:
        is_ours = case.properties.keys() >= _OWN_PROPERTIES
        node = case.properties["id"] if is_ours else ids.node_id(case)
        result = _result(case, node or _plain_name(case), stage, is_ours)
        if before := results.get(result.id):
            if node and before.outcome in PASSES:
                # pytest-rerunfailures leaves a case that looks like a pass for each failed try.
                result = _retried(structs.replace(before, outcome=Outcome.FAILED), result)
            else:
                result = _joined(before, result)
        results[result.id] = result
    return results


def _result(case: JunitCase, test: str, stage: str, is_ours: bool) -> Result:
    others = [mark for mark in case.marks if mark.is_other_try]
    outcome, told = _ending(case, others)
    attempts, properties = (outcome not in _NOT_TRIED) + len(others), case.properties
    if is_ours:
        with contextlib.suppress(ValueError):
            outcome, attempts = Outcome(properties["outcome"]), int(properties["attempts"][:6])
        properties = {key: properties[key] for key in properties.keys() - _OWN_PROPERTIES}
    return Result(
        id=test,
        stage=stage,
        outcome=outcome,
        seconds=case.seconds,
        attempts=attempts,
        reason=" ".join((told.message or told.kind).split())[:1000] if told else "",
        detail=told.text.strip() if told and told.tag != "skipped" else "",
        metrics=_metrics(test, properties) if properties else (),
        retried=sum(mark.seconds for mark in others),
    )


def _ending(case: JunitCase, others: list[Ending]) -> tuple[Outcome, Ending | None]:
    failure = next((mark for mark in case.marks if mark.tag in ("failure", "error")), None)
    if failure or case.status == "fail":
        return Outcome.FAILED, failure
    if skip := next((mark for mark in case.marks if mark.tag == "skipped"), None):
        # CTest reports a missing program or a failed fixture as a skip too.
        if case.status == "notrun" and not skip.message.startswith("SKIP_"):
            return Outcome.NOT_RUN, skip
        return Outcome.XFAILED if skip.kind == "pytest.xfail" else Outcome.SKIPPED, skip
    if case.status in ("notrun", "disabled"):
        return Outcome.SKIPPED, Ending("skipped", "", "disabled", 0)
    return (Outcome.FLAKY, others[0]) if others else (Outcome.PASSED, None)


def _metrics(test: str, properties: dict[str, str]) -> tuple[Metric, ...]:
    numbers = []
    for name, text in properties.items():
        with contextlib.suppress(ValueError):
            numbers.append((name, float(text)))
    measured = {one.name: one for one in metrics_of(test, numbers) if isinstance(one, Measured)}
    return tuple(Metric(one.name, one.value, one.unit, one.better) for one in measured.values())


def _retried(first: Result, second: Result) -> Result:
    """Only a pass lifts a failure."""
    last, other = second, first
    if second.outcome not in PASSES and not second.outcome.is_failure and first.attempts:
        last, other = first, second
    if last.outcome is Outcome.PASSED and (other.outcome.is_failure or other.outcome == "flaky"):
        last = structs.replace(
            last, outcome=Outcome.FLAKY, reason=other.reason, detail=other.detail
        )
    retried = first.retried + second.retried + other.seconds
    return structs.replace(last, attempts=first.attempts + second.attempts, retried=retried)


def _joined(first: Result, second: Result) -> Result:
    """Parts of one try: a failure and then its teardown's, or cases that share a name."""
    worse = min(first, second, key=lambda r: (not r.outcome.is_failure, r.outcome not in PASSES))
    return structs.replace(worse, seconds=first.seconds + second.seconds)


def masked(results: list[Result], names: Collection[str], root: Path) -> list[Result]:
    """Masks the secrets in the results, and in their ids as a run would.

    `names` are the variables that hold secrets, and `root` is where ids start.
    """
    aliases = Aliases([(name, os.environ.get(name, "")) for name in sorted(names)])
    if not aliases.mask:
        return results

    @functools.cache
    def public(file: str) -> bytes:
        path = Path(os.path.normpath(root / file))
        if not (path.is_relative_to(root) and path.suffix == ".py"):  # a report may name any path
            return b""
        files = filter(os.path.isfile, (path, *conftests_above(path, root)))
        return aliases.public([file.encode(errors="replace") + b"::"], files)

    def renamed(texts: Sequence[str], files: Sequence[str]) -> list[str]:
        found = [
            aliases.find(text, functools.partial(public, file))
            for text, file in zip(texts, files, strict=True)
        ]
        new, taken = list(texts), set[str]()
        for at in sorted(range(len(new)), key=found.__getitem__):
            new[at] = alias_of(texts[at], found[at], taken.__contains__)
            taken.add(new[at])
        return new

    def of(result: Result, test: str, file: str) -> Result:
        metrics = [one for one in result.metrics if not aliases.is_secret_number(one.value)]
        labels = renamed([one.name for one in metrics], [file] * len(metrics))
        return structs.replace(
            result,
            id=test,
            reason=aliases.mask.text(result.reason),
            detail=aliases.mask.text(result.detail),
            metrics=tuple(
                structs.replace(one, name=label, unit=aliases.mask.text(one.unit))
                for one, label in zip(metrics, labels, strict=True)
            ),
        )

    files = [one.id.partition("::")[0] for one in results]
    return list(map(of, results, renamed([one.id for one in results], files), files))
