"""A full disk passes, as an outage does. It is never the fault of the change under test."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

from testyard.core.model.units import MIB
from testyard.core.store.database import StoreError

LEAST_ROOM = 32 * MIB
_FIX = "Make room, for instance with: testyard prune"


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def require_room(folder: Path) -> None:
    """For work that git does, whose errors have many wordings."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < LEAST_ROOM:  # some file systems tell no size
        raise StoreError(f"the disk of {folder} is full", _FIX) from None


@contextlib.contextmanager
def full_disk_as_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise StoreError(
            f"cannot write {error.filename or 'a file'}: {error.strerror}", _FIX
        ) from None
