"""What the words in a stage's name and the changed paths mean, as templates that stages extend."""

import re
from collections.abc import Iterable

from msgspec import Struct

from testyard.core.model.stage import POST_MERGE
from testyard.importers.config import TomlTable, Values
from testyard.importers.tensorrt_llm.groovy import Item, Script
from testyard.importers.tensorrt_llm.stages import Row, StageRows
from testyard.worker.ids import matches_name

ROOT = "tests/integration/defs"

# For a tree that does not say. Each is a prefix, as in the pipeline.
_MULTI_GPU = [
    "cpp/include/tensorrt_llm/batch_manager/",
    "cpp/include/tensorrt_llm/executor/",
    "cpp/tensorrt_llm/batch_manager/",
    "cpp/tensorrt_llm/executor/",
    "cpp/tensorrt_llm/kernels/communicationKernels/",
    "jenkins/L0_Test.groovy",
    "tensorrt_llm/executor/",
    "tensorrt_llm/llmapi/",
    "tensorrt_llm/serve/",
]
_TAGS_BY_PATH = {
    "tensorrt_llm/_torch/models/modeling_deepseekv3.py": ["-DeepSeek-"],
    "tensorrt_llm/_torch/models/modeling_gpt_oss.py": ["-GptOss-"],
    "cpp/kernels/fmha_v2/": ["-FMHA-"],
}
_GROUPS = {
    "Docs": ["docs/"],
    "PyTorch": ["tensorrt_llm/_torch/", "tests/unittest/_torch/"],
    "Triton": ["triton_backend/", "tests/integration/defs/triton_server/"],
}
# The backends that a change within one group of paths cannot break.
_UNTOUCHED = {
    "PyTorch": ("cpp", "tensorrt", "fmha"),
    "Triton": ("pytorch", "cpp", "tensorrt", "fmha"),
    "FMHA": ("pytorch", "cpp", "tensorrt", "triton"),
}
_WHOLE_NAMES = (".py", ".cpp", ".groovy", ".txt", ".yaml", ".yml")  # but .cu is a prefix of .cuh
_SELECTABLE_BACKENDS = ("PyTorch", "TensorRT", "CPP", "Triton", "FMHA")
_OTHER_BACKENDS = ("AutoDeploy", "Verl", "Generic")
_TRIGGERS = {"DeepSeek": "deepseek", "GptOss": "gpt_oss"}
_ON_DEMAND = "on_demand"
_CLOCK_LOCK = "--enable-gpu-clock-lock"
# What Jenkins does that no config can say, and without which a stage could pass wrongly.
_PACKAGE_SANITY_TODO = (
    "Jenkins builds a wheel, installs it in a bare image, and runs test_pip_install.py and mypy "
    "beside the list. Give each of these stages its image, and do that in setup and verify."
)
_PERF_SANITY_TODO = (
    "Jenkins's baselines are in OpenSearch, and a benchmark without one passes. Accept that until "
    "post-merge runs have made new ones. Tests that stay with pytest, having no config in the "
    "tree, need the OPEN_SEARCH_DB_ variables in env and secrets."
)
_SIDECARS_TODO = (
    "Jenkins starts Redis and a ModelExpress server beside these tests. Provide them, and set "
    "MODEL_EXPRESS_URL in env."
)


class PathRules(Struct, frozen=True):
    """Which changed paths add stages and which drop them, by `jenkins/L0_MergeRequest.groovy`."""

    multi_gpu: list[str]
    tags_by_path: dict[str, list[str]]
    groups: dict[str, list[str]]
    assumed: list[str]  # the variables that the tree does not have

    def adding(self, name: str, multi_gpu: bool = False) -> list[str]:
        """`when_changed` for a stage of this name."""
        tagged = [p for p, tags in self.tags_by_path.items() if any(tag in name for tag in tags)]
        return _patterns([*tagged, *(self.multi_gpu if multi_gpu else ())])

    def dropping(self, backend: str = "") -> list[str]:
        """`skip_when_only` for a stage of this backend."""
        names = ["Docs", *(name for name in _UNTOUCHED if backend in _UNTOUCHED[name])]
        return _patterns(path for name in names for path in self.groups.get(name, ()))


def read_path_rules(text: str, name: str) -> PathRules:
    script = Script(text, name)
    variables = ("relatedFileList", "specialFileToTagMap", "groupFileMap")
    related, tags, groups = (_items(script, variable) for variable in variables)
    paths, by_path, by_group = found = _texts(related), _table(tags), _table(groups)
    assumed = [variable for variable, rule in zip(variables, found, strict=True) if not rule]
    return PathRules(paths or _MULTI_GPU, by_path or _TAGS_BY_PATH, by_group or _GROUPS, assumed)


def _items(script: Script, variable: str) -> list[Item]:
    literals = (one for one in script.assignments(variable) if one.function == "")
    return [item for one in literals for item in script.items(one)]


def _texts(items: list[Item]) -> list[str]:
    return [item.value for item in items if isinstance(item.value, str) and item.value]


def _table(items: list[Item]) -> dict[str, list[str]]:
    return {item.key: _texts(item.items) for item in items if item.key}


def _patterns(prefixes: Iterable[str]) -> list[str]:
    return [one if one.endswith(_WHOLE_NAMES) else f"{one}**" for one in dict.fromkeys(prefixes)]


class Templates:
    """Holds only those that some stage has asked for."""

    def __init__(self, groups: list[StageRows], rules: PathRules, conftest: str) -> None:
        self._groups = groups
        self._rules = rules
        self._conftest = conftest
        self._tables: dict[str, TomlTable] = {}

    @property
    def tables(self) -> list[TomlTable]:
        return [self._tables[name] for name in sorted(self._tables)]

    def of(self, row: Row) -> list[str]:
        found = (
            self._backend(row),
            self._trigger(row),
            self._ray(row),
            self._perf(row),
            self._perf_sanity(row),
            self._sidecars(row),
            self._multi_node(row),
            self._tier(row),
            self._multi_gpu(row),
            self._paths(row),
        )
        return list(filter(None, found))

    def _use(self, name: str, values: Values, comment: str = "") -> str:
        self._tables.setdefault(name, TomlTable(("template", name), values, comment))
        return name

    def _backend(self, row: Row) -> str | None:
        if word := _first_word(row, _SELECTABLE_BACKENDS):
            name = word.lower()
            return self._use(name, {"backend": name, "skip_when_only": self._rules.dropping(name)})
        if word := _first_word(row, _OTHER_BACKENDS):
            comment = "As a term alone, so that --test-backend never drops these stages."
            return self._use(word.lower(), {"terms": {"backend": word.lower()}}, comment)
        if _first_word(row, ("PackageSanityCheck",)):
            return self._use("sanity", {"kind": "sanity", "todo": [_PACKAGE_SANITY_TODO]})
        return None

    def _trigger(self, row: Row) -> str | None:
        word = _first_word(row, tuple(_TRIGGERS))
        return word and self._use(_TRIGGERS[word], {"terms": {"auto_trigger": _TRIGGERS[word]}})

    def _ray(self, row: Row) -> str | None:
        values: Values = {"terms": {"orchestrator": "ray"}, "args": ["--run-ray"]}
        return _first_word(row, ("Ray",)) and self._use("ray", values)

    def _perf(self, row: Row) -> str | None:
        if not _first_word(row, ("Perf",)):
            return None
        suffix = "_pytorch" if "PyTorch" in row.name else ""
        args = ["--perf", "--test-list={list_file}", "--output-dir={output_dir}"]
        args += ["--perf-log-formats=csv", *[_CLOCK_LOCK] * (_CLOCK_LOCK in self._conftest)]
        is_ray = bool(_first_word(row, ("Ray",)))  # whose own args these replace
        baseline = f"{ROOT}/perf/base_perf{suffix}.csv"
        results = "$TESTYARD_OUTPUT_DIR/perf_script_test_results.csv"
        check = f'python3 {ROOT}/perf/sanity_perf_check.py "{results}" {baseline}'
        values: Values = {
            "args": args + ["--run-ray"] * is_ray,
            "verify": f"ls {baseline} && {check}",
        }
        comment = (
            "The conftest generates these tests from the list. Other stages go without "
            "--test-list, which pytest under tests/unittest does not know. The check would pass "
            "without its baseline, so ls comes first."
        )
        return self._use(f"perf{suffix}{'_ray' * is_ray}", values, comment)

    def _perf_sanity(self, row: Row) -> str | None:
        if "PerfSanity" not in row.name or "FUNCTIONAL-ONLY" in row.name:
            return None
        return self._use("perf_sanity", {"todo": [_PERF_SANITY_TODO]})

    def _sidecars(self, row: Row) -> str | None:
        if not (row.sidecars or _first_word(row, ("ModelExpress",))):
            return None
        values: Values = {"env": {"TRTLLM_MX_E2E_REQUIRED": "1"}, "todo": [_SIDECARS_TODO]}
        comment = "The variable makes these tests fail where they would skip themselves."
        return self._use("model_express", values, comment)

    def _multi_node(self, row: Row) -> str | None:
        if row.nodes == 1:
            return None
        values: Values = {
            "launcher": "srun",
            "launcher_args": ["--mpi=pmix"],
            "wrapper": ["trtllm-llmapi-launch"],
            "pytest_ranks": "first",
        }
        comment = "One task a GPU. The wrapper starts pytest on rank 0, and workers on the others."
        return self._use("multi_node", values, comment)

    def _tier(self, row: Row) -> str | None:
        tier = _tier_of(row)
        return tier and self._use(tier, {"tier": tier})

    def _multi_gpu(self, row: Row) -> str | None:
        if not row.is_multi_gpu:
            return None
        if (name := f"multi_gpu_{row.cpu}") in self._tables:
            return name
        after = _single_gpu_patterns(self._groups, row.cpu)
        comment = "After the single-GPU stages of the same architecture, if they are selected."
        values: Values = {"on_request": True, "after": after or None}
        return self._use(name, values, comment if after else "")

    def _paths(self, row: Row) -> str | None:
        """One template for each mix of rules, since a later list replaces an earlier one."""
        multi_gpu = row.is_multi_gpu and not _tier_of(row)
        if not (paths := self._rules.adding(row.name, multi_gpu)):
            return None
        tags = {tag for tags in self._rules.tags_by_path.values() for tag in tags}
        words = sorted(re.sub(r"\W+", "_", tag.strip("-")) for tag in tags if tag in row.name)
        name = "_".join(["paths", *["multi_gpu"] * multi_gpu, *words])
        return self._use(name, {"when_changed": paths})


def _first_word(row: Row, words: tuple[str, ...]) -> str | None:
    return next((word for word in words if f"-{word}-" in row.name), None)


def _tier_of(row: Row) -> str | None:
    """None for the stages of a plain run."""
    if "Post-Merge" in row.name:
        return POST_MERGE
    return _ON_DEMAND if _first_word(row, ("OnDemand",)) else None


def _single_gpu_patterns(groups: list[StageRows], cpu: str) -> list[str]:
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
