"""`import tensorrt-llm` on a tree with Jenkins files."""

import re

import pytest

DEFS = "tests/integration/defs"
LISTS = "tests/integration/test_lists"
MAPS = """
def launchTestJobs(pipeline, testFilter)
{
    // "Name": ["platform", "list", index, count]
    sh "rm -rf **/*.xml"
    x86TestConfigs = [
        "A10-PyTorch-1": ["a10", "l0_all", 1, 2],
        "A10-PyTorch-2": ["a10", "l0_all", 2, 2], // it's slow ] https://example.org
        // "A10-TensorRT-1": ["a10", "l0_all", 1, 1],
        /* "A10-Triton-1": ["a10", "l0_all", 1, 1], */
        'A10-CPP-1': ['a10', 'l0_all', 1, 1],
        "A10-AutoDeploy-1": ["a10", "l0_all", 1, 1],
        "A10-FMHA-Post-Merge-1": ["a10", "l0_all", 1, 1],
    ]
    x86TestConfigs = resize(x86TestConfigs)
    jobs = x86TestConfigs.collectEntries{key, values -> [key, { run("${key}") }]}
    x86SlurmTestConfigs = [
        "DGX_H100-4_GPUs-PyTorch-DeepSeek-1": ["auto:h100", "l0_all", 1, 1, 4],
        "DGX_H100-2_GPUs-PyTorch-Ray-1": ["auto:h100", "l0_all", 1, 1, 2, 1, true, false],
    ]
    SBSATestConfigs = [:]
    SBSASlurmTestConfigs = ["GB10-PyTorch-7": ["spark", "l0_all", 1, 1]]
    multiNodesSBSAConfigs = [
        "GB200-8_GPUs-2_Nodes-PyTorch-1": ["gb200", "l0_all", 1, 1, 8],
    ]
    multiNodesSBSAConfigs += buildStageConfigs(
        "GB200-12_GPUs-3_Nodes-PyTorch-Post-Merge",
        "gb200",
        "l0_all",
        2, // shards
        12,
        3
    )
    // multiNodesSBSAConfigs += buildStageConfigs("GB200-Off", "gb200", "l0_all", 1, 8, 2)
    /*
    multiNodesSBSAConfigs += buildStageConfigs("GB300-Off", "gb300", "l0_all", 1, 8, 2)
    */
    docBuildConfigs = [
        "A10-Build_Docs": [spec, {
            buildDocs(pipeline, config=PLAIN)
        }],
    ]
    docBuildConfigs = [:]
    x86SanityCheckConfigs = [
        "PY312": [
            IMAGE,
            "B200_PCIe",
            true, // reinstall
        ],
    ]
    aarch64SanityCheckConfigs = ["PY312": [IMAGE, "GH200", false]]
}
"""
RULES = """
def specialFileToTagMap = [
    "models/deepseek.py": ["-DeepSeek-"],
    "kernels/fmha/": ["-FMHA-"],
]
def relatedFileList = [
    "kernels/moe",
    // "kernels/old/",
]
def groupFileMap = [
    "Docs": [ // more to come
        "manual/",
    ],
    "PyTorch": ["torch/", "manual/"],
]
"""
SANITY = {"B200_PCIe-PackageSanityCheck-PY312", "GH200-PackageSanityCheck-PY312"}
DOCS = {"A10-Build_Docs"}
SINGLE = {"A10-PyTorch", "A10-CPP", "A10-AutoDeploy", "GB10-PyTorch"} | SANITY | DOCS
DEEPSEEK = "DGX_H100-4_GPUs-PyTorch-DeepSeek"
MULTI = {DEEPSEEK, "DGX_H100-2_GPUs-PyTorch-Ray", "GB200-8_GPUs-2_Nodes-PyTorch"}


def import_maps(project, maps=MAPS, blocks="- tests: [test_a.py::test_1, test_a.py::test_2]"):
    project.write("jenkins/L0_Test.groovy", maps)
    project.write("jenkins/L0_MergeRequest.groovy", RULES)
    project.write(f"{LISTS}/test-db/l0_all.yml", f"l0_all:\n{blocks}\n")
    project.write(f"{LISTS}/test-db/l0_sanity_check.yml", f"l0_sanity_check:\n{blocks}\n")
    return project("import", "tensorrt-llm")


def map_of(*names):
    entries = "".join(f'  "{name}": ["any", "l0_all", 1, 1],\n' for name in names)
    return f"x86TestConfigs = [\n{entries}]\n"


def test_it_reads_the_live_entries_of_every_map(project):
    answer = import_maps(project)
    assert "A10-Build_Docs cannot run until this is done" in answer.stderr
    stages = project.plan("--post-merge").json["stages"]
    assert {s["name"]: (one["gpus"], one["nodes"]) for one in stages for s in one["shards"]} == {
        "A10-PyTorch-1": (1, 1),
        "A10-PyTorch-2": (1, 1),
        "A10-CPP-1": (1, 1),
        "A10-AutoDeploy-1": (1, 1),
        "A10-FMHA-Post-Merge-1": (1, 1),
        "DGX_H100-4_GPUs-PyTorch-DeepSeek-1": (4, 1),
        "DGX_H100-2_GPUs-PyTorch-Ray-1": (2, 1),
        "A10-Build_Docs-1": (1, 1),
        "GB10-PyTorch-7": (1, 1),
        "GB200-8_GPUs-2_Nodes-PyTorch-1": (8, 2),
        "GB200-12_GPUs-3_Nodes-PyTorch-Post-Merge-1": (12, 3),
        "GB200-12_GPUs-3_Nodes-PyTorch-Post-Merge-2": (12, 3),
    } | dict.fromkeys(SANITY, (1, 1))


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ([], SINGLE),
        (["--only-multi-gpu-test"], MULTI),
        (["--skip-test"], SANITY | DOCS),
        (["--test-backend", "cpp"], {"A10-CPP", "A10-AutoDeploy"} | SANITY | DOCS),
        (["--gpu-type", "GB10"], {"GB10-PyTorch"}),
    ],
)
def test_flags_select_as_the_pipeline_does(project, flags, stages):
    import_maps(project)
    assert set(project.plan(*flags).stages) == stages


@pytest.mark.parametrize(
    ("path", "stages"),
    [
        ("kernels/moeGemm/a.cu", SINGLE | MULTI),
        ("kernels/old/a.cu", SINGLE),
        ("kernels/fmha/a.cu", SINGLE | {"A10-FMHA-Post-Merge"}),
        ("models/deepseek.py", SINGLE | {DEEPSEEK}),
        ("torch/a.py", SINGLE - {"A10-CPP"}),
        ("manual/a.md", DOCS),
    ],
)
def test_the_pipelines_path_rules_hold(project, path, stages):
    import_maps(project)
    base = project.commit()
    project.write(path, "")
    project.commit()
    assert set(project.plan("--base", base).stages) == stages


def test_multi_gpu_stages_wait_for_single_gpu_ones_of_their_architecture(project):
    import_maps(project)
    stages = project.plan("--add-multi-gpu-test").json["stages"]
    after = {stage["name"]: set(stage["after"]) for stage in stages}
    arm = {"GB10-PyTorch", "GH200-PackageSanityCheck-PY312"}
    assert after["GB200-8_GPUs-2_Nodes-PyTorch"] == arm
    assert after[DEEPSEEK] == SINGLE - arm


@pytest.mark.parametrize(
    ("stage", "wildcard", "sm"),
    [
        ("A100X-CPP-1", "*a100x*", "sm80"),
        ("DGX_A100-CPP-1", "*a100*", "sm80"),
        ("B200_PCIe-CPP-1", "*b100*", "sm100"),
        ("DGX_B200-CPP-1", "*b200*", "sm100"),
        ("GB10-CPP-1", "*gb10*", "sm121"),
        ("H100_PCIe-CPP-1", "*h100*", "sm90"),
        ("RTX5080-CPP-1", "*5080*", "sm120"),
        ("RTXPro6000D-CPP-1", "*6000*", "sm120"),
    ],
)
def test_a_gpu_type_answers_to_its_own_wildcard_and_waivers(project, stage, wildcard, sm):
    waivers = f"full:{sm}/a.py::waived SKIP\nfull:H100/a.py::own SKIP\n"
    project.write(f"{LISTS}/waives.txt", waivers)
    blocks = (
        f"- {{condition: {{wildcards: {{gpu: '{wildcard}'}}}}, tests: [a.py::own, a.py::waived]}}\n"
        "- {condition: {wildcards: {gpu: ['*a30*', '*gb200*']}}, tests: [a.py::foreign]}"
    )
    import_maps(project, map_of(stage), blocks)
    assert project.plan().shards == {stage: ["a.py::own"]}


def test_cpu_stages_have_no_gpu_and_a_pool_for_each_architecture(project):
    maps = map_of("CPU-Generic-x86-1") + map_of("CPU-Generic-arm-1").replace("x86T", "SBSAT")
    blocks = "".join(
        f"- {{tests: [a.py::{cpu}], condition: {{ranges: {{system_gpu_count: {{lte: 0}}}}, "
        f"terms: {{backend: generic, cpu: {cpu}}}}}}}\n"
        for cpu in ("x86_64", "aarch64")
    )
    import_maps(project, maps, blocks)
    assert project.plan().shards == {
        "CPU-Generic-x86-1": ["a.py::x86_64"],
        "CPU-Generic-arm-1": ["a.py::aarch64"],
    }


def test_an_unknown_gpu_is_told_and_a_site_file_can_describe_it(project):
    project.write(f"{LISTS}/waives.txt", "full:sm130/test_a.py::test_2 SKIP\n")
    assert "The GPU table lacks Z900" in import_maps(project, map_of("Z900-CPP-1")).stderr
    project.write("site.toml", '[pool.Z900]\ncompute_capability = "13.0"\n')
    assert project.plan("--site", "site.toml").shards == {"Z900-CPP-1": ["test_a.py::test_1"]}


def test_what_only_groovy_could_compute_is_told_by_line_and_stops_a_plain_run(project):
    maps = """
    x86TestConfigs = [
        "A10-CPP-1": ["a10", "l0_all", 1, 1],
        "A30-${backend}-1": ["a30", "l0_all", 1, 1],
        "A30-CPP-1": ["a30", "l0_all", 1, 1 + extra],
    ]
    x86TestConfigs += moreStages()
    x86TestConfigs["L4-CPP-1"] = ["l4", "l0_all", 1, 1]
    SBSATestConfigs = loadStages("arm")
    SBSATestConfigs += buildStageConfigs("GB10-CPP", "gb10", "l0_all", shards, 1, 1)
    """
    notes = import_maps(project, maps + 'SBSATestConfigs += ["L4-CPP-1": ["l4", "l", 1, 1, true]]')
    assert re.findall(r"groovy:(\d+) defines stages", notes.stderr) == [*"346789", "10"]
    assert project.plan().stages == ["Not_imported", "A10-CPP"]
    refused = project("run")
    assert (refused.status, "groovy:3 defines stages" in refused.stderr) == (2, True)


MORE = '["A30-CPP-1": ["a30", "l0_all", 1, 1]]'


@pytest.mark.parametrize(
    "line",
    [
        f"SBSATestConfigs = [:] + {MORE}",
        f"x86TestConfigs += [:] + {MORE}",
        "SBSATestConfigs = [:] + moreStages()",
        "x86TestConfigs = x86TestConfigs + moreStages()",
        "x86TestConfigs = moreStages()",
        "x86TestConfigs += (moreStages)",
        "x86SanityCheckConfigs += moreStages()",
        'if (c) { x86TestConfigs["A30-CPP-1"] = entry }',
        f"if (c) x86TestConfigs += {MORE}",
        "if (c) x86TestConfigs.putAll(moreStages())",
        f"newStages = {MORE}",
        'newStages = ["A30-CPP-1": [platform, list, 1, 1]]',
        'newStages = buildStageConfigs("A30-CPP", "a30", "l0_all", 1, 1, 1)',
        'lintJobs = ["CPU-Lint": [spec, { lint() }]]',
        "pipeline.x86TestConfigs = moreStages()",
    ],
)
def test_whatever_looks_like_a_stage_and_is_not_imported_is_a_todo(project, line):
    notes = import_maps(project, map_of("A10-CPP-1") + line).stderr
    assert re.findall(r"groovy:(\d+) defines stages", notes) == ["4"]


def test_what_only_uses_the_maps_is_no_todo(project):
    uses = f"""
    def buildStageConfigs(name, platform, list, count, gpus, nodes) {{
        configs[key] = [platform, list, k, count, gpus, nodes]
    }}
    echo "x86TestConfigs = ${{x86TestConfigs}}" // newStages = {MORE}
    fullSet += x86TestConfigs.keySet()
    sizes = [1, 2, 4, 8] + ["a", "b", "c", "d"]
    """
    assert "Not_imported" not in import_maps(project, MAPS + uses).stderr


def test_a_commented_out_shard_loses_no_test(project):
    answer = import_maps(project, MAPS.replace('"A10-PyTorch-1"', '// "A10-PyTorch-1"'))
    assert "L0_Test.groovy:7: the shards of A10-PyTorch are not a whole set" in answer.stderr
    assert project.plan().shards["A10-PyTorch-2"] == ["test_a.py::test_1", "test_a.py::test_2"]


@pytest.mark.parametrize(
    ("maps", "error"),
    [
        (None, "jenkins/L0_Test.groovy: there is no such file"),
        ("pipeline { }", "jenkins/L0_Test.groovy: no stage map found"),
        (map_of("A10-CPP-1")[:-2], "jenkins/L0_Test.groovy:1: the bracket after x86TestConfigs"),
    ],
)
def test_a_tree_without_usable_maps_is_wrong_use(project, maps, error):
    answer = import_maps(project, maps) if maps else project("import", "tensorrt-llm")
    assert answer.status == 2
    assert error in answer.stderr


def test_the_imported_stages_run_in_both_roots(project):
    project.write(f"{DEFS}/test_a.py", "def test_a(): pass")
    project.write("tests/unittest/test_b.py", "def test_b(): pass")
    import_maps(project, map_of("A10-CPP-1"), "- tests: [test_a.py::test_a, unittest/test_b.py]")
    project.write("site.toml", "[pool.A10]\nsimulated = true\n")
    assert project.run("--site", "site.toml").outcomes == {"test_a": "passed", "test_b": "passed"}


PERF_CONFTEST = """
    def pytest_addoption(parser):
        for name in ("--test-list", "--output-dir", "--perf-log-formats"):
            parser.addoption(name)
        for name in ("--perf", "--run-ray", "--enable-gpu-clock-lock"):
            parser.addoption(name, action="store_true")

    def pytest_generate_tests(metafunc):
        if metafunc.config.getoption("--perf"):
            lines = open(metafunc.config.getoption("--test-list")).read().split()
            metafunc.parametrize("case", [line.split("[")[1][:-1] for line in lines])
"""
PERF_TEST = """
    def test_perf(case, pytestconfig):
        option = pytestconfig.getoption
        assert option("--enable-gpu-clock-lock")
        assert option("--run-ray") == ("Ray" in os.environ["TESTYARD_STAGE"])
        name = f"perf_script_test_results.{option('--perf-log-formats')}"
        with open(os.path.join(option("--output-dir"), name), "w") as file:
            file.write("100")
"""
# Like the original, it passes without a baseline.
PERF_CHECK = """
    measured, base = sys.argv[1:]
    sys.exit(os.path.exists(base) and int(open(measured).read()) < int(open(base).read()))
"""


@pytest.mark.parametrize(
    ("stage", "baseline", "speed", "outcome"),
    [
        ("A10-PyTorch-Perf-1", "base_perf_pytorch.csv", "100", "passed"),
        ("A10-PyTorch-Perf-1", "base_perf_pytorch.csv", "130", "failed"),
        ("A10-PyTorch-Perf-1", "base_perf.csv", "100", "failed"),
        ("A10-TensorRT-Ray-Perf-1", "base_perf.csv", "100", "passed"),
    ],
)
def test_a_perf_stage_is_held_against_its_baseline(project, stage, baseline, speed, outcome):
    project.write(f"{DEFS}/conftest.py", PERF_CONFTEST)
    project.tests(PERF_TEST, f"{DEFS}/test_perf.py")
    project.tests(PERF_CHECK, f"{DEFS}/perf/sanity_perf_check.py")
    project.write(f"{DEFS}/perf/{baseline}", speed)
    import_maps(project, map_of(stage), "- tests: ['test_perf.py::test_perf[big]']")
    project.write("site.toml", "[pool.A10]\nsimulated = true\n")
    run = project.run("--site", "site.toml")
    assert run.outcomes == {"test_perf[big]": "passed", "(verify)": outcome}
    assert run.json["verdict"] == outcome


def test_model_express_is_imported_and_on_demand_only_by_name(project):
    maps = """
    x86TestConfigs = [
        "DGX_H100-2_GPUs-PyTorch-MX-1": ["dgx-h100-x4", "l0_all", 1, 1, 2, true],
        "DGX_H100-2_GPUs-PyTorch-Plain-1": ["dgx-h100-x4", "l0_all", 1, 1, 2, false],
        "DGX_H100-4_GPUs-PyTorch-OnDemand-1": ["dgx-h100-x4", "l0_all", 1, 1, 4],
    ]
    """
    answer = import_maps(project, maps)
    assert "DGX_H100-2_GPUs-PyTorch-MX cannot run until this is done: Jenkins" in answer.stderr
    base = project.commit()
    project.write("kernels/moe/a.cu", "")
    project.commit()
    stages = project.plan("--post-merge", "--base", base).json["stages"]
    assert [(one["gpus"], one["nodes"]) for one in stages] == [(2, 1), (2, 1)]
    assert len(project.plan("--stage-list", "*OnDemand*").stages) == 1


@pytest.mark.parametrize(
    ("stage", "file", "told"),
    [
        ("A10-PyTorch-ModelExpress-1", "", "Redis"),
        ("A10-PyTorch-PerfSanity-1", "", "OpenSearch"),
        ("A10-PackageSanityCheck-PY312", "", "test_pip_install.py"),
        ("A10-CPP-1", "tensorrt_llm/__init__.py", "installs its wheel"),
        ("A10-CPP-1", "jenkins/config/rerun_policy.yml", "retry_under"),
        ("A10-CPP-1", "jenkins/L0_MergeRequest.groovy", "relatedFileList"),
    ],
)
def test_what_could_hide_a_failure_stops_the_stage_at_its_line(project, stage, file, told):
    import_maps(project, map_of(stage))
    if file:
        project.write(file, "")
    imported = project("import", "tensorrt-llm", "--force")
    refused = project("run")
    line = int(re.search(r"testyard.toml:(\d+): the stage .* cannot run", refused.stderr)[1])
    assert (refused.status, told in refused.stderr) == (2, True)
    assert told in (project.root / "testyard.toml").read_text().splitlines()[line - 1]
    assert f"note: testyard.toml:{line}: " in imported.stderr
