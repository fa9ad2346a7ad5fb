"""Starts bisections: from what a user names, or from a slowdown."""

import itertools
import time
from collections.abc import Sequence

from msgspec import structs

from testyard.core.engine.start import Starter
from testyard.core.model.errors import UsageError, suggest
from testyard.core.model.metrics import Direction
from testyard.core.model.stage import Stage, as_id, hardware_of
from testyard.core.workspace.git import commit_of, commits_between, is_ancestor
from testyard.slowdowns import store
from testyard.slowdowns.model import Bisection, Question, SeriesChange, Slowdown
from testyard.slowdowns.sampler import CommitSampler
from testyard.worker.ids import file_of, inner_id, is_within, script_of


def locate(
    sampler: CommitSampler, asked: Question, path: str | None, stage: str | None
) -> list[Question]:
    """The question for each stage that runs its test. `path` is that test within the project."""
    test, commit = asked.test, asked.bad
    with sampler.checkout(commit, stage) as (_, config):
        names = [one.name for one in config.stages]
        if stage and stage not in names:
            raise UsageError(f"there is no stage {stage!r}", suggest(stage, names))
        found = []
        for one in (one for one in config.stages if stage in (None, one.name)):
            hardware = hardware_of(one, config.pool(one))
            inside = _ids_inside(sampler, one, hardware, path or test)
            for name in inside or _ids_in(one, test, path):
                try:
                    if not one.is_command:
                        sampler.plan(config, one, name, asked.request)
                except UsageError:  # the stage does not run it
                    continue
                found.append(structs.replace(asked, test=name, stage=one.name, hardware=hardware))
    if not found:
        denial = f"{stage} does not run" if stage else "no stage runs"
        fix = "See where a test runs with: testyard which TEST"
        if any(one.sees_inner_tests for one in config.stages):
            fix += "\nName a test inside a script as SCRIPT::TEST."
        raise UsageError(f"{denial} {test} at {commit[:10]}", fix)
    return found


def _ids_inside(sampler: CommitSampler, stage: Stage, hardware: str, test: str) -> list[str]:
    """The ids under which history has seen the test inside scripts."""
    known = sampler.starter.history(hardware).tests if stage.sees_inner_tests else ()
    scripts = {file_of(one) for one in known if is_within(one, inner_id(file_of(one), test))}
    ours = (one for one in sorted(scripts) if one == stage.name or not stage.is_command)
    return [inner_id(script, test) for script in ours]


def _ids_in(stage: Stage, test: str, path: str | None) -> list[str]:
    """The ids that the test would have in that stage."""
    if stage.is_command:
        return [test] if stage.name in (test, script_of(test, [stage.name])) else []
    ids = [test]
    if path and not stage.ctest:
        roots = dict.fromkeys((stage.root, *stage.roots.values(), "."))
        ids = [as_id(path, root) for root in roots if stage.root_of_test(as_id(path, root)) == root]
    return [name for name in ids if not name.startswith("../")]


def choose_question(
    starter: Starter,
    slowdowns: Sequence[Slowdown],
    candidates: Sequence[Question],
    has_own_bad: bool,
) -> tuple[Question, int | None]:
    """Picks one stage's question, and completes it from the slowdown that it is about."""
    for slowdown, question in itertools.product(reversed(slowdowns), candidates):
        for change in slowdown.changes if question.symptom != "failure" else ():
            if change.subject != question.subject or change.has_recovered:
                continue
            if not (question.good or question.suspect) and change.good != change.bad:
                bad = question.bad if has_own_bad else change.bad
                question = structs.replace(question, good=change.good, bad=bad)
            older = question.good or f"{question.suspect}^"
            ends = ((older, change.good), (change.bad, question.bad))
            if all(is_ancestor(starter.folder, first, last) for first, last in ends):
                better = question.better or _better(change)
                return structs.replace(question, better=better), slowdown.id
    question = candidates[0]
    if len({one.hardware for one in candidates}) > 1:
        fix = f"Choose with --stage: {', '.join(one.stage for one in candidates)}"
        raise UsageError(
            f"{question.test} runs on several kinds of hardware, or in several cells", fix
        )
    if not (question.good or question.suspect):
        fix = "Name a commit from before the change with --good."
        raise UsageError(f"history shows no step of {question.test} to take a range from", fix)
    return question, None


def question_of_slowdown(starter: Starter, number: int) -> Question:
    with starter.database.read() as connection:
        slowdown = store.get_slowdown(connection, number)
    if slowdown.repository != starter.repository:
        raise UsageError(f"slowdown {number} is of {slowdown.repository}", "Run this in its clone.")
    if not (question := question_about(starter, slowdown)):
        message = f"slowdown {number} has no test that is still slow and a commit to suspect"
        raise UsageError(message, "Name them: testyard bisect TEST --good REV --bad REV")
    return question


def _better(change: SeriesChange) -> Direction:
    return "lower" if change.after > change.before else "higher"


def question_about(starter: Starter, slowdown: Slowdown) -> Question | None:
    """None if no single test shows it, or no commit lies in its range."""
    lasting = (one for one in slowdown.changes if not one.has_recovered and one.good != one.bad)
    for change in sorted(lasting, key=lambda c: (c.good, c.bad) != (slowdown.good, slowdown.bad)):
        subject = change.subject
        test: str | None = subject.name
        if subject.kind == "fixture":
            timings = starter.history(subject.hardware).tests
            users = (name for name in timings if subject.name in timings[name].fixtures)
            test = min(users, key=lambda name: timings[name].seconds or 0, default=None)
        if test:
            return Question(
                test=test,
                stage=subject.stage,
                hardware=subject.hardware,
                good=change.good,
                bad=change.bad,
                symptom="metric" if subject.metric else "duration",
                fixture=subject.name if subject.kind == "fixture" else "",
                metric=subject.metric,
                unit=change.unit,
                better=_better(change),
            )
    return None


def begin(
    starter: Starter,
    question: Question,
    slowdown: int | None,
    afresh: bool = False,
    by_server: bool = False,
) -> Bisection:
    """Takes up an unfinished bisection of the same question, unless told to start `afresh`."""
    commits = _commits(starter, question)
    question = structs.replace(question, good=commits[0])
    with starter.database.write() as connection:
        going = store.find_bisections(connection, repository=starter.repository, has_ended=False)
        for one in reversed(going):
            if not (afresh or one.by_server) and _is_same(one.question, question):
                samples, hours = question.max_samples, question.max_gpu_hours
                limited = structs.replace(one.question, max_samples=samples, max_gpu_hours=hours)
                return store.save_bisection(connection, structs.replace(one, question=limited))
        new = Bisection(
            repository=starter.repository,
            question=question,
            commits=commits,
            slowdown=slowdown,
            created=time.time(),
            by_server=by_server,
        )
        return store.save_bisection(connection, new)


def _commits(starter: Starter, question: Question) -> tuple[str, ...]:
    suspect, bad = question.suspect, question.bad
    if not suspect:
        return commits_between(starter.folder, question.good, bad)
    if not is_ancestor(starter.folder, suspect, bad):
        raise UsageError(f"{bad[:10]} does not hold {suspect[:10]}", "Name a later one with --bad.")
    if not (parent := commit_of(starter.folder, f"{suspect}^")):
        raise UsageError(f"{suspect[:10]} has no parent here, so it cannot be reverted")
    return tuple(dict.fromkeys((parent, suspect, bad)))


def _is_same(stored: Question, asked: Question) -> bool:
    """Apart from the limits, and from what its samples have taught the stored one."""
    keys = ("test", "stage", "hardware", "good", "bad", "suspect", "metric", "request")
    return (
        all(getattr(stored, key) == getattr(asked, key) for key in keys)
        and (asked.symptom == stored.symptom or asked.may_be_failure)
        and asked.fixture in ("", stored.fixture)
        and asked.better in (None, stored.better)
    )
