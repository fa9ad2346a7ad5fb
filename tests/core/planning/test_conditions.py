"""Which entries and waivers hold on which pool, and how `which` explains it."""

import pytest

CONFIG = """
    [tests]
    lists = ["ci/*.yml"]
    waivers = "waives.txt"
    [pool.H100]
    gpu = "h100"
    aliases = ["Hopper"]
    [pool.DGX_H100]
    gpu = "NVIDIA H100 80GB HBM3"
    [pool.L40S]
    gpu = "L40S"
    facts = { cpu = "aarch64" }
    [[stage]]
    name = "unit"
    pool = ["H100", "DGX_H100", "L40S"]
    list = "l0"
    backend = "pytorch"
"""
LISTS = """
    version: 0.0.1
    l0:
    - condition:
        terms: &pre {stage: pre_merge, backend: pytorch, unknown_key: anything}
        wildcards: {gpu: ['*H100*', '*b200*']}
      tests:
      - a.py::test_hopper
    - condition:
        ranges: {gpu_memory: {gte: 46068, lte: 46068}, compute_capability: {lte: 8.9}}
        terms: {<<: *pre, supports_fp8: True, system_gpu_count: 1}
      tests:
      - a.py::test_ada
    - condition:
        wildcards: {cpu: x86*}
      tests:
      - a.py::test_x86
      - full:sm90/a.py::test_scoped
    - condition:
        terms: {stage: post_merge}
      tests:
      - a.py::test_later
    - tests:
      - models
    unused:
    - tests: [a.py::test_forgotten]
"""


@pytest.fixture
def tree(project):
    project.config(CONFIG)
    project.write("ci/lists.yml", LISTS)
    project.write("waives.txt", "")
    return project


def test_blocks_match_on_facts_and_a_missing_key_matches(tree):
    hopper = ["a.py::test_hopper", "a.py::test_x86", "a.py::test_scoped", "models"]
    assert tree.plan().shards == {
        "H100-unit-1": hopper,
        "DGX_H100-unit-1": hopper,
        "L40S-unit-1": ["a.py::test_ada", "models"],
    }


def test_a_site_file_overrides_pools_key_by_key(tree, monkeypatch):
    tree.write("site.toml", '[pool.L40S]\ngpu = "B200"')
    monkeypatch.setenv("TESTYARD_SITE", "site.toml")
    assert tree.plan().shards["L40S-unit-1"] == ["a.py::test_hopper", "models"]


@pytest.mark.parametrize(
    ("scope", "stages"),
    [
        ("", ["H100-unit", "DGX_H100-unit", "L40S-unit"]),
        ("full:H100/", ["H100-unit"]),
        ("full:Hopper/", ["H100-unit"]),
        ("full:L40S-unit/", ["L40S-unit"]),
        ("full:sm90/", ["H100-unit", "DGX_H100-unit"]),
        ("full:sm9/", []),
        ("full:h100/", []),
    ],
)
def test_a_waiver_applies_within_its_scope(tree, scope, stages):
    tree.write("waives.txt", f"{scope}models SKIP")
    assert [stage["name"] for stage in tree.plan().json["stages"] if stage["left_out"]] == stages


def test_a_scope_in_another_case_is_named_as_the_cause(tree):
    assert "case counts" not in tree("plan").stdout
    tree.write("waives.txt", "full:H100/a.py::test_x86 SKIP\nfull:l40s/models SKIP")
    tree.write("ci/lists.yml", LISTS.replace("full:sm90", "full:SM89"))
    assert tree.plan().remarks.split(" \n") == [
        "waives.txt:2: full:l40s/ does not apply, since case counts; write full:L40S/",
        "ci/lists.yml:17: full:SM89/ does not apply, since case counts; write full:sm89/ ",
    ]


def test_a_term_names_a_gpu_in_any_case(tree):
    tree.write("ci/lists.yml", LISTS.replace("{stage: post_merge}", "{gpu: l40s}"))
    assert [name for name, own in tree.plan().shards.items() if "a.py::test_later" in own] == [
        "L40S-unit-1"
    ]


def test_a_stage_that_matches_no_block_is_no_pass(tree):
    tree.config(
        CONFIG
        + '[[stage]]\nname = "empty"\nscripts = ["*.sh"]\n[[stage]]\nname = "ok"\ncommand = "true"'
    )
    assert tree("plan", "--stage-list", "empty").status == 2
    assert tree.run("--stage-list", "empty, ok").status == 3


def test_which_names_the_shard_the_waiver_and_the_condition(tree):
    tree.write("waives.txt", "\n# old\nfull:H100/a.py::test_hopper SKIP (bug 7)")
    assert tree("which", "hopper").stdout == (
        "a.py::test_hopper\n"
        "  runs on DGX_H100-unit (pre_merge) in DGX_H100-unit-1 (ci/lists.yml:7)\n"
        "  waived on H100-unit: bug 7 (waives.txt:2)\n"
        "  not on L40S-unit: needs gpu like *H100* or *b200*, has L40S (ci/lists.yml:5)\n"
        '  /bot run --stage-list "DGX_H100-unit"\n'
    )
    assert "as part of models" in tree("which", "models/test_x.py::test_y").stdout
    assert "no stage uses the list unused" in tree("which", "forgotten").stdout
    assert "It runs on no stage" in tree("which", "test_later").stdout
    unknown = tree("which", "a.py::test_hoppr")
    assert (unknown.status, "Did you mean 'a.py::test_hopper'" in unknown.stderr) == (2, True)
    stage = tree("which", "--stage", "H100-unit-1").stdout
    assert "waived: a.py::test_hopper: bug 7" in stage
    assert "needs stage = post_merge, has pre_merge (ci/lists.yml:19)" in stage


def test_a_missing_or_broken_list_stops_only_the_stages_that_use_it(tree):
    tree.config(CONFIG + '[[stage]]\nname = "other"\nlist = "l1"')
    assert "there is no list 'l1'" in tree("plan").stderr
    tree.write("ci/l1.yml", "l1: [")
    assert "ci/l1.yml:" in tree("plan").stderr
    assert tree.plan("--gpu-type", "L40S").status == 0
    answer = tree("which", "test_ada")
    assert (answer.status, "1 stage could not be read" in answer.stderr) == (0, True)
