"""What a pull request takes away from the testing that its base asks for."""

import contextlib
from collections.abc import Iterator
from datetime import date

from msgspec import Struct

from testyard.catalog.catalog import Catalog
from testyard.model.entry import Entry
from testyard.model.errors import UsageError
from testyard.model.stage import Stage
from testyard.planning.serving.gates import rules_for, settings_of

# Any other key can make a stage test less, or less often. What it lists is compared by entry.
_HARMLESS = {
    *(
        "tests",
        "list",
        "scripts",
        "benchmarks",
        "terms",
        "waivers",
        "after",
        "backend",
        "debug_hold",
    ),
    *("budget", "shards", "shard_names", "durations", "timeout", "import_timeout"),
}


class Coverage(Struct, frozen=True):
    stage: Stage
    entries: frozenset[str] | None  # None: its lists cannot be read
    waived: frozenset[str]
    requirements: frozenset[tuple[str, str]] = frozenset()  # which can make a test unfit
    benchmarks: dict[str, str] = {}  # by id: all that decides its gate


def coverage_of(catalog: Catalog, today: date) -> dict[str, Coverage]:
    found = {stage.name: Coverage(stage, None, frozenset()) for stage in catalog.stages}
    asked = frozenset(
        (tests, repr((one.gpus, one.capabilities, one.backends, one.workers, one.shared)))
        for one in catalog.requirements.all
        for tests in one.tests
    )
    for stage in catalog.stages:
        with contextlib.suppress(UsageError):  # it is reported if the stage is selected
            entries = catalog.entries(stage)
            waived = frozenset(
                line.id
                for line in (*entries, *([] if stage.is_command else catalog.waivers(stage)))
                if (line.skip, line.xfail, line.unstable) != (None, None, None)
                if not line.has_expired(today)
            )
            ids, gates = frozenset(one.id for one in entries), _gates(catalog, stage, entries)
            found[stage.name] = Coverage(stage, ids, waived, asked, gates)
    return found


def _gates(catalog: Catalog, stage: Stage, entries: list[Entry]) -> dict[str, str]:
    """Other settings leave a benchmark without a baseline, and then it cannot fail."""
    shelf, gates = catalog.serving, {}
    for entry in entries:
        if case := shelf.case_of(entry, stage):
            engine, pool = shelf.engine_name(stage), catalog.pool(stage)
            settings = [(c.name, settings_of(case, c, engine, pool)) for c in case.clients]
            rules = rules_for(case, shelf.perf.limit)
            model = shelf.perf.models_root, shelf.model_folders(case)
            gates[entry.id] = repr((settings, rules, shelf.engines[engine], model))
    return gates


def drops(base: dict[str, Coverage], tested: dict[str, Coverage]) -> tuple[str, ...]:
    """One line each. A waiver that holds on many stages is told once."""
    stages: dict[str, list[str]] = {}
    for name, before in base.items():
        for what in _losses(before, tested[name]) if name in tested else ["drops the stage"]:
            stages.setdefault(what, []).append(name)
    return tuple(
        f"{what}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for what, names in stages.items()
    )


def _losses(before: Coverage, after: Coverage) -> Iterator[str]:
    for key in Stage.__struct_fields__:
        if key not in _HARMLESS and getattr(before.stage, key) != getattr(after.stage, key):
            yield f"changes {key}"
    if before.entries is None:
        return
    if after.entries is None:
        yield "breaks the lists or waivers"
        return
    if after.entries and not before.entries:
        yield "names its tests, where it ran all that pytest found"
    yield from (f"drops {entry}" for entry in sorted(before.entries - after.entries))
    for tests in sorted({tests for tests, _ in after.requirements - before.requirements}):
        yield f"changes the hardware that {tests} requires"
    for name, gate in before.benchmarks.items():
        if name in after.entries and after.benchmarks.get(name) != gate:
            yield f"changes the settings, limits or engine of {name}"
    yield from (f"waives {entry}" for entry in sorted(after.waived - before.waived))
