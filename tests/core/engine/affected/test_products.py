"""What a new artifact or image makes run. `bot/test_affected_wheel` has a wheel."""

from types import SimpleNamespace

import pytest
from services.podman import BASE

from testyard.core.engine.affected.changes import Changes, StageFiles
from testyard.core.engine.affected.records import Use
from testyard.core.model.stage import Stage

UNIT = '[[stage]]\nname = "unit"\nneeds = ["build"]\nreuse = "affected"\n'


def ran(project):
    project.commit()
    run = project.run("--reuse-test", "--commit", "HEAD")
    assert run.status == 0, run
    return [test.rpartition("_")[2] for test, how in run.outcomes.items() if how == "passed"]


def test_an_edit_runs_only_the_tests_of_its_copy_in_the_image(project, podman):
    project.config(
        f'[[stage]]\nname = "build"\ndockerfile = "Dockerfile"\n{UNIT}image = "build"\n'
        'tests = ["tests/test_f.py", "tests/test_g.py"]\n[pool.local]\nruntime = "podman"'
    )
    project.write("Dockerfile", f"FROM {BASE}\nCOPY src /opt/python")
    code = "def f():\n    return 1\ndef g():\n    return 2\n"
    project.write("src/kernels/__init__.py", code)
    for name in "fg":
        text = f"import kernels\ndef test_{name}():\n    assert kernels.{name}()"
        project.write(f"tests/test_{name}.py", text)
    assert ran(project) == ["build", "f", "g"]
    project.write("src/kernels/__init__.py", code.replace("2", "3"))
    project.write("src/kernels/new.py", "A = 1")
    assert ran(project) == ["build", "g"]


def test_inputs_explain_a_binary_and_a_copy_matters_to_its_readers(project):
    build = "mkdir out; cp notes.md out; rev kernel.c > out/kernel.so"
    project.config(
        f'[[stage]]\nname = "build"\ncommand = "{build}"\nartifacts = ["out"]\n{UNIT}'
        'tests = ["tests/test_kernel.py", "tests/test_other.py", "tests/test_reader.py"]\n'
        'inert = ["*.md"]\ninputs = { "*.c" = ["tests/test_kernel.py"] }'
    )
    reading = "open(os.environ['TESTYARD_ARTIFACTS'] + '/build-1/out/notes.md').close()"
    for name, body in {"kernel": "pass", "other": "pass", "reader": reading}.items():
        project.tests(f"def test_{name}():\n    {body}", f"tests/test_{name}.py")
    for text, names in [("12", "build kernel other reader"), ("34", "build kernel reader")]:
        project.write("kernel.c", text)
        project.write("notes.md", f"Of {text}.")
        assert ran(project) == names.split()


@pytest.mark.parametrize(
    ("changed", "inert", "told"),
    [
        ("csrc/a.cu <wheel>/pkg/a.so", "", None),
        ("csrc/a.cu <wheel>/pkg/a.so pkg/a.py <image>/app/pkg/a.py", "", None),
        ("csrc/a.cu <wheel>/pkg/a.so setup.py <image>/app/setup.py", "", "setup.py changed"),
        ("csrc/a.cu <wheel>/pkg/a.so pkg/jit.py <image>/app/pkg/jit.py", "", "pkg/jit.py changed"),
        ("pkg/jit.py <image>/app/pkg/jit.py setup.py <image>/app/setup.py", "", None),
        ("csrc/a.cu <image>", "", "the rest of the image changed"),
        ("<wheel>/pkg/a.so", "** !pkg", "pkg/a.so changed"),
    ],
)
def test_only_a_mapped_source_explains_a_binary(changed, inert, told):
    def files(version):
        ids = {path: path.rpartition("/")[2] + version for path in changed.split()}
        ids |= {"<image>": f"all {version}"} if "<image>" in ids else {}
        built = {path: ids.pop(path) for path in [*ids] if path.startswith("<")}
        return StageFiles(ids, built)

    config = Stage(name="unit", inert=tuple(inert.split()), inputs={"csrc": ("tests/a",)})
    build = SimpleNamespace(config=Stage(name="build", made_from=("csrc", "pkg/jit.py")))
    stage = SimpleNamespace(config=config, planned_from=())
    record = SimpleNamespace(facts=[(Use.MODULE, "<image>/app/pkg/__init__.py", "")])
    changes = Changes(stage, record, files("1"), files("2"), SimpleNamespace(prefix="."))
    cause = changes.cause_for_all([build])
    assert (cause and cause.reason.partition(",")[0]) == told
