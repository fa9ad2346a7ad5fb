"""The `.git` of a private copy: the tested commit and the index, with no remote and no hook."""

import subprocess
from pathlib import Path

from testyard.core.workspace.git import (
    GitError,
    branch_of,
    commit_of,
    environment,
    git_list,
    run_git,
)


def make_own_repository(source: Path, folder: Path, has_lfs: bool) -> None:
    """Makes `folder/.git`. Like a shallow clone, it has none of the commit's ancestors."""
    kind = run_git(source, "rev-parse", "--show-object-format")
    run_git(folder, "init", "--quiet", "--template=", f"--object-format={kind}")
    run_git(folder, "config", "core.logAllRefUpdates", "false")
    run_git(folder, "config", "submodule.active", ".")
    commit, branch = commit_of(source), branch_of(source)
    entries = [line.partition("\t") for line in git_list(source, "ls-files", "--stage", "-t")]
    staged = [(*fields.split(), path) for fields, _, path in entries]
    present = [one for one in staged if one[0] != "S" and one[1] != "160000"]
    listing = ("for-each-ref", "--points-at=HEAD", "--format=%(refname) %(objectname)", "refs/tags")
    tags = run_git(source, *listing).splitlines() if commit else []
    wanted = [f"--shallow {commit}", commit, *(tag.split()[1] for tag in tags)] if commit else []
    _copy_objects(source, folder, [*wanted, *(one[2] for one in present)])
    index = "".join(f"{mode} {id} {stage}\t{path}\0" for _, mode, id, stage, path in staged)
    run_git(folder, "update-index", "-z", "--index-info", input=index)
    # Without a remote, git could neither fetch these nor tell that they are unchanged.
    unseen = [one[-1] for one in staged if one[0] == "S"]
    unseen += git_list(source, "ls-files", "--", ":(attr:filter=lfs)") if has_lfs else ()
    if unseen:
        run_git(folder, "update-index", "-z", "--skip-worktree", "--stdin", input="\0".join(unseen))
    if branch:
        run_git(folder, "symbolic-ref", "HEAD", f"refs/heads/{branch}")
    if commit:
        (folder / ".git/shallow").write_text(f"{commit}\n")
        run_git(folder, "update-ref", *([] if branch else ["--no-deref"]), "HEAD", commit)
        run_git(folder, "update-ref", "--stdin", input="".join(f"create {t}\n" for t in tags))


def _copy_objects(source: Path, folder: Path, wanted: list[str]) -> None:
    """By way of standard output, so that nothing is written in the user's repository."""
    command = ["git", "pack-objects", "--quiet", "--revs", "--missing=allow-any", "--stdout"]
    with (folder / ".git/objects/pack/pack-copy.pack").open("wb") as pack:
        names = "".join(f"{name}\n" for name in wanted).encode()
        done = subprocess.run(
            command, cwd=source, env=environment(), input=names, stdout=pack, stderr=subprocess.PIPE
        )
    if done.returncode:
        raise GitError("git cannot copy the tested commit", done.stderr.decode(errors="replace"))
    run_git(folder, "index-pack", pack.name)
