"""Lists a wheel's members by git's ids. The file is untrusted, and may have several gigabytes."""

from __future__ import annotations

import hashlib
import io
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

READ = "read "  # It begins the id of a file that matters only to the tests that read it.
MAX_HASHED = 8 << 20  # of one member
_ALL_HASHED = 256 << 20
_MAX_READ = 32 << 20
_BOUNDED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # `zipfile` unpacks the others at one go.
FAULTS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class _Bounded(io.BufferedReader):
    """`zipfile` reads the whole list of members at once, however long it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MAX_READ:
            raise ValueError("it has too many members")
        return super().read(size)


class Wheel:
    """Use it in a `with`. It raises one of `FAULTS` if the file is damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> Wheel:
        self._file = _Bounded(io.FileIO(self._path))
        try:
            self._zip = zipfile.ZipFile(self._file)
        except BaseException:
            self._file.close()
            raise
        self.members = {one.filename: one for one in self._zip.infolist() if not one.is_dir()}
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, name: str) -> bytes:
        member = self.members[name]
        if member.file_size > _MAX_READ or member.compress_type not in _BOUNDED:
            raise ValueError(f"{name} is too large, or packed in an unusual way")
        with self._zip.open(member) as file:
            return file.read(member.file_size)

    def ids(self) -> dict[str, str]:
        """A large member is not unpacked. Its size and the wheel's own checksums stand for it."""
        records = [name for name in self.members if re.fullmatch(r"[^/]*\.dist-info/RECORD", name)]
        lines = self.read(records[0]).decode().splitlines() if records else []
        recorded = {line.partition(",")[0]: line for line in lines}
        found, left = {}, _ALL_HASHED
        for name in sorted(self.members, key=lambda name: (not name.endswith(".py"), name)):
            member = self.members[name]
            size = max(member.file_size, member.compress_size)
            if size <= min(left, MAX_HASHED) and member.compress_type in _BOUNDED:
                left -= size
                with self._zip.open(member) as file:
                    found[name] = blob_id(file, member.file_size)
            else:
                found[name] = digest_of([member.file_size, member.CRC, recorded.get(name)])
        return found


def blob_id(file: IO[bytes], size: int, start: bytes = b"") -> str:
    """`start` has been read from the file already."""
    digest = hashlib.sha1(b"blob %d\0%s" % (size, start), usedforsecurity=False)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


EMPTY = blob_id(io.BytesIO(), 0)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def without_version(path: str) -> str:
    """In the names of a wheel and of its own folders."""
    return re.sub(r"-[^-/]+((-[^/]*\.whl|\.dist-info|\.data)(/|$))", r"\1", path)
