"""Makes a stage, and its pool, out of the flags of `perf submit`."""

import contextlib
import glob
import os
import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

from msgspec import structs

from testyard.cli.workbench import Workbench
from testyard.core.config.files import read_text
from testyard.core.config.lines import parse_line, parse_lines
from testyard.core.model.entry import Entry
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.request import Request, Selection, Submission
from testyard.core.model.stage import Pool, Stage
from testyard.core.model.units import Seconds, parse_duration
from testyard.core.workspace.interpreter import require_python
from testyard.features import features_of
from testyard.serving.model import Case
from testyard.serving.refusals import check_case
from testyard.serving.settings import require_engine
from testyard.serving.shelf import name_in

Flags = dict[str, Any]

_FLAGS = Source("the command line")
_DEFAULT_TIME = Seconds(7200)
_CASE_SHARE = 0.9  # of the job's time, so that a hung case is told from a lost job


def chosen_cases(bench: Workbench, flags: Flags) -> list[tuple[Case, Entry]]:
    """Each with the line that names it, which may carry a TIMEOUT."""
    words = [*flags["words"], *filter(None, [flags["config_file"]])]
    features_of(bench.catalog).serving.preferred = [
        _in_project(bench, w) for w in words if os.path.isfile(w)
    ]
    if listed := flags["test_list"]:
        is_file = os.path.isfile(listed)
        lines = parse_lines(read_text(Path(listed), listed), listed) if is_file else [_line(listed)]
        found = [pair for line in lines for pair in _by_id(bench, line)]
    elif words:
        found = [pair for word in words for pair in _by_word(bench, word, flags)]
    else:
        raise UsageError("nothing is selected", "Give a serving config, or --test-list ID.")
    if not found:
        raise UsageError(f"{listed} lists no test")
    return list({case.id: (case, line) for case, line in found}.values())


def _in_project(bench: Workbench, file: str) -> str:
    return os.path.relpath(Path(file).resolve(), bench.project.root)


def _line(text: str) -> Entry | UsageError:
    return parse_line(text, _FLAGS) or UsageError(f"{text!r} names no test")


def _by_id(bench: Workbench, line: Entry | UsageError) -> list[tuple[Case, Entry]]:
    if isinstance(line, UsageError):
        raise line
    if not name_in(line.id):
        fix = "Write aggr-STEM-SERVER, aggr-ctx_only-STEM, or disagg-MODE-STEM."
        raise UsageError(f"{line.id!r} names no benchmark", fix, line.source)
    shelf = features_of(bench.catalog).serving
    if not (cases := shelf.named(line.id, line.source)):
        stems = [Path(file).stem for file in shelf.all_files()]
        fix = suggest(line.id.rpartition("[")[2], stems, "Run this in the repository that has it.")
        raise UsageError(f"found no serving config for {line.id}", fix, line.source)
    return [(case, line) for case in cases]


def _by_word(bench: Workbench, word: str, flags: Flags) -> list[tuple[Case, Entry]]:
    file, _, key = word.partition("::")
    if not os.path.isfile(file):
        if name_in(word.partition(" ")[0]):
            return _by_id(bench, _line(word))
        raise UsageError(f"there is no file {file!r}", "Give a serving config, or a test id.")
    name = _in_project(bench, file)
    shelf = features_of(bench.catalog).serving
    is_aggregated = shelf.cases(name)[0].mode == "aggregated"
    if flags["mode"] not in (None, "e2e") and is_aggregated:
        raise UsageError(
            f"{file} is aggregated, so it has no mode {flags['mode']}", "Leave it out."
        )
    if flags["test_name"] and not is_aggregated:
        raise UsageError(f"{file} is disaggregated, so it has no names", "Use --benchmark-mode.")
    keys = key or (flags["test_name"] if is_aggregated else flags["mode"]) or ""
    cases = [case for one in keys.split(",") for case in shelf.chosen(name, one.strip())]
    return [(case, Entry(id=case.id, source=case.source)) for case in cases]


def vet(bench: Workbench, cases: list[Case], engine: str | None) -> list[str]:
    """Refuses the cases that `perf submit` would, and gives its notes on the pool's GPU."""
    catalog, shelf = bench.catalog, features_of(bench.catalog).serving
    model = _stage_that_lists(bench, cases[0]) or catalog.bare_stage()
    engine = engine or shelf.engine_name(model)
    require_engine(engine, shelf.engines, None)
    for case in cases:
        check_case(case, engine, shelf.engines[engine])
    gpu = catalog.gpu_of(_pool(bench, defaultdict(str), model, cases[0], needs_slurm=False))
    return [note for case in cases if (note := case.misplacement(gpu))]


def request_for(bench: Workbench, flags: Flags, words: list[str], as_one_job: bool) -> Request:
    """Adds the stage to the catalog, and selects it. `words` would give these flags again."""
    catalog, chosen = bench.catalog, chosen_cases(bench, flags)
    cases = [case for case, _ in chosen]
    model = _stage_that_lists(bench, cases[0]) or catalog.bare_stage()
    pool = _pool(bench, flags, model, cases[0], as_one_job)
    stage = _stage(bench, flags, model, pool, cases, as_one_job)
    stage = _timed(stage, model, flags["time"], [line for _, line in chosen])
    wheels = _wheels(bench, flags, stage)
    if wheels and stage.image:
        pool = structs.replace(
            pool, mounts=(*pool.mounts, *dict.fromkeys(map(os.path.dirname, wheels)))
        )
    catalog.pools[pool.name] = pool
    if flags["build_wheel"]:
        catalog.adopt(build := _build(bench, stage), ())
        stage = structs.replace(stage, needs=(*build.needs, build.name))
    catalog.adopt(stage, [structs.replace(line, id=c.id, paths=(c.id,)) for c, line in chosen])
    ranges = {kind: flags[f"{kind}_nsys"] for kind in ("server", "ctx", "gen")}
    root, python = flags["llm_models_root"], flags["python"]
    return Request(
        selection=Selection(stage_list=(stage.name,), post_merge=flags["post_merge"]),
        slots=flags["slots"],
        python=python and require_python(python, bench.project.start),
        site=flags["site"],
        submission=Submission(
            words=tuple(words),
            models_root=os.path.abspath(root) if root else "",
            mpi=flags["mpi_type"] or "",
            front_port=flags["disagg_server_port"] or 0,
            profile=ranges if flags["capture_nsys"] else {},
            wheels=wheels,
        ),
    )


def _stage_that_lists(bench: Workbench, case: Case) -> Stage | None:
    catalog = bench.catalog
    for stage in catalog.stages:
        with contextlib.suppress(UsageError):
            if case in (
                features_of(catalog).serving.case_of(one, stage) for one in catalog.entries(stage)
            ):
                return stage
    return None


def _pool(bench: Workbench, flags: Flags, model: Stage, case: Case, needs_slurm: bool) -> Pool:
    pools, name = bench.catalog.pools, flags["pool"]
    if name and name not in pools:
        raise UsageError(f"there is no pool {name!r}", suggest(name, pools))
    needs_slurm = needs_slurm or bool(flags["partition"] or flags["account"])
    pool = pools.get(name or flags["cluster_name"]) or pools[model.pool]
    if not name and pool.executor == "local" and (needs_slurm or not _is_usable(pool)):
        fitting = (p for p in pools.values() if p.executor == "slurm" and case.runs_on(p.gpu))
        pool = next(fitting, Pool(name=flags["cluster_name"] or "slurm") if needs_slurm else pool)
    changes: Flags = {
        key: flags[key] for key in ("partition", "account", "simulated") if flags[key]
    }
    if needs_slurm:
        changes["executor"] = "slurm"
    if flags["partition"] == "unspecified":
        changes["partition"] = None
    elif flags["partition"] and _has_no_gres(flags["partition"]):
        changes["gres"] = ""
    if flags["work_dir"]:
        changes["workdir"] = os.path.abspath(flags["work_dir"])
    if flags["mounts"]:
        changes["mounts"] = (*pool.mounts, *filter(None, flags["mounts"].split(",")))
    if flags["segment"]:
        changes["sbatch_args"] = (*pool.sbatch_args, "--segment={nodes}")
    pool = structs.replace(pool, **changes)
    uses_pyxis = flags["image"] and pool.executor == "slurm" and not pool.runtime
    return structs.replace(pool, runtime="pyxis") if uses_pyxis else pool


def _is_usable(pool: Pool) -> bool:
    return bool(pool.simulated or pool.has_gpus or pool.found)


def _has_no_gres(partition: str) -> bool:
    """Some clusters hand out whole nodes, and refuse a request for GPUs."""
    command = ["sinfo", "--noheader", f"--partition={partition}", "--format=%G"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, text=True, timeout=10)
        return bool(done.stdout.strip()) and "gpu" not in done.stdout
    return False


def _stage(
    bench: Workbench, flags: Flags, model: Stage, pool: Pool, cases: list[Case], as_one_job: bool
) -> Stage:
    wants_wheel = flags["wheel_path"] or flags["build_wheel"]
    if wants_wheel and flags["install_mode"] not in (None, "wheel"):
        fix = "Leave out --install-mode, or make it wheel."
        raise UsageError(f"--install-mode {flags['install_mode']} would not use the wheel", fix)
    if flags["wheel_path"] and flags["build_wheel"]:
        raise UsageError("--wheel-path and --build-wheel each give a wheel", "Drop one.")
    install = flags["install_mode"] or ("wheel" if wants_wheel else "source")
    if flags["engine"]:
        require_engine(flags["engine"], features_of(bench.catalog).serving.engines, None)
    if not re.fullmatch(r"[\w.+=@-]{1,150}", flags["job_name"], re.ASCII):
        raise UsageError("--job-name takes at most 150 letters, digits and . _ - + = @")
    script, waivers = flags["install_sh"], flags["waives_file"]
    setup = [model.setup, script and f"source {shlex.quote(os.path.abspath(script))}"]
    overruled = "--mpi=" if flags["mpi_type"] else ()
    return structs.replace(
        model,
        name=flags["job_name"],
        benchmarks=tuple(case.id for case in cases),
        tests=(),
        list=None,
        after=(),
        shard_names=(),
        shards=1 if as_one_job else None,
        allow_failure=False,
        todo=(),  # like verify, it speaks of the whole of the other stage
        verify=None,
        launcher_args=tuple(one for one in model.launcher_args if not one.startswith(overruled)),
        pool=pool.name,
        engine=flags["engine"] or model.engine,
        image=flags["image"] or model.image,
        setup="\n".join(filter(None, setup)) or None,
        install=None if install == "none" else install,
        waivers=os.path.abspath(waivers) if waivers else model.waivers,
    )


def _timed(stage: Stage, model: Stage, given: str | None, lines: list[Entry]) -> Stage:
    """Without --time, the job's limit leaves room for each case's own."""
    time = slurm_time(given) if given else _DEFAULT_TIME
    is_listed = model.benchmarks or model.list or model.tests
    timeout = model.timeout if is_listed and not given else Seconds(time * _CASE_SHARE)
    timeouts = [line.timeout or timeout for line in lines]
    in_turn = sum(line.timeout or 0 for line in lines) if stage.shards == 1 else 0
    needed = max(*timeouts, in_turn) / _CASE_SHARE
    budget = time if given else model.budget or max(time, Seconds(round(needed)))
    return structs.replace(stage, budget=budget, timeout=timeout)


def slurm_time(text: str) -> Seconds:
    """As sbatch reads it, or with units."""
    if found := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?", text, re.ASCII):
        parts = [int(part) for part in found.groups()[1:] if part]
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        seconds = int(found[1] or 0) * 86400 + sum(
            n * u for n, u in zip(parts, units, strict=False)
        )
        text = f"{seconds}s"
    try:
        return parse_duration(text)
    except ValueError:
        raise UsageError(f"--time cannot be {text!r}", "Write it as in 02:00:00 or 2h.") from None


def _wheels(bench: Workbench, flags: Flags, stage: Stage) -> tuple[str, ...]:
    """The node installs the one that fits its Python, and fails if none or several do."""
    given, shelf = flags["wheel_path"], features_of(bench.catalog).serving
    if not given and (stage.install != "wheel" or stage.needs or flags["build_wheel"]):
        return ()
    if given and not os.path.isdir(given):
        if not given.endswith(".whl"):
            raise UsageError(f"{given} is no wheel", "Give a .whl file, or its folder.")
        return (os.path.abspath(given),)
    folder = os.path.abspath(given) if given else str(bench.project.root)
    patterns = ("*.whl",) if given else shelf.engines[shelf.engine_name(stage)].wheels
    found = (path for one in patterns for path in glob.glob(one, root_dir=folder, recursive=True))
    if not (wheels := sorted(os.path.join(folder, path) for path in found)):
        fix = "Name one with --wheel-path, or add --build-wheel."
        raise UsageError(f"no wheel matches {' or '.join(patterns)} in {folder}", fix)
    return tuple(wheels)


def _build(bench: Workbench, stage: Stage) -> Stage:
    shelf = features_of(bench.catalog).serving
    engine = shelf.engines[shelf.engine_name(stage)]
    shared = ("pool", "image", "setup", "python", "env", "secrets", "budget", "timeout")
    return Stage(
        name=f"{stage.name}-build",
        kind="build",
        command=engine.build,
        artifacts=engine.wheels,
        gpus=0,
        needs=tuple(name for name in stage.needs if name == stage.image),
        **{key: getattr(stage, key) for key in shared},
    )
