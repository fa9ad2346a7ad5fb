"""A pattern or a term works as its writer meant, or is an error."""

import json

import pytest


def stages_after(project, key, patterns, changed):
    project.config(f"""
        [[stage]]
        name = "always"
        command = "true"
        [[stage]]
        name = "ruled"
        command = "true"
        on_request = {json.dumps(key == "when_changed")}
        {key} = {json.dumps(patterns)}
    """)
    project.commit()
    project.write(changed, "changed")
    return project.plan("--base", "HEAD")


@pytest.mark.parametrize(
    ("key", "patterns", "changed", "runs"),
    [
        ("when_changed", ["src/", "!src/docs/"], "src/a.py", True),
        ("when_changed", ["src/", "!src/docs/"], "src/docs/a.md", False),
        ("when_changed", ["**", "!docs/", "docs/conf.py"], "docs/conf.py", True),
        ("when_changed", ["src/*/"], "src/comm/a.py", True),
        ("skip_when_only", ["docs/", "!docs/conf.py"], "docs/conf.py", True),
        ("skip_when_only", ["docs/", "!docs/conf.py"], "docs/a.md", False),
    ],
)
def test_the_last_pattern_that_matches_decides(project, key, patterns, changed, runs):
    assert ("ruled" in stages_after(project, key, patterns, changed).stages) == runs


@pytest.mark.parametrize(
    ("pattern", "told"),
    [
        ("!docs/", 'Begin with "**"'),
        ("tests/test_nccl", "Write tests/test_nccl*"),
        ("*.py", "Write **/*.py"),
        ("Tests/", "letter case"),
        ("tests/*.{py,cu}", "Give each alternative on its own"),
        ("^tests/.*$", "Only *, ** and ? are special"),
        ("tests\\test_nccl.py", "Only *, ** and ? are special"),
        ("tests//test_nccl.py", "as git prints paths"),
    ],
)
def test_a_pattern_that_would_miss_is_an_error(project, pattern, told):
    plan = stages_after(project, "when_changed", [pattern], "tests/test_nccl.py")
    assert (plan.status, told in plan.stderr, "testyard.toml:8" in plan.stderr) == (2, True, True)


def plan_with_term(project, term, kind="terms"):
    project.config("""
        [tests]
        lists = ["l0.yml"]
        [pool.local]
        gpu = "H100"
        simulated = true
        [[stage]]
        name = "S"
        list = "l0"
        backend = "pytorch"
    """)
    blocks = f"- tests: [a.py]\n- condition:\n    {kind}: {{{term}}}\n  tests: [b.py]"
    project.write("l0.yml", f"version: 0.0.1\nl0:\n{blocks}")
    return project.plan()


@pytest.mark.parametrize("term", ["backend: PyTorch", "stage: Pre-Merge", "gpu: h100"])
def test_a_term_holds_however_it_is_spelled(project, term):
    assert plan_with_term(project, term).shards == {"S-1": ["a.py", "b.py"]}


@pytest.mark.parametrize("term", ["backend: pytorh", "gpu: '*h100*'", "backend: 'pytorch, cpp'"])
def test_a_term_that_misses_by_a_slip_is_an_error(project, term):
    plan = plan_with_term(project, term)
    assert (plan.status, "l0.yml:5" in plan.stderr) == (2, True), plan
    assert plan_with_term(project, "backend: tensorrt").shards == {"S-1": ["a.py"]}


@pytest.mark.parametrize(
    ("kind", "condition", "status"),
    [
        ("terms", "compute_capability: 9", 0),
        ("wildcards", "gpu: ['nvidia h100*']", 0),
        ("terms", "backend: 'pytorch|trt'", 2),
        ("terms", "backend: '!trt'", 2),
        ("ranges", "compute_capability: {gte: 90}", 2),
        ("wildcards", "gpu: ['*{h100,b200}*']", 2),
        ("wildcards", "gpu: ['.*h100.*']", 2),
    ],
)
def test_a_condition_holds_or_is_an_error(project, kind, condition, status):
    plan = plan_with_term(project, condition, kind)
    assert plan.status == status
    assert "l0.yml:5" in plan.stderr if status else plan.shards == {"S-1": ["a.py", "b.py"]}


@pytest.mark.parametrize(
    ("key", "patterns", "runs"),
    [
        ("when_changed", ["third/lib/*.cu"], True),
        ("when_changed", ["**/*.cu"], True),
        ("when_changed", ["third/other/*.cu"], False),
        ("skip_when_only", ["third/*"], False),
        ("skip_when_only", ["third/", "!third/lib/*.cu"], True),
    ],
)
def test_a_moved_submodule_stands_for_any_of_its_files(project, key, patterns, runs):
    def move():
        project.git("commit", "--allow-empty", "-m", "move", cwd=library)

    library = project.write("third/lib/kernel.cu", "").parent
    project.write(".gitmodules", '[submodule "lib"]\npath = third/lib\nurl = .\nignore = all')
    project.git("init", cwd=library)
    project.git("add", ".", cwd=library)
    move()
    stages_after(project, key, patterns, "README")
    project.commit()
    move()
    assert ("ruled" in project.plan("--base", "HEAD").stages) == runs
