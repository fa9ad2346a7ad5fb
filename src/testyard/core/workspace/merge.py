"""Merges a pull request's head into a private checkout, or takes a commit out of one."""

from collections.abc import Collection
from pathlib import Path

from testyard.core.model.errors import UsageError
from testyard.core.workspace.git import GitError, git, git_list, run_git

# Fixed, so that one head and one base always give one commit.
_ENV = {"GIT_LFS_SKIP_SMUDGE": "1"} | {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "testyard", "EMAIL": "ci@invalid", "DATE": "@0 +0000"}.items()
}
_PLAINLY = ("--quiet", "--no-verify", "--no-gpg-sign", "-m", "Merge the head into its base")


def merge(folder: Path, head: str, line_sets: Collection[str]) -> None:
    """In the files of `line_sets` order means nothing, so edits side by side do not conflict."""
    try:
        run_git(folder, "merge", "--ff", *_PLAINLY, head, env=_ENV)
    except GitError:
        conflicts = git_list(folder, "diff", "--name-only", "--diff-filter=U")
        if not conflicts:
            raise
        if left := [p for p in conflicts if p not in line_sets or not _settle(folder, p)]:
            message = f"it conflicts with its base in {', '.join(left[:10])}"
            raise UsageError(message, "Merge or rebase, push, and run again.") from None
        run_git(folder, "commit", *_PLAINLY, env=_ENV)


def revert(folder: Path, commit: str) -> None:
    """Leaves the change uncommitted. A merge is reverted to its first parent."""
    try:
        run_git(folder, "revert", "--no-commit", "--mainline=1", commit, env=_ENV)
    except GitError:
        if not (conflicts := git_list(folder, "diff", "--name-only", "--diff-filter=U")):
            raise
        raise UsageError(f"the revert conflicts in {', '.join(conflicts[:10])}") from None


def _settle(folder: Path, path: str) -> bool:
    """A line that either side added is in, and one that either side removed is out."""
    old, ours, theirs = (git(folder, "cat-file", "blob", f":{side}:{path}") for side in (1, 2, 3))
    file = folder / path
    if old is None or ours is None or theirs is None or file.resolve() != folder.resolve() / path:
        return False
    before, base, head = old.split("\n"), ours.split("\n"), theirs.split("\n")
    removed, known = set(before) - set(head), {*before, *base}
    lines = [one for one in base if one not in removed] + [one for one in head if one not in known]
    file.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="surrogateescape")
    run_git(folder, "add", "--", path)
    return True
