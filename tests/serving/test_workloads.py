"""A case runs what its config describes, or it does not pass."""

import json

import pytest

ENGINE = """
[engine.mine]
extends = "stand-in"
client = ["sh", "-c", 'echo "$0" > "$TRACE/dataset"; cat "$TRACE/report"', "{dataset}"]
"""


def ask(bench, setting, old="iterations: 5"):
    text = (bench.project.root / "one.yaml").read_text()
    bench.project.write("one.yaml", text.replace(old, f"{old}, {setting}"))


@pytest.fixture
def models(bench, tmp_path, monkeypatch):
    (folder := tmp_path / "models").mkdir()
    monkeypatch.setenv("LLM_MODELS_ROOT", str(folder))
    return folder


def test_a_missing_dataset_fails_the_case_before_its_server_starts(bench, models, monkeypatch):
    project = bench.project
    bench.config(ENGINE + '[[stage]]\nname = "Perf"\nengine = "mine"\nbenchmarks = ["one.yaml"]')
    ask(bench, "dataset_file: chat.json")
    run = project.run()
    assert run.outcomes == {"tp2": "failed"} and not project.notes("server")
    assert (
        f"there is no dataset at {models}/chat.json or chat.json" in run.tests[bench.ID]["reason"]
    )
    with monkeypatch.context() as patch:
        patch.delenv("LLM_MODELS_ROOT")
        assert "nor LLM_MODELS_ROOT is set" in project.run().tests[bench.ID]["reason"]
    (models / "chat.json").touch()
    assert project.run().status == 0
    assert project.notes("dataset") == [f"{models}/chat.json"]


def test_no_other_model_stands_in_for_a_missing_folder(bench, models):
    project = bench.project
    bench.config(
        '[perf.models]\ntiny = "tiny-fp8"\n[[stage]]\nname = "P"\nbenchmarks = ["one.yaml"]'
    )
    (models / "tiny").mkdir()
    assert f"there is no model at {models}/tiny-fp8" in project.run().tests[bench.ID]["reason"]
    (models / "tiny-fp8").mkdir()
    assert project.run().status == 0
    assert json.loads(project.notes("server")[0])["argv"][2] == f"{models}/tiny-fp8"


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("dataset_file: chat.json", "a dataset, which the engine stand-in would ignore"),
        ("dataset_file: <dataset_path>", "asks for a dataset"),
        ("streaming: false", "Use {streaming}"),
        ("use_chat_template: true", "Use {use_chat_template}"),
        ("random_range_ratio: 0.5", "Use {random_range_ratio}"),
        ("backend: openai-chat", "Use {backend}"),
        ("use_nv_sa_benchmark: true", "sets use_nv_sa_benchmark"),
        ("accuracy_config: {enable_accuracy_test: true}", "sets enable_accuracy_test"),
    ],
)
def test_a_load_that_would_not_be_sent_is_refused(bench, setting, said):
    ask(bench, setting)
    plan = bench.project("plan")
    assert plan.status == 2 and said in plan.stderr and "one.yaml:4" in plan.stderr, plan


@pytest.mark.parametrize(
    ("before", "text", "key"),
    [
        ("hardware:", "benchmark: {dataset_file: a.json}\n", "benchmark.dataset_file"),
        ("hardware:", "environment: {model_path: /models/a}\n", "environment.model_path"),
        ("    client_configs:", "    dataset_file: a.json\n", "server_configs.dataset_file"),
        ("name: con2", "dataset_path: a.json, ", "server_configs.client_configs.dataset_path"),
        ("name: con2", "num_prompts: 1000, ", "server_configs.client_configs.num_prompts"),
        ("name: con2", "ignore_eos: false, ", "server_configs.client_configs.ignore_eos"),
        ("hardware:", "benchmark: {multi_round: 8}\n", "benchmark.multi_round"),
        ("hardware:", "request_rate: 2\n", "request_rate"),
        ("    client_configs:", "    model_dir_name: a\n", "server_configs.model_dir_name"),
    ],
)
def test_a_load_or_a_model_that_nothing_would_read_is_refused(bench, before, text, key):
    config = (bench.project.root / "one.yaml").read_text()
    bench.project.write("one.yaml", config.replace(before, text + before))
    plan = bench.project("plan")
    assert plan.status == 2 and f"sets {key}, which nothing reads" in plan.stderr, plan
    line = config.partition(before)[0].count("\n") + 1
    assert f"one.yaml:{line}:" in plan.stderr


def test_an_aggregated_configs_model_folder_must_be_there(bench, models):
    ask(bench, "model_dir_name: tiny-fp8", old="model_name: tiny")
    assert (
        f"there is no model at {models}/tiny-fp8" in bench.project.run().tests[bench.ID]["reason"]
    )


def test_a_draft_model_must_be_below_the_models_root(bench, models):
    config = (bench.project.root / "one.yaml").read_text()
    draft = "    speculative_config: {speculative_model: eagle}\n    client_configs:"
    bench.project.write("one.yaml", config.replace("    client_configs:", draft))
    assert f"no draft model at {models}/eagle" in bench.project.run().tests[bench.ID]["reason"]


def test_a_secret_changes_no_figure_and_hides_no_failed_request(bench, monkeypatch):
    monkeypatch.setenv("WORDS", "Failed requests: 3, of any throughput")
    monkeypatch.setenv("PIN", "2345")
    bench.config('[[stage]]\nname = "P"\nbenchmarks = ["one.yaml"]\nsecrets = ["WORDS", "PIN"]')
    assert bench.run(12345.5).json["comparisons"][0]["value"] == 12345.5
    bench.reports(12345.5, first="Failed requests: 3")
    assert "had 3 of 10" in bench.project.run().tests[bench.ID]["reason"]
