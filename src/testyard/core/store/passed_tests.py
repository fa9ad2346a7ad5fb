"""The tests that have passed on a stage and its hardware."""

import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, select

from testyard.core.store.bulk import insert_rows
from testyard.core.store.schema import passed_tests


class Key(NamedTuple):
    repository: str
    hardware: str
    stage: str
    options: str


class FilePasses(Struct, omit_defaults=True):
    """Of one file in one step."""

    versions: dict[str, set[str]] = {}  # by the file's digest, latest last
    lost: set[str] = set()
    accepted: dict[str, str] = {}  # tests that a pull request may lose, with its tree
    branches: list[str] = []  # that have run the whole file, latest last
    unpassed: set[str] = set()  # collected, but never passed
    absent_on: dict[str, set[str]] = {}  # those that ran it before another branch added a test


Passes = dict[str, dict[str, FilePasses]]  # by step and file


def load_passes(connection: Connection, key: Key) -> Passes | None:
    body = connection.scalar(select(passed_tests.c.body).filter_by(**key._asdict()))
    return msgspec.json.decode(zlib.decompress(body), type=Passes) if body else None


def hardware_with_passes(connection: Connection, repository: str, stage: str) -> set[str]:
    query = select(passed_tests.c.hardware).filter_by(repository=repository, stage=stage)
    return set(connection.scalars(query))


def save_passes(connection: Connection, key: Key, passes: Passes) -> None:
    row = (*key, zlib.compress(msgspec.json.encode(passes), 1))
    insert_rows(connection, passed_tests, (*Key._fields, "body"), [row], replace="body")
