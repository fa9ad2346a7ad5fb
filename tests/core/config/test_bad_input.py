"""Each mistake gets its file, its line and a fix."""

import pytest

from testyard.features import read_config

STAGE = '[[stage]]\nname = "a"\n'


@pytest.mark.parametrize(
    ("config", "line", "told"),
    [
        ("[tests]\ntimeout = 60m", 2, "not valid TOML"),
        ("[tests]\nargs = [", 2, "not valid TOML"),
        ("[test]", 1, "Did you mean 'tests'"),
        ('\n\n[tests]\ntimeuot = "1m"', 3, "Did you mean 'timeout'"),
        ("[tests]\ntimeout = 60", 2, "give it a unit"),
        ("[tests]\nretries = -1", 2, "a whole number >= 0"),
        ('[tests]\nargs = "-q"', 2, 'args = ["-q"]'),
        ("[tests]\nenv = { N = 1 }", 2, "each value of env must be text"),
        ('[tests]\nisolate = "module"', 2, "file, test"),
        ('[tests]\nlists = ["/ci/*.yml"]', 2, "relative"),
        ('[tests]\nwaivers = "gone.txt"', 2, "no file gone.txt"),
        ('[tests]\nroot = "gone"', 2, "no folder"),
        ('[stage]\nname = "a"', 1, "[[stage]]"),
        ('[[stage]]\ncommand = "x"', 1, "no name"),
        (STAGE + STAGE, 4, "already used at testyard.toml:1"),
        (STAGE + 'command = """\n[x]\nneed = 1\n"""\n' + "[[stage]]\nneed = []", 8, "'needs'"),
        (STAGE + 'needs = ["b"]', 3, "no stage 'b'"),
        (STAGE + 'needs = ["b"]\n[[stage]]\nname = "b"\nneeds = ["a"]', 3, "a -> b -> a"),
        (STAGE + 'after = ["b*"]\n[[stage]]\nname = "b"\nneeds = ["a"]', 3, "cycle"),
        (STAGE + 'tests = ["x"]\ncommand = "y"', 4, "both tests and command"),
        (STAGE + 'made_from = ["*.toml"]', 3, "without command or dockerfile"),
        ('[tests]\nmade_from = ["*.toml"]', 2, "unknown key"),
        (STAGE + 'command = "x"\nmade_from = [\n"*.toml",\n"csrc/**"]', 6, "matches no file"),
        (STAGE + 'command = "x"\nmade_from = ["*.{cu,h}"]', 4, "each alternative"),
        ('[tests]\ninert = [\n"docs",\n"*.[ch]"]', 4, "each alternative"),
        ('[tests.inputs]\n"a" = ["."]\n"!a/b" = ["."]', 3, "cannot match"),
        ('[tests.inputs]\n"a" = ["."]\n"b" = ["tsets::test_a"]', 3, "'tsets', which is no file"),
        ('[tests]\ninputs = { a = ["/tmp"] }', 2, "relative"),
        ("[tests]\ninputs = { a = [] }", 2, "move it to inert"),
        (STAGE + "tests = []", 3, "tests is empty"),
        (STAGE + 'tests = [\n  "a.py",\n  "b.py TIMEOUT",\n]', 5, "minutes"),
        (STAGE + 'pool = "h100"', 3, "[pool.h100]"),
        (STAGE + 'extends = "t"\n[template.t]\nextends = "t"', 5, "t -> t"),
        ('[[stage]]\nname = "a,b"', 2, "cannot name a stage"),
        ('[tests]\nroot =\xa0"a"', 2, "no-break space"),
        ("[tests]\nroot = \u201ca\u201d", 2, "left double quotation mark"),
        ("[tests]\n" + "a . " * 100 + "a = 1", 2, "100 parts"),
        ('[pool.p]\ngpu = "A100"', 2, "A100-80GB"),
        ('[pool.p]\ngpu_memory = "80"', 2, "38GiB"),
        ('[pool.p]\ncompute_capability = "sm90"', 2, '"9.0"'),
    ],
)
def test_a_mistake_in_the_config(project, config, line, told):
    project.config(config)
    answer = project("run")
    assert (answer.status, answer.stdout) == (2, "")
    assert answer.stderr.startswith(f"error: testyard.toml:{line}: "), answer
    assert told in answer.stderr


@pytest.mark.parametrize(
    ("text", "line", "told"),
    [
        ("version: 0.0.2", 1, "0.0.1"),
        ("l:\n- tests:\n\t- a.py", 3, "not tabs"),
        ("l:\n- tests: [a.py]\n  tests: [b.py]", 3, "stands twice"),
        ("l:\n- conditions: {}", 2, "Did you mean 'condition'"),
        ("l:\n- condition:\n    ranges: {n: {gte: two}}", 3, "not a number"),
        ("l:\n- condition:\n    wildcards:\n      gpu: *h100*", 4, "in quotes"),
        ("l:\n- tests:\n  - a.py SKIP (bug: 1)", 3, "whole line in quotes"),
        ("l:\n- tests:\n  - a.py::t[x #1]", 3, "YAML cuts it"),
        ("l: " + "[" * 100_000, 1, "nesting depth"),
        ("l:\n- tests:\xa0[a.py]\n  condition: {}", 3, "no-break space"),
        ("a: &a [x]\nb: " + "[" * 101, 2, "depth is over 100"),
        (
            "- &a [x]\n" + "".join(f"- &{b} [{f'*{a},' * 200}]\n" for a, b in ("ab", "bc", "cd")),
            4,
            "aliases",
        ),
        ("l:\n- &b\n  <<: *b", 3, "<<"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_a_list(project, text, line, told):
    project.config('[tests]\nlists = ["l.yml"]\n' + STAGE + 'list = "l"')
    project.write("l.yml", text)
    answer = project("plan")
    assert (answer.status, answer.stderr.startswith(f"error: l.yml:{line}: ")) == (2, True), answer
    assert told in answer.stderr


FILES = {
    "testyard.toml": '[tests]\nlists = ["l.yml", "q.txt"]\nwaivers = "w.txt"\n'
    + '[[stage]]\nname = "a"\nlist = "l"\n[[stage]]\nname = "b"\nlist = "q"\n'
    + '[[stage]]\nname = "c"\nscripts = ["s.sh"]\n',
    "l.yml": "l:\n- tests:\n  - a.py::test_é\n  - a.py::test_b\n",
    "q.txt": "a.py::test_é TIMEOUT (2)\na.py::test_b\n",
    "w.txt": "a.py::test_b SKIP (café)\n",
    "s.sh": "# CI_TIMEOUT=5\n",
    ".test_durations": '{"a.py::test_é": 3}\n',
}


def test_files_as_windows_saves_them_give_the_same_plan(project):
    for name, text in FILES.items():
        project.write(name, text)
    clean = project.plan().json
    for name, text in FILES.items():
        saved = "\ufeff" + text.replace("\n", "  \r\n").removesuffix("\r\n")
        (project.root / name).write_bytes(saved.encode())
    assert project.plan().json == clean


@pytest.mark.parametrize("name", FILES)
def test_another_encoding_is_named(project, name):
    for other, text in FILES.items():
        project.write(other, text)
    (project.root / name).write_text(FILES[name], encoding="utf-16")
    assert f"{name}:1: the file is not UTF-8" in project("plan").stderr


def test_accents_in_either_form_name_the_same_test(project):
    project.config(
        '[tests]\nwaivers = "w.txt"\n' + STAGE + 'tests = ["a.py::test_e\u0301", "a.py::test_\xe4"]'
    )
    project.write("w.txt", "a.py::test_a\u0308 SKIP")
    project.write("a.py", "def test_\xe9(): pass\ndef test_\xe4(): assert False")
    run = project.run()
    assert (run.status, run.outcomes["test_\xe9"]) == (0, "passed"), run
    assert [outcome for outcome in run.outcomes.values() if outcome != "waived"] == ["passed"]


def test_templates_cost_no_more_than_their_number(project):
    def chain(length):
        links = (f'[template.t{n}]\nextends = ["t{n + 1}", "t{n + 1}"]\n' for n in range(length))
        return "".join(links) + f"[template.t{length}]\nshards = 2\n" + STAGE + 'extends = "t0"'

    project.config(chain(60))
    assert read_config(project.root).stages[0].shards == 2
    project.config(chain(1100))
    assert "more than 100 deep" in project("plan").stderr
