import shutil

import pytest
from traps import TRAPS, WITH_TORCH

BYSTANDER = "def f():\n    return 1\ndef unused():\n    return 1\n"


@pytest.fixture(autouse=True)
def no_stale_bytecode(project, monkeypatch):
    """An edit within a second, and of the same size, would not be compiled again."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def lay_out(project, name, files):
    for file, text in files.items():
        if text is None:
            (project.root / name / file).unlink()
        else:
            project.write(f"{name}/{file}", text.replace("HERE", name))


def spring(project, traps, subtests):
    """All at once, since each has its own folder. The bystander shows that not all must run."""
    project.config("[tests]\nreuse = 'affected'\ninert = ['**/*.data']")
    project.write("calm.py", BYSTANDER)
    project.write("test_calm.py", "import calm\ndef test():\n    assert calm.f()\n")
    for name, trap in traps.items():
        lay_out(project, f"in_{name}", trap.before())
    project.commit()
    assert (first := project.run()).status == 0, first
    project.write("calm.py", "# A comment.\n" + BYSTANDER.removesuffix("1\n") + "2\n")
    for name, trap in traps.items():
        lay_out(project, f"in_{name}", trap.after())
    answer = project.run("--reuse-test")
    assert answer.tests["test_calm.py::test"]["outcome"] == "reused", answer
    for name in traps:
        with subtests.test(name):
            own = {t["outcome"] for id, t in answer.tests.items() if id.startswith(f"in_{name}/")}
            assert "failed" in own and "reused" not in own


def test_no_trap_hides_a_failure(project, subtests):
    spring(project, TRAPS, subtests)


def test_functions_that_torch_only_reads_are_seen(project, subtests):
    """The second run of `compile` has a warm cache."""
    pytest.importorskip("torch")
    spring(project, WITH_TORCH, subtests)


def test_a_file_that_native_code_opens_runs_everything(project):
    """As safetensors does with its weights."""
    project.write("weights.safetensors", "1")
    project.tests("""
        import ctypes
        def test():
            file = ctypes.CDLL(None).open(b"weights.safetensors", 0)
            assert os.read(file, 1) == b"1"
    """)
    project.commit()
    assert project.run("--affected").outcomes == {"test": "passed"}
    project.write("weights.safetensors", "2")
    assert project.run("--affected").outcomes == {"test": "failed"}


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is missing")
def test_a_header_that_is_compiled_at_run_time_runs_everything(project):
    project.write("n.h", "#define N 0\n")
    project.write("main.c", '#include "n.h"\nint main() { return N; }\n')
    project.tests("""
        import ctypes
        def test(tmp_path):
            subprocess.run(["gcc", "-shared", "main.c", "-o", tmp_path / "n.so"], check=True)
            assert ctypes.CDLL(str(tmp_path / "n.so")).main() == 0
    """)
    project.commit()
    assert project.run("--affected").outcomes == {"test": "passed"}
    project.write("other.py", "")
    assert project.run("--affected").outcomes == {"test": "reused"}
    project.write("n.h", "#define N 1\n")
    assert project.run("--affected").outcomes == {"test": "failed"}
