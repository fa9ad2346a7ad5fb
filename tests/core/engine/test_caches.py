"""Which runs share the compilers' caches, and for how long."""

import os
import time

import pytest
from harness import wait_for
from services.podman import BASE
from services.slurm import POOLS
from services.yard import Pull, files

# Notes what it finds in each cache, and then adds to it, as a compiler would.
COMPILES = """
    import getpass, tempfile
    def test_compiles():
        default = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
        folders = {
            "inductor": os.environ.get("TORCHINDUCTOR_CACHE_DIR", default),
            "headers": f"{default}/precompiled_headers",
            "triton": os.environ.get("TRITON_CACHE_DIR"),
            "cupy": os.environ.get("CUPY_CACHE_DIR"),
            "extensions": os.environ.get("TORCH_EXTENSIONS_DIR"),
        }
        found = [name for name, at in folders.items() if at and os.path.exists(f"{at}/built")]
        note("found", " ".join(found))
        note("tag", os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG"))
        for folder in filter(None, folders.values()):
            os.makedirs(folder, exist_ok=True)
            with open(f"{folder}/built", "w") as file:
                file.write("x" * 100_000)
"""
BOTH = "inductor headers"


@pytest.fixture(autouse=True)
def torch(project, monkeypatch):
    """Only the names of its files, on a path that containers see too."""
    for name in [name for name in os.environ if name.endswith(("_CACHE_DIR", "_EXTENSIONS_DIR"))]:
        monkeypatch.delenv(name)
    folder = project.trace / "packages"
    (folder / "torch-2.13.0.dist-info").mkdir(parents=True)
    (folder / "torch/compiler").mkdir(parents=True)
    (folder / "torch/compiler/config.py").write_text("TORCH_COMPILE_CACHE_KEY_TAG")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("TESTYARD_HOME", str(project.root.parent / "home"))  # without a space
    project.write(".gitignore", "__pycache__\n")
    project.tests(COMPILES)
    project.commit()
    return folder


def found(project, *args):
    run = project.run(*args)
    assert run.status == 0, run
    return project.notes("found")[-1]


def caches(project):
    return sorted(project.root.parent.glob("home/caches/*/*"))


def test_kernels_outlast_an_edit_but_graphs_do_not_and_neither_outlasts_torch(project, torch):
    assert [found(project), found(project)] == ["", BOTH]
    project.write("ops.py", "backward = 3")
    assert found(project) == BOTH
    first, again, edited = project.notes("tag")
    assert first == again != edited
    (torch / "torch-2.13.0.dist-info").rename(torch / "torch-2.5.0.dist-info")
    (torch / "torch/compiler/config.py").unlink()
    assert [found(project), found(project)] == ["", BOTH]
    project.write("ops.py", "backward = 4")  # This torch reads no tag.
    assert found(project) == "headers"


def test_graphs_are_dropped_if_a_file_was_edited_during_their_run(project):
    project.write("ops.py", "backward = 3")
    project.tests("def test_holds(): noted('held') or hold('held')", "test_b.py")
    project.commit()
    holding = project.spawn("run")
    project.held("held")
    project.write("ops.py", "backward = 4")
    project.release("held")
    project.finish(holding)
    project.git("checkout", "ops.py")
    assert [found(project), found(project)] == [BOTH, BOTH]
    spoilt, fresh, again = project.notes("tag")
    assert spoilt != fresh == again


def test_graphs_are_dropped_once_a_module_beyond_the_tree_changes(project):
    (built := project.trace / "built.py").write_text("backward = 3")
    project.tests(f"def test_op(): import runpy; runpy.run_path({str(built)!r})", "test_b.py")
    for targets in ([], ["test_a.py"]):  # The second run does not load it.
        found(project, *targets)
    built.write_text("backward = 40")
    assert [found(project), found(project)] == [BOTH, BOTH]
    first, second, fresh, again = project.notes("tag")
    assert first == second != fresh == again


def test_the_users_own_folder_wins_and_a_stage_can_do_without(project, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(project.trace / "own"))
    assert [found(project), found(project)] == ["", BOTH]
    assert ((project.trace / "own/built").exists(), project.notes("tag")) == (True, ["None"] * 2)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    project.config("[tests]\nkeep_caches = false")
    assert [found(project), found(project)] == ["", ""]


def test_a_state_whose_path_would_break_a_compilers_command_keeps_none(project, monkeypatch):
    monkeypatch.setenv("TESTYARD_HOME", str(project.trace / "a state"))
    assert [found(project), found(project)] == ["", ""]


@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_a_containers_home_caches_last_too(project, podman, torch, executor, request):
    if executor == "slurm":
        request.getfixturevalue("slurm")
    project.config(
        POOLS.replace("slurm", executor)
        + f'runtime = "podman"\nmounts = ["{project.trace}"]\n'
        + f'container_args = ["--env", "TRACE"]\n[tests]\npool = "h100"\nimage = "{BASE}"\n'
        + f'setup = "export PYTHONPATH=$PYTHONPATH:{torch}"\n'
    )
    assert found(project) == ""
    if executor == "local":  # On Slurm, an image's tag leaves the inputs unknown.
        assert found(project) == f"{BOTH} triton cupy extensions"
        project.write("kernel.cu", "changed")
    assert found(project) == f"{BOTH} triton"


@pytest.mark.parametrize("host", ["gitea"], indirect=True)
def test_nothing_passes_from_a_pull_request_to_another_or_to_a_branch(yard, host, project):
    unit = 'mkdir -p "$TRITON_CACHE_DIR"; cd "$TRITON_CACHE_DIR"; echo $(ls) >> "$TRACE/found"\n'
    unit += 'python -c "import sys; print(sys.path[-1])" >> "$TRACE/environments"\n'
    trigger = 'packages = ["--no-index"]\n[[trigger]]\non = "push"\nbranch = "main"\n'
    hosted = host(files(unit + 'touch "run$TESTYARD_RUN"', trigger))
    yard.configure(hosted).start()
    first, second = (Pull(hosted, {f"{name}.py": ""}, branch=name) for name in "ab")
    first.ask("/bot run", "Run 1 passed")
    second.ask("/bot run", "Run 2 passed")
    first.ask("/bot run --disable-reuse-test", "Run 3 passed")
    hosted.push("main", {"a.py": ""})
    wait_for(lambda: len(project.notes("found")) == 4)
    assert project.notes("found") == ["", "", "run1", ""]
    wait_for(lambda: len(project.notes("environments")) == 4)
    kept = project.notes("environments")
    assert [kept.index(one) for one in kept] == [0, 1, 0, 3]


def test_each_sample_of_a_bisection_begins_with_empty_caches(project):
    good = project.commit()
    assert found(project) == ""
    project.tests(COMPILES + "        assert False")
    bad = project.commit()
    said = project("bisect", "test_a.py::test_compiles", "--good", good, "--bad", bad, "--failure")
    assert bad[:7] in said.stdout, said
    assert len(project.notes("found")) > 3 and set(project.notes("found")) == {""}


def test_a_test_that_compiled_is_not_called_slower_than_on_the_base(project):
    tests = """
        def test_compiles():
            os.makedirs(os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/locks/%(seconds)d")
            time.sleep(%(seconds)d)
        def test_slower(): time.sleep(%(seconds)d)
    """
    project.tests(tests % {"seconds": 0})
    base = project.commit()
    assert project.run().status == 0
    project.tests(tests % {"seconds": 3})
    remarks = project.run("--base", base).remarks
    assert "test_slower" in remarks and "test_compiles" not in remarks


def test_prune_bounds_the_caches_but_takes_none_from_under_a_job(project):
    assert found(project) == ""
    (first,) = caches(project)
    assert project("prune", "--keep", 0).status == 0
    assert str(first) in project("prune", "--max-cache-size", "50kB", "--dry-run").stdout
    assert found(project) == BOTH

    project.tests("def test_holds(): hold('held')", "test_b.py")
    holding = project.spawn("run", "test_b.py")
    project.held("held")
    assert project("prune", "--max-cache-size", "50kB").status == 0
    assert (len(list(first.rglob("built"))), found(project, "test_a.py")) == (2, "")
    project.release("held")
    assert project.finish(holding).status == 0
    (second,) = set(caches(project)) - {first}
    assert (project("prune").status, caches(project)) == (0, [second])

    (second / "files/outside").symlink_to(project.trace)
    os.utime(second / "used", (time.time() - 31 * 86400,) * 2)
    assert (project("prune").status, caches(project)) == (0, [])
    assert project.notes("found")
