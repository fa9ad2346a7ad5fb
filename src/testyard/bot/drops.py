"""What a pull request takes away from the testing that its base asks for."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date

from msgspec import Struct

from testyard.core.config.files import without_bom
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Entry, Pool, Stage
from testyard.core.workspace.checkout import Mirror
from testyard.features import features_of
from testyard.serving.thresholds import rules_for, settings_of

# Any other key can make a stage test less, or less often. What it lists is compared by entry.
_LISTING = ("tests", "list", "scripts", "benchmarks", "terms", "waivers")
_SCHEDULING = ("after", "budget", "shards", "shard_names", "durations")
_OTHERS = ("backend", "debug_hold", "timeout", "import_timeout")
_HARMLESS = {*_LISTING, *_SCHEDULING, *_OTHERS}
# They choose a list's blocks, a waiver's platform and the tests that fit.
_POOL_GPUS = ("gpu", "gpu_memory", "compute_capability", "gpus_per_node", "simulated")
_POOL_FACTS = (*_POOL_GPUS, "facts", "aliases")
_PYTEST_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED_FILES = ("pyproject.toml", "tox.ini", "setup.cfg")
_PYTEST_TABLES = re.compile(r"^\[[^]\n]*pytest.*?(?=^\[|\Z)", re.DOTALL | re.MULTILINE)


class Coverage(Struct, frozen=True):
    stage: Stage
    pool: Pool
    entries: frozenset[str] | None = None  # None: its lists cannot be read
    lines: dict[str, list[Entry]] = {}  # by id: its entries and the waivers in force
    requirements: frozenset[tuple[str, str]] = frozenset()  # which can make a test unfit
    benchmarks: dict[str, str] = {}  # by id: all that decides its gate


def coverage_of(config: ProjectConfig, today: date) -> dict[str, Coverage]:
    found = {stage.name: Coverage(stage, config.pool(stage)) for stage in config.stages}
    asked = frozenset(
        (tests, repr((one.gpus, one.capabilities, one.backends, one.workers, one.shared)))
        for one in features_of(config).requirements.all
        for tests in one.tests
    )
    for stage in config.stages:
        with contextlib.suppress(UsageError):  # it is reported if the stage is selected
            entries = config.entries(stage)
            lines = defaultdict(list)
            for line in (*entries, *(config.waivers(stage) if stage.has_waivers else [])):
                if not line.has_expired(today):
                    lines[line.id].append(line)
            ids, gates = frozenset(one.id for one in entries), _gates(config, stage, entries)
            found[stage.name] = Coverage(stage, config.pool(stage), ids, dict(lines), asked, gates)
    return found


def _gates(config: ProjectConfig, stage: Stage, entries: list[Entry]) -> dict[str, str]:
    """Other settings leave a benchmark without a baseline, and then it cannot fail."""
    configs, gates = features_of(config).serving, {}
    for entry in entries:
        if case := configs.case_of(entry, stage):
            engine, pool = configs.engine_name(stage), config.pool(stage)
            settings = [(c.name, settings_of(case, c, engine, pool)) for c in case.clients]
            rules = rules_for(case, configs.perf.limit)
            model = configs.perf.models_root, configs.model_folders(case)
            gates[entry.id] = repr((settings, rules, configs.engines[engine], model))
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


def configures_pytest(path: str) -> bool:
    return posixpath.basename(path) in (*_PYTEST_FILES, *_SHARED_FILES, "conftest.py")


def changed_options(mirror: Mirror, base: str, commit: str, paths: Sequence[str]) -> Iterator[str]:
    """pytest's own options can leave out any test, as a stage's `args` can."""

    def options(commit: str, path: str) -> list[str]:
        text = without_bom(mirror.read(commit, path) or "")
        return "".join(_PYTEST_TABLES.findall(text)).split()

    for path in paths:
        name = posixpath.basename(path)
        # Even an empty file of pytest's own hides the options in another.
        if name in _PYTEST_FILES or (
            name in _SHARED_FILES and options(base, path) != options(commit, path)
        ):
            yield f"changes pytest's options: {path}"


def _losses(before: Coverage, after: Coverage) -> Iterator[str]:
    for key in Stage.__struct_fields__:
        if key not in _HARMLESS and getattr(before.stage, key) != getattr(after.stage, key):
            yield f"changes {key}"
    if before.stage.pool == after.stage.pool:
        changed = (k for k in _POOL_FACTS if getattr(before.pool, k) != getattr(after.pool, k))
        yield from (f"changes {key} of the pool {after.pool.name}" for key in changed)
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
    for name, lines in sorted(after.lines.items()):
        had, limit = before.lines.get(name, []), after.stage.timeout
        weakened = (what for line in lines for what in _weakenings(had, line, limit))
        yield from (f"{what} {name}" for what in dict.fromkeys(weakened))


def _weakenings(before: list[Entry], line: Entry, timeout: float) -> Iterator[str]:
    """How the line excuses more than those that the base has for the same test."""
    had = [marker for one in before for marker in _markers(one)]
    for marker in _markers(line):
        alike = [one for one in before if {marker, "SKIP"}.intersection(_markers(one))]
        if not alike:
            yield f"changes {had[0]} to {marker} for" if had else "waives"
        elif all((one.until or date.max) < (line.until or date.max) for one in alike):
            yield "prolongs the waiver of"
    if before and line.isolate and not any(one.isolate for one in before):
        yield "isolates"
    is_longer = all((one.timeout or timeout) < (line.timeout or timeout) for one in before)
    if before and is_longer and line.skip is None:
        yield "gives more time to"


def _markers(line: Entry) -> list[str]:
    reasons = {"SKIP": line.skip, "XFAIL": line.xfail, "UNSTABLE": line.unstable}
    return [marker for marker, reason in reasons.items() if reason is not None]
