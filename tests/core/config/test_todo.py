"""`todo`: a stage does not run until someone has completed it."""

import pytest

CONFIG = """\
[template.served]
todo = ["Start the server."]
[[stage]]
name = "open"
extends = "served"
command = 'touch "$TRACE/ran"'
on_request = true
todo = [
    "Give the token.",
]
[[stage]]
name = "later"
command = "true"
needs = ["open"]
on_request = true
[[stage]]
name = "done"
command = "true"
"""


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--extra-stage", "open"],
        ["run", "--stage-list", "later"],
        ["plan", "--extra-stage", "open", "--output", "plan.json"],
        ["plan", "--extra-stage", "open", "--matrix"],
    ],
)
def test_nothing_runs_it_and_the_message_has_the_line_and_a_fix(project, command):
    project.config(CONFIG)
    answer = project(*command)
    message, fix = answer.stderr.splitlines()
    assert message.endswith(
        "toml:2: the stage open cannot run until this is done: Start the server."
    )
    assert (answer.status, "remove the item from todo" in fix) == (2, True)
    assert not (project.trace / "ran").exists()


def test_other_stages_run(project):
    project.config(CONFIG)
    assert project.run().outcomes == {"done": "passed"}


def test_plan_and_check_show_the_items_of_every_layer(project):
    project.config(CONFIG)
    plan, check = project("plan", "--extra-stage", "open"), project("check")
    assert (plan.status, check.status) == (0, 1)
    for answer in (plan, check):
        assert "testyard.toml:2" in answer.stdout and "Start the server." in answer.stdout
        assert "testyard.toml:9" in answer.stdout and "Give the token." in answer.stdout


def test_an_empty_item_is_wrong_use(project):
    project.config('[tests]\ntodo = [" "]')
    assert "testyard.toml:2: an item of todo is empty" in project("plan").stderr
