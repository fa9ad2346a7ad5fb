"""The table of flags. Each rule is written out again here, on sets."""

import itertools

import pytest

from testyard.core.model.request import Selection
from testyard.core.planning.selection import StageSelector
from testyard.features import read_config

CONFIG = """
[template.test]
command = "true"
needs = ["Build"]
skip_when_only = ["docs/**", "*.md"]
[template.cpp]
extends = "test"
backend = "cpp"
skip_when_only = ["docs/**", "*.md", "torch/**"]
[template.multi]
gpus = 4
on_request = true

[[stage]]
name = "Build"
kind = "build"
command = "true"
on_request = true
[[stage]]
name = "A10-Docs"
kind = "sanity"
command = "true"
[[stage]]
name = "A10-PyTorch"
extends = "test"
backend = "pytorch"
[[stage]]
name = "A10-CPP"
extends = "cpp"
[[stage]]
name = "H100-AutoDeploy"
extends = "test"
[[stage]]
name = "H100-4_GPUs-PyTorch"
extends = ["test", "multi"]
backend = "pytorch"
when_changed = ["src/comm/**"]
[[stage]]
name = "H100-PyTorch-DeepSeek-[Post-Merge]"
extends = "test"
backend = "pytorch"
tier = "post_merge"
when_changed = ["torch/deepseek.py"]
[[stage]]
name = "B200-4_GPUs-CPP-Post-Merge"
extends = ["cpp", "multi"]
tier = "post_merge"
"""
DOCS, TORCH, CPP, DEPLOY = "A10-Docs", "A10-PyTorch", "A10-CPP", "H100-AutoDeploy"
MULTI, POST = "H100-4_GPUs-PyTorch", "H100-PyTorch-DeepSeek-[Post-Merge]"
POST_MULTI = "B200-4_GPUs-CPP-Post-Merge"
S, M, P = {DOCS, TORCH, CPP, DEPLOY}, {MULTI}, {POST, POST_MULTI}
FLAGS = {
    "post_merge": True,
    "skip_test": True,
    "add_multi_gpu_test": True,
    "only_multi_gpu_test": True,
    "disable_multi_gpu_test": True,
    "gpu_type": ("H100", "b200"),
    "test_backend": ("CPP",),
    "stage_list": ("*-PyTorch", "*[Post-Merge]"),
    "extra_stage": ("A10-CPP-1",),
}
CHANGES = [
    None,
    ["src/comm/a/b.cu"],
    ["torch/deepseek.py"],
    ["docs/a/b.md", "README.md"],
    ["torch/x.py"],
]


def by_the_table(flags, changed):
    chosen = set(S)
    chosen |= M if changed == CHANGES[1] else set()
    chosen |= {POST} if changed == CHANGES[2] else set()
    chosen |= M | P if "post_merge" in flags else set()
    chosen = {DOCS} if "skip_test" in flags else chosen
    chosen |= M if "add_multi_gpu_test" in flags else set()
    if "only_multi_gpu_test" in flags:
        chosen = {POST_MULTI} if "post_merge" in flags else set(M)
    chosen -= M if "disable_multi_gpu_test" in flags else set()
    chosen -= {DOCS, TORCH, CPP} if "gpu_type" in flags else set()
    chosen -= {TORCH, MULTI, POST} if "test_backend" in flags else set()
    if changed == CHANGES[3]:
        chosen &= {DOCS}
    if changed in (CHANGES[2], CHANGES[4]) and "test_backend" not in flags:
        chosen -= {CPP, POST_MULTI}
    chosen = {TORCH, MULTI, POST} if "stage_list" in flags else chosen
    return chosen | ({CPP} if "extra_stage" in flags else set())


def test_every_combination_of_flags_and_changes_follows_the_table(project):
    project.config(CONFIG)
    config = read_config(project.root)
    no_status = set(FLAGS) - {"post_merge", "add_multi_gpu_test", "extra_stage"}
    for size, changed in itertools.product(range(len(FLAGS) + 1), CHANGES):
        for flags in itertools.combinations(FLAGS, size):
            selection = Selection(**{flag: FLAGS[flag] for flag in flags})
            selector = StageSelector(config, selection, changed, lambda s: s.names_of_shards(1))
            assert set(selector.select()) == by_the_table(flags, changed), (flags, changed)
            assert selection.can_narrow == bool(no_status & set(flags))


@pytest.mark.parametrize(
    ("flags", "stages", "partial"),
    [
        ([], S | {"Build"}, False),
        (["--skip-test"], {DOCS}, True),
        (["--post-merge", "--disable-fail-fast"], S | M | P | {"Build"}, False),
        (["--tier", "post_merge"], S | {POST, "Build"}, False),
        (["--gpu-type", " h100 , B200", "--add-multi-gpu-test"], {DEPLOY, MULTI, "Build"}, True),
        (["--stage-list", r"A10-\*P, A10-Docs"], {CPP, DOCS, "Build"}, True),
    ],
)
def test_flags_reach_the_plan_with_the_stages_needed(project, flags, stages, partial):
    project.config(CONFIG)
    plan = project.plan(*flags)
    assert (set(plan.stages), plan.json["partial"]) == (stages, partial)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--stage-list", "A10-Pytorch"], "Did you mean 'A10-PyTorch'"),
        (["--extra-stage", "A10-CPP, A10-CPP-2"], "'A10-CPP-2' matches no stage"),
        (["--stage-list", "A10-CP?"], "matches no stage"),
        (["--stage-list", " , "], "names nothing"),
        (["--gpu-type", "H10"], "Did you mean 'H100'"),
        (["--test-backend", "torch"], "Did you mean 'pytorch'"),
        (["--tier", "post-merge"], "Did you mean 'post_merge'"),
        (["--only-multi-gpu-test", "--disable-multi-gpu-test"], "holds no stage"),
        (["--waived"], "no test of the selected stages is waived"),
        (["--base", "nowhere"], "is no commit here"),
    ],
)
def test_a_selector_that_matches_nothing_is_wrong_use(project, flags, told):
    project.config(CONFIG)
    answer = project("plan", *flags)
    assert (answer.status, told in answer.stderr) == (2, True), answer


def test_one_shard_can_be_selected_by_its_name(project):
    project.config('[[stage]]\nname = "s"\ntests = ["a.py", "b.py"]\nshard_names = ["s-9", "odd"]')
    assert project.plan().shards == {"s-9": ["a.py"], "odd": ["b.py"]}
    assert project.plan("--stage-list", "odd").shards == {"odd": ["b.py"]}


def test_path_rules_use_what_changed_since_the_merge_base(project):
    project.config(CONFIG.replace('kind = "sanity"', 'kind = "sanity"\nskip_when_only = ["*.md"]'))
    project.write("src/comm/ring.cu", "ring")
    project.commit()
    project.git("branch", "feature")
    project.write("src/comm/on_main.cu", "")
    project.commit()
    project.git("checkout", "feature")
    assert set(project.plan("--base", "main").stages) == S | {"Build"}

    project.write("README.md", "new")
    assert set(project.plan().stages) == S | {"Build"}
    run = project.run("--base", "main")
    assert (run.status, run.json["tests"], run.json["partial"]) == (0, [], False)
    assert "path rules" in run.remarks

    project.git("mv", "src/comm/ring.cu", "ring.md")
    project.commit()
    assert set(project.plan("--base", "main").stages) == S | M | {"Build"}
