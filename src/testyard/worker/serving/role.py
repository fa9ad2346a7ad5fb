"""A keeper's side of a role: its address, files, devices and command line, and its health.

The keeper asks it what to start and shows it the output. It reports to `benchmark` by events.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..events import Figures, Healthy, Writer
from ..gpus import VISIBLE
from ..job import ServingStep
from ..launch import is_free, reserved_port
from ..masking import Mask
from ..task import KILL, Task
from .readings import figures_in
from .spec import MODELS_ROOT, Role, fill, fill_words

# With these, a process that imports an MPI library would try to join the step that started it.
_RANK_IDENTITY = re.compile(r"PMIX?_|OMPI_COMM_WORLD_|SLURM_(PROCID|LOCALID|NODEID|GTIDS|STEP_?ID)")
_DRAFT = re.compile(f"'{MODELS_ROOT}/([^'\\n]*)'(?!')")  # as YAML quotes it in the options
_PROBE_PAUSE, _PROBE_PATIENCE = 0.1, 10
_LONGEST_LINE = 1 << 20


class RoleProcess:
    def __init__(self, task: Task, events: Writer) -> None:
        assert task.role_launch and isinstance(task.step, ServingStep)
        self._task, self._launch, self._role = task, task.role_launch, task.role_launch.role
        self._serving = task.step.serving
        self._events = events
        self._reservations = contextlib.ExitStack()  # which last as long as the keeper
        is_timed = self._role.kind == "gen" and self._serving.times_steps
        self._is_read = (self._role.is_client or is_timed) and task.rank == 0
        self._mask = Mask.of_job()
        self._unfinished_line = b""

    def prepare(self, python: str, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """The command line and its environment."""
        task, role = self._task, self._role
        models = self._serving.models_root or env.get("LLM_MODELS_ROOT", "")
        is_rank = bool(task.launcher and self._serving.task_per_rank)
        node_rank = int(os.environ["SLURM_NODEID"]) if self._launch.nodes > 1 else 0
        values = {
            **role.values,
            **self._launch.values,
            **({} if role.is_client else self._agree_on_address()),
            **self._paths(models),
            "python": python,
            "role": role.name,
            "rank": task.rank,
            "is_rank": is_rank,
            "nodes": self._launch.nodes,
            "multi_node": self._launch.nodes > 1,
            "node_rank": node_rank,
            "node_host": self._own_host(),
            "folder": str(task.attempt.path),
        }
        self._address = values["host"], values["port"]
        values["config"] = self._write_config(values, models)
        env = {name: to for name, to in env.items() if is_rank or not _RANK_IDENTITY.match(name)}
        devices = self._devices(env)
        env |= {"PYTHONUNBUFFERED": "1", "TESTYARD_ROLE": role.name}
        env |= {"LLM_MODELS_ROOT": models} if models else {}
        env |= {"MASTER_ADDR": values["host"], "MASTER_PORT": str(values.get("master_port", ""))}
        settings = (word.partition("=") for word in fill_words(role.engine_env, values))
        env |= {name: value for name, _, value in settings} | role.env | devices
        return fill_words(role.command, values), env

    def read_output(self, chunk: bytes) -> None:
        """Figures are read before the log is masked and cut short. An empty chunk is the end."""
        if not self._is_read:
            return
        data = self._unfinished_line + chunk
        end = max(map(data.rfind, b"\r\n")) + 1 if chunk else len(data)
        self._unfinished_line = data[end:][-_LONGEST_LINE:]
        if text := figures_in(data[:end].decode(errors="replace"), self._mask.text):
            self._events.write(Figures(text))

    def report_health(self, is_alive: Callable[[], bool]) -> None:
        """From here, since a container's ports cannot be reached from outside it."""

        def probe() -> None:
            while is_alive():
                if self._is_healthy():
                    self._events.write(Healthy(*self._address))
                    return
                time.sleep(_PROBE_PAUSE)

        if self._task.rank == 0 and not self._role.is_client:
            threading.Thread(target=probe, daemon=True).start()

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(*self._address, timeout=_PROBE_PATIENCE)
        try:
            connection.request("GET", self._role.health)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def _own_host(self) -> str:
        return "127.0.0.1" if self._launch.is_alone else socket.gethostname()

    def _agree_on_address(self) -> dict[str, Any]:
        """Rank 0 picks the ports, since only its node knows which are free."""
        task, fixed = self._task, self._role.port
        if task.rank == 0:
            if fixed and not is_free(fixed):  # whatever holds it would be measured instead
                raise OSError(0, f"its port {fixed} is in use", "the server")
            # vLLM adds the number of each data-parallel replica to the side port.
            widths = {"port": 1, "side_port": max(self._launch.gpus, 1), "master_port": 1}
            reserve = self._reservations.enter_context
            ports = {name: reserve(reserved_port(width)) for name, width in widths.items()}
            address = {"host": self._own_host(), **ports, "port": fixed or ports["port"]}
            task.address.write_text(json.dumps(address) + "\n")
        while not (text := task.address.read_text()).endswith("\n"):
            if task.instruction() == KILL:
                raise SystemExit
            time.sleep(0.05)
        return dict(json.loads(text))

    def _paths(self, models: str) -> dict[str, str]:
        """Anything else in place of what is missing would be held against the wrong baseline."""
        role, serving = self._role, self._serving
        # The first server shares the clients' node, and can say so before it loads a model.
        if role.name == serving.roles[0].name and self._task.rank == 0:
            for other in serving.roles:
                self._dataset(other, models)
                for draft in _DRAFT.findall(other.options) if models else ():
                    self._find("draft model", models, draft)
        model = role.values["model_name"]
        if serving.model_folders:
            model = self._find("model", models, serving.model_folders[0])
        elif models and os.path.exists(folder := os.path.join(self._task.job.tree, models, model)):
            model = folder
        return {"model": model, "dataset": self._dataset(role, models)}

    def _dataset(self, role: Role, models: str) -> str:
        file = role.values.get("dataset_file")
        return self._find("dataset", models, file, file) if file else ""

    def _find(self, what: str, models: str, name: str, *others: str) -> str:
        """Below the models' root, or else at one of the others, from the project's root."""
        paths = dict.fromkeys([os.path.join(models, name), *others])
        for path in (os.path.join(self._task.job.tree, path) for path in paths):
            if os.path.exists(path):
                return path
        hint = "" if models else ", and neither models_root nor LLM_MODELS_ROOT is set"
        raise OSError(0, f"there is no {what} at {' or '.join(paths)}{hint}", "the case")

    def _write_config(self, values: dict[str, Any], models: str) -> str:
        """Each task writes its own, so that none reads one half written."""
        task = self._task
        path = task.path / f"config-{task.rank}.yaml"
        key = task.auth_key()
        path.write_text(self._config(values, models, key and "***"), encoding="utf-8")
        if key:  # the attempt's folder is kept, while the node's is private and ends with the job
            path = Path(task.scratch, task.node, f"{task.path.name}-{path.name}")
            path.touch(mode=0o600)
            path.write_text(self._config(values, models, key), encoding="utf-8")
        return str(path)

    def _config(self, values: dict[str, Any], models: str, key: str) -> str:
        role, option = self._role, self._serving.auth_option
        if not role.options:
            auth = {option: key} if key else {}
            return json.dumps({**fill(role.config, values), **values.get("extra", {}), **auth})
        # The mark makes YAML set its text in single quotes.
        root = os.path.join(models, "").replace("'", "''")
        text = role.options.replace(f"{MODELS_ROOT}/", root)
        return f"{option}: '{key}'\n" + text.removeprefix("{}\n") if key else text

    def _devices(self, env: dict[str, str]) -> dict[str, str]:
        launch = self._launch
        if not launch.gpus:
            return {VISIBLE: ""} if self._role.hides_gpus else {}
        end = launch.first_gpu + launch.gpus
        devices = env[VISIBLE].split(",") if env.get(VISIBLE) else list(map(str, range(end)))
        return {VISIBLE: ",".join(devices[launch.first_gpu : end])}
