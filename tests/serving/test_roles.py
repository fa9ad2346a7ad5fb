"""Roles on this machine."""

import json
import signal
import socket

import pytest
import yaml
from harness import wait_for

from testyard.worker.serving.readings import Unusable, read_metrics, read_step_times

SPLIT = """
metadata: {model_name: "$(touch hacked) {port}; x", supported_gpus: [H100]}
hardware: {gpus_per_node: 2, num_ctx_servers: 2, num_gen_servers: 1}
benchmark: {concurrency_list: [2, 5], multi_round: 2}
environment: {worker_env_var: "A=1 B=`id`", gen_worker_env_var: A=2, server_env_var: C=3,
  client_env_var: CUDA_VISIBLE_DEVICES=}
gen_router_config: {type: load}
worker_config:
  ctx: {cuda_graph_config: null, ratio: 1.0e-05}
  gen:
    tensor_parallel_size: 2
    speculative_config: {speculative_model: draft}
"""


def submit(project, *args):
    return project("perf", "submit", "--json", "--install-mode=none", *args)


def test_each_role_has_its_own_devices_port_options_and_log(bench):
    project = bench.project
    project.write("split.yaml", SPLIT)
    bench.config('env = ["CUDA_VISIBLE_DEVICES="]')  # of the engine, and no server heeds it
    (models := project.trace / "it's here").mkdir()
    (models / "draft").mkdir()
    run = submit(project, "split.yaml", f"--llm-models-root={models}")
    assert run.status == 0, run
    names = ("gen-0", "ctx-0", "ctx-1", "front")
    gen, ctx, other, front = roles = [json.loads(project.notes(name)[0]) for name in names]
    assert [one["env"]["CUDA_VISIBLE_DEVICES"] for one in roles] == ["0,1", "2", "3", ""]
    assert [[one["env"].get(name) for name in "ABC"] for one in (gen, ctx, front)] == [
        ["2", "`id`", None],
        ["1", "`id`", None],
        [None, None, "3"],
    ]
    assert gen["argv"][2] == "$(touch hacked) {port}; x"
    assert yaml.safe_load(ctx["config"]) == {"cuda_graph_config": None, "ratio": 1e-05}
    assert yaml.safe_load(gen["config"])["speculative_config"] == {
        "speculative_model": f"{models}/draft"
    }
    urls = [f"127.0.0.1:{one['argv'][0]}" for one in (ctx, other, gen)]
    assert front["argv"][2:] == urls and len({one["argv"][0] for one in roles}) == 4
    assert yaml.safe_load(front["config"]) == {
        "port": int(front["argv"][0]),
        "gen": {"urls": urls[2:], "router": {"type": "load"}},
    }
    metrics = {one["name"]: one for one in run.tests["split.yaml::e2e"]["metrics"]}
    assert len(metrics) == 32
    assert list(metrics["con5/mean_tpot"].values()) == ["con5/mean_tpot", 7.5, "ms", "lower"]
    logs = project("logs", "split.yaml").stdout
    assert all(f"output-{name}.log" in logs for name in (*names, "client-con2", "client-con5"))
    cost = project("costs", "--json").json["total"]
    assert cost["gpu_hours"] == pytest.approx(4 * cost["seconds"] / 3600, abs=1e-6)
    assert not project.processes()


@pytest.mark.parametrize(
    ("first", "outcome", "reason"),
    [
        ("print('no model'); sys.exit(0)", "failed", "server exited with status 0"),
        ("print('no model'); os.read(os.pipe()[0], 1)", "timed_out", "server was not healthy"),
    ],
)
def test_a_server_that_does_not_come_up_is_named_with_its_log(
    bench, monkeypatch, first, outcome, reason
):
    monkeypatch.setenv("FIRST", first)
    if outcome == "timed_out":
        with (bench.project.root / "one.yaml").open("a") as file:
            file.write("slurm: {timeout: 3}")
    result = bench.run(100).tests[bench.ID]
    assert (result["outcome"], result["metrics"]) == (outcome, [])
    assert result["reason"].startswith(reason) and result["detail"].endswith("no model")
    assert not bench.project.processes()


def test_a_failed_request_fails_the_case_and_the_report_says_how_to_repeat_it(bench):
    bench.reports(100, "Successful requests: 9")
    text = bench.project("perf", "submit", "one.yaml", "--install-mode=none").stdout
    assert "client-con2 had 1 of 10 requests fail" in text
    assert "testyard perf submit one.yaml::tp2 --install-mode=none" in text


def test_a_port_that_is_taken_is_not_measured(bench):
    bench.project.write("split.yaml", SPLIT)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = submit(bench.project, "split.yaml", f"--disagg-server-port={port}")
    assert run.status == 1 and f"port {port} is in use" in run.tests["split.yaml::e2e"]["reason"]


def test_cancelling_ends_every_role_and_resuming_runs_the_case_anew(bench, monkeypatch):
    project = bench.project
    monkeypatch.setenv("FIRST", "os.read(os.pipe()[0], 1)")
    process = project.spawn("run", "--json")
    wait_for(lambda: project.notes("server"))
    process.send_signal(signal.SIGINT)
    assert project.finish(process).outcomes == {"tp2": "not_run"}
    assert not project.processes()
    monkeypatch.delenv("FIRST")
    assert project("resume", "--json").outcomes == {"tp2": "passed"}


def test_the_example_times_its_steps_in_gen_only(example, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(example.root / "src"))
    run = submit(example, "disagg-gen_only-disaggregated")
    assert run.status == 0, run
    mean, median = run.json["comparisons"]
    assert mean["metric"] == "mean_gen_worker_per_iter_device_step_time"
    assert (median["better"], 25 < median["value"] < 100) == ("lower", True)


def test_only_a_whole_and_clean_report_is_read():
    def read(text):
        return read_metrics(text, ["token_throughput"], 4)["token_throughput"]

    good = "Output token throughput (tok/s):  5.5  \n"
    assert read(f"Peak output token throughput (tok/s): 9\n{good}{good.replace('5', '6')}") == 5.5
    for bad in ("", "nan", "-1", "1,000.5"):
        with pytest.raises(Unusable, match="printed no number"):
            read(good.replace("5.5", bad) + "12\n")
    for sign in ("Failed requests: 1", "Successful requests: 3", "=!FAILED REQUESTS!="):
        with pytest.raises(Unusable, match="requests fail"):
            read(good + sign)
    with pytest.raises(Unusable, match="2 of 4 requests fail"):
        read(f"Failed requests: 0\n{good}Failed requests: 2")
    for sign in ("Failed requests: 1,024", "Failed requests: 1/4", "Successful requests: nan"):
        with pytest.raises(Unusable, match="no count"):
            read(good + sign)
    with pytest.raises(Unusable, match="no tokens"):
        read_metrics("Total token throughput (tok/s): 0.00", ["total_token_throughput"], 4)


def test_step_times_are_those_of_the_steady_state():
    def log(*steps):
        return "\n".join(
            f"[I] iter = {at}, global_rank = 0, num_scheduled_requests = {size}, "
            f"prev_device_step_time = {took}ms, states = {{'num_generation_tokens': {size}}}"
            for at, (size, took) in enumerate([(8, 900)] * 5 + list(steps))
        )

    one = log((8, 10), (0, 10), (8, 5000), (8, 11), (8, 15), (2, 3), (2, 3))
    assert list(read_step_times([one, log((4, 20))]).values()) == [16, 15.5]
    with pytest.raises(Unusable, match="print_iter_log"):
        read_step_times([one, "ready"])
    with pytest.raises(Unusable, match="time of 0"):
        read_step_times([one, log((4, 0))])
