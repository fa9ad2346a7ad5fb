"""Which changed paths add stages and which drop them, from `jenkins/L0_MergeRequest.groovy`."""

from collections.abc import Iterable

from msgspec import Struct

from testyard.importers.tensorrt_llm.groovy import Item, Script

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


class PathRules(Struct, frozen=True):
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
    found = _texts(related), _table(tags), _table(groups)
    assumed = [variable for variable, rule in zip(variables, found, strict=True) if not rule]
    return PathRules(
        found[0] or _MULTI_GPU, found[1] or _TAGS_BY_PATH, found[2] or _GROUPS, assumed
    )


def _items(script: Script, variable: str) -> list[Item]:
    literals = (one for one in script.assignments(variable) if one.function == "")
    return [item for one in literals for item in script.items(one)]


def _texts(items: list[Item]) -> list[str]:
    return [item.value for item in items if isinstance(item.value, str) and item.value]


def _table(items: list[Item]) -> dict[str, list[str]]:
    return {item.key: _texts(item.items) for item in items if item.key}


def _patterns(prefixes: Iterable[str]) -> list[str]:
    return [one if one.endswith(_WHOLE_NAMES) else f"{one}**" for one in dict.fromkeys(prefixes)]
