"""Each fact is the same in the command, on the page and in the API, and as worked out by hand."""

import json
import re
import sqlite3
import time
from datetime import UTC, datetime

from harness import wait_for
from pytest import approx
from services.bench import Bench

from testyard.core.model.run import Purpose
from testyard.worker import processes
from testyard.worker.heartbeat import beat

STAGES = """
[tests]
waivers = "waives.txt"
[pool.H100]
gpu = "H100"
gpus_per_node = 4
simulated = true
[[stage]]
name = "one"
pool = "H100"
gpus = 1
tests = ["test_a.py"]
[[stage]]
name = "two"
pool = "H100"
gpus = 2
tests = ["test_a.py"]
tier = "post_merge"
[[stage]]
name = "idle"
tests = ["test_a.py::test_gone"]
[[stage]]
name = "long"
pool = "H100"
gpus = 4
command = "echo $$ > $TRACE/held; sleep 600"
on_request = true
[[stage]]
name = "Perf"
benchmarks = ["one.yaml"]
on_request = true
[[perf.limit]]
cases = "*"
metric = "token_throughput"
baseline = 100
"""
TESTS = """
    def test_wobbly(): assert not noted("unlucky")
    def test_mended(): pass
    def test_half(): assert os.environ["CUDA_VISIBLE_DEVICES"].count(",") == 0
    def test_gone(): pass
    def test_expected(): pass
    def test_expired(): pass
"""
WAIVERS = """
    test_a.py::test_mended SKIP
    test_a.py::test_half SKIP
    test_a.py::test_gone SKIP
    test_a.py::test_expected XFAIL
    test_a.py::test_expired SKIP (until 2020-01-01)
"""
WOBBLY, IMPORTED, HOUR = "test_a.py::test_wobbly", "test_b.py::test_imported", 3600


def import_build(project, commit, stage, hours_ago, **cases):
    """Each case is its seconds, which are negative for a failure."""
    moment = datetime.fromtimestamp(time.time() - hours_ago * HOUR, UTC).isoformat()
    files = {"wobbly": "test_a", "imported": "test_b"}
    body = "".join(
        f'<testcase classname="{files[name]}" name="test_{name}" time="{abs(seconds)}">'
        f"{'<failure/>' * (seconds < 0)}</testcase>"
        for name, seconds in cases.items()
    )
    report = project.trace / "report.xml"
    report.write_text(f'<testsuite name="pytest" timestamp="{moment}">{body}</testsuite>')
    answer = project("import", "junit", report, "--commit", commit, "--stage", stage, "--json")
    return answer.json["runs"][0]["run"]


def kill_and_turn_back(project, web, run):
    """As if the machine had gone down five minutes ago, when the job was 48 seconds old."""
    project.held("held")
    run.kill()
    run.wait()
    wait_for(lambda: "running long" in web.text("/runs/" + str(latest(project))))
    processes.end(project.processes, grace=0)
    (folder,) = project.root.glob(".testyard/runs/*/long-1.1")
    began = round(time.time()) - 360
    first, *rest = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    first = json.dumps(json.loads(first) | {"at": began}, separators=(",", ":"))
    (folder / "events.jsonl").write_text("".join([f"{first}\n", *rest]))
    beat(folder / "heartbeat", began + 48)
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        database.execute("UPDATE runs SET created = ? WHERE verdict IS NULL", [began - 2])
        database.execute("UPDATE attempts SET stored = ? WHERE stage = 'long'", [began - 1])


def latest(project):
    return project("show", "--json").json["run"]


def test_one_history(project, serve):
    bench, web = Bench(project), serve()
    bench.config(STAGES)
    project.write(".gitignore", "__pycache__")
    project.write("waives.txt", WAIVERS)
    project.tests(TESTS)
    project.write("test_b.py", "def test_imported(): pass")
    old, new = project.commit(), project.commit()

    def shown(run):
        fields = project("show", run, "--json").json
        assert web.get(f"/api/runs/{run}").json() == fields
        return fields

    def waivers():
        found = web.get("/api/waivers").json()["waivers"]
        return {one["id"].rpartition("_")[2]: one["state"] for one in found}

    # A stage's state. The second run of the same code fails.
    first = project.run().json
    assert first == shown(1)
    states = {one["name"]: one["state"] for one in first["stages"]}
    assert states == {"one": "passed", "idle": "nothing_ran"}
    assert "idle  nothing ran" in project("show").stdout
    assert "nothing ran idle" in web.text("/runs/1")
    assert "1 of 2 passed, 1 ran nothing" in web.text("/")
    assert 'title="idle: nothing ran"' in web.get("/commits").text
    (project.trace / "unlucky").write_text("\n")
    assert project.run().by_stage["one", WOBBLY] == "failed"
    (project.trace / "unlucky").unlink()

    # The latest result: imports of older builds come later, and out of order.
    import_build(project, old, "one", 30, wobbly=10, imported=-200)
    last_import = import_build(project, old, "one", 20, wobbly=10, imported=300)
    import_build(project, old, "two", 25, imported=400)
    import_build(project, old, "one", 40, wobbly=10, imported=-100)
    listed = [one["run"] for one in project("show", "--list", "--json").json["runs"]]
    assert listed == [one["run"] for one in web.get("/api/runs").json()["runs"]]
    assert listed == [2, 1, 4, 5, 3, 6]
    (place,) = web.get("/api/test", id=WOBBLY).json()["latest"]
    assert (place["run"], place["commit"], place["outcome"]) == (2, new, "failed")
    assert web.get("/api/test", id=IMPORTED).json()["latest"][0]["run"] == last_import
    assert re.search(
        "Peak memory failed .{8,14} one .* When failed 2 ", web.text("/test", id=WOBBLY)
    )

    assert 'title="simulated one: failed, then passed in' in web.get("/commits").text

    # Flake rates: 1 of 5 and 2 of 4. The cost: 600 s on one GPU and 400 s on two.
    costs = project("costs", "--json").json
    assert web.get("/api/costs").json() == costs
    rates = [(one["name"], one["flake_rate"]) for one in costs["flaky"]]
    assert rates == [(IMPORTED, 0.5), (WOBBLY, 0.2)]
    assert re.search(f"Flakiest tests\n.*\n +2 +50% +{IMPORTED} ", project("costs").stdout)
    assert re.search(f"{IMPORTED} 2 stages 2 50% .* {WOBBLY} one 1 20%", web.text("/tests"))
    assert "Flake rate 20%" in web.text("/test", id=WOBBLY)
    costliest = costs["tests"][0]
    assert costliest == web.get("/api/test", id=IMPORTED).json()["cost"]
    assert (costliest["name"], costliest["gpu_hours"]) == (IMPORTED, approx(1400 / HOUR, abs=1e-6))
    assert re.search(f"{IMPORTED} 2 stages 23m20s .* two 13m20s .* one 10m ", web.text("/costs"))
    assert re.search("GPU time 23m20s .* Flake rate 50%", web.text("/test", id=IMPORTED))
    assert "Stage all idle" not in web.text("/costs")
    assert "Stage all one two" in web.text("/costs", stage="one")

    # "Passes again": one of two stages is not enough, and nor is a pass from before the waiver.
    assert waivers() == {
        **dict.fromkeys(("mended", "half", "gone"), "not_tried"),
        **dict.fromkeys(("expected", "expired"), "passes_in_part"),
    }
    told = project("run", "--waived").stdout
    assert "passing now on the stages that ran" in told and waivers()["half"] == "passes_in_part"
    told = project("run", "--waived", "--post-merge").stdout.partition("passing now")[2]
    assert set(re.findall(r"::test_(\w+)", told)) == {"mended", "gone"}
    assert project.run("--stage-list", "two").status == 0
    passing = dict.fromkeys(("mended", "gone", "expected", "expired"), "passes_again")
    assert waivers() == passing | {"half": "fails"}
    assert re.search("Pass again 4 .* failed test_a.py::test_half", web.text("/waivers"))
    assert "one simulated GPUs with --waived" in web.text("/test", id="test_a.py::test_mended")
    project.write("waives.txt", WAIVERS.replace("mended SKIP", "mended SKIP (again)"))
    assert waivers()["mended"] == "not_tried"
    project.commit()
    assert waivers() == passing | {"half": "fails", "mended": "not_tried"}

    # The change against the baseline of 100. The last run stands for a pull request's.
    bench.run(77, "--stage-list", "Perf")
    measured = bench.run(91.6, "--stage-list", "Perf").json["run"]
    proposed = bench.run(60, "--stage-list", "Perf").json["run"]
    with sqlite3.connect(project.root / ".testyard/testyard.db") as database:
        change = "UPDATE runs SET purpose = ?, change = 'pull 7' WHERE id = ?"
        database.execute(change, [Purpose.PULL_REQUEST, proposed])
    assert shown(measured)["comparisons"][0]["change"] == approx(-0.084)
    assert "-8.4% against 100.00" in project("show", measured).stdout
    for text in (web.text("/benchmarks"), web.text(f"/runs/{measured}")):
        assert "91.6 tok/s 100 tok/s -8.4% -10%" in text
    for text in (web.text("/benchmarks"), web.text("/test", id=bench.ID)):
        assert re.search(f"run {proposed} .* -40.0% .* run {measured - 1} .* -23.0%", text)
    assert 'class="limit"' in web.get("/test", id=bench.ID).text
    assert "mean_ttft simulated local · lower is better 7.5 ms " in web.text("/benchmarks")

    # The time that a killed job held its four GPUs.
    kill_and_turn_back(project, web, project.spawn("run", "--stage-list", "long"))
    killed, web = latest(project), serve()  # The first has kept the true times.
    fields, summary = shown(killed), web.text(f"/runs/{killed}")
    assert (fields["stalled"], fields["seconds"]) == (True, 50)
    assert fields["stages"] == [{"name": "long", "state": "stalled", "gpu_seconds": 192}]
    assert re.search("last sign of life after 50s .* 3m12s of GPU time.* stalled long", summary)
    assert "Running now" not in summary
    assert "silent long-1 Its last sign of life was" in web.text("/pools")
    assert 'testyard_gpus_held{pool="H100"} 0' in web.get("/metrics").text
    project("cancel")
    assert (shown(killed)["seconds"], shown(killed)["stages"][0]["gpu_seconds"]) == (50, 192)
    assert "3m12s of GPU time" in web.text(f"/runs/{killed}")
    total = project("costs", "--json", "--stage", "long").json["total"]
    assert total["gpu_hours"] == approx(192 / HOUR, abs=1e-6)
    assert len(web.crawl()) > 30
