"""What the recorder tells of a launch. `FOOTPRINT_PYTHON` names another Python for these tests."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from testyard.worker import events as ev
from testyard.worker.folder import AttemptFolder
from testyard.worker.footprint import merging, programs
from testyard.worker.job import SHELL, CommandStep, Job, PytestStep, Suite
from testyard.worker.masking import Mask

PYTHON = os.environ.get("FOOTPRINT_PYTHON", sys.executable)


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(textwrap.dedent(text).removeprefix("\n"))


def suite(name, *args, is_unit=True):
    return PytestStep(
        name, 60, 60, Suite(".", ".", args, (name,), owners={".": (0,)}, is_unit=is_unit)
    )


def launch(tree, *steps, env=None, **fields):
    """Runs a job whose tests all pass. Returns its footprints."""
    folder = AttemptFolder(tree.parent / f"attempt-{os.urandom(4).hex()}")
    job = Job("shard", 0, str(tree), PYTHON, steps, **fields)
    folder.create(json.dumps(job, default=vars).encode())
    command = [sys.executable, "-I", folder.worker, "supervise", folder.path]
    own = {name: to for name, to in os.environ.items() if not name.startswith(("COV", "PYTEST"))}
    own["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    subprocess.run(command, env=own | (env or {}), check=True)
    events = [ev.parse(line) for line in ev.Tail(folder.events).lines()]
    results = [one for one in events if isinstance(one, (ev.Finished, ev.Problem))]
    bad = [one for one in results if getattr(one, "outcome", "") != "passed"]
    assert results and not bad, f"{bad}\n{folder.logs()[0].read_text()}"
    return [one for one in events if isinstance(one, ev.Footprint)]


def names(functions):
    """Older Pythons may not know the class."""
    return {name.rpartition(".")[2] for name in functions}


FILES = """
import glob, importlib.metadata, inspect, os, pathlib, pickle, pkgutil, shutil, sqlite3, sys
import traceback, warnings
from unittest import mock
import pytest

def test_files(tmp_path, monkeypatch):
    open("data/opened").close()
    pathlib.Path("data/link").read_text()
    pkgutil.get_data("lib", "resource")
    os.close(os.open("below", os.O_RDONLY, dir_fd=os.open("data", os.O_RDONLY)))
    sqlite3.connect("data/base").close()
    shutil.copy("data/copied", tmp_path)
    (tmp_path / "link").symlink_to(os.path.abspath("data/through-tmp"))
    (tmp_path / "link").read_text()
    open(os.environ["OUTSIDE"]).close()
    glob.glob("globbed/*")
    assert not os.path.exists("absent") and not pathlib.Path("data/gone").is_file()
    monkeypatch.chdir("data")
    open("../data/relative").close()

def test_writes():
    pathlib.Path("made").write_text("")
    pathlib.Path("made").read_text()
    with open("data/log", "a") as log:
        log.write("line")
    open("data/updated", "r+").close()
    os.mkdir("out")
    os.listdir("out")

def test_noise():
    inspect.stack(), traceback.format_stack(), warnings.warn("shown")
    importlib.metadata.version("pytest")
    open("/proc/self/status").close()

def test_variables(monkeypatch):
    os.getenv("ASKED"), "TESTED" in os.environ
    os.environ["OWN"] = "1"
    os.environ["OWN"]
    with mock.patch.dict(os.environ, PATCHED="1"):
        os.environ["PATCHED"]
    os.environ["RESTORED"]

def test_nothing_shows():
    class Holder:
        stat = os.stat
    assert Holder().stat("/") and pickle.loads(pickle.dumps(os.stat)) is os.stat
    assert os.stat in os.supports_fd and os.open in os.supports_dir_fd
    assert shutil.rmtree.avoids_symlink_attacks
    assert inspect.isbuiltin(os.stat) and "dir_fd" in inspect.signature(os.stat).parameters
    assert "PYTHONPATH" not in os.environ and "sitecustomize" not in sys.modules
    with mock.patch("os.getcwd"), mock.patch("os.path.join"), mock.patch("builtins.isinstance"):
        open("data/while-patched").close()
"""


def test_every_launch_tells_of_its_files_and_variables(tmp_path, monkeypatch):
    data = ["opened", "target", "below", "base", "copied", "through-tmp", "relative", "updated"]
    data = [f"data/{name}" for name in (*data, "while-patched")]
    others = ["data/log", "globbed/one", "lib/__init__.py", "lib/resource", "pytest.ini"]
    write(tree := tmp_path / "tree", {"test_a.py": FILES, **dict.fromkeys(data + others, "")})
    (tree / "data/link").symlink_to("target")
    (outside := tmp_path / "model").touch()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    env = {"OUTSIDE": str(outside), "RESTORED": "1"}
    (found,) = launch(tree, suite("test_a.py", is_unit=False), env=env)
    assert (found.step, found.gap, found.programs, found.code) == ("test_a.py", "", [], {})
    inside = {name for name in found.read if not name.startswith("/")}
    assert inside == {*data, "data/link", "lib/resource", "pytest.ini"}
    assert str(outside) in found.read and not any("site-packages" in one for one in found.read)
    assert found.listed == ["globbed"] and {"absent", "data/gone"} <= set(found.probed)
    assert found.written == ["data/log", "made", "out"]
    assert {"ASKED", "TESTED", "RESTORED", "OUTSIDE"} <= set(found.variables)
    assert {"OWN", "PATCHED"}.isdisjoint(found.variables) and not found.has_all_variables


LIBRARY = """
import dataclasses, functools

def decorator(function):
    return functools.wraps(function)(lambda: function())
@decorator
def unused(): pass
def outer():
    def inner(): return [one for one in "a"]
    return inner()
class Outer:
    class Inner:
        def method(self): pass
        def other(self): pass
@dataclasses.dataclass
class Data:
    field: int = 0
def generator(): yield
def looked_at(): pass
def only_signature(one): pass
at_top = lambda: None
"""
PLACES = ("thread", "native_thread", "exit", "child", "bare", "shell", "fork", "spawn", "server")
LIBRARY += "".join(f"def in_{place}(): pass\n" for place in PLACES)
CODE = """
import atexit, ctypes, importlib.util, inspect, linecache, multiprocessing, os, runpy
import subprocess, sys, threading
import pytest
import lib, shown

def test_functions():
    lib.outer(), lib.Outer.Inner().method(), next(lib.generator()), lib.at_top()
    lib.looked_at.__code__
    inspect.signature(lib.only_signature), inspect.isgeneratorfunction(lib.only_signature)
    atexit.register(lib.in_exit)
    (thread := threading.Thread(target=lib.in_thread)).start()
    thread.join()
    libc, native = ctypes.CDLL(None), ctypes.c_void_p()
    start = ctypes.CFUNCTYPE(None)(lib.in_native_thread)
    libc.pthread_create(ctypes.byref(native), None, start, None)
    libc.pthread_join(native, None)

def test_modules():
    runpy.run_path("by_path.py")
    assert not importlib.util.find_spec("optional")
    with pytest.raises(SyntaxError):
        import broken
    shown.warn()
    inspect.getsource(shown.warn)

def test_children():
    show = "import lib, os, sys; lib.in_child();"
    show += "print(os.getenv('PYTHONPATH'), sys.path[1], sys.custom)"
    said = subprocess.check_output([sys.executable, "-c", show], text=True)
    assert said.split() == ["custom", os.path.abspath("custom"), "1"]
    bare = "import lib, os; lib.in_bare(); assert set(os.environb._data) <= {b'LC_CTYPE'}"
    subprocess.run([sys.executable, "-c", bare], env={}, check=True)
    assert not os.system(f"{sys.executable} -c 'import lib; lib.in_shell()'")
    targets = {"fork": lib.in_fork, "spawn": lib.in_spawn, "forkserver": lib.in_server}
    for how, target in targets.items():
        (child := multiprocessing.get_context(how).Process(target=target)).start()
        child.join()
        assert child.exitcode == 0
    subprocess.run("cat header.h 2>/dev/null", shell=True, check=True)
    subprocess.run(["git", "rev-parse", "HEAD"])
"""


def test_a_unit_tells_of_the_code_that_each_of_its_pythons_used(tmp_path):
    files = {
        "test_a.py": CODE,
        "lib.py": LIBRARY,
        "by_path.py": "",
        "broken.py": "(",
        "header.h": "",
    }
    files["shown.py"] = "import traceback\ndef warn(): traceback.format_stack()"
    files["custom/sitecustomize.py"] = "import sys; sys.custom = 1"
    write(tree := tmp_path / "tree", {**files, "conftest.py": "", "unused.py": ""})
    (found,) = launch(tree, suite("test_a.py"), env={"PYTHONPATH": "custom"})
    assert (found.gap, found.programs) == ("", [])
    assert set(found.code) == {*files, "conftest.py"} - {"header.h"}
    expected = {"decorator", "outer", "method", "generator", "looked_at"}
    assert names(found.code["lib.py"]) == expected | {f"in_{place}" for place in PLACES}
    assert "Outer.Inner.method" in found.code["lib.py"]
    assert {name for name in found.read if not name.startswith("/")} == {"shown.py", "header.h"}
    assert {"optional", "custom/optional", "lib", "json", "os"} <= set(found.sought)


def test_what_cannot_be_seen_is_said(tmp_path):
    start = "import multiprocessing, os, posix, subprocess, sys, lib\ndef test_a():\n    "
    tests = {
        "test_unseen.py": "subprocess.run([sys.executable, '-I', 'lib.py']); os.system('ls data')",
        "test_native.py": "__import__('ctypes').CDLL(None).system(b'ls'); sys.setprofile(None)",
        "test_killed.py": "with multiprocessing.Pool(1) as pool: pool.apply(lib.outer)",
        "test_displaced.py": "os.stat = posix.stat",
        "test_secret.py": "os.path.exists(os.environ['TOKEN'])",
        "test_linking.py": "subprocess.run(['true', f'-L{sys.base_prefix}/lib', '-Ldata'])",
    }
    files = {name: start + body for name, body in tests.items()}
    files["test_doctest.py"] = "def one():\n    '>>> 1\\n1'"
    files["run.py"] = "open('data/one')"
    write(tree := tmp_path / "tree", {**files, "lib.py": LIBRARY, "data/one": ""})
    steps = [*map(suite, tests), suite("test_doctest.py", "--doctest-modules")]
    steps += [CommandStep("plain", 60, (*SHELL, "python run.py"))]
    steps += [CommandStep("piped", 60, (*SHELL, "python run.py | cat"))]
    env = {"TOKEN": "hf_Qz81xKw0BnMq"}
    found = launch(tree, *steps, env=env, secrets=("TOKEN",))
    unseen, native, killed, displaced, secret, linking, doctest, plain, piped = found
    assert "data" in linking.read and f"{sys.base_prefix}/lib" not in linking.read
    assert unseen.programs == ["ls", os.path.basename(PYTHON)] and unseen.has_all_variables
    assert {"lib.py", "data"} <= set(unseen.read) and "data" in unseen.listed
    assert native.programs == ["a program that C code started"] and "lib.py" in native.read
    assert "lib.py" in killed.read or "outer" in killed.code["lib.py"]
    assert "os.stat" in displaced.gap
    assert "secret" in secret.gap and env["TOKEN"] not in repr(secret)
    assert "test_doctest.py" in doctest.read
    assert (plain.programs, piped.programs) == ([], ["bash"])
    assert "data/one" in plain.read and "data/one" in piped.read


def test_copies_of_the_project_are_named_as_what_they_stand_for(tmp_path):
    tree, site, image = tmp_path / "tree", tmp_path / "site-packages", tmp_path / "image"
    package = {"pkg/__init__.py": "def used(): pass\ndef unused(): pass", "pkg/data": "1"}
    test = "import pkgutil, pkg.built, baked, library\n"
    test += "def test_a(): pkg.used(), baked.used(), pkgutil.get_data('pkg', 'data')"
    write(tree / "src", package)
    write(tree, {"test_a.py": test, "setup.py": ""})
    write(image, {"baked.py": "def used(): pass"})
    write(site, {**package, "pkg/built.py": "", "library.py": ""})
    origin = json.dumps({"url": tree.as_uri()})
    write(site / "pkg-1.dist-info", {"RECORD": "pkg/__init__.py,,", "direct_url.json": origin})
    # This wrapper hides the recorder from Python's start.
    wrapper = ("sh", "-c", f'PYTHONPATH={site}:{image} exec "$@"', "sh")
    (found,) = launch(tree, suite("test_a.py"), places={str(image): "<image>"}, wrapper=wrapper)
    used = {"src/pkg/__init__.py": ["used"], "<image>/baked.py": ["used"], "test_a.py": ["test_a"]}
    assert (found.code, found.gap, found.programs) == (used, "", ["sh"])
    assert {"src/pkg/data", "setup.py", str(site / "pkg/built.py")} <= set(found.read)
    assert {"src/pkg/built", "<image>/library"} <= set(found.sought)


@pytest.mark.parametrize(
    ("command", "is_known"),
    [
        ("git rev-parse --short HEAD", True),
        ("git -C . describe --tags --always", True),
        ("git log -n 1 --format=%cI", True),
        ("git describe --dirty", False),
        ("git rev-parse HEAD:lib.py", False),
        ("git log -p", False),
        ("git log -1 lib.py", False),
        ("git grep word", False),
        ("x86_64-linux-gnu-g++-12 -c 'a (1).cpp' 2>&1", True),
        ("nvcc $(python flags.py)", False),
        ('gcc "$FLAGS"', False),
        ("uname; make", False),
        ("make", False),
    ],
)
def test_only_one_tool_that_cannot_look_at_python_is_known(command, is_known):
    (program, *words), is_plain = programs.split(command)
    is_tool = programs.is_tool(program) or programs.is_git_without_content(program, words)
    assert (is_plain and is_tool) == is_known


@pytest.mark.parametrize(
    ("records", "gap"),
    [
        ("M\0\0Rone\0\0", ""),
        ("Rone\0\0", "pytest left no record"),
        ("M\0\0Rone\0", "its record is damaged"),
        ("M\0\0Rone\0\0Rtwo\0\0Rthree\0\0", "it used more than can be recorded"),
        ("M\0\0R\udcff\0\0", "a name that it used is not UTF-8"),
    ],
)
def test_a_record_never_shrinks_in_silence(tmp_path, monkeypatch, records, gap):
    monkeypatch.setattr(merging, "MOST_NAMES", 2)
    (journal := tmp_path / "journal").write_bytes(records.encode(errors="surrogatepass"))
    merger = merging.Merger(ev.Footprint("step", 0), {str(tmp_path): ""}, 0)
    assert merger.merge(journal, True, Mask([])).gap == gap
