"""Benchmarks under the bot, in a container, and on PostgreSQL."""

import pytest
from services.podman import BASE
from services.yard import TRUSTED, Pull, patiently


@pytest.mark.parametrize("host", ["github"], indirect=True)
def test_a_slower_change_turns_the_gate_red_against_its_own_base(yard, host, bench, machine):
    machine.has({}, {})
    names = ("testyard.toml", "one.yaml", "server.py")
    tree = {name: (bench.project.root / name).read_text() for name in names}
    for branch in ("main", "other"):
        tree["testyard.toml"] += f'[[trigger]]\non = "push"\nbranch = "{branch}"\n'
    hosted = host(tree)
    yard.configure(hosted, pools=TRUSTED + "gpus_per_node = 2")
    yard.config.write_text(yard.config.read_text().replace('"TRACE"', '"TRACE", "GPU_STATE"'))
    yard.start()
    for branch, throughput in (("main", 100), ("other", 10)):
        bench.reports(throughput)
        ended = f"{branch} at {hosted.push(branch, {'a.py': branch})[:10]}: Run"
        patiently(lambda ended=ended: ended in yard.log.read_text())

    bench.reports(80)
    pull = Pull(hosted, {"b.py": ""})
    comment = pull.ask("/bot run", "failed after")
    assert (
        "| `token_throughput` | `80.00 tok/s` | 100.00 | -20.0% | -10% | **regressed** |" in comment
    )
    assert pull.gate("failure")


def test_the_roles_find_each_other_in_a_container(bench, podman):
    bench.reports(100)
    flags = [f"--image={BASE}", f"--mounts={bench.project.trace}", "--install-mode=none", "--json"]
    bench.config(f'[tests]\nenv = {{ TRACE = "{bench.project.trace}" }}')
    run = bench.project("perf", "submit", "one.yaml", *flags)
    assert run.outcomes == {"tp2": "passed"}, run
    assert '"container": "podman"' in bench.project.notes("server")[0]


def test_postgresql_gives_baselines_and_a_step_that_names_changed_settings(
    bench, postgres, monkeypatch
):
    monkeypatch.setenv("TESTYARD_DATABASE", postgres)
    project, baselines = bench.project, []
    for at, throughput in enumerate((1000, 1001, 999, 500, 501, 499)):
        if at == 3:
            text = (project.root / "one.yaml").read_text()
            project.write("one.yaml", text.replace("iterations: 5", "iterations: 5, osl: 8"))
        project.commit()
        baselines.append(bench.run(throughput, "--post-merge").json["comparisons"][0]["baseline"])
    assert baselines[:2] + baselines[3:5] == [None, 1000, None, 500]
    told = project("slowdowns").stdout
    assert "total_token_throughput" in told
    assert f"differs       settings of {bench.ID} " in told, told
