"""The manual names everything, and its examples load."""

import re
import shlex

import click
import pytest
from harness import REPOSITORY

from testyard.cli import COMMANDS, main
from testyard.core.model.request import Selection
from testyard.core.model.stage import Checkout, Pool, Stage
from testyard.features import read_config

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]
CONFIG_PAGES = ["getting-started", "configuration", "lists", "hardware", "stack", "serving"]


def page(name):
    return (REPOSITORY / "docs" / f"{name}.md").read_text()


def test_each_command_flag_and_key_is_documented():
    flags = [f"--{name.replace('_', '-')}" for name in Selection.__struct_fields__]
    assert [name for name in (*COMMANDS, *flags) if f"`{name}" not in page("commands")] == []
    keys = {key for struct in (Stage, Pool, Checkout) for key in struct.__struct_fields__}
    assert {key for key in keys if f"`{key}`" not in page("configuration")} == {"found"}


def commands_in(text):
    blocks = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"(?m)^(?:\$ )?(?:\w+=\S+ )*testyard (.*)", blocks.replace("\\\n", ""))
    return [shlex.split(re.split(r" [|>&]", line)[0], comments=True) for line in lines]


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_the_commands_shown_have_such_options(source):
    for words in commands_in(source.read_text()):
        command = main
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        command.make_parser(click.Context(command)).parse_args(words)


def test_the_tutorial_can_be_followed(project):
    """Up to its stages, which need GPUs: those are planned."""
    simple, staged = page("getting-started").split("## Add stages")
    project.tests("def test_attention(): print('it printed')", "tests/test_api.py")
    for words in commands_in(simple):
        answer = project(*words)
        assert answer.status == 0, (words, answer)
    project.config(re.search(r"```toml\n(.*?)```", staged, re.DOTALL)[1])
    for words in commands_in(staged):
        answer = project("plan", *words[1:])
        assert answer.status == 0 and "Build" in answer.stdout, (words, answer)


@pytest.mark.parametrize("name", CONFIG_PAGES)
def test_the_example_configs_load(project, name):
    examples = re.findall(r"```toml\n(.*?)```", page(name), re.DOTALL)
    assert examples
    for example in examples:
        project.config(example)
        assert read_config(project.root).stages


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(source):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / file if file else source
        assert target.is_file()
        text = target.read_text() if anchor else ""
        headings = [re.sub(r"[^\w -]", "", one) for one in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [one.lower().replace(" ", "-") for one in headings]
