"""The file to which all processes of a launch append what they use, as they go.

A record is a letter and two fields, each ended by a zero byte. `merging` reads them.
"""

from __future__ import annotations

from posix import O_APPEND, O_WRONLY, close, mkdir, write
from posix import open as open_descriptor

READ, LISTED, PROBED, WRITTEN = "RLPW"
ARGUMENT = "A"  # of a program, which may read all below it
REPLACED, CREATED = "TC"  # From here on the content is the launch's own.
VARIABLE, ALL_VARIABLES = "VE"
STARTING, BEGAN, MAIN = "SBM"  # a program and the token that it answers with, if it is a Python
CODE, SOUGHT = "FI"
DOCSTRINGS = "H"  # It may have looked at any.
TEMPORARY_CODE = "X"  # loaded from our own folders
COPY = "Y"  # a package in site-packages that was installed from the tree
OWING, SETTLED = "OD"  # A process tells of its functions only at its end, and has done so.
GAP = "G"
MOST_RECORDS = 200_000  # of one process
TOO_MUCH = "it used more than can be recorded"
LACK = ".lack"  # ends the name of a folder that says that a record could not be written


class Journal:
    def __init__(self, file: str) -> None:
        self.file = file
        self._known: set[str] = set()

    def add(self, kind: str, first: str = "", second: str = "") -> None:
        record = f"{kind}{first}\0{second}\0"
        if record in self._known:
            return
        if len(self._known) < MOST_RECORDS or kind == GAP:
            self.append(record)
            self._known.add(record)
        else:
            self.add(GAP, TOO_MUCH)

    def append(self, records: str) -> None:
        """It holds no descriptor, which a test could count or close."""
        data = records.encode("utf-8", "surrogatepass")
        try:
            descriptor = open_descriptor(self.file, O_WRONLY | O_APPEND)
            try:
                if write(descriptor, data) == len(data):
                    return
            finally:
                close(descriptor)
        except OSError as error:
            pass_on(error)
        try:
            mkdir(self.file + LACK)  # which needs no descriptor
        except OSError as error:
            pass_on(error)


def pass_on(error: OSError) -> None:
    """A test's signal handler may raise `TimeoutError` at any point."""
    if error.errno is None:
        raise error
