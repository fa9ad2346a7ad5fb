"""The projects of affected.py: their clones, their subsets, and how each tool is started there."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import Command, environment
from real_suites import git
from usage import Usage, measure

COMMITS = 30
PLUGINS = Path(__file__).parent.absolute() / "plugins"
INERT = (".github/**", ".pre-commit-config.yaml", "*.md", "*.rst", "examples/**")
# A change of `inert` voids all records. Here it must not, since two configs share one state.
_TESTYARD = """
import sys
sys.path.insert(0, sys.argv.pop(1))
from testyard.cli import main
from testyard.core.engine.reuse.inputs import _LISTING
_LISTING["inert"] = ()
main()
"""
Tests = dict[str, dict[str, Any]]  # by id, as plugins/cpu_times.py writes them


@dataclass(frozen=True)
class Project:
    name: str
    owner: str
    last: str
    source: str  # the folder from which it is imported
    tests: str
    inert: tuple[str, ...]
    libraries: tuple[str, ...]  # slow to import, and none of them imports the project
    args: tuple[str, ...] = ()
    readers: tuple[str, ...] = ()  # tests of its data files, which the mutants add to its subset
    no_judges: tuple[str, ...] = ()  # tests that can fail without a mutant
    budget: int = 12  # processor seconds of the tests in its subset
    cap: int = 3  # and in one file of that


PROJECTS = [
    Project(
        "networkx",
        "networkx",
        "cfc6b79fc53f583aa15a79b2187ae30bd4f480ed",
        source=".",
        tests="networkx",
        inert=(*INERT, "doc/**", "benchmarks/**", ".circleci/**", "requirements/**", "tools/**"),
        libraries=("scipy.sparse.linalg", "scipy.stats", "pandas"),
        readers=(
            "networkx/generators/tests/test_atlas.py",
            "networkx/algorithms/isomorphism/tests/test_isomorphism.py",
        ),
        budget=8,
    ),
    Project(
        "accelerate",
        "huggingface",
        "16cb6eb80dd9aa8b4df1a63ef57863e455d53b83",
        source="src",
        tests="tests",
        inert=(*INERT, "docs/**", "benchmarks/**", "docker/**", ".devcontainer/**"),
        libraries=("torch", "torch._dynamo"),
        readers=("tests/test_cli.py::ClusterConfigTester", "tests/test_cli.py::TpuConfigTester"),
        # One measures the whole machine's free memory, and the other needs an accelerator.
        no_judges=("test_free_memory_dereferences", "no_split_module_classes_set"),
        cap=5,  # Its files of up to 3 s have only 2 s together.
    ),
    Project(
        "torchmetrics",
        "Lightning-AI",
        "dab033394560ab3ce05e3d14c13f32e4cde6b351",
        source="src",
        tests="tests/unittests",
        inert=(*INERT, "docs/**", "dockers/**", ".azure/**", ".lightning/**", "requirements/**"),
        libraries=("torch", "scipy.signal", "scipy.stats", "sklearn.metrics", "pandas"),
        args=("-p", "pytest_doctestplus"),  # Its config asks for this plugin.
    ),
]


def file_of(test: str) -> str:
    return test.partition("::")[0]


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


class Clone:
    """One job's own checkout of a project, with its own state and results."""

    def __init__(self, project: Project, job: str, chosen: argparse.Namespace) -> None:
        self.project, self.chosen = project, chosen
        self.work = chosen.work.absolute() / project.name / job
        self.folder = self.work / "clone"
        self.log, self._report = self.work / "log", self.work / "cpu_times"
        self._python = str(chosen.env.absolute() / "bin" / "python")
        (self.work / "tmp").mkdir(parents=True, exist_ok=True)
        origin = chosen.clones.absolute() / project.name
        if not origin.exists():
            git(self.work, "clone", "-q", chosen.source.format(**vars(project)), str(origin))
        if not self.folder.exists():
            git(self.work, "clone", "-qn", "--shared", str(origin), "clone")
        listed = git(origin, "rev-list", "--first-parent", f"-{COMMITS + 1}", project.last)
        self.commits = listed.split()[::-1]
        self.env = environment(
            VIRTUAL_ENV=str(chosen.env.absolute()),
            PYTHONPATH=str(self.folder / project.source),
            HF_HUB_OFFLINE="1",
            TMPDIR=str(self.work / "tmp"),
            TESTYARD_HOME=str(self.work / "home"),
            TESTMON_DATAFILE=str(self.work / "testmondata"),
        )
        self.env["PATH"] = f"{Path(self._python).parent}:{self.env['PATH']}"
        self._plain_env = self.env | {
            "PYTHONPATH": f"{self.env['PYTHONPATH']}:{PLUGINS}",
            "CPU_TIMES": str(self._report),
        }

    def check_out(self, commit: str) -> None:
        """As fresh as in a CI job, but for the bytecode."""
        git(self.folder, "checkout", "-qf", commit)
        self.clean()

    def clean(self) -> None:
        git(self.folder, "clean", "-qfdx", "-e", "__pycache__", "-e", "testyard.toml")

    def save_state(self) -> None:
        shutil.rmtree(self.work / "saved", ignore_errors=True)
        shutil.copytree(self.work / "home", self.work / "saved", symlinks=True)

    def restore_state(self) -> None:
        shutil.rmtree(self.work / "home")
        shutil.copytree(self.work / "saved", self.work / "home", symlinks=True)

    def files(self) -> list[str]:
        subset = cached(self.work.parent / "subset.json", self._choose_subset)
        return [file for file in subset if (self.folder / file).exists()]

    def _choose_subset(self) -> list[str]:
        clone = Clone(self.project, "subset", self.chosen)
        clone.check_out(clone.commits[0])
        found = git(clone.folder, "ls-files", f":(glob){self.project.tests}/**/test_*.py").split()
        subset, total = [], 0.0
        with clone.forking() as run:
            for file in sorted(found, key=lambda file: hashlib.sha256(file.encode()).digest()):
                status, tests = run([file], self.project.cap + 3)
                seconds = sum(test["seconds"] for test in tests.values())
                passes = not status and any(test["outcome"] == "passed" for test in tests.values())
                print(f"  {file}: status {status}, {seconds:.1f} s", file=sys.stderr)
                if passes and seconds <= self.project.cap:
                    subset.append(file)
                    total += seconds
                if total >= self.project.budget:
                    break
        return sorted(subset)

    def pytest(self, *args: str, **env: str) -> tuple[Usage, Tests]:
        command = [self._python, "-m", "pytest", *self._args(*args)]
        return measure(command, self.folder, self._plain_env | env, self.log), self._tests()

    @contextmanager
    def forking(self, **env: str) -> Iterator[Callable[[Command, int], tuple[int, Tests]]]:
        """Gives a function that runs pytest until its first failure."""
        with subprocess.Popen(
            [self._python, PLUGINS / "forked_pytest.py", *self.project.libraries],
            cwd=self.folder,
            env=self._plain_env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as server:

            def run(args: Command, seconds: int) -> tuple[int, Tests]:
                asked = {"args": self._args("-x", *args), "seconds": seconds, "log": str(self.log)}
                print(json.dumps(asked), file=server.stdin, flush=True)
                return int(server.stdout.readline()), self._tests()

            yield run

    def _args(self, *args: str) -> list[str]:
        return ["-q", "-p", "cpu_times", *self.project.args, *args]

    def _tests(self) -> Tests:
        tests = json.loads(self._report.read_text()) if self._report.exists() else {}
        self._report.unlink(missing_ok=True)
        return tests

    def configure(self, tests: Command, **more: str | Command) -> None:
        keys = {"name": "tests", "reuse": "affected", "tests": tests, "args": self.project.args}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in (keys | more).items()]
        (self.folder / "testyard.toml").write_text("".join(["[[stage]]\n", *lines]))

    def reused_files(self) -> set[str]:
        units = self.testyard("plan", "--affected")["affected"][0]["units"]
        return {file for unit in units if unit["reused"] for file in unit["files"]}

    def testyard(self, *args: str) -> dict[str, Any]:
        """Untimed, since `measure` would wait for the server of `forking`."""
        with self.log.open("w") as log:
            command = self._command(self.chosen.src, args)
            subprocess.call(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)
        return self._answer()

    def timed_testyard(self, *args: str, src: Path | None = None) -> tuple[Usage, dict[str, Any]]:
        command = self._command(src or self.chosen.src, args)
        return measure(command, self.folder, self.env, self.log), self._answer()

    def _command(self, src: Path, args: Command) -> Command:
        return [sys.executable, "-c", _TESTYARD, str(src), *args, "--json"]

    def _answer(self) -> dict[str, Any]:
        said = self.log.read_text(errors="replace")
        answers = [json.loads(line) for line in said.splitlines() if line.startswith('{"format"')]
        if not answers or "error" in answers[-1]:
            raise SystemExit(f"testyard has failed:\n{said[-3000:]}")
        return answers[-1]
