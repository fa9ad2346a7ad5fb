import json
import re
import tomllib

import pytest
from harness import REPOSITORY
from jsonschema import Draft7Validator

from testyard.bot import config
from testyard.core.model.errors import UsageError
from testyard.features import read_config

SCHEMA = json.loads((REPOSITORY / "src/testyard/testyard.schema.json").read_text())
OF_THE_SERVER = {*config._SCALARS, *config._TABLES} - {"pool"}
OF_OTHER_FILES = {*OF_THE_SERVER, "project"}  # the last is a pyproject.toml's


def complaints(text):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(tomllib.loads(text))]


def test_the_command_prints_the_shipped_schema(project):
    Draft7Validator.check_schema(SCHEMA)
    assert project("schema").json == SCHEMA


def test_it_accepts_the_examples_and_the_manuals_configs(project):
    project("init")
    files = [*REPOSITORY.glob("examples/**/testyard.toml"), project.root / "testyard.toml"]
    texts = [file.read_text() for file in files]
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")):
        blocks = re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [one for one in blocks if not tomllib.loads(one).keys() & OF_OTHER_FILES]
    assert len(texts) > 10
    assert {text: complaints(text) for text in texts if complaints(text)} == {}


def tables(schema, header="", path=()):
    """Each table that has fixed keys, with the header that opens it."""
    yield header, set(schema["properties"])
    for key, one in schema["properties"].items():
        name = ".".join((*path, key))
        if "properties" in one.get("items", {}) and key not in ("followers", "workers"):
            yield from tables(one["items"], f"[[{name}]]", (*path, key))
        elif isinstance(named := one.get("additionalProperties"), dict) and "properties" in named:
            yield f"[{name}.a]", set(named["properties"])
        elif "properties" in one and key != "leader":
            yield from tables(one, f"[{name}]", (*path, key))


@pytest.mark.parametrize(("header", "keys"), list(tables(SCHEMA)))
def test_it_has_the_keys_that_are_read(project, header, keys):
    project.config(f"{header}\nzzzz = 1")
    with pytest.raises(UsageError, match="unknown key") as error:
        read_config(project.root)
    assert set(error.value.fix.removeprefix("The keys there are: ")[:-1].split(", ")) == keys


@pytest.mark.parametrize(
    "text",
    [
        "[tests]\ntimeout = 60",
        '[tests]\ntimeout = "60"',
        "[tests]\nretries = -1",
        '[tests]\nisolate = "module"',
        '[pool.a]\ngpu_memory = "80G"',
        '[[stage]]\ncommand = "true"',
        '[[requirement]]\ntests = "a"\nworkers = [{ memroy = "1GiB" }]',
    ],
)
def test_it_refuses_what_testyard_does(project, text):
    project.config(text)
    assert (len(complaints(text)), project("plan").status) == (1, 2)
