"""A private checkout of one commit. The repository's own working tree is not touched."""

from collections.abc import Mapping
from pathlib import Path

from testyard.core.model.errors import UsageError
from testyard.core.model.stage import Checkout
from testyard.core.workspace.git import commit_of, git, git_list, run_git

_NO_LFS = {"GIT_LFS_SKIP_SMUDGE": "1"}


def check_out(repository: Path, commit: str, folder: Path) -> None:
    """The commit's own files, which say what else it needs. `repository` may be bare."""
    run_git(repository, "clone", "--quiet", "--shared", "--no-checkout", "--", ".", str(folder))
    # Relative submodule addresses, LFS and a partial clone's missing files all need the origin.
    if origin := git(repository, "config", "--get", "remote.origin.url"):
        run_git(folder, "config", "remote.origin.url", origin)
    if git(repository, "config", "--type=bool", "--get", "remote.origin.promisor") == "true":
        run_git(folder, "config", "remote.origin.promisor", "true")
    run_git(folder, "checkout", "--quiet", "--detach", commit, "--", env=_NO_LFS)
    # git leaves out a file that it cannot read, and still exits with 0.
    if lacking := git_list(folder, "ls-files", "--deleted"):
        fix = "If this is a partial clone, run: git fetch --refetch --no-filter"
        raise UsageError(f"git cannot read {lacking[0]} of {commit[:10]}", fix)
    common = repository / run_git(repository, "rev-parse", "--git-common-dir")
    run_git(folder, "config", "lfs.storage", str(common.resolve() / "lfs"))


def borrow_submodules(repository: Path, folder: Path) -> None:
    """From those that are checked out, whose commits may not be pushed, or far away."""
    for line in git_list(folder, "ls-files", "--stage"):
        fields, _, path = line.partition("\t")
        mode, commit, _ = fields.split()
        own = repository / path
        if mode == "160000" and (own / ".git").exists() and _can_lend(own, commit):
            check_out(own, commit, folder / path)
            borrow_submodules(own, folder / path)


def _can_lend(repository: Path, commit: str) -> bool:
    """A clone of a shallow repository gets only what its references reach."""
    is_shallow = git(repository, "rev-parse", "--is-shallow-repository") == "true"
    return commit == commit_of(repository, "HEAD" if is_shallow else commit)


def complete(folder: Path, checkout: Checkout, env: Mapping[str, str] | None = None) -> None:
    """Fetch submodules and LFS files. `env` may hold credentials."""
    env = {"GIT_TERMINAL_PROMPT": "0", **(env or {})}
    if checkout.submodules:
        run_git(folder, "submodule", "update", "--init", "--recursive", env={**env, **_NO_LFS})
    if checkout.lfs:
        pull = "git lfs install --local --skip-repo && git lfs pull"
        run_git(folder, "lfs", "install", "--local", "--skip-repo", env=env)
        run_git(folder, "lfs", "pull", env=env)
        run_git(folder, "submodule", "foreach", "--recursive", pull, env=env)
