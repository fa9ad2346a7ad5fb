"""A branch's commits in the order in which they landed."""

from pathlib import Path

from testyard.core.model.errors import UsageError
from testyard.core.workspace.git import commit_of, git, run_git

_LONGEST = 50_000


class Lineage:
    """Along first parents, so a merged branch is one step."""

    def __init__(self, folder: Path, tip: str) -> None:
        self.folder = folder
        listed = ("rev-list", "--first-parent", "--reverse", f"--max-count={_LONGEST}")
        self.commits = run_git(folder, *listed, require_commit(folder, tip), "--").split()
        self.positions = {commit: at for at, commit in enumerate(self.commits)}


def require_commit(folder: Path, revision: str) -> str:
    if not (commit := commit_of(folder, revision)):
        fix = "Fetch it first. If this is a shallow clone, run: git fetch --unshallow"
        raise UsageError(f"{revision!r} is no commit here", fix)
    return commit


def is_ancestor(folder: Path, older: str, newer: str) -> bool:
    return git(folder, "merge-base", "--is-ancestor", older, newer) is not None


def commits_between(folder: Path, good: str, bad: str) -> tuple[str, ...]:
    """Both ends included, oldest first, and each the first parent of the next.

    If the good commit came in by a merge, it starts where that commit's branch began.
    """
    if good == bad or not is_ancestor(folder, good, bad):
        fix = "The good commit must be the older one, on the bad one's branch."
        raise UsageError(f"{good[:10]} does not come before {bad[:10]}", fix)
    listed = ("rev-list", "--first-parent", "--reverse", bad, f"^{good}", "--")
    commits = run_git(folder, *listed).split()
    return (require_commit(folder, f"{commits[0]}^"), *commits)


def title_of(folder: Path, commit: str) -> str:
    return git(folder, "log", "-1", "--no-show-signature", "--format=%s", commit, "--") or ""
