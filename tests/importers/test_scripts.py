"""`import scripts`."""

import re
from pathlib import PurePosixPath

import pytest

TWO_GPUS = 'export CUDA_VISIBLE_DEVICES="0,1"\n'
SCRIPTS = {
    "h100/active/L0_quick.sh": TWO_GPUS,
    "h100/active/L0_slow.sh": f"# CI_TIMEOUT=50\n{TWO_GPUS}",
    "h100/active/L1_wide.sh": '# GPU_COUNT=x4\nexport CUDA_VISIBLE_DEVICES="0,1,2,3"\n',
    "h100/active/L1_plain.sh": "CUDA_VISIBLE_DEVICES=0,1 true\n",
    "h100/active/common.sh": "",
    "h100/flaky/L0_shaky.sh": "# CUDA_VISIBLE_DEVICES=0,1,2\nexit 1\n",
    "gb200/active/L2_nightly.sh": 'export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0,1}"\n',
}


@pytest.fixture
def tree(project):
    for name, text in SCRIPTS.items():
        project.write(f"ci/launch_scripts/{name}", text)


def planned(project, *flags):
    """Each script's pool, GPUs and minutes."""
    rows = [
        (PurePosixPath(entry["id"]).stem, (stage["pool"], stage["gpus"], entry["timeout"] / 60))
        for stage in project.plan(*flags).json["stages"]
        for shard in stage["shards"]
        for entry in shard["entries"]
    ]
    assert len(dict(rows)) == len(rows), "a script runs twice"
    return dict(rows)


def test_tiers_timeouts_and_gpus_come_from_the_scripts(project, tree):
    project("import", "scripts", "ci/launch_scripts")
    plain = {"L0_quick": ("h100", 2, 30), "L0_slow": ("h100", 2, 50), "L0_shaky": ("h100", 1, 30)}
    more = {"L1_plain": ("h100", 2, 30), "L1_wide": ("h100", 4, 30)}
    assert planned(project) == plain
    assert planned(project, "--tier", "L1") == plain | more
    assert planned(project, "--tier", "L2") == plain | {"L2_nightly": ("gb200", 2, 30)}


def test_a_first_run_is_divided_by_the_timeouts_and_later_ones_by_history(project):
    minutes = [*[30] * 22, 40, 40, 40, 90]
    for number, timeout in enumerate(minutes):
        project.write(f"ci/L0_{number}.sh", f"# CI_TIMEOUT={timeout}\n" * (timeout != 30))
    project("import", "scripts", "ci")
    shards = project.plan().json["stages"][0]["shards"]
    sums = sorted(sum(one["timeout"] for one in shard["entries"]) / 60 for shard in shards)
    assert (sum(sums), sums) == (870, [*[40] * 3, *[60] * 11, 90])
    assert project.run().status == 0
    assert len(project.plan().shards) == 1


def test_a_script_that_has_only_failed_still_counts_with_its_timeout(project):
    for name in "ab":
        project.write(f"ci/{name}.sh", "# CI_TIMEOUT=50\nexit 1\n")
    project("import", "scripts", "ci")
    assert project.run("--disable-fail-fast").status == 1
    assert len(project.plan().shards) == 2


def test_it_warns_of_collisions_and_of_what_it_left_out(project, tree):
    notes = project("import", "scripts", "ci/launch_scripts").stderr
    assert "CUDA_VISIBLE_DEVICES is set by 4 scripts. Two such scripts on one host collide" in notes
    assert "no tier such as L0_: ci/launch_scripts/h100/active/common.sh" in notes


def test_a_new_script_joins_without_another_import(project, tree):
    project("import", "scripts", "ci/launch_scripts")
    project.write("ci/launch_scripts/h100/active/L0_new.sh", "")
    assert "L0_new" in planned(project)


def test_a_new_script_that_fits_no_stage_is_not_lost_silently(project, tree):
    project("import", "scripts", "ci/launch_scripts")
    project.write("ci/launch_scripts/h100/active/L0_new.sh", "# GPU_COUNT=8\n")
    assert "L0_new.sh is unfit on every stage" in project.plan().remarks


def test_a_flaky_script_runs_and_cannot_fail_the_run(project, tree):
    project("import", "scripts", "ci/launch_scripts")
    project.write("site.toml", "[pool.h100]\nsimulated = true\n")
    answer = project.run("--site", "site.toml")
    assert answer.json["verdict"] == "passed"
    assert answer.outcomes["ci/launch_scripts/h100/flaky/L0_shaky.sh"] == "failed"


@pytest.mark.parametrize(
    ("folder", "stages"),
    [
        ("h100", ["h100-L0", "h100-L1", "h100-L1-4_GPUs", "h100-L0-flaky"]),
        ("h100/flaky", ["h100-L0-flaky"]),
    ],
)
def test_a_folder_further_down_keeps_its_meaning(project, tree, folder, stages):
    answer = project("import", "scripts", f"ci/launch_scripts/{folder}", "--json").json
    assert (answer["stages"], answer["pools"]) == (stages, ["h100"])


@pytest.mark.parametrize("folder", [".", "smoke", 'odd [1] "name" *'])
def test_a_flat_folder_runs_on_this_machine(project, folder):
    project.write(f"{folder}/one.sh", "true\n")
    assert project("import", "scripts", folder).status == 0
    assert project.run().by_stage == {("scripts", str(PurePosixPath(folder, "one.sh"))): "passed"}


def test_a_gpu_that_the_table_lacks_still_makes_a_pool(project):
    project.write("ci/mi300x/L0_one.sh", "")
    project("import", "scripts", "ci")
    assert planned(project) == {"L0_one": ("mi300x", 1, 30)}


@pytest.mark.parametrize(
    ("name", "text", "folder", "error"),
    [
        ("ci/notes.md", "", "ci", "ci: there is no *.sh file"),
        ("ci/a.sh", "", "..", "..: it lies outside the project"),
        ("ci/a.sh", "true\n# CI_TIMEOUT=soon\n", "ci", "ci/a.sh:2: CI_TIMEOUT cannot be 'soon'"),
        ("ci/\udcff/a.sh", "", "ci", "a name is not UTF-8 text"),
    ],
    ids=["no script", "outside", "header", "encoding"],
)
def test_wrong_use_writes_nothing(project, name, text, folder, error):
    project.write(name, text)
    answer = project("import", "scripts", folder)
    assert answer.status == 2
    assert error in answer.stderr
    assert not (project.root / "testyard.toml").exists()


def test_what_may_be_a_test_and_is_not_imported_stops_a_run(project):
    for name in ("ci/L0_a.sh", "ci/L0_b.py", "ci/L0_a.yaml", "ci/tool.py", "more/L0_c.sh"):
        project.write(name, "")
    (project.root / "ci/L0_d.sh").symlink_to("gone.sh")
    (project.root / "ci/linked").symlink_to("../more")
    notes = project("import", "scripts", "ci").stderr
    assert re.findall(r"this is done: (\S+)", notes) == ["ci/linked", "ci/L0_b.py", "ci/L0_d.sh"]
    refused = project("run")
    assert (refused.status, "ci/linked is a link" in refused.stderr) == (2, True)
