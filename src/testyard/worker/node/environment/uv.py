"""Calls uv, and reads what it has resolved."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from ...folder import REPOSITORY_VARIABLES, file_digest
from ...processes import describe_status
from ..install import Failed
from ..state import node_name
from .requirements import Requirements

_DESCRIBE = """\
import json, os, platform, sys
base = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
print(json.dumps([platform.python_version(), sys.version, base, platform.machine(),
                  platform.libc_ver()]))"""
# uv writes each field of a lock file on one line, and Python 3.9 cannot read TOML.
_TEXT = r"""("(?:[^"\\]|\\.)*"|'[^']*')"""
_DIRECTORY = re.compile(rf"^directory = {{ path = {_TEXT}(, editable = true)?", re.MULTILINE)
_AT_ADDRESS = re.compile(r'^name = "(.+)"\n(?:.+\n)*?archive = { url = "http', re.MULTILINE)
_HAS_WHEEL = re.compile(r"""^wheels = |^archive = .*\.whl["'?#]""", re.MULTILINE)
_FILE = re.compile(rf"(url|path) = {_TEXT}(?:[^{{}}]*hashes = {{([^}}]*)}})?")
_FACT = re.compile(r"^(?:name|version|vcs) = .*|subdirectory = [^,}]*", re.MULTILINE)
_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[[^]]*\])?\s*([<>=!~(][^;]*?|@.*?)?(\s*;.*)?")
_WHEEL = re.compile(r"(?:.*/)?(\w+)-([^-/]+)-[^/]*\.whl(?:[#[]\S*)?(\s*;.*)?")
_ONLY_FOR_RESOLVING = ("UV_OVERRIDE", "UV_EXCLUDE")
_REASON = 400  # characters


@dataclass(frozen=True)
class Lock:
    file: Path  # of all but the folders
    identity: list[object]  # the same wherever the tree and its wheels lie
    folders: dict[str, bool]  # whether each is editable
    projects: set[str]  # the folders' names as packages
    wheels: Path | None  # a file without those that are built from source, if there are any


class Uv:
    def __init__(
        self, ours: str, asked: Requirements, tree: str, store: Path | None, env: dict[str, str]
    ) -> None:
        """With a `store`, uv keeps its downloads there, and not in a home that others share."""
        self.asked, self._tree = asked, tree
        self.path = _find(ours, env)
        unwanted = ("VIRTUAL_ENV", *REPOSITORY_VARIABLES)
        self.env = {name: to for name, to in env.items() if name not in unwanted}
        if store:
            self.env.setdefault("UV_CACHE_DIR", str(store / ".uv"))
            self.env.setdefault("UV_PYTHON_INSTALL_DIR", str(store / ".pythons"))
        # With links, a test that edits an installed file would edit uv's cache too.
        self.env.update(asked.variables, UV_LINK_MODE="copy", NO_COLOR="1", GIT_OPTIONAL_LOCKS="0")

    def run(self, args: Sequence[str], failure: str) -> None:
        done = subprocess.run(
            [self.path, *args],
            cwd=self._tree,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        said = _PASSWORD.sub("***@", done.stderr.decode(errors="replace"))
        for value in sorted(self.asked.hidden, key=len, reverse=True):
            said = said.replace(value, "***")
        print(said, end="", flush=True)
        if done.returncode:
            reason = re.split(r"(?m)^(?:error:|\s*\u00d7)", said)[-1].strip().partition("\n\n")[0]
            reason = " ".join(re.sub(r"\n\s*(cause|Caused by):", ":", reason).split())
            raise Failed(
                f"{failure}: {reason[:_REASON] or f'uv {describe_status(done.returncode)}'}"
            )

    def describe(self, python: str) -> tuple[str, list[object]]:
        """Its version, and all that tells it and its platform from others."""
        try:
            output = subprocess.check_output([python, "-I", "-c", _DESCRIBE], env=self.env)
        except (OSError, subprocess.CalledProcessError):
            raise Failed(f"packages needs a Python, and {python} does not start") from None
        facts = json.loads(output.splitlines()[-1])
        return facts[0], facts

    def resolve(self, python: str, version: str, text: str, scratch: Path) -> Lock:
        wanted, file = scratch / "requirements.in", scratch / "pylock.toml"
        wanted.write_text(text, encoding="utf-8")
        options = [f"--python={python}", *self.asked.flags, *self.asked.resolving]
        command = ["pip", "compile", str(wanted), f"--output-file={file}", "--no-header", *options]
        command.append(f"--python-version={version}")
        self.run(command, failure := "its packages cannot be resolved")
        # uv trusts its copy of a file at an address, where a nightly build may have replaced it.
        direct = _AT_ADDRESS.findall(file.read_text(encoding="utf-8"))
        if direct and not self.env.get("UV_OFFLINE"):
            file.unlink()  # uv would keep the hashes that it finds there
            self.run([*command, *(f"--refresh-package={name}" for name in direct)], failure)
        self.env = {name: to for name, to in self.env.items() if name not in _ONLY_FOR_RESOLVING}
        head, *packages = file.read_text(encoding="utf-8").split("\n[[packages]]\n")
        folders = {
            os.path.normpath(scratch / _unquoted(found[1])): bool(found[2])
            for found in filter(None, map(_DIRECTORY.search, packages))
        }
        projects = {one.split('"')[1] for one in packages if _DIRECTORY.search(one)}
        packages = [one for one in packages if not _DIRECTORY.search(one)]
        _write_lock(file, head, packages)
        ready = [one for one in packages if _HAS_WHEEL.search(one)]
        wheels = scratch / "pylock.wheels.toml" if ready != packages else None
        if wheels:
            _write_lock(wheels, head, ready)
        identity = [self.asked.building, *(_identity(one, scratch) for one in packages)]
        return Lock(file, [*identity], folders, projects, wheels)

    def hold_to_requirements(self, python: str, lock: Lock, scratch: Path) -> None:
        """uv's overrides and exclusions replace even the version for which a cell is named."""
        named = dict(filter(None, map(_by_name, self.asked.lines)))
        lines = (line for line, name in named.items() if name not in lock.projects)
        (file := scratch / "named.txt").write_text("\n".join(lines), encoding="utf-8")
        flags = ["--no-config", "--no-index", "--no-deps", "--dry-run", "--quiet"]
        done = subprocess.run(
            [self.path, "pip", "install", *flags, f"--python={python}", f"--requirement={file}"],
            env={name: to for name, to in self.env.items() if not name.startswith("UV_")}
            | {"UV_CACHE_DIR": str(scratch / "cache")},
            cwd=scratch,
            capture_output=True,
        )
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())
            found = re.search(r"you require (\S+?),? ", said)
            what = found[1] if found else f"a package ({said[:_REASON]})"
            fix = 'remove that, or give the stage env = { UV_NO_CONFIG = "1" }'
            raise Failed(f"packages asks for {what}, which uv's overrides replace or drop; {fix}")

    def install(self, python: str, args: Sequence[str], failure: str) -> None:
        options = [f"--python={python}", *self.asked.flags, *self.asked.building]
        try:
            self.run(["pip", "install", *options, *args], failure)
        except Failed as error:
            if "Hash mismatch" not in str(error):
                raise
            # uv's cache holds an older file of that name. The hash is checked again.
            self.run(["pip", "install", "--refresh", *options, *args], failure)


def _find(ours: str, env: dict[str, str]) -> str:
    """The one that came with testyard may be out of the node's sight, or for another processor."""
    for path in filter(None, (ours, shutil.which("uv", path=env.get("PATH")))):
        try:
            subprocess.run([path, "--version"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return os.path.abspath(path)
    raise Failed(f"packages needs uv; put it on PATH on {node_name()}, or in the stage's image")


def _write_lock(file: Path, head: str, packages: list[str]) -> None:
    rest = "".join(f"\n[[packages]]\n{one}" for one in packages) or "\npackages = []\n"
    file.write_text(head.replace("packages = []", "") + rest, encoding="utf-8")


def _by_name(line: str) -> tuple[str, str] | None:
    """The requirement without its address, extras and hashes, and its package's name."""
    line = re.split(r"\s--", line)[0].strip()
    if wheel := _WHEEL.fullmatch(line):
        name, versions, marker = wheel[1], f"=={unquote(wheel[2])}", wheel[3]
    elif (found := _NAMED.fullmatch(line)) and not line.endswith((".tar.gz", ".zip")):
        name, versions, marker = found[1], (found[2] or "").partition("@")[0], found[3]
    else:
        return None
    return f"{name}{versions}{marker or ''}", re.sub(r"[_.-]+", "-", name).lower()


def _unquoted(text: str) -> str:
    return text[1:-1] if text.startswith("'") else str(json.loads(text))


def _identity(package: str, scratch: Path) -> list[str]:
    """A wheel that is built again keeps its version, so each file counts by its content."""
    facts = _FACT.findall(package)
    for kind, text, hashes in _FILE.findall(package):
        place = _unquoted(text)
        if place.startswith("file:"):
            kind, place = "path", unquote(urlparse(place).path)
        is_here = kind == "path" and (scratch / place).is_file()
        facts.append(hashes or (file_digest(scratch / place) if is_here else place))
    return [_PASSWORD.sub("", one) for one in facts]
