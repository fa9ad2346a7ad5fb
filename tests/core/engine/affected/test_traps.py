"""Changes that break a test in a way which a tool that selects tests may overlook.

Each has a package of its own, whose name stands for `HERE`. Its tests pass before the edit, which
is of `lib.py` unless the trap says otherwise, and fail after it.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from harness import missing

from testyard.worker.node.interpreter import find_python

HEADER = """\
import importlib, inspect, os, subprocess, sys, unittest, pytest
from pathlib import Path
FOLDER = Path(__file__).parent
"""
ONE = "def f():\n    return 1\n"
CALLS_F = "def test():\n    assert lib.f() == 1\n"


@dataclass
class Trap:
    lib: str
    test: str = CALLS_F
    edit: tuple[str, str] | None = ("1", "2")  # of `lib.py`
    files: dict[str, str] = field(default_factory=dict)
    then: dict[str, str | None] = field(default_factory=dict)  # files to write or delete instead
    imports_lib: bool = True

    def before(self):
        start = HEADER + "from HERE import lib\n" * self.imports_lib
        return {
            "__init__.py": "",
            "lib.py": self.lib,
            "test_it.py": start + self.test,
            **self.files,
        }

    def after(self):
        if self.then:
            return self.then
        assert self.lib.count(self.edit[0]) == 1
        return {"lib.py": self.lib.replace(*self.edit)}


def paid_by_the_first(lib, first, second="assert lib.STATE[-1] == 'one'"):
    """Only the first test enters the function, and only the second can fail."""
    tests = f"def test_first():\n    {first}\ndef test_second():\n    {second}\n"
    return Trap("STATE = []\n" + lib, tests, ("one", "two"))


def in_a_child(call):
    child = "'from HERE import lib; assert lib.f() == 1'"
    return Trap(ONE, f"def test():\n    {call.replace('CHILD', child)}\n", imports_lib=False)


def by_its_docstring(look):
    return Trap(
        "def f():\n    'one'\n", f"def test():\n    assert {look} == 'one'\n", ("one", "two")
    )


def inner_pytest(call):
    """Only the inner one looks into a hidden folder."""
    test = f"def test():\n    os.chdir(FOLDER / '.in')\n    assert {call} == 0\n"
    files = {".in/pytest.ini": "", ".in/test_a.py": "def test():\n    pass\n"}
    return Trap("", test, files=files, then={".in/test_b.py": "1 / 0\n"})


TRAPS = {
    # Outside the bodies of functions.
    "constant": Trap("N = 1\ndef f():\n    return N\n"),
    "constant_elsewhere": Trap(
        "from HERE.other import N\ndef f():\n    return N\n",
        files={"other.py": "N = 1\n"},
        then={"other.py": "N = 2\n"},
    ),
    "class_attribute": Trap("class A:\n    n = 1\ndef f():\n    return A.n\n"),
    "dataclass_field": Trap(
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n    n: int = 1\n",
        "def test():\n    assert lib.A().n == 1\n",
    ),
    "default": Trap("def f(n=1):\n    return n\n"),
    "decorator": Trap("def twice(f):\n    return lambda: 2 * f()\n#\n" + ONE, edit=("#", "@twice")),
    "swapped_import": Trap(
        "from math import floor as cut\ndef f():\n    return cut(1.5)\n", edit=("floor", "ceil")
    ),
    "parametrize_data": Trap(
        "CASES = [1]\n",
        "@pytest.mark.parametrize('n', lib.CASES)\ndef test(n):\n    assert n < 2\n",
    ),
    "new_override": Trap(
        "class A:\n    def n(self):\n        return 1\nclass B(A):\n    pass\n"
        "def f():\n    return B().n()\n",
        edit=("pass", "def n(self):\n        return 2"),
    ),
    "registry_entry": Trap(
        "ALL = {}\ndef add(f):\n    ALL[f.__name__] = f\n@add\ndef a():\n    pass\n#\n"
        "def f():\n    return len(ALL)\n",
        edit=("#", "@add\ndef b():\n    pass"),
    ),
    "computed_at_import": Trap("def g():\n    return 1\nN = g()\ndef f():\n    return N\n"),
    "computed_name": Trap(
        "def f_a():\n    return 1\n", "def test():\n    assert getattr(lib, 'f_' + 'a')() == 1\n"
    ),
    "deleted_import": Trap(
        "import math\ndef f():\n    return math.floor(1.5)\n", edit=("import math\n", "")
    ),
    "docstring": Trap(
        "def f():\n    'one'\n", "def test():\n    assert lib.f.__doc__ == 'one'\n", ("one", "two")
    ),
    "copied_docstring": Trap(
        "class A:\n    def __init__(self, f):\n        self._doc = f.__doc__\n"
        "    def help(self):\n        return self._doc\n@A\ndef f():\n    'one'\n",
        "def test():\n    assert lib.f.help() == 'one'\n",
        ("one", "two"),
    ),
    "docstring_for_a_library": Trap(
        "import click\n@click.command()\ndef f():\n    'one'\n",
        "def test():\n    assert lib.f.help == 'one'\n",
        ("one", "two"),
    ),
    "docstring_among_names": by_its_docstring("[getattr(lib.f, n) for n in ('__doc__',)][0]"),
    "docstring_in_a_format": by_its_docstring("'{0.__doc__}'.format(lib.f)"),
    "class_docstring": Trap(
        "class A:\n    'one'\n",
        "def test():\n    assert inspect.getdoc(lib.A) == 'one'\n",
        ("one", "two"),
    ),
    "becomes_a_generator": Trap(
        ONE, "def test():\n    assert not inspect.isgeneratorfunction(lib.f)\n", ("return", "yield")
    ),
    "error_in_an_unused_body": Trap(ONE + "def g():\n    pass\n", edit=("pass", "break")),
    "nested_function": Trap("def g():\n    return lambda: 1\nf = g()\n"),
    "property": Trap(
        "class A:\n    class B:\n        @property\n        def n(self):\n            return 1\n"
        "        @n.setter\n        def n(self, to):\n            pass\n",
        "def test():\n    assert lib.A.B().n == 1\n",
    ),
    # Seen only by the first test that pays.
    "shared_fixture": Trap(
        ONE,
        "@pytest.fixture(scope='session')\ndef n():\n    return lib.f()\n"
        "def test_first(n):\n    pass\ndef test_second(n):\n    assert n == 1\n",
    ),
    "set_up_class": Trap(
        ONE,
        "class T(unittest.TestCase):\n    @classmethod\n    def setUpClass(cls):\n"
        "        cls.n = lib.f()\n    def test_a(self):\n        pass\n"
        "    def test_b(self):\n        assert self.n == 1\n",
    ),
    "lru_cache": paid_by_the_first(
        "import functools\n@functools.lru_cache\ndef f():\n    return 'one'\n",
        "lib.f()",
        "assert lib.f() == 'one'",
    ),
    "singleton": paid_by_the_first("def make():\n    STATE.append('one')\n", "lib.make()"),
    "cache_on_an_object": paid_by_the_first(
        "import functools\nclass A:\n    @functools.cached_property\n    def n(self):\n"
        "        return 'one'\nIT = A()\n",
        "lib.IT.n",
        "assert lib.IT.n == 'one'",
    ),
    "lazy_import": Trap(
        "def f():\n    from HERE import other\n    return other.N\n",
        "def test_first():\n    lib.f()\n" + CALLS_F,
        files={"other.py": "N = 1\n"},
        then={"other.py": "N = 2\n"},
    ),
    "variable_left_behind": paid_by_the_first(
        "import os\ndef f():\n    os.environ['LEFT'] = 'one'\n",
        "lib.f()",
        "assert os.environ['LEFT'] == 'one'",
    ),
    "pool_started_earlier": paid_by_the_first(
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\n"
        "def f():\n    return 'one'\n",
        "lib.POOL.submit(int).result()",
        "assert lib.POOL.submit(lib.f).result() == 'one'",
    ),
    # Source that is read and never run.
    "getsource": Trap(ONE, "def test():\n    assert 'return 1' in inspect.getsource(lib.f)\n"),
    "jit_decorator": Trap(
        "import inspect\ndef jit(f):\n    return inspect.getsource(f)\n@jit\n" + ONE,
        "def test():\n    assert 'return 1' in lib.f\n",
    ),
    "bytecode": Trap(ONE, "def test():\n    assert 1 in lib.f.__code__.co_consts\n", ("1", "'x'")),
    # Files and folders.
    "data_file": Trap(
        "",
        "def test():\n    assert (FOLDER / 'n.data').read_text() == '1'\n",
        files={"n.data": "1"},
        then={"n.data": "2"},
    ),
    "listed_folder": Trap(
        "",
        "def test():\n    assert len(os.listdir(FOLDER / 'in')) == 1\n",
        files={"in/a.data": ""},
        then={"in/deeper/b.data": ""},
    ),
    "size_in_a_listing": Trap(
        "",
        "def test():\n    assert [e.stat().st_size for e in os.scandir(FOLDER / 'in')] == [1]\n",
        files={"in/a.data": "1"},
        then={"in/a.data": "22"},
    ),
    "docstring_among_members": Trap(
        "def f():\n    'one'\n",
        "def test():\n    assert 'one' in [value for _, value in inspect.getmembers(lib.f)]\n",
        ("one", "two"),
    ),
    "probed_path": Trap(
        "", "def test():\n    assert not os.path.exists(FOLDER / 'a.data')\n", then={"a.data": ""}
    ),
    "size_of_a_source": Trap(
        ONE, "def test():\n    assert (FOLDER / 'lib.py').stat().st_size < 24\n", ("1", "1000")
    ),
    "opened_for_update": Trap(
        "",
        "def test():\n    assert (FOLDER / 'ignored').open('r+').read() == '1'\n",
        files={".gitignore": "ignored", "ignored": "1"},
        then={"ignored": "22"},
    ),
    "behind_a_removed_link": Trap(
        "",
        "def test(tmp_path):\n    (link := tmp_path / 'link').symlink_to(FOLDER / 'ignored')\n"
        "    assert link.read_text() == '1'\n    link.unlink()\n",
        files={".gitignore": "ignored", "ignored": "1"},
        then={"ignored": "22"},
    ),
    "generated_package": Trap(
        "",
        "def test():\n    pytest.importorskip('HERE.ignored.stubs')\n    assert False\n",
        files={".gitignore": "ignored"},
        then={"ignored/stubs.py": ""},
    ),
    "deleted_module": Trap(ONE, then={"lib.py": None}),
    "optional_import": Trap(
        "try:\n    from HERE.fast import f\nexcept ImportError:\n    f = lambda: 1\n",
        then={"fast.py": "def f():\n    return 2\n"},
    ),
    "package_before_module": Trap(ONE, then={"lib/__init__.py": "def f():\n    return 2\n"}),
    "new_conftest": Trap(ONE, then={"conftest.py": "from HERE import lib\nlib.f = int\n"}),
    # Other processes.
    "subprocess": in_a_child("subprocess.run([sys.executable, '-c', CHILD], check=True)"),
    "empty_environment": in_a_child(
        "subprocess.run([sys.executable, '-c', CHILD], check=True, env={})"
    ),
    "pytest_inside": inner_pytest("pytest.main([])"),
    "pytest_in_a_child": inner_pytest("subprocess.call([sys.executable, '-m', 'pytest'])"),
    "unseen_program": Trap(
        ONE,
        "def test():\n    assert not os.system('cat HERE/*ib.py | grep -q 1')\n",
        imports_lib=False,
    ),
    "spawn": Trap(
        ONE,
        "import multiprocessing\ndef test():\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        assert pool.apply(lib.f) == 1\n",
    ),
}

WITH_TORCH = {
    "script": Trap(
        "import torch\ndef g(x):\n    return x + 1\ndef f(x):\n    return g(x)\n",
        "import torch\ndef test():\n    assert torch.jit.script(lib.f)(torch.zeros(())) == 1\n",
    ),
    "compile": Trap(
        "def g(x):\n    return x + 1\ndef f(x):\n    return g(x)\n",
        "import torch\ndef test():\n"
        "    assert torch.compile(lib.f, fullgraph=True)(torch.zeros(())) == 1\n",
    ),
}

BYSTANDER = "def f():\n    return 1\ndef unused():\n    return 1\n"


@pytest.fixture
def python_3_12(tmp_path, monkeypatch):
    """Its recorder is another than that of older Pythons. It borrows our pytest."""
    python = find_python("3.12", sys.executable, False, dict(os.environ)) or missing("Python 3.12")
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (folder,) = (tmp_path / "env").glob("lib/*/site-packages")
    (folder / "ours.pth").write_text(str(Path(pytest.__file__).parents[1]))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))


def lay_out(project, name, files):
    for file, text in files.items():
        if text is None:
            (project.root / name / file).unlink()
        else:
            project.write(f"{name}/{file}", text.replace("HERE", name))


def spring(project, traps, subtests, harmless="# A comment.", runs=1):
    """All at once, since each has its own folder. The bystander shows that not all must run."""
    project.config("[tests]\nreuse = 'affected'\ninert = ['**/*.data']")
    project.write("calm.py", BYSTANDER)
    project.write("relative/__init__.py", "from . import part\n")
    project.write("relative/part.py", "")
    project.write("test_calm.py", "import calm, relative\ndef test():\n    assert calm.f()\n")
    for name, trap in traps.items():
        lay_out(project, f"in_{name}", trap.before())
    for file in project.root.rglob("*.py"):  # or an edit of equal size might not be compiled
        os.utime(file, (1e9, 1e9))
    project.commit()
    for _ in range(runs):
        assert (earlier := project.run()).status == 0, earlier
    project.write("calm.py", f"{harmless}\n" + BYSTANDER.removesuffix("1\n") + "2\n")
    for name, trap in traps.items():
        lay_out(project, f"in_{name}", trap.after())
    answer = project.run("--reuse-test")
    assert answer.tests["test_calm.py::test"]["outcome"] == "reused", answer
    for name in traps:
        with subtests.test(name):
            own = {t["outcome"] for id, t in answer.tests.items() if id.startswith(f"in_{name}/")}
            assert "failed" in own and "reused" not in own


def test_no_trap_hides_a_failure(project, subtests, python_3_12):
    spring(project, TRAPS, subtests, harmless="'A docstring at which nobody looks.'")


def test_our_own_python_sees_each_way_to_a_function(project, subtests):
    names = ("computed_at_import", "docstring", "property", "pool_started_earlier", "bytecode")
    spring(project, {name: TRAPS[name] for name in (*names, "spawn")}, subtests)


def test_functions_that_torch_only_reads_are_seen(project, subtests):
    """The record that counts is that of the second run, whose cache is warm."""
    pytest.importorskip("torch")
    spring(project, WITH_TORCH, subtests, runs=2)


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


def test_a_link_on_the_way_to_a_file_counts_though_it_is_inert(project):
    project.config("[tests]\nreuse = 'affected'\ninert = ['*.data']")
    project.write("one.data", "1")
    project.write("two.data", "2")
    (project.root / "first.data").symlink_to("second.data")
    (link := project.root / "second.data").symlink_to("one.data")
    project.tests("def test():\n    assert open('first.data').read() == '1'\n")
    project.commit()
    assert project.run().outcomes == {"test": "passed"}
    link.unlink()
    link.symlink_to("two.data")
    assert project.run("--reuse-test").outcomes == {"test": "failed"}


def test_a_roundabout_import_and_a_missing_file_do_not_cost_the_pass(project):
    project.write("src/calm.py", BYSTANDER)
    project.write("out/kept", "")
    project.tests("""
        sys.path.insert(0, os.path.abspath("out") + "/../src")
        import calm
        def test():
            with pytest.raises(OSError):
                open("out/settings")
            os.mkdir("out/scratch"), os.rmdir("out/scratch")
    """)
    project.commit()
    assert project.run("--affected").outcomes == {"test": "passed"}
    project.write("src/calm.py", BYSTANDER.replace("1", "22"))
    assert project.run("--affected").outcomes == {"test": "reused"}
