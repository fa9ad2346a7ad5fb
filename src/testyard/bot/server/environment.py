"""What the server takes from its environment, and the little of it that jobs inherit."""

import os
from pathlib import Path

from msgspec import Struct

from testyard.bot.server.config import JobsConfig, RepositoryConfig, ServerConfig
from testyard.core.config.files import read_text
from testyard.core.model.errors import UsageError
from testyard.forge.api import App, Token
from testyard.worker.ids import matches_name

_INHERITED = (
    *("PATH", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH", "SLURM_CONF"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
)
_OF_THE_ACCOUNT = ("HOME", "USER", "LOGNAME", "TMPDIR", "XDG_RUNTIME_DIR")


class Vault(Struct, frozen=True):
    values: dict[str, str]  # by variable

    def credentials(self, repository: RepositoryConfig) -> Token | App:
        if file := repository.app_key_file:
            return App(str(repository.app_id), read_text(Path(file), file))
        return Token(self.values[repository.token_env or ""])


def take_secrets(config: ServerConfig) -> Vault:
    """Out of the environment, so that no process that the server starts inherits one."""
    names = dict.fromkeys(
        name
        for one in config.repositories
        for name in (one.token_env, one.webhook_secret_env, *one.secrets)
        if name
    )
    if unset := [name for name in names if not os.environ.get(name)]:
        fix = "The config names these variables; set them in the server's environment."
        raise UsageError(f"not set: {', '.join(unset)}", fix)
    os.environ.pop("TESTYARD_DATABASE", None)
    return Vault({name: os.environ.pop(name) for name in names})


def job_environment(jobs: JobsConfig) -> dict[str, str]:
    allowed = (*_INHERITED, *(() if jobs.run_as else _OF_THE_ACCOUNT), *jobs.env)
    return {
        name: value
        for name, value in os.environ.items()
        if any(matches_name(pattern, name) for pattern in allowed)
    }
