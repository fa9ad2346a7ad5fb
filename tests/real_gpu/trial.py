"""Runs testyard, as its user would, on a part of `suite.py` in a project that is thrown away."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_PYTEST = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_CANCEL_PATIENCE = 20


class Broken(Exception):
    """What was checked did not hold."""


def require(condition, otherwise):
    if not condition:
        raise Broken(otherwise)


class Trial:
    def __init__(self, folder, python, deadline):
        self.folder, self.python, self._deadline = folder, python, deadline
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("TESTYARD", "PYTEST"))}
        self.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        if subprocess.run([python, "-c", "import pytest"], capture_output=True).returncode:
            self._lend_pytest()

    def _lend_pytest(self):
        lent = self.folder / "lent"
        lent.mkdir()
        for name in _PYTEST:
            path = Path(importlib.import_module(name).__file__)
            path = path.parent if path.name == "__init__.py" else path
            for part in (path, *path.parent.glob(f"{name}-*.dist-info")):
                (lent / part.name).symlink_to(part)
        paths = [self.env.get("PYTHONPATH"), str(lent)]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def testyard(self, *words, cwd=None, **env):
        require(time.monotonic() < self._deadline, "not tried, since the time was up")
        command = subprocess.Popen(
            [sys.executable, "-m", "testyard", *words, "--json"],
            cwd=cwd or self.folder,
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            stdout, stderr = command.communicate(timeout=self._deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            command.terminate()  # which cancels the run, and so frees the GPU
            try:
                command.communicate(timeout=_CANCEL_PATIENCE)
            finally:
                command.kill()
                raise Broken("the time was up") from None
        require(stdout, f"testyard exited with status {command.returncode}: {stderr[-500:]}")
        return json.loads(stdout)

    def run(self, devices, *tests, after=None, **keys):
        """Each test's result by its name, with the facts that it noted, and the run's remarks.

        It has the history of the run that it comes `after`.
        """
        name = tests[0].partition("[")[0] + "-"
        project = after.project if after else Path(tempfile.mkdtemp(prefix=name, dir=self.folder))
        facts = Path(f"{project}-facts")
        facts.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("suite.py"), project / "test_gpu.py")
        entries = [f"test_gpu.py::{test}" for test in tests]
        keys = {"name": "gpu", "gpus": 1, "timeout": "60s", "tests": entries} | keys
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        (project / "testyard.toml").write_text("\n".join(["[[stage]]", *lines]))
        env = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "GPU_TEST_FACTS": str(facts)}
        words = ("run", "--python", self.python, "--disable-fail-fast")
        report = self.testyard(*words, cwd=project, **env)
        results = {test["id"].partition("::")[2]: test for test in report["tests"]}
        remarks = "; ".join(f"{one['message']} {one['detail']}" for one in report["remarks"])
        for file in facts.iterdir():
            results.get(file.name, {}).update(facts=json.loads(file.read_text()))
        return Outcomes(project, results, remarks)


class Outcomes:
    def __init__(self, project, results, remarks):
        self.project, self._results, self.remarks = project, results, remarks

    def expect(self, test, outcome, reason=""):
        result = self._results.get(test, {"outcome": "missing", "reason": ""})
        wanted = f"{outcome} with {reason!r}" if reason else outcome
        require(
            result["outcome"] == outcome and reason in result["reason"],
            f"{test} is {result['outcome']}, not {wanted}: {result['reason']} {self.remarks}",
        )
        return result
