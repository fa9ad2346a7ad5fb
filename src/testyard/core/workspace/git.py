"""Runs git, and asks it about commits, changes and history.

The rest of the workspace builds on it. Commands, the bot and the features call it to resolve
revisions and to list what a change touches.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from testyard.core.model.errors import UsageError
from testyard.worker.folder import REPOSITORY_VARIABLES

_LONGEST = 50_000  # commits of a lineage
_CHUNK = 1 << 20


class GitError(UsageError):
    pass


def environment() -> dict[str, str]:
    # Inside a hook these name the user's repository, which would hide its submodules.
    return {k: v for k, v in os.environ.items() if k not in REPOSITORY_VARIABLES}


def run_git(folder: Path, *args: str, env: Mapping[str, str] | None = None, input: str = "") -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *args],
            cwd=folder,
            env={**environment(), **(env or {})},
            input=os.fsencode(input),
            capture_output=True,
        )
    except OSError as error:
        raise GitError(f"cannot run git in {folder}: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-1000:]
        raise GitError(f"`git {' '.join(args)[:200]}` failed", said)
    return os.fsdecode(done.stdout).removesuffix("\n")


def git(folder: Path, *args: str) -> str | None:
    """The output, or None if git fails or is not installed."""
    try:
        return run_git(folder, *args)
    except GitError:
        return None


def git_list(folder: Path, command: str, *args: str) -> list[str]:
    return [item for item in run_git(folder, command, "-z", *args).split("\0") if item]


def top_folder(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def refusal(folder: Path) -> str:
    """Why git will not work in a folder that does lie in a repository, such as another user's."""
    if not any((one / ".git").exists() for one in (folder, *folder.parents)):
        return ""
    try:
        run_git(folder, "rev-parse", "--git-dir")
    except GitError as error:
        return f"git refuses to work here: {' '.join((error.fix or error.message).split())}"
    return ""


def origin_of(folder: Path) -> str | None:
    """As `host/owner/name`, without scheme or credentials."""
    url = git(folder, "config", "--get", "remote.origin.url")
    return url and re.sub(r"^(\w+://)?([^/]*@)?|(\.git)?/*$", "", url).replace(":", "/")


def branch_of(folder: Path) -> str | None:
    return git(folder, "symbolic-ref", "--short", "-q", "HEAD")


def commit_of(folder: Path, revision: str = "HEAD") -> str | None:
    return git(folder, "rev-parse", "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}")


def require_commit(folder: Path, flag: str, revision: str) -> str:
    """For the value of a flag, which the error names."""
    if not (commit := commit_of(folder, revision)):
        if why := refusal(folder):
            raise UsageError(f"{flag} needs git", why)
        raise UsageError(f"{flag} {revision!r} is no commit here", "Fetch it first.")
    return commit


def resolve_commit(folder: Path, revision: str) -> str:
    if not (commit := commit_of(folder, revision)):
        fix = "Fetch it first. If this is a shallow clone, run: git fetch --unshallow"
        raise UsageError(f"{revision!r} is no commit here", fix)
    return commit


def title_of(folder: Path, commit: str) -> str:
    return git(folder, "log", "-1", "--no-show-signature", "--format=%s", commit, "--") or ""


def moves_of_head(folder: Path, since: float) -> list[tuple[int, str]]:
    """When HEAD was set, in whole seconds, and to which commit. Oldest first."""
    log = git(folder, "rev-parse", "--git-path", "logs/HEAD")
    if log and (folder / log).exists() and (folder / log).stat().st_ctime < since:
        return []
    text = git(folder, "log", "-g", "-n200", "--date=unix", "--format=%gd %H", "HEAD", "--") or ""
    moves = [(int(at), commit) for at, commit in re.findall(r"@\{(\d+)\} (\w+)", text)]
    return [move for move in reversed(moves) if move[0] >= int(since)]


def is_ancestor(folder: Path, older: str, newer: str) -> bool:
    return git(folder, "merge-base", "--is-ancestor", older, newer) is not None


def merge_base(folder: Path, revision: str) -> str:
    base = git(folder, "merge-base", require_commit(folder, "--base", revision), "HEAD")
    if not base:
        fix = "If this is a shallow clone, run: git fetch --unshallow"
        raise UsageError(f"{revision} and HEAD have no commit in common", fix)
    return base


class Lineage:
    """A branch's commits, oldest first. It follows first parents, so a merge is one step."""

    def __init__(self, folder: Path, tip: str) -> None:
        self.folder = folder
        listed = ("rev-list", "--first-parent", "--reverse", f"--max-count={_LONGEST}")
        self.commits = run_git(folder, *listed, resolve_commit(folder, tip), "--").split()
        self.positions = {commit: at for at, commit in enumerate(self.commits)}


def commits_between(folder: Path, good: str, bad: str) -> tuple[str, ...]:
    """Both ends included, oldest first, and each the first parent of the next.

    If the good commit came in by a merge, it starts where that commit's branch began.
    """
    if good == bad or not is_ancestor(folder, good, bad):
        fix = "The good commit must be the older one, on the bad one's branch."
        raise UsageError(f"{good[:10]} does not come before {bad[:10]}", fix)
    listed = ("rev-list", "--first-parent", "--reverse", bad, f"^{good}", "--")
    commits = run_git(folder, *listed).split()
    return (resolve_commit(folder, f"{commits[0]}^"), *commits)


def changed_paths(folder: Path, base: str) -> list[str]:
    """Committed or not, relative to `folder`. A renamed file counts under both its names."""
    top = top_folder(folder) or folder
    paths = differences(top, base) + git_list(top, "ls-files", "--others", "--exclude-standard")
    paths = [path for path in paths if not is_litter(path)]
    return sorted({os.path.relpath(top / p, folder) + "/" * p.endswith("/") for p in paths})


def differences(folder: Path, *commits: str) -> list[str]:
    """A submodule ends in a slash, and stands for any of its files."""
    options = ("--raw", "--no-renames", "--ignore-submodules=untracked")
    words = git_list(folder, "diff", *options, *commits, "--")
    changes = zip(words[::2], words[1::2], strict=True)
    return [path + "/" * ("160000" in modes[1:].split()[:2]) for modes, path in changes]


def edits_of(folder: Path) -> str | None:
    """A digest of how the tracked files differ from HEAD."""
    diff = git(folder, "diff-index", "--patch", "--full-index", "--ignore-submodules", "HEAD", "--")
    return diff and hashlib.sha256(os.fsencode(diff)).hexdigest()


def patch_id(folder: Path, base: str) -> str | None:
    """Of what HEAD changes, wherever in its files. None if it changes nothing."""
    diff = run_git(folder, "diff-tree", "-p", "-U0", "--full-index", base, "HEAD")
    return run_git(folder, "patch-id", "--stable", input=f"{diff}\n").partition(" ")[0] or None


def is_litter(path: str) -> bool:
    """What running tests leaves behind, in a repository that does not ignore it."""
    folders = r"(__pycache__|\.pytest_cache|\.hypothesis|\.testyard)/"
    return bool(re.search(rf"(^|/)({folders}|\.coverage$)", path))


class Blobs:
    """Reads many files from git through one process. Use it in a `with`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            ["git", "cat-file", "--batch"],
            cwd=self._folder,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def read(self, object_id: str, most: int | None = None) -> bytes | None:
        """None if git lacks it, as a partial clone may, or if it has more than `most` bytes."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        requests.write(f"{object_id}\n".encode())
        requests.flush()
        header = answers.readline().split()
        if len(header) != 3:
            return None
        size = int(header[2])
        if most is None or size <= most:
            return answers.read(size + 1)[:-1]
        for left in range(size + 1, 0, -_CHUNK):  # the next answer comes after it
            answers.read(min(left, _CHUNK))
        return None
