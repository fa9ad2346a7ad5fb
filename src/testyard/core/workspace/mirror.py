"""The server's bare copy of a repository. It holds no credentials."""

import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from testyard.core.workspace.git import GitError, differences, git, run_git

_GIVES_UP_ON_SILENCE = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "120"}
# A name that is not UTF-8 can be neither stored nor asked after.
_TIP = re.compile(r"^(\w+)\trefs/heads/([^\n\ud800-\udfff]+)$", re.MULTILINE)


class NotFetched(Exception):
    """The forge is down, or does not offer the commit yet."""


def mirror_path(home: Path, repository: str) -> Path:
    return home / "mirrors" / f"{repository}.git"


class Mirror:
    def __init__(self, path: Path, url: str, credentials: Callable[[], Mapping[str, str]]) -> None:
        self.path = path
        self._url = url
        self._credentials = credentials
        self._lock = threading.Lock()
        path.mkdir(parents=True, exist_ok=True)
        run_git(path, "init", "--quiet", "--bare")
        run_git(path, "config", "remote.origin.url", url)

    def environment(self) -> dict[str, str]:
        """For git. A tree's submodules must reach neither our files nor our SSH keys."""
        protocols = {"GIT_ALLOW_PROTOCOL": f"https:{self._url.partition(':')[0]}"}
        return {**self._credentials(), **_GIVES_UP_ON_SILENCE, **protocols}

    def remote_tips(self) -> dict[str, str]:
        """Where each branch stands on the forge."""
        try:
            listed = run_git(self.path, "ls-remote", "--heads", "origin", env=self.environment())
        except GitError as error:
            raise NotFetched(f"cannot list the branches: {error.fix or error.message}") from None
        return {branch: tip for tip, branch in _TIP.findall(listed)}

    def fetch(self, ref: str, commit: str) -> None:
        """By the ref, and by its own name if the ref lags behind or has moved on."""
        name, problem = hashlib.sha256(ref.encode()).hexdigest()[:32], f"{ref} does not lead to it"
        with self._lock:
            for source in (ref, commit):
                if self._has(commit):
                    return
                try:
                    what = ("origin", f"+{source}:refs/fetched/{name}")
                    run_git(self.path, "fetch", "-q", "--no-tags", *what, env=self.environment())
                except GitError as error:
                    problem = error.fix if source == ref else problem
            if not self._has(commit):
                raise NotFetched(f"cannot fetch {commit}: {problem}")

    def _has(self, commit: str) -> bool:
        # A fetch that was killed can leave a commit without its files.
        whole = ("rev-list", "--quiet", "--objects", commit, "--not", "--all")
        return git(self.path, *whole) is not None

    def keep(self, checkout: Path, name: str) -> None:
        """Take in a checkout's commit, so that later ones can be compared with it."""
        run_git(self.path, "fetch", "-q", "--no-tags", str(checkout), f"+HEAD:refs/tested/{name}")

    def read(self, commit: str, path: str) -> str | None:
        return git(self.path, "cat-file", "blob", f"{commit}:{path}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return git(self.path, "merge-base", "--is-ancestor", older, newer) is not None

    def differences(self, before: str, after: str) -> list[str]:
        return differences(self.path, before, after)
