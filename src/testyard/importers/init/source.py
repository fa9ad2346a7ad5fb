"""Where another machine can get the testyard that runs here. No package index has it."""

import json
import re
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

from testyard.core.workspace import git

# Credentials are left out, and so is the port of ssh.
_HTTPS = re.compile(r"https://(?:[^/]*@)?([\w.-]+(?::\d+)?)/([\w./~-]+)", re.ASCII)
_SSH = re.compile(r"(?:ssh://)?[\w.-]+@([\w.-]+)(?::\d+/|[:/])([\w./~-]+)", re.ASCII)


def own_source() -> str | None:
    try:
        return source_of(distribution("testyard").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        return None


def source_of(direct_url: str) -> str | None:
    """A requirement for pip, from what the installer has recorded by PEP 610."""
    record = json.loads(direct_url)
    url, commit = record.get("url", ""), record.get("vcs_info", {}).get("commit_id")
    if url.startswith("file://") and (clone := Path(unquote(urlsplit(url).path))).is_dir():
        commit = commit or git.commit_of(clone) or "HEAD"
        is_own = git.top_folder(clone) == clone.resolve()
        is_pushed = is_own and git.git(clone, "branch", "-r", "--contains", commit, "origin/*")
        url = (is_pushed and git.git(clone, "config", "--get", "remote.origin.url")) or ""
    found = _HTTPS.fullmatch(url) or _SSH.fullmatch(url)
    if not (found and commit) or "subdirectory" in record:
        return None
    return f"git+https://{found[1]}/{found[2]}@{commit}"
