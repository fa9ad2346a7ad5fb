"""Turns a wheel into the files that pip installs from it."""

import email
import re
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from testyard.worker.contents.wheel import READ, Wheel, digest_of

_IN_SITE = re.compile(r"^[^/]*\.data/(purelib|platlib)/")
_ELSEWHERE = re.compile(r"[^/]*\.data/(.*)")
_ABOUT = re.compile(r"[^/]*\.dist-info/(.*)")
_INSTALLING = ("Name", "Requires-Dist", "Requires-Python", "Provides-Extra", "Tag")


class Installed(Struct, frozen=True):
    files: dict[str, str]  # by path in site-packages: the id
    members: dict[str, str]  # by the same path: the name in the wheel
    installation: str  # a digest of what takes effect where no test is watched


@lru_cache(maxsize=16)
def installed_from(path: Path, stamp: str = "") -> Installed:
    """An artifact's path holds its digest, and another file needs a `stamp`. See `FAULTS`."""
    files, members = {}, {}
    installation: list[object] = []
    with Wheel(path) as wheel:
        for member, content in sorted(wheel.ids().items()):
            name = _IN_SITE.sub("", member)
            if name in files or not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise ValueError(f"it is unclear where {member} is installed")
            if elsewhere := _ELSEWHERE.match(name):
                installation.append((elsewhere[1], content))
                continue
            if about := _ABOUT.match(name):
                if about[1] in ("METADATA", "WHEEL"):
                    headers = email.message_from_bytes(wheel.read(member).partition(b"\n\n")[0])
                    installation += [str(headers.get_all(key)) for key in _INSTALLING]
                installation += [content] if about[1] == "entry_points.txt" else []
                content = READ + content
            elif wheel.members[member].external_attr >> 16 & 0o111:
                installation.append(name)  # pip makes it executable.
            files[name], members[name] = content, member
        modules = {name: content for name, content in files.items() if not _ABOUT.match(name)}
        installation.append(sorted({name.partition("/")[0] for name in modules}))
        for name in (name for name in modules if "/" not in name and name.endswith(".pth")):
            # What it imports has run before anything is recorded.
            imports = re.search(rb"(?m)^import\s", wheel.read(members[name]))
            installation.append(modules if imports else modules[name])
    return Installed(files, members, digest_of(installation))


@lru_cache(maxsize=16)
def members_of(artifact: Path) -> dict[str, str]:
    with Wheel(artifact) as wheel:
        return wheel.ids()
