"""The gate, with figures that the tests set. `test_on_slurm.py` measures real ones."""

import sqlite3
from datetime import date

import pytest
from msgspec import structs

from testyard.bot.drops import coverage_of, drops
from testyard.core.config.hooks import Baselines
from testyard.core.model.metrics import Limit, PastValue
from testyard.core.model.request import Submission
from testyard.core.model.stage import Pool
from testyard.features import features_of, read_config
from testyard.serving.roles import lay_out
from testyard.serving.thresholds import baseline_of, settings_of, thresholds_of

DAY = 86400
STAGE = '[[stage]]\nname = "Perf"\nbenchmarks = ["one.yaml"]\n'


def states(run):
    return {one["state"] for one in run.json["comparisons"]}


def test_the_baseline_is_the_95th_percentile_of_smoothed_daily_means():
    values = [(0, 99), (0.5, 101), (1, 102), (2, 98), (5, 104)]
    history = [PastValue(0, day * DAY, value, True) for day, value in values]
    baseline = baseline_of(history, "higher")
    assert round(baseline, 3) == 101.283
    assert baseline_of(history, "lower") == 100

    def limit(tolerance, better="higher", baseline=baseline):
        return Limit(metric="", better=better, settings="", tolerance=tolerance, baseline=baseline)

    assert [round(limit(share).worst, 3) for share in (0.1, 0.05)] == [91.155, 96.219]
    assert [limit(0.1, "higher", 100).is_missed_by(v) for v in (90, 89.99)] == [False, True]
    assert [limit(0.1, "lower", 100).is_missed_by(v) for v in (110, 110.01)] == [False, True]


def test_a_regression_fails_before_a_merge_warns_after_and_then_excuses_others(bench):
    project = bench.project
    first = bench.run(100)
    assert (first.status, states(first)) == (0, {"no_baseline"})
    assert "has no baseline" in first.remarks
    for _ in range(2):  # a failure is not kept, so running again does not help
        slow = bench.run(89, "--reuse-test", "--retries=1")
        assert (slow.status, slow.tests[bench.ID]["attempts"]) == (1, 1)
    assert slow.tests[bench.ID]["reason"] == (
        "token_throughput is 89.00 tok/s, 11.0% below its baseline of 100.00, where 10% is allowed"
    )
    assert "-11.0% against 100.00 from 1 earlier local run: regressed" in project("show").stdout

    assert bench.run(200, "--post-merge").status == 0
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.execute(f"UPDATE past_values SET at = at - {DAY}")
    project.commit()
    assert bench.run(170, "--post-merge", "--base=HEAD").status == 1  # not merged, then
    merged = bench.run(170, "--post-merge")
    assert (merged.status, states(merged)) == (0, {"warned"})
    assert "15.0% below its baseline of 200.00, where 5% is allowed" in merged.remarks
    assert bench.run(150).status == 1  # over 10% worse than the base itself
    excused = bench.run(160)
    assert excused.status == 0
    assert f"the base has regressed too, in run {merged.json['run']}" in excused.remarks

    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.execute(f"UPDATE past_values SET at = at - {91 * DAY}")
    assert states(bench.run(1)) == {"no_baseline"}


def test_only_equal_settings_share_a_baseline(bench):
    project, text = bench.project, (bench.project.root / "one.yaml").read_text()
    bench.run(100)
    before = coverage_of(read_config(project.root), date.today())

    def baseline_with(old, new):
        project.write("one.yaml", text.replace(old, new))
        project("plan", "--output", "plan.json")
        lost = drops(before, coverage_of(read_config(project.root), date.today()))
        return '"baseline":100.0' in (project.root / "plan.json").read_text(), lost

    changed = (False, (f"changes the settings, limits or engine of {bench.ID}: Perf",))
    assert baseline_with("    client", "    stream_interval: 2\n    client") == (True, ())
    assert baseline_with("    client", "    max_batch_size: 2\n    client") == changed
    assert baseline_with("iterations: 5", "iterations: 6") == changed
    assert baseline_with("tiny", "large") == changed
    bench.config('[perf.models]\ntiny = "tinier"\n' + STAGE)
    assert baseline_with("", "")[1] == changed[1]

    (case,) = features_of(read_config(project.root)).serving.cases("one.yaml")
    pools = [Pool(name="slurm", executor="slurm", partition=name) for name in "ab"]
    pools += [structs.replace(pool, gpu="H100") for pool in pools]
    a, b, named_a, named_b = (settings_of(case, case.clients[0], "", pool) for pool in pools)
    assert a != b and named_a == named_b


def test_only_a_load_that_testyard_now_sends_differently_loses_its_stored_baseline(project):
    split = """
        metadata: {model_name: tiny}
        hardware: {gpus_per_node: 2, num_ctx_servers: 1, num_gen_servers: 1}
        benchmark: {concurrency_list: 2, multi_round: 5}
        worker_config: {ctx: {}, gen: {tensor_parallel_size: 2, kv_cache_config: {dtype: fp8}}}
        """

    def settings(engine, mode, text=split):
        project.write("split.yaml", text)
        project.config(f'[[stage]]\nname = "P"\nengine = "{engine}"\nbenchmarks = ["split.yaml"]')
        config = read_config(project.root)
        configs, pool = features_of(config).serving, Pool(name="local", gpu="H100", simulated=True)
        (case,) = configs.chosen("split.yaml", mode)
        config.pools[pool.name] = pool
        serving = lay_out(case, configs, engine, Submission())
        found = thresholds_of(case, serving, config.stages[0], configs, Baselines(lambda *_: []))
        return found.limits[0].settings

    # Databases hold these, from when gen_only sent every round and vLLM was not warmed up.
    assert settings("tensorrt-llm", "e2e") == "cd5ad9fc93b4525c8459d58305ab2bf9"
    assert settings("tensorrt-llm", "gen_only") != "1830e7d4f4716ff6c60d56f1d5c76d11"
    assert settings("vllm", "e2e") != "faea234479298b87da911551b5340978"
    options = ("", "max-num-seqs: 8", "kv-cache-dtype: fp8", "enable_expert_parallel: true")
    texts = (split.replace("ctx: {}", f"ctx: {{{option}}}") for option in options)
    assert len({settings("vllm", "e2e", text) for text in texts}) == len(options)


def test_uncommitted_edits_excuse_no_later_regression(bench):
    bench.project.commit()
    bench.run(100, "--post-merge")
    with (bench.project.root / "server.py").open("a") as file:
        file.write("# slower")
    assert states(bench.run(50, "--post-merge")) == {"warned"}
    assert states(bench.run(50)) == {"regressed"}


@pytest.mark.parametrize(("name", "status"), [("Perf", 1), ("Perf-FUNCTIONAL-ONLY", 0)])
def test_stated_limits_hold_in_another_ci_too(bench, name, status):
    project = bench.project
    bench.config(
        f"""
        [[perf.limit]]
        cases = "aggr-one-*"
        metric = "p99_ttft"
        baseline = 7
        before_merge = "2%"
        [[stage]]
        name = "{name}"
        benchmarks = ["one.yaml"]
        """
    )
    project("plan", "--output", "plan.json")
    assert project("run-shard", "plan.json", f"{name}-1", "--output", "out").status == status
    merged = project("merge", "plan.json", "out")
    assert merged.status == status
    assert "p99_ttft is 7.50 ms, 7.1% above its baseline of 7.00, where 2% is" in merged.stdout
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        assert database.execute("SELECT * FROM past_values").fetchall() == []


def test_a_limit_on_a_metric_that_the_case_lacks_is_said_aloud(bench):
    limits = '[[perf.limit]]\nmetric = "al"\n[[perf.limit]]\nmetric = "p99_ttft"\n'
    bench.config(limits + STAGE)
    remarks = bench.run(100).remarks
    assert "does not measure al, so its limit gates nothing" in remarks
    assert "p99_ttft" not in remarks


@pytest.mark.parametrize("name", ["aggr-one-tp2", "aggr_upload-one-tp2"])
def test_so_it_is_for_a_case_that_is_listed_and_targeted_by_its_test_id(bench, name):
    stage = f'[[stage]]\nname = "Perf"\ntests = ["test_perf.py::test_e2e[{name}]"]\n'
    bench.config('[[perf.limit]]\nmetric = "al"\n' + stage)
    said = bench.project("plan", "aggr-one-tp2").stdout
    assert "aggr-one-tp2 does not measure al, so its limit gates nothing" in said


def test_a_regression_stops_the_stages_after_it(bench):
    bench.config(
        """
        [[perf.limit]]
        metric = "token_throughput"
        baseline = 200
        [[stage]]
        name = "Perf"
        benchmarks = ["one.yaml"]
        [[stage]]
        name = "Later"
        command = "true"
        after = ["Perf"]
        """
    )
    assert bench.run(100).by_stage == {("Perf", bench.ID): "failed", ("Later", "Later"): "not_run"}
