"""Replays real commits with `testyard run --affected`, beside full runs and pytest-testmon.

The method was fixed before the replay. The subsets' budgets and caps were set from timings alone.

- Commits: the 30 first-parent commits up to each project's `last`. The one before them gives each
  tool its first record, and does not count.
- Subset: at that first commit, the test files are tried one by one, in the order of the SHA-256 of
  their paths. A file is taken if it passes offline on a CPU, has a passing test, and its tests take
  at most the project's `cap`. That ends at the project's `budget`, or when no file is left.
- `inert`: chosen from the names in each project's top folder, and from no diff.
- Each tool has its own clone and state, and one process at a time. Before each run, all untracked
  files but the bytecode are deleted. testyard only ever runs with `--affected`. Where `inert`
  changes its plan, it also runs with `inert`, on a copy of its state.
- The share that ran weighs each test by its processor time in that commit's full run. A tool's
  processor time is that of all that it starts. Both figures are means of the commits' ratios.
- An outcome differs if it is not the full run's, or if only one of the two has the test. `reused`
  counts as passed. A test that testmon deselects keeps its last outcome.
- Mutants: 100 a project at the last commit, drawn from what the subset runs and reads. For each,
  `plan --affected` chooses against one recorded state. Plain pytest then runs the files that use
  the changed code, and all that the plan leaves out, until one fails. The mutant is caught if the
  plan has that file. If not, and for every 25th mutant, a real `run --affected` decides.
- Recording: every third file of the subset, each in a process of its own, with and without the
  recorder of functions. Files and variables are recorded in both, as in any stage.

Results are kept in the work folder, so a job goes on where it stopped.
"""

import argparse
import subprocess
from pathlib import Path

import affected_mutants
import affected_recording
import affected_replay
from affected_projects import PROJECTS
from measuring import WORK
from usage import adopt_orphans

HERE = WORK / "affected"
JOBS = [*affected_replay.TOOLS, "mutants", "recording"]
PACKAGES = [
    *("torch==2.13.0", "transformers==5.27.1", "accelerate==1.16.0", "pytest==9.2.0"),
    *("pytest-testmon==2.4.2", "pytest-doctestplus==1.7.1", "cachier", "cloudpickle"),
    *("lightning-utilities", "pandas", "parameterized", "scikit-learn", "scipy"),
]


def own_environment() -> Path:
    env = HERE / "env"
    if not (env / "ready").exists():
        subprocess.run(["python3.12", "-m", "venv", "--clear", env], check=True)
        subprocess.run([env / "bin" / "pip", "install", "-q", *PACKAGES], check=True)
        (env / "ready").touch()
    return env


def main() -> None:
    names = [project.name for project in PROJECTS]
    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = options.add_argument
    add("--projects", nargs="+", choices=names, default=names)
    add("--jobs", nargs="*", choices=JOBS, default=JOBS, help="none: only print the results")
    add("--mutants", type=int, help="try only so many of each project's")
    add("--env", type=Path, help="the tests' environment; the projects need not be installed")
    add("--clones", type=Path, default=HERE / "clones", help="the folder of the projects' clones")
    add("--source", default="https://github.com/{owner}/{name}", help="of a missing clone")
    add("--work", type=Path, default=HERE, help="the folder that keeps the results")
    add("--src", type=Path, default=Path(__file__).absolute().parents[1] / "src", help="testyard's")
    chosen = options.parse_args()
    chosen.env, chosen.src = chosen.env or own_environment(), chosen.src.absolute()
    adopt_orphans()
    for name in chosen.projects:
        project = PROJECTS[names.index(name)]
        tools = [tool for tool in affected_replay.TOOLS if tool in chosen.jobs]
        affected_replay.replay(project, tools, chosen)
        if "mutants" in chosen.jobs:
            affected_mutants.try_mutants(project, chosen)
        if "recording" in chosen.jobs:
            affected_recording.measure_recording(project, chosen)
        for module in (affected_replay, affected_mutants, affected_recording):
            module.report(project, chosen)


if __name__ == "__main__":
    main()
