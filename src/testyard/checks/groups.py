"""The groups of rules, and running them."""

import gc
from collections.abc import Callable, Iterable, Sequence

from testyard.checks.fit import check_fit
from testyard.checks.lists import check_lists
from testyard.checks.perf import check_perf
from testyard.checks.subject import Subject
from testyard.core.config.catalog import Catalog
from testyard.core.model.diagnostic import Diagnostic
from testyard.core.model.errors import UsageError, suggest
from testyard.features import features_of, read_config


def check_stack(subject: Subject, catalog: Catalog) -> list[Diagnostic]:
    from testyard.core.workspace.views import WorkingTree
    from testyard.stack.rules import diagnostics_of
    from testyard.stack.survey import Survey

    return diagnostics_of(Survey(WorkingTree(subject.root), features_of(catalog).stack))


GROUPS: dict[str, Callable[[Subject, Catalog], Iterable[Diagnostic]]] = {
    "lists": check_lists,
    "fit": check_fit,
    "stack": check_stack,
    "perf": check_perf,
}


def choose_groups(names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in GROUPS:
            raise UsageError(f"there is no group of checks {name!r}", suggest(name, GROUPS))
    return [name for name in GROUPS if name in names or not names]


def run_checks(subject: Subject, groups: Sequence[str]) -> list[Diagnostic]:
    catalog = read_config(subject.root, subject.site)
    gc.disable()  # it would walk the kept outlines over and over, and double the time
    try:
        # Stages that share a line find the same fault in it.
        found = dict.fromkeys(one for name in groups for one in GROUPS[name](subject, catalog))
    finally:
        gc.enable()
    return sorted(found, key=lambda one: (one.source.path, one.source.line, one.rule))
