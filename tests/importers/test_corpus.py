"""TensorRT-LLM's own stages, lists and waivers."""

import csv
import re
import shutil
from fnmatch import fnmatchcase

import pytest
import yaml
from harness import CORPUS, needs_corpus

from testyard.cli.context import CommandContext

pytestmark = needs_corpus

LISTS = "tests/integration/test_lists"
# What each kind of machine reports, known apart from the importer: name, SM and processor.
MACHINES = {
    "A10": ("a10", "sm86", "x86_64"),
    "A100X": ("a100x", "sm80", "x86_64"),
    "B200_PCIe": ("b100", "sm100", "x86_64"),
    "DGX_A100": ("a100-sxm4", "sm80", "x86_64"),
    "DGX_H100": ("h100 80gb hbm3", "sm90", "x86_64"),
    "GB200": ("gb200", "sm100", "aarch64"),
    "GH200": ("gh200 480gb", "sm90", "aarch64"),
    "L40S": ("l40s", "sm89", "x86_64"),
}


@pytest.fixture
def rows(project):
    for source in (CORPUS / "tensorrt-llm").rglob("*"):
        if source.is_file():  # one by one, since the corpus may be read-only
            name = source.relative_to(CORPUS / "tensorrt-llm")
            shutil.copyfile(source, project.write(name, ""))
    with open("stages.csv") as file:
        return [row for row in csv.DictReader(file) if row["test_list"]]


@pytest.fixture
def imported(project, rows):
    answer = project("import", "tensorrt-llm", "--stages", "stages.csv")
    assert answer.status == 0, answer
    return answer


def test_every_shard_keeps_its_name_and_its_place_in_the_selections(project, rows, imported):
    tests = "".join(f"  - test_a.py::test_{number}\n" for number in range(12))
    for name in {row["test_list"] for row in rows}:
        project.write(f"{LISTS}/test-db/{name}.yml", f"{name}:\n- tests:\n{tests}")
    assert len(project.plan().shards) == 45
    assert len(project.plan("--add-multi-gpu-test").shards) == 75
    names = ["A10-Build_Docs-1", *(row["stage"] for row in rows)]
    assert sorted(project.plan("--post-merge").shards) == sorted(names)
    assert len(rows) == 223


def test_multi_node_stages_have_their_ranks_and_perf_stages_their_check(project, imported):
    stages = CommandContext().config.stages
    launched = [one for one in stages if one.launcher and one.wrapper and one.ranks is None]
    assert launched == [one for one in stages if one.nodes > 1]
    assert len(launched) == 23
    assert [one.name for one in stages if one.verify] == ["H100_PCIe-PyTorch-Perf"]


def test_it_tells_of_the_lists_that_are_missing_and_the_stages_that_are_empty(imported):
    assert "The tree lacks 41 lists" in imported.stderr
    assert "matches 5 stages: DGX_H100-2_GPUs-PyTorch-GptOss" in imported.stderr


def test_which_works_although_most_lists_are_missing(project, imported):
    answer = project("which", "test_workers_conditional_disaggregation_deepseek_v3_lite_bf16")
    assert answer.status == 0
    assert "DGX_H100-" in answer.stdout


def facts_of(row):
    name = row["stage"]
    gpu, _, cpu = MACHINES[name.split("-")[0]]
    facts = {"gpu": gpu, "cpu": cpu, "system_gpu_count": int(row["gpu_count"])}
    facts["stage"] = "post_merge" if "Post-Merge" in name else "pre_merge"
    facts["orchestrator"] = "ray" if "-Ray-" in name else "mpi"
    trigger = "deepseek" if "-DeepSeek-" in name else "gpt_oss" if "-GptOss-" in name else "others"
    facts["auto_trigger"] = trigger
    if backend := re.search("-(PyTorch|TensorRT|CPP|Triton|FMHA|AutoDeploy)-", name):
        facts["backend"] = backend[1].lower()
    return facts


def holds(kind, wanted, fact):
    if kind == "ranges":
        return wanted["gte"] <= fact <= wanted["lte"]
    if kind == "wildcards":
        return any(
            fnmatchcase(fact, one) for one in ([wanted] if wanted == str(wanted) else wanted)
        )
    return wanted == fact


def listed(project, row):
    facts, name = facts_of(row), row["test_list"]
    blocks = yaml.safe_load((project.root / LISTS / "test-db" / f"{name}.yml").read_text())[name]
    return {
        re.split(",? (?:TIMEOUT|ISOLATION)", line)[0].strip()
        for block in blocks
        if all(
            key not in facts or holds(kind, wanted, facts[key])
            for kind, keys in block["condition"].items()
            for key, wanted in keys.items()
        )
        for line in block["tests"] or ()
    }


def waived(project, row):
    gpu_type = row["stage"].split("-")[0]
    text = (project.root / LISTS / "waives.txt").read_text()
    lines = re.findall(r"^(?:full:([^/]+)/)?(.+?) SKIP", text, re.MULTILINE)
    return {test for scope, test in lines if scope in ("", gpu_type, MACHINES[gpu_type][1])}


def test_each_stage_plans_what_its_list_and_the_waivers_say(project, rows, imported):
    present = {path.stem for path in (project.root / LISTS / "test-db").iterdir()}
    firsts = [row for row in rows if row["test_list"] in present and row["shard_index"] == "1"]
    by_stage = {re.sub(r"-1$", "", row["stage"]): row for row in firsts}
    stages = project.plan("--stage-list", ",".join(by_stage)).json["stages"]
    assert {stage["name"] for stage in stages} == set(by_stage)
    for stage in stages:
        row = by_stage[stage["name"]]
        entries, skipped = listed(project, row), waived(project, row)
        planned = {entry["id"] for shard in stage["shards"] for entry in shard["entries"]}
        assert planned == entries - skipped, stage["name"]
        assert {one["id"] for one in stage["left_out"]} == entries & skipped, stage["name"]
    assert any(stage["left_out"] for stage in stages)
    assert sum(not stage["shards"] for stage in stages) == 5
