"""The shipped engines' commands, run against programs that are as strict as the real ones."""

import json
import os
import sys

import pytest
import yaml
from harness import CORPUS, needs_corpus

# It reads its command line and its config by the rules of vLLM 0.36, and notes what it understood.
VLLM = """
import argparse, http.server, json, os, socket, sys, yaml
parser = argparse.ArgumentParser()
def note(**facts):
    with open(os.path.join(os.environ["TRACE"], os.environ["TESTYARD_ROLE"]), "w") as file:
        json.dump(vars(args) | facts, file)
def takes(names, **how):
    for name in names.split():
        parser.add_argument(f"--{name}", **how)
takes("host port")
if sys.argv[1] == "bench":
    takes("model backend num-prompts max-concurrency percentile-metrics dataset-name dataset-path")
    takes("custom-output-len random-input-len random-output-len random-range-ratio")
    takes("served-model-name num-warmups")
    takes("endpoint", default="/v1/completions")
    takes("ignore-eos trust-remote-code skip-chat-template", action="store_true")
    args = parser.parse_args(sys.argv[3:])
    assert args.endpoint.endswith("chat/completions") == (args.backend == "openai-chat")
    note()
    sys.exit(print(open(os.path.join(os.environ["TRACE"], "report")).read()))
sizes = [f"{one}-parallel-size" for one in ("tensor", "pipeline", "prefill-context", "data")]
takes(" ".join([*sizes, "decode-context-parallel-size"]), type=int, default=1)
takes("config kv-transfer-config")
takes("served-model-name", nargs="+")
takes("enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
words = []
for key, value in yaml.safe_load(open(sys.argv[sys.argv.index("--config") + 1])).items():
    flag = "--" + key.replace("_", "-")
    if value is False:
        words += [f"--no-{key}"] * ("_" not in key)
    elif isinstance(value, list):
        words += [flag, *value]
    else:
        words += [flag, json.dumps(value)]
args = parser.parse_args(words + sys.argv[3:])
ranks = 1
for name in sizes:
    ranks *= getattr(args, name.replace("-", "_"))
assert ranks == len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
side = int(os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"])
held = open("/proc/net/unix").read().split()
note(side_ports=[f"@testyard-port-{side + n}" in held for n in range(args.data_parallel_size)])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((args.host, int(args.port)), Handler).serve_forever()
"""
# It prints its config, as a server does that logs its arguments.
TRTLLM_SERVE = """
import os, sys, yaml
path = sys.argv[sys.argv.index("-c" if "-c" in sys.argv else "--config") + 1]
print(text := open(path).read(), flush=True)
port = yaml.safe_load(text).get("port") or sys.argv[sys.argv.index("--port") + 1]
os.execv(sys.executable, [sys.executable, "-S", "server.py", str(port), path])
"""
AGGREGATED = """
metadata: {{model_name: tiny}}
hardware: {{gpus_per_node: 4}}
server_configs:
  - {{name: a, client_configs: [{{name: c, {client}}}], {server}}}
"""
SPLIT = """
metadata: {model_name: tiny}
hardware: {gpus_per_node: 2, num_ctx_servers: 1, num_gen_servers: 1}
benchmark: {concurrency_list: 2, multi_round: 5}
worker_config:
  ctx: {}
  gen: {tensor_parallel_size: 2}
"""
KEY = "internal_request_auth_key"


@pytest.fixture
def project_with_engines(bench, tmp_path, monkeypatch):
    project = bench.project
    for name, text in (("vllm", VLLM), ("trtllm-serve", TRTLLM_SERVE)):
        project.write(f"../bin/{name}", f"#!{sys.executable}{text}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root.parent}/bin:{os.environ['PATH']}")
    bench.config("""
[engine.vllm]
front = ["{python}", "-S", "server.py", "{port}", "{config}"]
[engine.tensorrt-llm]
client = ["sh", "-c", 'cat "$TRACE/report"']
""")
    return project


def write(project, server="", client=""):
    project.write("a.yaml", AGGREGATED.format(server=server, client=client))


def submit(project, engine, *args):
    return project("perf", "submit", "--json", "--install-mode=none", f"--engine={engine}", *args)


def noted(project, role):
    return json.loads(project.notes(role)[0])


@pytest.mark.parametrize(
    ("server", "gpus", "nodes", "engine"),
    [
        ("tensor-parallel-size: 4, pipeline-parallel-size: 2", 8, 2, "vllm"),
        ("data_parallel_size: 6, prefill_context_parallel_size: 2", 12, 3, "vllm"),
        ("tensor_parallel_size: 4, decode_context_parallel_size: 2, gpus: 1", 4, 1, "vllm"),
        ("extra_llm_api_config_path: more.yaml, tensor_parallel_size: 1", 2, 1, "vllm"),
        ("world_size: 8, tensor_parallel_size: 1", 8, 2, "tensorrt-llm"),
        ("world_size: 2, tensor_parallel_size: 2", 2, 1, "tensorrt-llm"),
        ("world_size: 0, tensor_parallel_size: 2, data_parallel_size: null", 2, 1, "tensorrt-llm"),
        ("gpus: 2, tp-size: 2", 2, 1, "mine"),
    ],
)
def test_a_server_gets_the_gpus_that_its_engine_would_take(project, server, gpus, nodes, engine):
    write(project, server)
    project.write("more.yaml", "{tensor-parallel-size: 8, data-parallel-size: 2}")
    project.config('[engine.mine]\nserver = ["serve"]\nclient = ["load"]')
    (case,) = project("perf", "plan", "--json", "a.yaml", f"--engine={engine}").json["cases"]
    assert (case["gpus_used"], case["nodes"]) == (gpus, nodes)


@pytest.mark.parametrize(
    ("engine", "server", "said"),
    [
        ("vllm", "gpus: 2", "2 GPUs for a server, and the engine vllm would use 1"),
        ("vllm", "world_size: 2", "vllm would use 1"),
        ("tensorrt-llm", "gpus: 2", "tensorrt-llm would use 1"),
        ("vllm", "server_env_var: CUDA_VISIBLE_DEVICES=", "cannot set CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_server_that_would_not_use_its_gpus_is_refused(project, engine, server, said):
    write(project, server)
    answer = project("perf", "plan", "a.yaml", f"--engine={engine}")
    assert answer.status == 2 and "a.yaml:4" in answer.stderr and said in answer.stderr, answer


def test_vllm_understands_an_aggregated_config_as_it_is_written(project_with_engines):
    project = project_with_engines
    server = "tensor-parallel-size: 2, data_parallel_size: 2, enable_prefix_caching: false"
    chat = "backend: openai-chat, use_chat_template: true"
    write(project, f"{server}, served_model_name: [x, y]", chat)
    run = submit(project, "vllm", "a.yaml")
    assert run.status == 0, run
    server, client = noted(project, "server"), noted(project, "client-c")
    assert (server["enable_prefix_caching"], server["side_ports"]) == (False, [True, True])
    assert (client["endpoint"], client["served_model_name"]) == ("/v1/chat/completions", "x")
    assert (client["trust_remote_code"], client["num_warmups"]) == (True, None)


def test_vllm_understands_a_disaggregated_config_as_it_is_written(project_with_engines):
    project = project_with_engines
    text = SPLIT.replace("ctx: {}", "ctx: {kv_transfer_config: {kv_connector: Mine}}")
    load = "dataset_file: chat.jsonl, trust_remote_code: false, multi_round"
    project.write("split.yaml", text.replace("multi_round", load))
    project.write("chat.jsonl", "")
    run = submit(project, "vllm", "split.yaml")
    assert run.status == 0, run
    connectors = (noted(project, role)["kv_transfer_config"] for role in ("ctx-0", "gen-0"))
    assert [json.loads(one)["kv_connector"] for one in connectors] == ["Mine", "NixlConnector"]
    client = noted(project, "client-con2")
    assert (client["num_prompts"], client["num_warmups"]) == ("10", "1")
    assert (client["skip_chat_template"], client["trust_remote_code"]) == (True, False)


def test_vllm_on_several_nodes_binds_each_nodes_own_address(project):
    write(project, "data-parallel-size: 8", "dataset_file: a.jsonl, use_chat_template: true")
    script = project("perf", "submit", "a.yaml", "--dry-run", "--engine=vllm").stdout
    assert "CHANNEL_HOST=NODE_HOST" in script and "--master-port MASTER_PORT" in script
    assert "--nnodes 2" in script and "--skip-chat-template" not in script


@pytest.mark.parametrize(
    ("server", "client", "flag", "said"),
    [
        ("", "streaming: false", "--json", "no streaming, which the engine vllm would ignore"),
        ("", "use_chat_template: true", "--json", "a chat template on random prompts"),
        ("data-parallel-rank: 0", "", "--json", "sets data_parallel_rank"),
        ("", "", "--capture-nsys", "would take no profile"),
    ],
)
def test_what_vllm_would_not_do_is_refused(project, server, client, flag, said):
    write(project, server, client)
    answer = project("perf", "submit", "a.yaml", "--dry-run", "--engine=vllm", flag)
    assert answer.status == 2 and said in answer.stderr, answer


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("hardware", "router_config: {type: load}\nhardware", "asks for a router"),
        ("hardware", "server_config_extra: {max_retries: 3}\nhardware", "for server_config_extra"),
        ("hardware", "server_config_extra: {port: 1}\nhardware", ":2: server_config_extra cannot"),
        ("ctx: {}", "ctx: {model_name: other}", ":5: worker_config.ctx.model_name must be"),
    ],
)
def test_a_disaggregated_setting_that_would_be_dropped_is_refused(project, old, new, said):
    project.write("split.yaml", SPLIT.replace(old, new))
    answer = project("perf", "submit", "split.yaml", "--dry-run", "--engine=vllm")
    assert answer.status == 2 and said in answer.stderr, answer


def test_check_names_a_setting_that_no_client_reads(project):
    write(project, "gpus: 4", "concurency: 8")
    (found,) = project("check", "--only", "perf", "--json").json["findings"]
    assert (found["rule"], found["line"]) == ("unknown-setting", 4)
    assert "'concurrency'" in found["message"]


def test_check_names_what_a_disaggregated_config_sets_in_vain(project):
    text = SPLIT.replace("multi_round", "num_prompts").replace("{}", "{gpus: 2}")
    project.write("split.yaml", text + "profiling: {nsys_on: true}")
    found = project("check", "--only", "perf", "--json").json["findings"]
    assert [(one["rule"], one["line"]) for one in found] == [("unknown-setting", n) for n in (3, 7)]


@needs_corpus
def test_gen_only_sends_one_round(project):
    (file,) = CORPUS.glob("perf-sanity/disaggregated/*con1024*")
    (case,) = project("perf", "plan", "--json", file, "--mode=gen_only").json["cases"]
    assert case["requests"] == 1024


def test_workers_and_front_share_a_new_key_that_is_kept_nowhere(project_with_engines):
    project = project_with_engines
    text = SPLIT.replace("gen: {", f"gen: {{{KEY}: from-the-config, ")
    project.write("split.yaml", text + "server_config_extra: {backend: other}")
    keys = set()
    for _ in range(2):
        run = submit(project, "tensorrt-llm", "split.yaml")
        assert run.status == 0, run
        configs = [yaml.safe_load(noted(project, r)["config"]) for r in ("ctx-0", "gen-0", "front")]
        (key,) = {one[KEY] for one in configs}
        keys.add(key)
    assert [len(key) for key in keys] == [64, 64]
    assert configs[2]["backend"] == "other"
    kept = b"".join(p.read_bytes() for p in (project.root / ".testyard").rglob("*") if p.is_file())
    assert [key for key in (*keys, "from-the-config") if key.encode() in kept] == []
    log = next(project.root.glob(".testyard/runs/*/*/output-gen-0.log"))
    assert f"{KEY}: '***'" in log.read_text()


def test_a_tensorrt_llm_from_before_the_key_gets_none(project_with_engines):
    project = project_with_engines
    project.write("split.yaml", SPLIT)
    project.write("tests/integration/defs/perf/test_perf_sanity.py", "def test_e2e(): pass")
    assert submit(project, "tensorrt-llm", "split.yaml").status == 0
    assert [KEY in noted(project, role)["config"] for role in ("gen-0", "front")] == [False] * 2
