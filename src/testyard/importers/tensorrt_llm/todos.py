"""What Jenkins does that no config can be made of, and without which a stage could pass wrongly."""

from collections.abc import Iterator
from pathlib import Path

from testyard.core.model.errors import Source
from testyard.importers.tensorrt_llm.path_rules import PathRules

PACKAGE_SANITY = (
    "Jenkins builds a wheel, installs it in a bare image, and runs test_pip_install.py and mypy "
    "beside the list. Give each of these stages its image, and do that in setup and verify."
)
PERF_SANITY = (
    "Jenkins's baselines are in OpenSearch, and a benchmark without one passes. Accept that until "
    "post-merge runs have made new ones. Tests that stay with pytest, having no config in the "
    "tree, need the OPEN_SEARCH_DB_ variables in env and secrets."
)
SIDECARS = (
    "Jenkins starts Redis and a ModelExpress server beside these tests. Provide them, and set "
    "MODEL_EXPRESS_URL in env."
)
COMMAND = "Jenkins runs a script of its own here, and no test list. Put it in command."

_RERUN_POLICY = "jenkins/config/rerun_policy.yml"


def computed(source: Source) -> str:
    return f"{source} defines stages in a way that was not imported. Add them to this file."


def of_every_stage(root: Path, rules: PathRules, rules_file: str) -> Iterator[str]:
    if (root / "tensorrt_llm").is_dir():
        yield (
            "Jenkins builds this tree and installs its wheel, or the tests would import whichever "
            'tensorrt_llm is there. Add a build stage to needs, with install = "wheel".'
        )
        yield (
            "Some tests skip themselves without Jenkins's models and credentials. Set "
            "LLM_MODELS_ROOT in env, and name those that you use, such as HF_TOKEN, in secrets."
        )
    if rules.assumed and (root / rules_file).exists():
        yield (
            f"{rules_file} does not give {', '.join(rules.assumed)} as plain values. Compare "
            "when_changed and skip_when_only with its path rules."
        )
    if (root / _RERUN_POLICY).exists():
        yield f"Set retries and retry_under for the stages that {_RERUN_POLICY} reruns less."
