"""A serving benchmark without an engine."""

# A server that is only healthy, and a client that prints what the test has put in `report`.
SERVER = """
import http.server, json, os, sys
with open(os.path.join(os.environ["TRACE"], os.environ["TESTYARD_ROLE"]), "w") as file:
    config = open(sys.argv[2]).read()
    json.dump({"argv": sys.argv[1:], "env": dict(os.environ), "config": config}, file)
exec(os.environ.get("FIRST", ""))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
CONFIG = """
[pool.local]
simulated = true
[perf]
engine = "stand-in"
[engine.stand-in]
server = ["{python}", "-S", "server.py", "{port}", "{config}", "{model}"]
front = ["{python}", "-S", "server.py", "{port}", "{config}", "{ctx_urls}", "{gen_urls}"]
front_config = { port = "{port}", gen = { urls = "{gen_urls}", router = "{gen_router}" } }
client = ["sh", "-c", 'cat "$TRACE/report"']
"""
STAGE = '[[stage]]\nname = "Perf"\nbenchmarks = ["one.yaml"]\n'
ONE = """
metadata: {model_name: tiny, supported_gpus: [H100]}
hardware: {gpus_per_node: 2}
server_configs:
  - name: tp2
    tensor_parallel_size: 2
    client_configs:
      - {name: con2, concurrency: 2, iterations: 5}
"""


class Bench:
    """A project whose benchmark reports the figures that a test sets."""

    ID = "one.yaml::tp2"

    def __init__(self, project):
        self.project = project
        project.write("server.py", SERVER)
        project.write("one.yaml", ONE)
        self.config()
        self.reports(100)

    def config(self, text=STAGE):
        self.project.config(CONFIG + text)

    def reports(self, throughput, first="Successful requests: 10"):
        labels = ["Request throughput (req/s)", "User throughput (tok/s)"]
        for span in ("TTFT", "ITL", "TPOT", "E2EL"):
            labels += (f"{one} {span} (ms)" for one in ("Mean", "Median", "P99"))
        lines = [first, *(f"{label}:   7.5" for label in labels)]
        lines += (
            f"{one} throughput (tok/s): {throughput}" for one in ("Output token", "Total Token")
        )
        (self.project.trace / "report").write_text("\n".join(lines))

    def run(self, throughput, *args):
        self.reports(throughput)
        return self.project.run(*args)
