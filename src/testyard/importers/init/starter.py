"""A first config. It runs what plain pytest would, and offers what else was found as comments."""

import glob
import os
import shlex
from collections import Counter
from collections.abc import Iterator

from testyard.core.model.gpus import find_gpu
from testyard.core.model.stage import FoundGpus
from testyard.core.model.units import count, some_of
from testyard.importers.config import ImportedConfig, TomlTable, Value, Values, load
from testyard.importers.init.dependencies import dependencies_of
from testyard.importers.init.survey import Survey

_HEADING = "Written by `testyard init`. Every key is optional. See the result with `testyard plan`."


def starter_config(survey: Survey, found: FoundGpus | None) -> ImportedConfig:
    return load(
        _HEADING,
        [
            _defaults(survey),
            *_pytest(survey),
            *_ctest(survey),
            *_scripts(survey),
            *_gpus(survey, found),
        ],
    )


def _stage(comment: str, is_offer: bool = True, **values: Value | None) -> TomlTable:
    return TomlTable(("stage",), values, comment, is_offer)


def _defaults(survey: Survey) -> TomlTable:
    comment = "The timeout is for each test. One that passes when retried is reported as flaky."
    if durations := survey.durations:
        comment += " The durations balance the shards until there is history."
    values: Values = {"timeout": "60m", "retries": 0, "durations": durations}
    return TomlTable(("tests",), values, comment)


def _pytest(survey: Survey) -> Iterator[TomlTable]:
    """The stage names no folder, so that it never runs less than pytest, nor misses a new one."""
    if survey.cmake_folder and not survey.may_use_pytest:
        return
    comment = "It runs all that plain pytest collects here"
    if survey.pytest_file:
        comment += f", with the settings of {os.path.relpath(survey.pytest_file, survey.root)}"
    folders = survey.test_folders.most_common()
    names = some_of(("this folder" if name == "." else name for name, _ in folders), 4)
    comment += f". Test files are in {names}." if folders else ". No test file was found yet."
    comment += ' With budget = "30m" it gets as many shards as it takes to stay below that.'
    yield _stage(comment, is_offer=False, name="tests")
    if (found := dependencies_of(survey)).is_package or found.files:
        comment = "The same on several Pythons, each in an environment that testyard builds."
        matrix = {"python": sorted(found.pythons[:2])}
        yield _stage(comment, name="versions", matrix=matrix, packages=found.entries())


def _ctest(survey: Survey) -> Iterator[TomlTable]:
    """Beside pytest it is only offered, since a build may take long and need more than is here."""
    if folder := survey.cmake_folder:
        source, is_offer = shlex.quote(str(folder)), survey.may_use_pytest
        command = f'cmake -S {source} -B build && cmake --build build -j "$(nproc)"'
        comment = f"{folder / 'CMakeLists.txt'} has tests. Add the options that its build needs."
        yield _stage(
            comment, is_offer, name="build", kind="build", command=command, artifacts=["build"]
        )
        yield _stage("", is_offer, name="ctest", needs=["build"], ctest="build")


def _scripts(survey: Survey) -> Iterator[TomlTable]:
    if (survey.root / "jenkins/L0_Test.groovy").exists():
        how = (
            "To take over this repository's stages and lists: testyard import tensorrt-llm --force"
        )
        yield TomlTable((), {}, how)
    if scripts := survey.launch_scripts:
        folder, _ = Counter(path.parent for path in scripts).most_common(1)[0]
        own = [path for path in scripts if path.parent == folder]
        comment = f"{count(len(scripts), 'script')} with pytest or torchrun. Each runs as one test."
        if len(scripts) > 3:
            common = shlex.quote(os.path.commonpath([path.parent for path in scripts]) or ".")
            comment += f" To make stages of them all: testyard import scripts {common} --force"
        patterns = [glob.escape(str(path)) for path in own]
        if len(own) > 3:
            patterns = [os.path.normpath(f"{glob.escape(str(folder))}/*.sh")]
        yield _stage(comment, name="scripts", scripts=patterns)


def _gpus(survey: Survey, found: FoundGpus | None) -> Iterator[TomlTable]:
    if not (files := survey.gpu_test_files):
        return
    comment = (
        f"A GPU is mentioned in {count(len(files), 'test file')}. The stage above uses those that "
        "it finds, and without one such tests may skip. To insist on one, name the model that "
        "`testyard gpus` shows, and give the stage that pool."
    )
    pool: Values = {"gpu": "H100", "gpus_per_node": 1}
    if found and (model := find_gpu(found.name)):
        pool = {"gpu": model.name, "gpus_per_node": found.count}
    yield TomlTable(("pool", "gpu"), pool, comment, is_offer=True)
    declared = {word.partition(":")[0] for word in survey.setting("markers") if ":" in word}
    marker = next((name for name in ("gpu", "cuda") if name in declared), None)
    yield _stage("", name="gpu", pool="gpu", gpus=1, args=marker and ["-m", marker])
