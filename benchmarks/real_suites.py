"""Real torch suites on the CPU, beside pytest-xdist at two workers, or beside plain pytest."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from measuring import TESTYARD, WORK, Command, environment, parser, show_ratio
from usage import Usage, adopt_orphans, measure

HERE = WORK / "real"
MODES = ["load", "worksteal", "loadscope", "loadfile"]  # The first is xdist's default.
PACKAGES = [
    *("torch==2.13.0", "transformers==5.27.1", "diffusers==0.44.0", "datasets==5.2.0"),
    *("pytest==9.2.0", "pytest-xdist==3.9.0", "pytest-cov==7.1.0", "pytest-doctestplus==1.7.1"),
    *("cachier", "cloudpickle", "parameterized", "psutil", "scikit-learn", "scipy"),
]
FIRST, AGAIN = "testyard, first run", "testyard, with history"
PEER, DEFAULT = "its peer", "xdist's default mode"  # The peer is xdist's best mode, or pytest.
OF_REAL_SUITES = (
    (FIRST, PEER, "wall", 1.0),
    (FIRST, PEER, "processor", 1.0),
    (AGAIN, PEER, "wall", 0.9),
    (AGAIN, PEER, "processor", 1.0),
)


@dataclass(frozen=True)
class Row:
    name: str
    targets: tuple[tuple[str, str, str, float], ...]  # who, against whom, in what, and at most
    owner: str = ""  # on GitHub. Without one, the suite is in `suites/`.
    commit: str = ""
    paths: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()  # how Python starts the peer, if that is not xdist
    compiles: bool = False  # so each tool runs it once before any run is timed
    status: int = 0


def files(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/test_{name}.py" for name in names.split())


ROWS = [
    Row(
        "accelerate",
        OF_REAL_SUITES,
        owner="huggingface",
        commit="16cb6eb80dd9aa8b4df1a63ef57863e455d53b83",
        paths=files(
            "tests",
            "data_loader hooks kwargs_handlers logging memory_utils modeling_utils offload utils",
        ),
        # One needs an accelerator, and the other a model hub.
        args=("-k", "not no_split_module_classes_set and not t0pp"),
        compiles=True,
    ),
    Row(
        "peft",
        OF_REAL_SUITES,
        owner="huggingface",
        commit="5d602fdbff04c33c1c4de55cda9d4ae1d7cb7e40",
        paths=files(
            "tests",
            "bdlora bufferdict lorafa loraplus mapping osf randlora shira unilora vblora velora"
            " vera",
        ),
        args=("-p", "pytest_cov"),  # Its config asks for coverage.
    ),
    Row(
        "torchmetrics",
        OF_REAL_SUITES,
        owner="Lightning-AI",
        commit="dab033394560ab3ce05e3d14c13f32e4cde6b351",
        paths=files("tests/unittests/bases", "aggregation collections composition hashing metric"),
        # Its own settings for coverage are ones that coverage.py refuses.
        args=(
            "-ppytest_cov",
            "-ppytest_doctestplus",
            "--cov=torchmetrics",
            "--cov-config=/dev/null",
        ),
    ),
    Row(
        "models",
        tuple(
            (who, *rest)
            for who in (FIRST, AGAIN)
            for rest in ((DEFAULT, "wall", 0.7), (PEER, "wall", 1.0))
        ),
    ),
    Row(
        "compile",
        ((AGAIN, PEER, "wall", 1.15), (AGAIN, PEER, "processor", 1.15)),
        plain=("-m", "pytest"),
        compiles=True,
    ),
    Row(
        "torchrun",
        tuple((who, PEER, kind, 1.15) for who in (FIRST, AGAIN) for kind in ("wall", "processor")),
        plain=("-m", "torch.distributed.run", "--nproc_per_node=2", "-m", "pytest"),
        status=1,
    ),
]


class Bench:
    """Runs one row's commands, and holds each to the outcomes of the first."""

    def __init__(self, row: Row, folder: Path, env: Path, tmp: Path) -> None:
        self._row, self._folder, self._python = row, folder, str(env / "bin" / "python")
        self._work = HERE / "state" / row.name
        shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir(parents=True)
        self._env = environment(
            VIRTUAL_ENV=str(env),
            HF_HUB_OFFLINE="1",
            TMPDIR=str(tmp),  # so that the peer's compiler cache is this benchmark's own
            TESTYARD_HOME=str(self._work / "home"),
            COVERAGE_FILE=str(self._work / "coverage"),
        )
        self._env["PATH"] = f"{env / 'bin'}:{self._env['PATH']}"
        for name in ("TORCHINDUCTOR_CACHE_DIR", "USE_PYTEST_POOL"):
            self._env.pop(name, None)
        self.outcomes: dict[str, str] = {}

    def warm_up(self) -> None:
        """Writes the bytecode, fetches the models, and fills the compilers' caches."""
        row = self._row
        if row.plain:
            self.plain()
        elif row.compiles:
            self.xdist(MODES[0])
        elif row.owner:
            self._run([self._python, "-m", "pytest", "--collect-only", *row.paths, *row.args], 0)
        else:
            self._run([self._python, "-m", "pytest", "--setup-only"], 0, HF_HUB_OFFLINE="0")
        if row.compiles:
            self.testyard()

    def plain(self) -> Usage:
        # pytest expands $RANK, where it is set.
        options = ["-q", f"--junitxml={self._work}/junit-$RANK.xml"]
        return self._test([self._python, *self._row.plain, *options])

    def xdist(self, mode: str) -> Usage:
        options = [
            "-q",
            f"--junitxml={self._work}/junit.xml",
            "-p",
            "xdist",
            "-n",
            "2",
            "--dist",
            mode,
        ]
        return self._test(
            [self._python, "-m", "pytest", *options, *self._row.paths, *self._row.args]
        )

    def first_run(self) -> Usage:
        """It keeps the compilers' caches, as its peer does."""
        for path in set(self._work.glob("home/*")) - {self._work / "home" / "caches"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.testyard()

    def testyard(self) -> Usage:
        row = self._row
        command = [TESTYARD, "run", "-j", "1" if row.plain else "2", *row.paths]
        command += ["--junit", f"{self._work}/junit.xml", *(["--", *row.args] if row.args else [])]
        return self._test(command)

    def _test(self, command: Command) -> Usage:
        for report in self._work.glob("junit*.xml"):
            report.unlink()
        usage = self._run(command, self._row.status)
        found = {}
        for report in self._work.glob("junit*.xml"):
            found |= outcomes_in(report)
        self.outcomes = self.outcomes or found
        if differences := sorted(found.items() ^ self.outcomes.items()) or not found:
            raise SystemExit(f"{' '.join(command)} had other outcomes: {differences}")
        return usage

    def _run(self, command: Command, status: int, **env: str) -> Usage:
        log = self._work / "log"
        usage = measure(command, self._folder, self._env | env, log)
        if usage.status != status:
            said = log.read_text(errors="replace")[-3000:]
            raise SystemExit(f"{' '.join(command)} exited with {usage.status}:\n{said}")
        return usage


def outcomes_in(report: Path) -> dict[str, str]:
    kinds = {"failure": "failed", "error": "failed", "skipped": "skipped"}
    return {
        f"{case.get('classname')}::{case.get('name')}": next(
            (kinds[child.tag] for child in case if child.tag in kinds), "passed"
        )
        for case in ElementTree.parse(report).iter("testcase")
    }


def compare(row: Row, bench: Bench, modes: list[str], rounds: int) -> None:
    print(f"\n{row.name}", flush=True)
    bench.warm_up()
    contenders: dict[str, Callable[[], Usage]] = {"pytest": bench.plain}
    names = {PEER: "pytest", FIRST: FIRST, AGAIN: AGAIN}
    if not row.plain:
        best = modes[0]
        if len(modes) > 1:
            best = min(modes, key=lambda mode: noted(f"warm-up: {mode}", bench.xdist(mode)).wall)
        names |= {PEER: f"xdist, {best}", DEFAULT: f"xdist, {MODES[0]}"}
        contenders = {names[PEER]: partial(bench.xdist, best)}
        if any(peer == DEFAULT for _, peer, *_ in row.targets):
            contenders[names[DEFAULT]] = partial(bench.xdist, MODES[0])
    if any(who == FIRST for who, *_ in row.targets):
        contenders[FIRST] = bench.first_run
    contenders[AGAIN] = bench.testyard
    used: dict[str, list[Usage]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            used[name].append(noted(f"round {number + 1}: {name}", contenders[name]()))
    report(row, used, names)
    ends = list(bench.outcomes.values())
    counts = ", ".join(f"{ends.count(end)} {end}" for end in sorted(set(ends)))
    print(f"The same in every run: {counts}", flush=True)


def noted(name: str, usage: Usage) -> Usage:
    print(f"  {name}: {usage.wall:.2f} s, {usage.processor:.2f} processor s", file=sys.stderr)
    return usage


def report(row: Row, used: dict[str, list[Usage]], names: dict[str, str]) -> None:
    def median(name: str, kind: str) -> float:
        return statistics.median(getattr(one, kind) for one in used[name])

    def spread(name: str, kind: str) -> str:
        found = [getattr(one, kind) for one in used[name]]
        return f"{kind} {median(name, kind):6.2f} s ({min(found):.2f} to {max(found):.2f})"

    for name in used:
        print(f"{name:24} {spread(name, 'wall')}   {spread(name, 'processor')}")
    for who, peer, kind, at_most in row.targets:
        ratio = median(who, kind) / median(names[peer], kind)
        show_ratio(f"{who}, to {names[peer]}: {kind}", ratio, at_most)
    if any(one.others > 0.1 * one.wall for found in used.values() for one in found):
        print("THE MACHINE WAS NOT IDLE, so these figures do not count.")


def git(folder: Path, *args: str) -> str:
    return subprocess.check_output(["git", *args], cwd=folder, text=True).strip()


def clone_of(row: Row, chosen: argparse.Namespace) -> Path:
    folder = chosen.clones.absolute() / row.name
    if not folder.exists():
        folder.mkdir(parents=True)
        git(folder, "init", "-q")
    if not (folder / "setup.py").exists():
        git(folder, "fetch", "-q", "--depth=1", chosen.source.format(**vars(row)), row.commit)
        git(folder, "checkout", "-q", row.commit)
    if git(folder, "rev-parse", "HEAD") != row.commit:
        raise SystemExit(f"{folder} is not at {row.commit}")
    return folder


def copy_of(row: Row) -> Path:
    """In git, as a user's project is."""
    folder = HERE / row.name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(Path(__file__).parent / "suites" / row.name, folder)
    (folder / "pytest.ini").touch()
    (folder / ".gitignore").write_text("__pycache__\n")
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "-c", "user.name=bench", "-c", "user.email=bench@localhost", "commit", "-qm", "Add")
    return folder


def own_environment(chosen: argparse.Namespace) -> Path:
    env = HERE / "env"
    clones = [f"--editable={clone_of(row, chosen)}" for row in ROWS if row.owner]
    wanted, ready = [*PACKAGES, *clones], env / "ready"
    if not ready.exists() or ready.read_text() != " ".join(wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", env], check=True)
        subprocess.run([env / "bin" / "pip", "install", "-q", *wanted], check=True)
        ready.write_text(" ".join(wanted))
    return env


def main() -> None:
    options, names = parser(__doc__, rounds=2), [row.name for row in ROWS]
    options.add_argument("--rows", nargs="+", choices=names, default=names)
    options.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="of xdist")
    options.add_argument("--env", type=Path, help="an environment with the clones installed")
    options.add_argument("--clones", type=Path, default=HERE, help="the folder that holds them")
    options.add_argument(
        "--source",
        default="https://github.com/{owner}/{name}",
        help="where to fetch a missing clone; default: %(default)s",
    )
    chosen = options.parse_args()
    env = chosen.env.absolute() if chosen.env else own_environment(chosen)
    adopt_orphans()
    for row in (row for row in ROWS if row.name in chosen.rows):
        folder = clone_of(row, chosen) if row.owner else copy_of(row)
        with tempfile.TemporaryDirectory() as tmp:
            compare(row, Bench(row, folder, env, Path(tmp)), chosen.modes, chosen.rounds)


if __name__ == "__main__":
    main()
