"""Tests that a stage cannot hold, and the waivers that this makes needless."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from testyard.checks.fit.subjects import Listed, Subjects
from testyard.checks.lists.wording import some_of
from testyard.checks.source.settings import option_values
from testyard.core.config.catalog import Catalog
from testyard.core.config.hooks import Misfit
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.features import features_of
from testyard.fit.demand import Demand
from testyard.fit.remedies import other_pools, remedies
from testyard.fit.rules import UnmetRequirement


def unfit(subjects: Subjects) -> Iterator[Diagnostic]:
    """One finding for each line and pool. An error if no run that lists the test can pass."""
    groups: dict[tuple[Source, str, Misfit, bool], list[Listed]] = defaultdict(list)
    for places in subjects.tests.values():
        is_lost = all(one.misfit for one in places)
        for one in places:
            if misfit := one.misfit:
                is_error = is_lost and not one.is_waived and not _may_be_deselected(one)
                groups[one.entry.source, one.listing.stage.pool, misfit, is_error].append(one)
    for (source, _, misfit, is_error), found in groups.items():
        stages = some_of(one.listing.stage.name for one in found)
        where = f"every stage that lists it. On {stages}" if is_error else stages
        message = f"{_tests_are(one.id for one in found)} unfit on {where}: {misfit}"
        message += _advice(subjects.catalog, found[0], misfit)
        yield Diagnostic(
            "unfit", Level.ERROR if is_error else Level.WARNING, source, message, found[0].id
        )


def _tests_are(ids: Iterable[str]) -> str:
    tests = list(dict.fromkeys(ids))
    return f"{some_of(tests)} {'is' if len(tests) == 1 else 'are'}"


def _may_be_deselected(test: Listed) -> bool:
    args = (*test.entry.args, *test.listing.stage.args)
    is_chosen = option_values(args, "-k", "-m") and not test.listing.stage.scripts
    return bool(is_chosen) and test.entry.id != test.id


def _advice(catalog: Catalog, test: Listed, misfit: Misfit) -> str:
    demand = Demand(gpus=test.entry.gpus or 1)
    if isinstance(misfit, UnmetRequirement):
        demand = features_of(catalog).requirements.demand(misfit.requirement)
    gpus = test.listing.fit.gpus
    ways = remedies(demand, gpus, other_pools(catalog.pools, gpus))
    return f". It would fit {', or '.join(ways)}" if ways else ". No pool holds it"


def needless_waivers(subjects: Subjects) -> Iterator[Diagnostic]:
    """Only if all that a waiver keeps out is unfit, on each stage where it does so."""
    kept_out: dict[Source, list[tuple[str, Listed]]] = defaultdict(list)
    for test in subjects.named():
        for one in subjects.listed(test):
            if one.is_waived and one.fate.source:
                kept_out[one.fate.source].append((test, one))
    for source, found in kept_out.items():
        if all(one.misfit for _, one in found):
            stages = some_of(one.listing.stage.name for _, one in found)
            tests = _tests_are(one.id for _, one in found)
            message = f"this waiver is needless: {tests} unfit on {stages}, and so left out"
            if any(all(one.misfit for one in subjects.listed(test)) for test, _ in found):
                message += ". First list it on a stage that holds it, or runs will be incomplete"
            yield Diagnostic("needless-waiver", Level.WARNING, source, message)
