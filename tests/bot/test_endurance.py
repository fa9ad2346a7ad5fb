"""The server killed at random, and on a cluster with PostgreSQL."""

import random
import time

import pytest
from harness import is_running
from services.yard import FAIL, HOLD, PASS, Pull, files

SEED = 5
CLUSTER = """
[pool.h100]
executor = "slurm"
gres = "gpu:h100"
trusted = true
max_parallel = 1

[pool.pretend]
gpu = "H100"
simulated = true
trusted = true
"""


@pytest.mark.parametrize("host", ["github"], indirect=True)
def test_kill_9_loses_no_command_and_doubles_nothing(yard, host, github, project):
    hosted, chance = host(files('echo $TESTYARD_RUN >> "$TRACE/ran"')), random.Random(SEED)
    yard.configure(hosted).start()
    github.webhooks.paused = True
    pulls = [Pull(hosted, {"a.py": str(n)}, branch=f"change-{n}") for n in range(6)]
    for nth, pull in enumerate(pulls):
        id = pull.say('/bot skip --comment "docs"' if nth == 3 else "/bot run")
        assert github.webhooks.deliver(github.webhooks.deliveries[-1]) == 202
        del hosted.all_comments[id]  # so that polling cannot make up for a loss
        time.sleep(chance.uniform(0, 0.3 * (nth + 1)))  # the point of the kill, not a wait
        yard.kill()
        yard.start()
    for nth, pull in enumerate(pulls):
        pull.reply("Override" if nth == 3 else "passed after")
        assert pull.gate("success")
    assert [len(pull.replies()) for pull in pulls] == [1] * 6
    assert sorted(project.notes("ran")) == list("12345")
    assert sum(entry["state"] == "success" for entry in yard.audit(project)) == 6
    assert not list(yard.state.glob("snapshots/*"))


@pytest.mark.parametrize("host", ["gitea"], indirect=True)
def test_a_flow_on_slurm_and_postgresql(slurm, postgres, yard, host, project, monkeypatch):
    stages = """
        pool = "h100"
        secrets = ["HUB_TOKEN"]
        [[stage]]
        name = "rehearsal"
        pool = "pretend"
        on_request = true
        command = "true"
    """
    hosted = host(files(config=stages))
    yard.env["HUB_TOKEN"] = "hub-3f9a71c2"
    top, keys = f'database = "{postgres}"', 'secrets = ["HUB_TOKEN"]'
    yard.configure(hosted, top=top, pools=CLUSTER, keys=keys).start()
    first = Pull(hosted, {"unit.sh": HOLD + 'echo "job $SLURM_JOB_ID has $HUB_TOKEN"\n' + FAIL})
    first.say("/bot run")
    job = project.held("held")
    second = Pull(hosted, {"unit.sh": PASS + "# sound"}, branch="second")
    second.ask("/bot run --extra-stage rehearsal", "waiting `for a free slot`")
    yard.kill()
    yard.start()
    assert is_running(job)
    project.release("held")
    assert " has ***" in first.reply("Run 1 failed")
    assert first.gate("failure") and not hosted.merge(first.number)

    assert "simulated GPUs" in second.reply("Run 2 passed")
    assert second.states() == []
    second.ask("/bot run", "Run 3 passed")
    assert second.gate("success") and hosted.merge(second.number)
    assert len(slurm.jobs_of(project)) == 2 and not (yard.state / "testyard.db").exists()
    monkeypatch.setenv("TESTYARD_DATABASE", postgres)
    monkeypatch.setenv("TESTYARD_HOME", str(yard.state))
    assert project("show", "1", "--json").outcomes == {"unit": "failed"}
