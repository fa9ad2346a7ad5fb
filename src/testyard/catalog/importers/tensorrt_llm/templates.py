"""What the words in a stage's name mean, as templates that the stages extend."""

import re

from testyard.catalog.importers.tensorrt_llm.path_rules import PathRules
from testyard.catalog.importers.tensorrt_llm.rows import Group, Row
from testyard.catalog.importers.writer import Section, Value
from testyard.model.patterns import matches_name
from testyard.model.stage import POST_MERGE

DEFAULT_TERMS = {"auto_trigger": "others", "orchestrator": "mpi"}

_SELECTABLE_BACKENDS = ("PyTorch", "TensorRT", "CPP", "Triton", "FMHA")
_OTHER_BACKENDS = ("AutoDeploy", "Verl", "Generic")
_TRIGGERS = {"DeepSeek": "deepseek", "GptOss": "gpt_oss"}


class Templates:
    """Holds only those that some stage has asked for."""

    def __init__(self, groups: list[Group], rules: PathRules) -> None:
        self._groups = groups
        self._rules = rules
        self._sections: dict[str, Section] = {}

    @property
    def sections(self) -> list[Section]:
        return [self._sections[name] for name in sorted(self._sections)]

    def of(self, row: Row) -> list[str]:
        found = (
            self._backend(row),
            self._trigger(row),
            self._mode(row),
            self._tier(row),
            self._multi_gpu(row),
            self._paths(row),
        )
        return list(filter(None, found))

    def _use(self, name: str, values: dict[str, Value], comment: str = "") -> str:
        self._sections.setdefault(name, Section(("template", name), values, comment))
        return name

    def _backend(self, row: Row) -> str | None:
        if word := _first_word(row, _SELECTABLE_BACKENDS):
            name = word.lower()
            return self._use(name, {"backend": name, "skip_when_only": self._rules.dropping(name)})
        if word := _first_word(row, _OTHER_BACKENDS):
            comment = "As a term alone, so that --test-backend never drops these stages."
            return self._use(word.lower(), {"terms": {"backend": word.lower()}}, comment)
        if _first_word(row, ("PackageSanityCheck",)):
            comment = "TODO: Jenkins runs each in an image of its own, on a freshly built wheel."
            return self._use("sanity", {"kind": "sanity"}, comment)
        return None

    def _trigger(self, row: Row) -> str | None:
        word = _first_word(row, tuple(_TRIGGERS))
        return word and self._use(_TRIGGERS[word], {"terms": {"auto_trigger": _TRIGGERS[word]}})

    def _mode(self, row: Row) -> str | None:
        if _first_word(row, ("Ray",)):
            return self._use("ray", {"terms": {"orchestrator": "ray"}, "args": ["--run-ray"]})
        if _first_word(row, ("Perf",)):
            comment = (
                "The conftest generates these tests from the list. Other stages go without "
                "--test-list, which pytest under tests/unittest does not know."
            )
            return self._use("perf", {"args": ["--perf", "--test-list={list_file}"]}, comment)
        return None

    def _tier(self, row: Row) -> str | None:
        return self._use(POST_MERGE, {"tier": POST_MERGE}) if _is_post_merge(row) else None

    def _multi_gpu(self, row: Row) -> str | None:
        if not row.is_multi_gpu:
            return None
        if (name := f"multi_gpu_{row.cpu}") in self._sections:
            return name
        after = _single_gpu_patterns(self._groups, row.cpu)
        if not after:
            return self._use(name, {"on_request": True})
        comment = "After the single-GPU stages of the same architecture, if they are selected."
        return self._use(name, {"on_request": True, "after": after}, comment)

    def _paths(self, row: Row) -> str | None:
        """One template for each mix of rules, since a later list replaces an earlier one."""
        multi_gpu = row.is_multi_gpu and not _is_post_merge(row)
        if not (paths := self._rules.adding(row.name, multi_gpu)):
            return None
        tags = {tag for tags in self._rules.tags_by_path.values() for tag in tags}
        words = sorted(re.sub(r"\W+", "_", tag.strip("-")) for tag in tags if tag in row.name)
        name = "_".join(["paths", *["multi_gpu"] * multi_gpu, *words])
        return self._use(name, {"when_changed": paths})


def _first_word(row: Row, words: tuple[str, ...]) -> str | None:
    return next((word for word in words if f"-{word}-" in row.name), None)


def _is_post_merge(row: Row) -> bool:
    return "Post-Merge" in row.name


def _single_gpu_patterns(groups: list[Group], cpu: str) -> list[str]:
    """For each single-GPU stage, the shortest prefix of its name that takes in no other kind."""
    wanted = [one for one in groups if one.first.cpu == cpu and not one.first.is_multi_gpu]
    others = [name for one in groups if one not in wanted for name in (one.name, *one.shard_names)]
    patterns = set()
    for group in wanted:
        name = group.first.name
        prefixes = (f"{name[: dash.end()]}*" for dash in re.finditer("-", name))
        fitting = (one for one in prefixes if not any(matches_name(one, n) for n in others))
        patterns.add(next(fitting, name))
    return sorted(patterns)
