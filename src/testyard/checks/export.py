"""Writes a commit's files into an empty folder.

`git archive` would drop what is marked export-ignore, and a checkout would run the user's filters.
"""

import os
import subprocess
from pathlib import Path
from typing import IO

from testyard.model.errors import UsageError
from testyard.workspace.git import commit_of, git_list

_LINK, _SUBMODULE = "120000", "160000"
_LARGE = 1 << 20  # a larger file is left empty, unless a rule may read it
_READ = ("", ".py", ".txt", ".yml", ".yaml", ".toml")


def export(repository: Path, commit: str, folder: Path) -> None:
    links: dict[Path, str] = {}
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = ["git", "cat-file", "--batch"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=repository, env=env, stdin=pipe, stdout=pipe) as reader:
        assert reader.stdin and reader.stdout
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
                links[path] = os.fsdecode(_blob(reader.stdin, reader.stdout, object_id))
            elif size.isdecimal() and int(size) > _LARGE and path.suffix not in _READ:
                path.touch()
            else:
                path.write_bytes(_blob(reader.stdin, reader.stdout, object_id))
    # Last, so that nothing is written through one.
    for path, target in links.items():
        if not os.path.lexists(path):
            path.symlink_to(target)


def _blob(questions: IO[bytes], answers: IO[bytes], object_id: str) -> bytes:
    questions.write(f"{object_id}\n".encode())
    questions.flush()
    header = answers.readline().split()
    if len(header) != 3:
        raise UsageError(f"git lacks the base's object {object_id}", "Fetch the base again.")
    return answers.read(int(header[2]) + 1)[:-1]
