"""Writes a commit's files into an empty folder.

`git archive` would drop what is marked export-ignore, and a checkout would run the user's filters.
"""

import os
from pathlib import Path

from testyard.core.model.errors import UsageError
from testyard.core.workspace.blobs import Blobs
from testyard.core.workspace.git import commit_of, git_list

_LINK, _SUBMODULE = "120000", "160000"
_LARGE = 1 << 20  # a larger file is left empty, unless a rule may read it
_READ = ("", ".py", ".txt", ".yml", ".yaml", ".toml")


def export(repository: Path, commit: str, folder: Path) -> None:
    links: dict[Path, str] = {}
    with Blobs(repository) as blobs:
        for line in git_list(repository, "ls-tree", "-r", "--long", commit):
            fields, _, name = line.partition("\t")
            mode, _, object_id, size = fields.split()
            path, inner = folder / name, repository / name
            if ".." in path.parts or not path.is_relative_to(folder):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if mode == _SUBMODULE:
                path.mkdir(exist_ok=True)
                if (inner / ".git").exists() and commit_of(inner, object_id):
                    export(inner, object_id, path)
            elif mode == _LINK:
                links[path] = os.fsdecode(_blob(blobs, object_id))
            elif size.isdecimal() and int(size) > _LARGE and path.suffix not in _READ:
                path.touch()
            else:
                path.write_bytes(_blob(blobs, object_id))
    # Last, so that nothing is written through one.
    for path, target in links.items():
        if not os.path.lexists(path):
            path.symlink_to(target)


def _blob(blobs: Blobs, object_id: str) -> bytes:
    data = blobs.read(object_id)
    if data is None:
        raise UsageError(f"git lacks the base's object {object_id}", "Fetch the base again.")
    return data
