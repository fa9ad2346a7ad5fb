"""The far end of a connection: it keeps files, runs commands, and tells what is new in attempts.

The engine sends this file's text at the start of each connection, so it imports nothing of the
worker's. A connection may be cut at any point, so every call is safe to repeat. Paths are relative
to the workdir. `core/executors/remote` has the near end.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import re
import shutil
import stat
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Optional

GREETING = b"\0testyard relay\0"  # A login shell may print anything before it.
HEADER = struct.Struct(">II")  # the lengths of a frame's JSON and of its data
EVENTS, HEARTBEAT = "events.jsonl", "heartbeat"
# In an attempt's folder: what its guard locks while it runs, watches, and leaves as its last words.
ALIVE, LEASE, EXIT = "alive", "lease", "exit"
# Of an attempt's files, these only grow and can be read at any time. The rest come at its end.
LIVE = re.compile(r"events\.jsonl|output[\w.-]*\.log", re.ASCII)
AT_END = re.compile(r"supervisor\.log|nsys-[^/]+")
FOLDERS_AT_END = ("artifacts", "coverage", "junit", "output", "tmp")
UNUSED_FOR = 30 * 86400  # after this, a cache or a run that nobody has removed goes
IMAGES = "built"  # Not `images`, which a testyard on that machine prunes by rules of its own.
IMAGE_UNUSED_FOR = 7 * 86400  # Each commit may add some gigabytes.
Done = tuple[Optional[int], str, str]
_SWEPT = re.compile(r"(jobs/[0-9]+|caches/[0-9a-f]{16}/[0-9a-f]{16})-[0-9a-f]{13}")
_LEAST_ROOM = 1 << 20
_OF_A_PIECE = 32  # bytes in an answer, besides its name and data


def frame(message: object, data: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return HEADER.pack(len(text), len(data)) + text + data


def enter(workdir: str) -> dict[str, str]:
    path = os.path.expanduser(workdir)
    os.makedirs(os.path.join(path, "jobs"), exist_ok=True)
    os.chdir(path)
    if not os.access("jobs", os.W_OK):
        raise PermissionError(f"cannot write in {os.path.abspath('jobs')}")
    return {"workdir": os.getcwd(), "python": sys.executable}


def environment() -> dict[str, str]:
    return dict(os.environ)


def put(path: str, offset: int, data: bytes = b"") -> int | None:
    """Adds to a file that is on its way. Returns how much of it is here, or None if it is whole."""
    if os.path.exists(path):
        return None
    _make_folder(os.path.dirname(path))
    with open(os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        if offset <= os.fstat(file.fileno()).st_size:
            file.seek(offset)
            file.write(data)
    return os.path.getsize(f"{path}.part")


def seal(path: str, digest: str) -> bool:
    """A file gets its name only if it has that digest. Otherwise it must be sent anew."""
    found = hashlib.sha256()
    with contextlib.suppress(FileNotFoundError):  # Another pod with the same volume was quicker.
        with open(f"{path}.part", "rb") as file:
            while chunk := file.read(1 << 20):
                found.update(chunk)
        if found.hexdigest() == digest:
            os.replace(f"{path}.part", path)
        else:
            os.unlink(f"{path}.part")
    return os.path.exists(path)


def write(path: str, data: bytes = b"") -> None:
    Path(path).write_bytes(data)


def run(
    command: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    receipt: str = "",
    data: bytes = b"",
) -> Done:
    """Its status, output and errors. It has no status if it took too long.

    With a `receipt`, the command writes to that file and holds a lock on it, even if we are killed.
    """
    with contextlib.ExitStack() as stack:
        output: Any = subprocess.PIPE
        if receipt:
            output = stack.enter_context(open(receipt, "wb"))
            fcntl.flock(output, fcntl.LOCK_EX)
        try:
            done = subprocess.run(
                command,
                env=env,
                input=data,
                stdout=output,
                stderr=output,
                timeout=timeout,
                start_new_session=True,  # Neither Ctrl-C nor a cut connection must reach it.
            )
        except subprocess.TimeoutExpired:
            return None, "", ""
        except OSError as error:
            return 127, "", f"cannot start {command[0]}: {error.strerror}"
    said = (Path(receipt).read_bytes(), b"") if receipt else (done.stdout, done.stderr)
    return done.returncode, said[0].decode(errors="replace"), said[1].decode(errors="replace")


def read_receipt(path: str) -> tuple[bool, str | None]:
    """Whether its command still runs, and what that has said if one was ever started."""
    return is_locked(path), _text_of(path)


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def sync(attempts: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], bytes]:
    data = bytearray()
    return [_news(data, **one) for one in attempts], bytes(data)


def _news(
    data: bytearray,
    folder: str,
    have: dict[str, int],
    room: int,
    is_over: bool,
    stops: bool,
    renews: bool,
) -> dict[str, Any]:
    """Adds to `data` what the attempt's files hold beyond the sizes that the engine has."""
    with contextlib.suppress(OSError):
        if stops:  # Its job may be yet to begin.
            _make_folder(folder)
            Path(folder, "cancel").touch()
        elif renews:
            Path(folder, LEASE).touch()
    is_alive = is_locked(os.path.join(folder, ALIVE))
    pieces: list[tuple[str, int, int]] = []
    for name in _names(folder, is_over):
        if room <= 0:
            break
        piece = _read(os.path.join(folder, name), have.get(name, 0), room)
        if piece and name == EVENTS:  # NFS shows zeros where a write has not arrived yet.
            piece = piece.partition(b"\0")[0]
        if piece or (piece is not None and name not in have):
            pieces.append((name, have.get(name, 0), len(piece)))
            data += piece
            room -= len(piece) + len(name) + _OF_A_PIECE
    said = "" if is_alive else _text_of(os.path.join(folder, EXIT)) or lack_of_room(".")
    beat = (_text_of(os.path.join(folder, HEARTBEAT)) or "")[:32]
    state = {"is_alive": is_alive, "said": said[:500], "beat": beat, "now": time.time()}
    return {"pieces": pieces, "has_more": room <= 0, **state}


def lack_of_room(path: str) -> str:
    """A process that a full disk has ended could not write down why."""
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(path)
        if disk.total and disk.free < _LEAST_ROOM:
            return f"the disk of {os.path.abspath(path)} is full"
    return ""


def _names(folder: str, is_over: bool) -> Iterator[str]:
    """The events come first, since results matter most."""
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder))
        yield from filter(LIVE.fullmatch, names)
        yield from filter(AT_END.fullmatch, names if is_over else ())
    for top in (os.path.join(folder, name) for name in (FOLDERS_AT_END if is_over else ())):
        for below, _, files in () if os.path.islink(top) else os.walk(top):
            yield from (os.path.relpath(os.path.join(below, name), folder) for name in files)


def _read(path: str, offset: int, most: int) -> bytes | None:
    """None for anything but a plain file: a link may lead to a file that is not the job's."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return None
        wanted = min(most, status.st_size - offset)
        return os.pread(descriptor, wanted, offset) if wanted > 0 else b""
    finally:
        os.close(descriptor)


def _text_of(path: str) -> str | None:
    data = _read(path, 0, 1 << 16)
    return None if data is None else data.decode(errors="replace")


def _make_folder(path: str) -> None:
    """A run's files are for its own account alone."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    os.makedirs(path, exist_ok=True)


def remove(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def sweep() -> None:
    """Removes what the engine could not, and the caches and images that have long lain unused."""
    for folder in filter(_SWEPT.fullmatch, (*glob.glob("jobs/*"), *glob.glob("caches/*/*"))):
        with contextlib.suppress(OSError):
            used = max(os.lstat(one).st_mtime for one in (folder, *glob.glob(f"{folder}/*")))
            if time.time() - used > UNUSED_FOR:
                remove([folder])
    for path in Path(IMAGES).glob("[0-9a-f]" * 16 + "/**/*"):
        with contextlib.suppress(OSError):
            if path.is_file() and time.time() - path.lstat().st_mtime > IMAGE_UNUSED_FOR:
                _remove_image(path)


def _remove_image(path: Path) -> None:
    """With the names that keep it in this machine's runtime. An image in use stays there."""
    names = [f"localhost/testyard:{path.name[:16]}"] if path.suffix in (".tar", ".pushed") else []
    names += (_text_of(str(path)) or "").split() if path.suffix == ".pushed" else []
    path.unlink()
    for runtime in ("podman", "docker") if names else ():
        run([runtime, "rmi", "--", *names], 60)


_CALLS: tuple[Callable[..., Any], ...] = (
    *(enter, environment, put, seal, write, run, read_receipt, sync, remove, sweep),
    os.path.exists,
)


def serve() -> None:
    calls = {one.__name__: one for one in _CALLS}
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    answer = GREETING
    while True:
        sink.write(answer)
        sink.flush()
        if len(header := source.read(HEADER.size)) < HEADER.size:
            return
        text, data = (source.read(size) for size in HEADER.unpack(header))
        if (len(text), len(data)) != HEADER.unpack(header):  # A cut looks like a clean end.
            return
        name, arguments = json.loads(text)
        try:
            value = calls[name](**arguments, **({"data": data} if data else {}))
            value, data = value if name == "sync" else (value, b"")
            answer = frame({"value": value}, data)
        except OSError as error:
            answer = frame({"error": str(error), "errno": error.errno or 0})


if __name__ == "__main__":
    serve()
