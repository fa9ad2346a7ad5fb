import pytest
from services.yard import HOLD, Pull, files, patiently


@pytest.mark.parametrize("host", ["github"], indirect=True)
def test_the_server_prunes_a_run_only_once_it_has_been_reported(yard, host, project):
    hosted = host(files(f"{HOLD}echo the kernel is wrong; false\n"))
    yard.configure(hosted, top='[prune]\nkeep = 0\nevery = "0.3s"').start()
    pull = Pull(hosted, {"a.py": ""})
    pull.say("/bot run")
    project.held("held")
    by_hand = project("prune", "--config", yard.config, "--json").json
    assert (by_hand["active"], by_hand["paths"], len(yard.jobs())) == ([1], [], 1)
    project.release("held")
    assert pull.gate("failure") and pull.reply("the kernel is wrong")
    patiently(lambda: "pruned the files of 1 run" in yard.log.read_text())
    assert not list(yard.state.glob("runs/*"))
