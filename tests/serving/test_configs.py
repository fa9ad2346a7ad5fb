"""Reading configs, sizing cases and planning them. Nothing runs."""

import shutil

import pytest
from harness import CORPUS, needs_corpus
from services.machine import A100
from services.slurm import POOLS

REAL = CORPUS / "perf-sanity"
PREFIX = "perf/test_perf_sanity.py::test_e2e"
SPLIT = """
metadata: {model_name: tiny, supported_gpus: [H100]}
hardware: {gpus_per_node: 4, num_ctx_servers: 2, num_gen_servers: 1}
slurm: {numa_bind: true, job_time: 12:00:00, partition: <partition>}
benchmark: {concurrency_list: 4 16, multi_round: 3, output_length: 64, dataset_file: data.json}
worker_config:
  ctx: {tensor_parallel_size: 2, moe_expert_parallel_size: 2}
  gen: {tensor_parallel_size: 3, pipeline_parallel_size: 2}
"""
CARDS = "environment: {{{}_env_var: CUDA_VISIBLE_DEVICES={}}}\nslurm:"


def sizes(answer):
    return [
        (
            [(one["role"], one["count"], one["ranks"], one["nodes"]) for one in case["servers"]],
            case["nodes"],
            case["gpus_held"],
            case["gpus_used"],
            case["requests"],
        )
        for case in answer.json["cases"]
    ]


@needs_corpus
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("aggregated/gb300*", [([("server", 1, 8, 2)], 2, 8, 8, n) for n in (10240, 10240, 384)]),
        ("aggregated/llama*", [([("server", 1, 4, 1)], 1, 8, 4, 5120)] * 2),
        ("disaggregated/gb300*", [([("gen", 1, 32, 8), ("ctx", 1, 4, 1)], 9, 36, 36, 10240)]),
        ("disaggregated/b200*", [([("gen", 1, 8, 1), ("ctx", 1, 4, 1)], 2, 16, 12, 10)]),
        ("disaggregated/*128k8k*", [([("gen", 1, 16, 4), ("ctx", 5, 4, 1)], 9, 36, 36, 2560)]),
    ],
)
def test_real_configs_are_sized_as_their_own_submitter_does(project, pattern, expected):
    (file,) = REAL.glob(pattern)
    assert sizes(project("perf", "plan", "--json", file)) == expected
    if pattern.startswith("dis"):
        (alone,) = sizes(project("perf", "plan", "--json", file, "--benchmark-mode", "ctx_only"))
        assert alone[:2] == ([("server", 1, 4, 1)], 1)


@needs_corpus
def test_check_finds_the_two_faults_that_reviewers_found_in_real_configs(project):
    shutil.copytree(REAL, project.root, dirs_exist_ok=True)
    found = project("check", "--only", "perf", "--json").json["findings"]
    in_gb300 = [(f["rule"], f["line"], f["message"]) for f in found if "/gb300" in f["path"]]
    assert in_gb300 == [
        (
            "missing-setting",
            96,
            "r1_fp4_v2_tep8_mtp3 lacks kv_cache_config.enable_block_reuse, "
            "which every other server sets to false",
        ),
        (
            "duplicate-setting",
            10,
            "slurm.script_file is set as metadata.script_file at line 7 too; keep one",
        ),
    ]


def test_an_id_picks_the_file_and_the_mode(project):
    project.write("perf-sanity/a-b.yaml", SPLIT)
    project.write("other/a-b.yaml", "worker_config: {}")

    def plan(*args):
        return project("perf", "plan", "--json", *args)

    both = [("gen", 1, 6, 2), ("ctx", 2, 2, 1)]
    assert sizes(plan("disagg-e2e-a-b")) == [(both, 4, 16, 10, 60)]
    gen_only = f"{PREFIX}[disagg_upload-gen_only-a-b] TIMEOUT (90)"
    assert sizes(plan("absent.yaml", "--test-list", gen_only)) == [(both, 4, 16, 10, 4)]
    ctx_only = plan(f"{PREFIX}[aggr_upload-ctx_only-a-b]")
    assert sizes(ctx_only) == [([("server", 1, 2, 1)], 1, 4, 2, 60)]
    assert [one["osl"] for one in ctx_only.json["cases"][0]["clients"]] == [1, 1]
    project.write(
        "perf-sanity/a-b.yaml", SPLIT.replace("{conc", "{mode: gen_only_no_context, conc")
    )
    assert sizes(plan("disagg-gen_only-a-b")) == [(both[:1], 2, 8, 6, 4)]
    elsewhere = project.write("../a-z.yaml", SPLIT)
    assert len(sizes(plan(elsewhere, "--test-list", "aggr-ctx_only-a-z"))) == 1
    assert "no serving config for disagg-e2e-a-c" in plan("disagg-e2e-a-c").stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("worker_config", "workers", "a.yaml: this is no serving config"),
        ("gpus_per_node: 4, ", "", "a.yaml:2: hardware.gpus_per_node is missing"),
        ("size: 3", "size: true", "a.yaml:7: worker_config.gen.tensor_parallel_size must be"),
        ("size: 3", "size: 9999", "a.yaml:7: this server has 19,998 ranks"),
        ("4 16", "4 many", "a.yaml:4: benchmark.concurrency_list must be whole numbers"),
        ("  gen:", "\tgen:", "a.yaml:7: not valid YAML"),
        ("slurm:", "environment: {worker_env_var: A=1 ; reboot}\nslurm:", "NAME=VALUE pairs"),
        ("slurm:", CARDS.format("worker", "0"), "a.yaml:3: worker_env_var cannot set CUDA_"),
        ("slurm:", CARDS.format("ctx_worker", ""), "a.yaml:3: ctx_worker_env_var cannot set"),
        ("slurm:", CARDS.format("server", "0"), "a.yaml:3: server_env_var cannot set"),
        ("slurm:", CARDS.format("client", "0"), "a.yaml:3: client_env_var cannot set"),
        ("size: 3", "size: 3, world_size: 2", "a.yaml:7: worker_config.gen.world_size must be 6"),
        ("4 16", "4 16, request_rate: 2", "a.yaml:4: disagg-e2e-a sets benchmark.request_rate"),
        ("slurm:", "loop: &a [*a]\nslurm:", "a.yaml:3: *a stands inside what it names"),
        ("slurm:", "x: !!python/object/apply:os.getpid []\nslurm:", "a.yaml:3: not valid YAML"),
    ],
)
def test_a_bad_config_is_refused_at_its_line(project, old, new, message):
    project.write("a.yaml", SPLIT.replace(old, new))
    answer = project("perf", "plan", "a.yaml")
    assert (answer.status, message in answer.stderr) == (2, True), answer


@pytest.mark.parametrize("pool", ["", "[pool.local]\ngpus_per_node = 2\n"])
def test_a_note_names_this_machines_gpu_if_the_config_is_for_another(bench, machine, pool):
    project, note = bench.project, "aggr-one-tp2 is meant for H100, and runs on A100-80GB"
    project.config(pool + '[[stage]]\nname = "Perf"\nbenchmarks = ["one.yaml"]')
    machine.has(A100, A100)
    assert note in project("perf", "plan", "one.yaml").stderr
    assert note in project("plan").stdout
    machine.has({}, {})
    assert project("perf", "plan", "one.yaml").stderr == ""


def test_each_case_of_a_list_gets_a_job_of_its_own_size_beside_the_pytest_tests(project):
    project.config(
        POOLS
        + """
        [tests]
        root = "defs"
        lists = ["*.txt"]
        waivers = "waives.txt"
        [[stage]]
        name = "Mixed"
        pool = "h100"
        list = "perf"
        """
    )
    project.write("split.yaml", SPLIT)
    project.tests("def test_a(): pass", "defs/test_a.py")
    names = ("disagg_upload-e2e-split", "aggr-ctx_only-split", "disagg-gen_only-split")
    e2e, ctx_only, gen_only = (f"{PREFIX}[{name}]" for name in names)
    project.write("perf.txt", f"test_a.py\n{e2e} TIMEOUT (90)\n{ctx_only}\n{gen_only}")
    project.write("waives.txt", f"{gen_only} SKIP (hangs)")
    plan = project.plan()
    assert plan.shards == {"Mixed-1": ["test_a.py"], "Mixed-2": [e2e], "Mixed-3": [ctx_only]}
    assert plan.json["stages"][0]["shards"][1]["entries"][0]["timeout"] == 5400
    assert [one["id"] for one in plan.json["stages"][0]["left_out"]] == [gen_only]
    rows = project("plan", "--matrix").json["include"]
    assert [(row["nodes"], row["gpus"]) for row in rows] == [(1, 1), (4, 16), (1, 4)]
    for target in (e2e, "disagg-e2e-split"):
        assert project.plan(target).shards == {"Mixed-1": [e2e]}
    assert "Mixed-3" in project("which", "ctx_only").stdout
    assert "stale" not in project("check", "--only", "lists").stdout
    waived = project("perf", "submit", "--dry-run", "split.yaml::gen_only")
    assert "every case is left out: hangs" in waived.stderr


def test_the_batch_script_shows_each_role_with_the_default_engines_commands(project):
    project.write("split.yaml", SPLIT)
    flags = ["--partition=big", "--account=a b", "--job-name=j", "--time=1-2", "--segment"]
    script = project("perf", "submit", "split.yaml", "--mode=gen_only", "--dry-run", *flags).stdout
    assert [line[8:] for line in script.splitlines() if line.startswith("#SBATCH")] == [
        *("--job-name=j", "--nodes=4", "--ntasks-per-node=4", "--gres=gpu:4", "--partition=big"),
        *("--account='a b'", "--time=1560", "--segment=4", "--no-requeue"),
    ]
    assert (
        "gen-0: 6 ranks on nodes 0 to 1\n#     TRTLLM_DISABLE_KV_CACHE_TRANSFER_OVERLAP=1 "
        "TLLM_BENCHMARK_REQ_QUEUES_SIZE=4 trtllm-llmapi-launch numactl -m 0,1 trtllm-serve MODEL "
    ) in script
    assert "ctx-1: 2 ranks on node 3\n#     trtllm-llmapi-launch" in script
    assert "--num-prompts 4 --max-concurrency 4" in script
    vllm = project("perf", "submit", "split.yaml", "--dry-run", "--engine=vllm").stdout
    assert vllm.count("--nnodes 2") == 1 and vllm.count("kv_producer") == 2
    assert not (project.root / ".testyard").exists()


def test_a_batch_script_has_time_for_its_cases_in_turn(project):
    project.write("split.yaml", SPLIT)
    ids = [f"disagg-{mode}-split TIMEOUT (90)" for mode in ("e2e", "gen_only")]
    assert "#SBATCH --time=200\n" in project("perf", "submit", "--dry-run", *ids).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "a case takes 10 GPUs a node, and local has 0"),
        (["--install-mode=wheel"], "no wheel matches build/tensorrt_llm-*.whl"),
        (["--install-mode=source", "--build-wheel"], "would not use the wheel"),
        (["--time=soon"], "--time cannot be 'soon'"),
        (["--test-name=a"], "Use --benchmark-mode"),
        (["--engine=vlm"], "Did you mean 'vllm'?"),
        (["--simulated", "--in-allocation"], "Slurm"),
    ],
)
def test_submit_refuses_what_cannot_work(project, flags, message):
    project.write("split.yaml", SPLIT)
    answer = project("perf", "submit", "split.yaml", *flags)
    assert answer.status == 2 and message in answer.stderr, answer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[engine.vllm]\nclient = ["x", "{isl}", "{ranks}"]', ":2: nothing fills the placeholder"),
        ('[engine.vllm]\nserver = [["x"]]', ":2: ['x'] is neither a word nor a condition"),
        ('[engine.vllm]\nenv = [["?is_gen", "CUDA_VISIBLE_DEVICES=0"]]', ":2: an engine's env"),
        ('[engine.mine]\nserver = ["x"]', ":1: the engine mine has no client command"),
        ('[[perf.limit]]\nmetric = "al"\nbefore_merge = 5', ":3: before_merge must be a percent"),
        ('[[stage]]\nname = "a"\nbenchmarks = ["*.yml"]', ":3: no serving config matches '*.yml'"),
    ],
)
def test_bad_settings_are_refused_at_their_line(project, text, message):
    project.config(text)
    assert f"testyard.toml{message}" in project("plan").stderr


def test_check_has_a_rule_for_each_fault_and_is_silent_on_the_example(example):
    assert example("check", "--json").json["findings"] == []
    example.config(
        POOLS
        + """
        [[perf.limit]]
        cases = "gone*"
        metric = "al"
        [[stage]]
        name = "Perf"
        pool = "h100"
        benchmarks = ["a.yaml", "configs/aggregated.yaml"]
        """
    )
    example.write(
        "a.yaml",
        """
        metadata:
          model_name: <model>
          supported_gpus: [B200]
          gpus_per_node: 4
        hardware:
          gpus_per_node: 8
        slurm: {account: <account>}
        server_configs:
          - &first
            name: a
            tensor_parallel_size: 8
            max_batch_size: 1
            max_batch_size: 2
            client_configs: [{dataset_file: <dataset_file>}]
          - {<<: *first, name: b}
          - {name: c, tensor_parallel_size: 12, client_configs: [{}]}
        """,
    )
    found = example("check", "--only", "perf", "--json").json["findings"]
    assert [(one["path"], one["line"], one["rule"], one["severity"]) for one in found] == [
        ("a.yaml", 2, "unfilled-placeholder", "error"),
        ("a.yaml", 3, "missing-gpu", "error"),
        ("a.yaml", 6, "duplicate-setting", "error"),
        ("a.yaml", 6, "missing-gpu", "error"),
        ("a.yaml", 13, "duplicate-key", "error"),
        ("a.yaml", 16, "missing-setting", "warning"),
        ("a.yaml", 16, "unfilled-node", "warning"),
        ("configs/disaggregated.yaml", 0, "unused-config", "warning"),
        ("testyard.toml", 0, "unmatched-limit", "warning"),
    ]
