"""Decides which stages a request selects, by tier, flags, platform and changed paths.

The rules apply in a fixed order, whatever that of the flags. The planner calls this first, and the
bot asks it what the base branch's config would have run.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from testyard.core.config.project import ProjectConfig
from testyard.core.config.reuse import names_a_file
from testyard.core.config.stages import PATH_RULES
from testyard.core.model.errors import UsageError, suggest
from testyard.core.model.patterns import likely_meanings, matches_path, matches_paths
from testyard.core.model.request import Selection
from testyard.core.model.stage import POST_MERGE, PRE_MERGE, Stage, platform_names
from testyard.core.model.units import some_of
from testyard.worker.ids import matches_name


class Choice(Struct, frozen=True):
    reason: str
    shards: frozenset[str] | None = None  # None: all of them


class StageSelector:
    def __init__(
        self,
        config: ProjectConfig,
        flags: Selection,
        changed: Sequence[str] | None,
        shard_names: Callable[[Stage], list[str]],
    ) -> None:
        self._config = config
        self._stages = config.stages
        self._flags = flags
        self._changed = changed or ()
        self._shard_names = shard_names
        self.dropped_by_paths: list[str] = []
        self._in_tiers: dict[str, str] = {}

    def select(self) -> dict[str, Choice]:
        """Without the stages that these need."""
        flags = self._flags
        self._check_values()
        for error in misreadings(self._config, self._changed):
            raise error
        if flags.stage_list:
            chosen = self._named("--stage-list", flags.stage_list, {})
        else:
            reasons = self._in_tiers = self._by_tier()
            stages = [stage for stage in self._stages if stage.name in reasons]
            stages = self._by_paths(list(filter(self._has_wanted_platform, stages)))
            chosen = {stage.name: Choice(reasons[stage.name]) for stage in stages}
        if flags.axis:
            chosen = {s.name: chosen[s.name] for s in self._on_axes() if s.name in chosen}
        return self._named("--extra-stage", flags.extra_stage, chosen)

    def why_not(self, stage: Stage) -> str:
        """Of a stage that `select` has left out."""
        flags = self._flags
        if flags.stage_list:
            return "--stage-list does not name it"
        if stage.name in self.dropped_by_paths:
            return "only paths of its skip_when_only have changed"
        if stage.name in self._in_tiers:
            return "--gpu-type, --test-backend or --axis does not match it"
        is_in_tier = stage.tier.lower() in {PRE_MERGE, *map(str.lower, flags.tier)}
        if not (is_in_tier or (flags.post_merge and stage.tier.lower() == POST_MERGE)):
            return f"its tier is {stage.tier}"
        return "it runs on request" if stage.on_request else "the flags leave it out"

    def _check_values(self) -> None:
        stages, flags = self._stages, self._flags
        platforms = {name for s in stages for name in platform_names(s, self._config.pool(s))}
        for flag, values, known in (
            ("--tier", flags.tier, {PRE_MERGE, *(stage.tier for stage in stages)}),
            ("--gpu-type", flags.gpu_type, platforms),
            ("--test-backend", flags.test_backend, {s.backend for s in stages if s.backend}),
        ):
            for value in values:
                if value.lower() not in map(str.lower, known):
                    raise UsageError(f"{flag} {value!r} matches no stage", suggest(value, known))

    def _on_axes(self) -> list[Stage]:
        """Those that have, on each axis that is named, one of the values that are."""
        known = {one for stage in self._stages for one in stage.axes}
        wanted: dict[str, set[str]] = {}
        for text in self._flags.axis:
            if not (found := {one for one in known if matches_name(text, one)}) or "=" not in text:
                fix = f"Choose from: {some_of(sorted(known), 20)}." if known else ""
                raise UsageError(f"--axis {text!r} matches no stage", fix or "None has a matrix.")
            wanted.setdefault(text.partition("=")[0], set()).update(found)
        return [s for s in self._stages if all(one.intersection(s.axes) for one in wanted.values())]

    def _by_tier(self) -> dict[str, str]:
        flags = self._flags
        tiers = {PRE_MERGE, *map(str.lower, flags.tier)}
        chosen: dict[str, str] = {}

        def add(stages: list[Stage], reason: str) -> None:
            for stage in stages:
                chosen.setdefault(stage.name, reason.format(tier=stage.tier))

        in_tiers = [stage for stage in self._stages if stage.tier.lower() in tiers]
        post = [stage for stage in self._stages if stage.tier.lower() == POST_MERGE]
        multi_gpu = [stage for stage in in_tiers if stage.is_multi_gpu]
        add([stage for stage in in_tiers if not stage.on_request], "tier {tier}")
        add([stage for stage in self._stages if self._is_triggered(stage)], "when_changed")
        if flags.post_merge:
            add([s for s in post if s.is_multi_gpu or not s.on_request] + multi_gpu, "--post-merge")
        if flags.skip_test:
            for stage in self._stages:
                if stage.kind == "test":
                    chosen.pop(stage.name, None)
        if flags.add_multi_gpu_test:
            add(multi_gpu, "--add-multi-gpu-test")
        if flags.only_multi_gpu_test:
            chosen.clear()
            of_tier = post if flags.post_merge else in_tiers
            add([stage for stage in of_tier if stage.is_multi_gpu], "--only-multi-gpu-test")
        for stage in multi_gpu if flags.disable_multi_gpu_test else ():
            chosen.pop(stage.name, None)
        return chosen

    def _is_triggered(self, stage: Stage) -> bool:
        return any(matches_paths(stage.when_changed, p, in_doubt=True) for p in self._changed)

    def _has_wanted_platform(self, stage: Stage) -> bool:
        types = {name.lower() for name in self._flags.gpu_type}
        names = {name.lower() for name in platform_names(stage, self._config.pool(stage))}
        if types and not types & names:
            return False
        backends = {name.lower() for name in self._flags.test_backend}
        return not backends or not stage.backend or stage.backend.lower() in backends

    def _by_paths(self, stages: list[Stage]) -> list[Stage]:
        dropped = list(filter(self._is_untouched, stages))
        tests = (stage for stage in self._stages if stage.kind == "test")
        # Asking for a backend overrules its path rule, unless the change concerns no test at all.
        if self._flags.test_backend and not all(map(self._is_untouched, tests)):
            dropped = [stage for stage in dropped if not stage.backend]
        self.dropped_by_paths = [stage.name for stage in dropped]
        return [stage for stage in stages if stage.name not in self.dropped_by_paths]

    def _is_untouched(self, stage: Stage) -> bool:
        paths, patterns = self._changed, stage.skip_when_only
        return bool(paths) and all(matches_paths(patterns, p, in_doubt=False) for p in paths)

    def _named(
        self, flag: str, patterns: Sequence[str], chosen: dict[str, Choice]
    ) -> dict[str, Choice]:
        for pattern in patterns:
            matched = False
            for stage in self._stages:
                before = chosen.get(stage.name, Choice(flag, frozenset()))
                if matches_name(pattern, stage.name) or matches_name(pattern, stage.base_name):
                    chosen[stage.name], matched = Choice(before.reason), True
                elif shards := self._matching_shards(pattern, stage):
                    union = None if before.shards is None else before.shards | shards
                    chosen[stage.name], matched = Choice(before.reason, union), True
            if not matched:
                names = [stage.name for stage in self._stages]
                names += [n for s in self._stages for n in s.names_of_shards(s.fixed_shards or 0)]
                raise UsageError(f"{flag} {pattern!r} matches no stage", suggest(pattern, names))
        return chosen

    def _matching_shards(self, pattern: str, stage: Stage) -> frozenset[str]:
        names = stage.names_of_shards(stage.fixed_shards or 0)
        if not names and _may_name_a_shard(pattern, stage):
            names = self._shard_names(stage)  # which takes planning it
        return frozenset(name for name in names if matches_name(pattern, name))


def _may_name_a_shard(pattern: str, stage: Stage) -> bool:
    if "*" in pattern:
        return any(matches_name(pattern, name) for name in stage.names_of_shards(200))
    return pattern.rpartition("-")[0] == stage.name


def misreadings(config: ProjectConfig, paths: Sequence[str]) -> Iterator[UsageError]:
    """Finds path rules that match nothing as written, but would match a path if read otherwise.

    Only patterns whose miss would leave a stage out are looked at.
    """
    seen = set()
    for stage in config.stages if paths else ():
        settings = config.definition(stage).settings
        for key in (key for key in PATH_RULES if key in settings):
            for at, text in enumerate(patterns := settings[key].value):
                pattern, adds_tests = text.removeprefix("!"), key == "when_changed"
                if text.startswith("!") == adds_tests or pattern in seen:
                    continue
                seen.add(pattern)
                if any(matches_path(pattern, path) for path in paths):
                    continue
                meant = next(iter(likely_meanings(pattern, paths)), None)
                if meant and not names_a_file(config.root, pattern):
                    source = list(settings[key].sources_of(patterns))[at]
                    message = f"{text!r} in {key} matches no file, and so not {meant[1]}"
                    yield UsageError(message, f"Write {meant[0]}, or remove it.", source)
