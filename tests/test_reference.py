"""The reference pages and the schema say what the code does."""

import runpy

import click
import pytest
from harness import REPOSITORY
from msgspec import Struct

from testyard.bot.config import read_config
from testyard.cli import main
from testyard.core.model.errors import UsageError

GENERATOR = runpy.run_path(str(REPOSITORY / "docs/generate.py"))
Table = GENERATOR["Table"]


def test_the_generated_files_are_current():
    stale = [path.name for path, text in GENERATOR["files"]().items() if path.read_text() != text]
    assert stale == [], "Write them anew with: make format"


def test_a_key_without_a_description_is_refused():
    class Bare(Struct):
        colour: str

    with pytest.raises(SystemExit, match="'colour' has no description"):
        GENERATOR["key_parts"](Table("", Bare))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (click.Command("new"), "testyard new"),
        (click.Command("new", help="Do it.", params=[click.Option(["--fast"])]), "new --fast"),
    ],
)
def test_a_command_or_flag_without_help_is_refused(monkeypatch, command, name):
    monkeypatch.setattr(main, "list_commands", lambda _: ["new"])
    monkeypatch.setattr(main, "get_command", lambda *_: command)
    with pytest.raises(SystemExit, match=f"{name}` has no description"):
        GENERATOR["command_parts"]()


def test_the_servers_page_has_the_keys_that_are_read(tmp_path):
    """The tables within are read by their structs, but the top level is not."""
    (tmp_path / "server.toml").write_text("zzzz = 1")
    with pytest.raises(UsageError, match="unknown key") as error:
        read_config(tmp_path / "server.toml")
    keys = error.value.fix.removeprefix("The keys there are: ")[:-1].split(", ")
    assert keys == sorted(GENERATOR["SERVER"].kinds)
