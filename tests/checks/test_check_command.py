import os

import pytest
import yaml
from harness import CORPUS, REPOSITORY, needs_corpus

ONE = "def test_one(): pass\n"


def test_it_needs_no_config_and_leaves_nothing(project):
    project.write("test_a.py", ONE)
    assert project("check", "--json").json == {"format": 1, "findings": []}
    assert project("check", "--only", "lists").stdout == "No findings.\n"
    assert os.listdir(project.root) == ["test_a.py"]


def test_it_imports_nothing(project, listed, check):
    project.tests("note('imported')\ndef test_one(): pass")
    project.tests("note('imported')", "conftest.py")
    listed("test_a.py::test_one")
    assert check() == []
    assert project.notes("imported") == []


@pytest.mark.parametrize(
    "args",
    [
        ["--only", "lists,fits"],
        ["--only", ""],
        ["--format", "xml"],
        ["--format", "github", "--json"],
        ["--base", "nowhere"],
        ["--site", "absent.toml"],
    ],
)
def test_wrong_use_exits_2(project, args):
    answer = project("check", *args)
    assert (answer.status, answer.stdout) == (2, "")


def test_a_broken_config_exits_2(project):
    project.config("[[stage]]\nnmae = 1")
    answer = project("check")
    assert answer.status == 2
    assert "testyard.toml:2" in answer.stderr


def test_text_gives_place_and_rule_and_spells_out_control_characters(project, listed):
    listed("test_\x07.py")
    assert project("check").stdout.splitlines() == [
        "ci/unit.txt:1: error: test_\\x07.py names no test: there is no test_\\x07.py "
        "[stale-entry]",
        "1 error.",
    ]


def test_annotations_are_escaped_and_start_at_the_repository(project, monkeypatch):
    project.write("a,b/testyard.toml", '[[stage]]\nname = "x"\ntests = ["50%.py"]')
    project.write("a,b/test_\n::error::.py", ONE)
    project.commit()
    monkeypatch.chdir("a,b")
    error, warning, summary = project("check", "--format", "github").stdout.splitlines()
    assert error == (
        "::error file=a%2Cb/testyard.toml,line=3,title=testyard stale-entry"
        "::50%25.py names no test: there is no 50%25.py"
    )
    assert warning.startswith("::warning file=a%2Cb/test_%0A%3A%3Aerror%3A%3A.py,line=1,")
    assert summary == "1 error, 1 warning."


def test_a_stale_line_fails_only_the_change_that_made_it_stale(project, listed, check):
    project.write("test_a.py", ONE + "def test_two(): pass\n")
    project.write(".gitattributes", "test_a.py export-ignore\n")
    listed("test_a.py::test_two", "bad [", waivers=["test_a.py::test_gone SKIP"])
    project.commit()
    assert {one["severity"] for one in check("--base", "main")} == {"warning"}

    project.write("test_a.py", ONE)
    listed("worse [", "test_a.py::test_two", "bad [", waivers=["#", "test_a.py::test_gone SKIP"])
    before = project.git("status", "--porcelain")
    found = check("--base", "main")
    assert found.at("stale-entry") == [("error", "ci/unit.txt:2")]
    assert found.at("stale-waiver") == [("warning", "waives.txt:2")]
    assert found.at("malformed-line") == [("error", "ci/unit.txt:1"), ("warning", "ci/unit.txt:3")]
    assert project.git("status", "--porcelain") == before


def test_the_base_excuses_a_moved_line_but_not_a_copy(project, listed, check):
    listed("test_gone.py")
    project.commit()
    listed("test_gone.py", more='[[stage]]\nname = "B"\nlist = "other"')
    project.write("ci/other.txt", "test_gone.py")
    expected = [("error", "ci/other.txt:1"), ("warning", "ci/unit.txt:1")]
    assert check("--base", "HEAD").at("stale-entry") == expected
    project.write("ci/unit.txt", "")
    assert check("--base", "HEAD").at("stale-entry") == [("warning", "ci/other.txt:1")]


def test_a_base_with_a_broken_config_excuses_nothing(project, listed, check):
    project.config("oops")
    project.commit()
    listed("test_gone.py")
    found = check("--base", "HEAD")
    assert found.at("stale-entry") == [("error", "ci/unit.txt:1")]
    assert "the base" in found.said("cannot-tell")


def test_the_hook_runs_the_command(project, listed):
    (hook,) = yaml.safe_load((REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    program, *args = hook["entry"].split()
    listed("test_gone.py")
    assert (program, project(*args).status) == ("testyard", 1)
    assert hook["always_run"] and not hook["pass_filenames"]


@needs_corpus
def test_real_lists_have_no_malformed_line(project, check):
    (project.root / "real").symlink_to(CORPUS / "tensorrt-llm/tests/integration/test_lists")
    project.config("""
        [tests]
        lists = ["real/test-db/*.yml", "real/qa/*.txt"]
        waivers = "real/waives.txt"
        [pool.l40s]
        gpu = "L40S"
        [[stage]]
        name = "L40S-PyTorch"
        pool = "l40s"
        list = "l0_l40s"
    """)
    found = check()
    assert not found.of("malformed-line") + found.of("unreadable-file") + found.of("empty-stage")
    assert "full:GH200/" in found.said("unscopable-waiver")
    assert "full:L40S/" not in found.said("unscopable-waiver")
