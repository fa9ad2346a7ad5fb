"""The manual's examples can be followed, its configs load, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import tomllib

import click
import pytest
from harness import REPOSITORY, missing

from testyard.cli import main
from testyard.features import read_config

DOCS = REPOSITORY / "docs"
PAGES = [
    *sorted(REPOSITORY.glob("*.md")),
    *sorted(DOCS.rglob("*.md")),
    *REPOSITORY.glob("benchmarks/*.md"),
]
# A block is a file if the paragraph before it is just that file's name and a colon.
BLOCK = re.compile(r"(?ms)(?:^`([^`\n]+)`:\n\n)?^```(\w*)\n(.*?)^```$")
STATUSES = {"PASSED": 0, "FAILED": 1, "INCOMPLETE": 3}
OF_THE_SERVER = {"listen", "state", "database", "dashboard", "jobs", "prune", "repository"}
OF_OTHER_FILES = {*OF_THE_SERVER, "project"}  # the last is a pyproject.toml's

each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda path: str(path.relative_to(REPOSITORY))
)


def blocks(text, *languages):
    return [block for _, language, block in BLOCK.findall(text) if language in languages]


def configs(page):
    examples = blocks(page.read_text(), "toml")
    return [one for one in examples if not tomllib.loads(one).keys() & OF_OTHER_FILES]


def commands_in(text, languages=("sh", "console")):
    text = "".join(blocks(text, *languages)).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:\$ )?(?:\w+=\S+ )*testyard (.*)", text)
    return [shlex.split(re.split(r" [|>&]", line)[0], comments=True) for line in lines]


def steady(output):
    """The lines of an output, without the times, addresses and folders that differ between runs."""
    output = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d|0x[0-9a-f]+|\b[\d.]+s\b", "_", output)
    output = re.sub(r"--seed \d+", "--seed _", output)
    output = re.sub(r'File ".*/tests/', 'File "tests/', output)
    return [" ".join(line.split()) for line in output.strip().splitlines()]


def follow(page, project, monkeypatch):
    """Write the page's files and type its commands, in order, and compare what they print."""
    typed = 0
    for name, language, text in BLOCK.findall(page.read_text()):
        if name:
            project.write(name, text)
        for step in re.split(r"(?m)^\$ ", text)[1:] if language == "console" else ():
            line, _, shown = step.partition("\n")
            variables, found, arguments = line.partition("testyard ")
            if not found:
                subprocess.run(line, shell=True, check=True, cwd=project.root)
                continue
            for variable in variables.split():
                monkeypatch.setenv(*variable.split("=", 1))
            answer = project(*shlex.split(arguments))
            assert steady(answer.stdout) == steady(shown), (line, answer)
            verdict = shown.splitlines()[-1].split()[0]
            assert answer.status == STATUSES.get(verdict, 0), (line, answer)
            typed += 1
    assert typed


@pytest.mark.parametrize(
    "name",
    [
        "start/first-run",
        "guides/stages",
        "guides/lists-and-waivers",
        "guides/failures",
        "guides/reuse",
        "guides/affected",
        "guides/gpus",
        "guides/slurm",
        "guides/ranks",
        "guides/secrets",
        "guides/other-ci",
    ],
)
def test_the_example_can_be_followed(project, monkeypatch, name):
    if name == "guides/ranks" and not shutil.which("mpirun"):
        missing("mpirun")
    follow(DOCS / f"{name}.md", project, monkeypatch)


def test_the_first_commands_that_are_shown_without_output_work(project):
    project.tests("def test_attention(): pass", "tests/test_api.py")
    texts = [
        (REPOSITORY / "README.md").read_text(),
        (DOCS / "start/first-run.md").read_text(),
        (DOCS / "guides/failures.md").read_text().split("## Cancel and resume")[1],
    ]
    for words in commands_in("".join(texts), ["sh"]):
        answer = project(*words)
        assert answer.status == 0, (words, answer)


def test_the_wheel_example_can_be_planned(project):
    """Running it would download a build backend."""
    for name, _, text in BLOCK.findall((DOCS / "guides/builds-and-containers.md").read_text()):
        if name:
            project.write(name, text)
    assert project.plan("--stage-list", "Unit").stages == ["Build", "Unit"]


@each_page
def test_the_commands_shown_have_such_options(page):
    for words in commands_in(page.read_text()):
        command = main
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize("page", list(filter(configs, PAGES)), ids=lambda path: path.name)
def test_the_example_configs_load(project, page):
    for example in configs(page):
        project.config(example)
        assert read_config(project.root).stages


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def links(page):
    """Each link within the repository, as its file and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@each_page
def test_links_lead_somewhere(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.is_file() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links(REPOSITORY / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - linked == set()
