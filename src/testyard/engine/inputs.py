"""One digest for all that goes into a stage. If anything is unknown there is none."""

import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import msgspec

from testyard.engine.jobs import python_of
from testyard.engine.supplies import Supplier
from testyard.model.bisection import PURPOSE as BISECT
from testyard.model.pipeline import Purpose
from testyard.model.plan import StagePlan
from testyard.model.run import Run
from testyard.worker import packages
from testyard.worker.site import Unavailable
from testyard.worker.site.container import find_runtime, image_id
from testyard.workspace.tree import ignored_modules

# They add to pytest's arguments, or decide what is imported.
_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTHONPATH")


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


class Inputs:
    def __init__(self, run: Run, supplier: Supplier) -> None:
        self._run = run
        self._supplier = supplier
        self._packages = cache(_packages)

    def digest(self, stage: StagePlan) -> str | None:
        """Of tree, resolved stage, arguments, image or packages, artifacts and hardware."""
        tree = self._run.provenance.tree
        if not tree or not (software := self._software(stage)):
            return None
        artifacts = sorted((one.path, one.digest) for _, one in self._supplier.arriving(stage))
        args = () if stage.stage.is_command else self._run.plan.request.pytest_args
        hardware = (stage.pool, stage.devices)
        where = (
            self._run.snapshot is None,
            [step.suite.cwd for step in stage.steps[:1] if step.suite],
        )
        variables = [os.environ.get(name) for name in _VARIABLES]
        outside = (variables, self._compiled_in_place(stage))
        return digest_of((tree, stage.stage, args, software, artifacts, hardware, where, outside))

    def _compiled_in_place(self, stage: StagePlan) -> list[tuple[str, int, int]]:
        """Modules that git ignores are tested too. To a needed stage they are output."""
        run = self._run
        if run.snapshot or any(stage.name in other.needs for other in run.plan.stages):
            return []
        return ignored_modules(run.root)

    def _software(self, stage: StagePlan) -> str | None:
        image = stage.stage.image
        if stage.stage.dockerfile:
            return "built from the tree"
        if not image:
            setting = self._supplier.setting
            python = python_of(stage, setting, setting.root)
            return self._packages(python) if self._may_execute(python) else None
        if built := self._supplier.built_image(stage):
            return built
        if re.search(r"@sha256:[0-9a-f]{64}$", image):
            return image
        if stage.pool.executor != "local":
            return None  # a tag may mean anything on the nodes
        try:
            return image_id(find_runtime(stage.pool.runtime), image)
        except Unavailable:
            return None

    def _may_execute(self, python: str) -> bool:
        """The tested tree does not choose what the server runs under its own account."""
        is_plain = python == self._run.python or bool(re.fullmatch(r"python[\d.]*", python))
        purpose, snapshot = self._run.provenance.purpose, self._run.snapshot
        is_from_mirror = purpose == BISECT and not (snapshot and snapshot.original)
        return is_plain or not (is_from_mirror or purpose in set(Purpose))


def _packages(python: str) -> str | None:
    try:
        script = Path(packages.__file__).read_bytes()
        done = subprocess.run([python, "-"], input=script, cwd="/", capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else f"{python} {done.stdout.decode(errors='replace')}"
