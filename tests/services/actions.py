"""A stand-in for GitHub Actions. It runs a workflow's own scripts, each job in a new clone."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from harness import missing

_TOKEN = re.compile(r"'(?:[^']|'')*'|[A-Za-z_][\w.-]*\(?|&&|\|\||!=?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!="}
_FUNCTIONS = {"fromJSON": json.loads, "contains": lambda items, one: one in items}
_FUNCTIONS |= {"always": lambda: True, "cancelled": lambda: False}
_DATA = {"%0D": "\r", "%0A": "\n", "%25": "%"}


def actionlint(workflow):
    """Its complaints, with those of the shellcheck beside it."""
    if not (program := shutil.which(os.environ.get("ACTIONLINT_BIN") or "actionlint")):
        missing("actionlint")
    env = {"PATH": f"{os.path.dirname(program)}:{os.environ['PATH']}"}
    done = subprocess.run([program, workflow], capture_output=True, text=True, env=env)
    return done.stdout + done.stderr if done.returncode else ""


def commands_in(output):
    """Each as its name, its properties and its message, by the rules of the runner's parser."""

    def unescaped(text, escapes):
        for escape, char in escapes.items():
            text = text.replace(escape, char)
        return text

    found = []
    for line in re.split("[\r\n]", output):
        if new := re.fullmatch(r"\s*::([\w-]+)(?: (.*?))?::(.*)", line):
            pairs = (pair.split("=", 1) for pair in (new[2] or "").split(",") if pair)
            properties = {k: unescaped(v, {"%3A": ":", "%2C": ",", **_DATA}) for k, v in pairs}
            found.append((new[1], properties, unescaped(new[3], _DATA)))
        elif old := re.search(r"##\[(.*?)\](.*)", line):
            found.append((old[1], {}, old[2]))
    return found


def _value(expression, context):
    def in_python(token):
        word = token[0]
        if word.startswith("'"):
            return repr(word[1:-1].replace("''", "'"))
        if word in _OPERATORS or word.endswith("("):
            return _OPERATORS.get(word, word)
        value = context
        for key in word.split("."):
            value = value.get(key, "") if value else ""
        return repr(value)

    return eval(_TOKEN.sub(in_python, expression).strip(), dict(_FUNCTIONS))


def _filled(text, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda one: str(_value(one[1], context)), str(text))


def _is_due(item, context, is_well):
    condition = item.get("if", "always() && well").removeprefix("${{").removesuffix("}}")
    has_status = re.search(r"(always|cancelled)\(", condition)
    return (has_status or is_well) and _value(condition, context | {"well": is_well})


def _assignments(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines())


@dataclass
class Job:
    result: str = "success"
    runner: str = ""
    log: str = ""
    summary: str = ""
    outputs: dict = field(default_factory=dict)


class WorkflowRun:
    def __init__(self, repository, folder, event="push", installs=False, **contexts):
        """Without `installs`, the steps that need a package index give way to this environment."""
        self.workflow = yaml.safe_load((repository / ".github/workflows/testyard.yml").read_text())
        self.jobs, self.artifacts, self.attempt = {}, {}, 0
        self._repository, self._folder, self._installs = repository, folder, installs
        self._contexts = contexts | {"github": {"event_name": event, "run_id": 1}}

    def run(self, again=()):
        """All jobs, or as "Re-run failed jobs" does: those that are named, and none other."""
        self.attempt = self._contexts["github"]["run_attempt"] = self.attempt + 1
        results = {}
        for key, job in self.workflow["jobs"].items():
            needs = {name: results[name] for name in job.get("needs", ())}
            context = self._contexts | {"needs": needs}
            if not _is_due(job, context, all(one["result"] == "success" for one in needs.values())):
                results[key] = {"result": "skipped"}
                continue
            rows = [{}]
            if "strategy" in job:
                rows = _value(job["strategy"]["matrix"][3:-2], context)["include"]
                assert rows, "GitHub fails on an empty matrix"
            own = []
            for index, row in enumerate(rows):
                context |= {"matrix": row, "strategy": {"job-index": index}}
                name = _filled(job.get("name", key), context)
                if not again or name in again:
                    self.jobs[name] = self._job(job, dict(context))
                own.append(self.jobs[name])
            worst = min(one.result for one in own)
            results[key] = {"result": worst, "outputs": own[0].outputs}
        return self.jobs["verdict"]

    def _job(self, job, context):
        home = Path(tempfile.mkdtemp(dir=self._folder))
        work, temp = home / "work", home / "temp"
        work.mkdir()
        temp.mkdir()
        files = {name: home / name for name in ("ENV", "PATH", "OUTPUT", "STEP_SUMMARY")}
        for file in files.values():
            file.touch()
        context |= {"runner": {"temp": str(temp)}, "steps": {}}
        done = Job(runner=_filled(job["runs-on"], context))
        for step in job["steps"]:
            outcome = "skipped"
            files["OUTPUT"].write_text("")
            if _is_due(step, context, done.result == "success"):
                if "uses" in step:
                    given = {k: _filled(v, context) for k, v in step.get("with", {}).items()}
                    self._use(step["uses"], given, work)
                    outcome = "success"
                elif self._installs or not step["name"].startswith("Install"):
                    outcome = self._script(step, context, files, work, done)
            done.result = "failure" if outcome == "failure" else done.result
            outputs = _assignments(files["OUTPUT"])
            context["steps"][step.get("id", "")] = {"outcome": outcome, "outputs": outputs}
        done.outputs = {k: _filled(v, context) for k, v in job.get("outputs", {}).items()}
        done.summary = files["STEP_SUMMARY"].read_text()
        return done

    def _script(self, step, context, files, work, done):
        assert "${{" not in step["run"]
        given = self.workflow["env"] | step.get("env", {})
        ours = [] if self._installs else [os.path.dirname(sys.executable)]
        env = os.environ | _assignments(files["ENV"])
        env |= {f"GITHUB_{name}": str(file) for name, file in files.items()}
        env |= {name: _filled(value, context) for name, value in given.items()}
        env |= {"GITHUB_ACTIONS": "true", "RUNNER_TEMP": context["runner"]["temp"]}
        env["PATH"] = ":".join([*files["PATH"].read_text().splitlines(), *ours, env["PATH"]])
        folder = (self.workflow["defaults"]["run"] | step).get("working-directory", ".")
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        ran = subprocess.run(shell, cwd=work / folder, env=env, capture_output=True, text=True)
        done.log += ran.stderr + ran.stdout
        return "failure" if ran.returncode else "success"

    def _use(self, action, given, work):
        cache = self._folder / "cache"
        match action.partition("@")[0].removeprefix("actions/"):
            case "checkout":
                depth, url = f"--depth={given['fetch-depth']}", self._repository.as_uri()
                subprocess.run(["git", "clone", "-q", depth, url, work], check=True)
            case "upload-artifact":
                name = given["name"]
                assert re.fullmatch(r"[\w-]+", name) and name not in self.artifacts
                folder, pattern = os.path.split(given["path"])
                self.artifacts[name] = {p.name: p.read_bytes() for p in Path(folder).glob(pattern)}
            case "download-artifact":
                for name in fnmatch.filter(self.artifacts, given["pattern"]):
                    os.makedirs(given["path"], exist_ok=True)
                    for file, data in self.artifacts[name].items():
                        Path(given["path"], file).write_bytes(data)
            case "cache/save":
                shutil.rmtree(cache, ignore_errors=True)
                shutil.copytree(work / given["path"], cache)
            case "cache/restore" if cache.exists():
                shutil.copytree(cache, work / given["path"])
