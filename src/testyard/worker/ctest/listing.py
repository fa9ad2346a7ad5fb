"""Asks CTest for the tests of a build folder, and says how they are tied to each other.

CTest is started in a folder of this process's own, which only points at the build. So the files
that it keeps in `Testing/` are neither the user's nor another shard's.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..processes import describe_status
from .googletest import steady_name
from .options import Options

TEST_FILE = "CTestTestfile.cmake"
_FOLDER = "WORKING_DIRECTORY"
_SETTINGS = ("DartConfiguration.tcl", "CTestConfiguration.ini")
_CUSTOM = ("CTestCustom.cmake", "CTestCustom.ctest")
# CTest runs these commands where it was started, and even if it only lists the tests.
_LISTING = "TESTYARD_CTEST_LISTING"
_CUSTOMISED = b"""include(%s)
set(build %s)
list(TRANSFORM CTEST_CUSTOM_PRE_TEST PREPEND "cmake -E chdir \\"${build}\\" ")
if(DEFINED ENV{TESTYARD_CTEST_LISTING})
  set(CTEST_CUSTOM_POST_TEST "")
endif()
"""
# With these, CTest would colour its result lines, or print a test's output without a prefix.
_DISPLAY = ("CTEST_OUTPUT_ON_FAILURE", "CTEST_PROGRESS_OUTPUT", "CLICOLOR_FORCE")


class Unusable(Exception):
    """The tests cannot be listed or run. Its arguments are a message and a detail."""


@dataclass(eq=False)
class Test:
    id: str
    name: str
    place: int  # by which `-I` selects it
    number: int  # by which CTest's output names it
    command: list[str]
    properties: dict[str, Any]
    # Among the selected tests:
    setups: list[Test] = field(default_factory=list, repr=False)
    cleanups: list[Test] = field(default_factory=list, repr=False)
    after: list[Test] = field(default_factory=list, repr=False)

    @property
    def folder(self) -> str:
        return str(self.properties.get(_FOLDER, ""))

    def values(self, name: str) -> list[str]:
        return list(self.properties.get(name, ()))


class CTest:
    def __init__(self, build: Path, own: Path, options: Options) -> None:
        self.folder, self._build = own, build
        self.env = {name: value for name, value in os.environ.items() if name not in _DISPLAY}
        self.default_timeout = float("inf")
        self._selecting = list(options.selecting)
        for at, flag in list(enumerate(options.selecting))[::2]:
            file = build / options.selecting[at + 1]
            if flag in ("-I", "--tests-information") and os.path.isfile(file):
                self._selecting[at + 1] = str(file)
        running = dict(options.running)
        if spec := running.get("--resource-spec-file"):
            running["--resource-spec-file"] = str(build / spec)
        self.command = ["ctest", *Options(running=running).words]
        (own / TEST_FILE).write_bytes(b"subdirs(%s)\n" % _quoted(str(build)))
        for name in (name for name in _CUSTOM if (build / name).exists()):
            (own / name).write_bytes(
                _CUSTOMISED % (_quoted(str(build / name)), _quoted(str(build)))
            )
        for name in (name for name in _SETTINGS if (build / name).exists()):
            text = (build / name).read_bytes()
            (own / name).write_bytes(re.sub(rb"(?m)^BuildDirectory:.*", b"", text))
            if limit := re.search(rb"(?m)^TimeOut: *([1-9]\d*)", text):
                self.default_timeout = int(limit[1])

    def set_property(self, test: Test, key: str, value: str) -> None:
        """CTest sets it for all the tests of that name."""
        words = _quoted(test.name), key.encode(), _quoted(value)
        with (self.folder / TEST_FILE).open("ab") as file:
            file.write(b"set_tests_properties(%s PROPERTIES %s %s)\n" % words)

    def _anchor(self, tests: list[Test]) -> None:
        """A relative working directory starts where CTest does, which is to seem the build."""
        relative = {t.name: t.folder for t in tests if t.folder and not os.path.isabs(t.folder)}
        for test in (one for one in tests if one.name in relative):
            if test.folder != relative[test.name]:
                message = f"two tests are called {test.id}, and one has a relative directory"
                raise Unusable(message, "Make its WORKING_DIRECTORY absolute.")
            test.properties[_FOLDER] = str(self._build / test.folder)
            self.set_property(test, _FOLDER, test.folder)

    def tests(self, id_of: Callable[[str], str]) -> tuple[list[Test], list[Test]]:
        """All, and those that the options select. A test's id does not depend on the options."""
        listed = self._listed()
        numbers = re.findall(rb"(?m)^ +Test +#(\d+): ", self._ask("-N"))
        if len(numbers) > len(listed):  # JSON leaves out those that ctest would fail as Not Run.
            fix = 'Name one that was built, as in args = ["-C", "Release"].'
            raise Unusable("some tests do not exist without the right configuration", fix)
        if len(numbers) != len(listed):
            raise _unsteady()
        tests, alike = [], defaultdict(list)
        for at, one in enumerate(listed):
            properties = {each["name"]: each["value"] for each in one.get("properties", ())}
            name, command = one["name"], one.get("command", [])
            test = id_of(steady_name(name, command))
            tests.append(Test(test, name, at + 1, int(numbers[at]), command, properties))
            alike[_identity(one)].append(tests[-1])
        chosen = map(_identity, self._listed(*self._selecting)) if self._selecting else alike
        if not (keys := set(chosen)) <= alike.keys():
            raise _unsteady()
        selected = [test for key in keys for test in alike[key]]
        self._anchor(tests)
        return tests, selected

    def _listed(self, *args: str) -> list[dict[str, Any]]:
        text = self._ask("--show-only=json-v1", *args).decode(errors="replace")
        # The files that CTest includes may print before it does.
        start = re.search(r"(?m)^\{$", text)
        try:
            return list(
                json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]["tests"]
            )
        except (ValueError, KeyError):
            raise Unusable("ctest did not list its tests as JSON", text[-2000:]) from None

    def _ask(self, *args: str) -> bytes:
        command, env = [*self.command, *args], {**self.env, _LISTING: "1"}
        try:
            done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True)
        except FileNotFoundError:
            raise Unusable("there is no ctest on PATH", "Install CMake 3.18 or newer.") from None
        # A faulty expression matches nothing, and so -E would quietly take no test away.
        if done.returncode or b"RegularExpression::compile" in done.stdout:
            said = (done.stdout[:1000] + done.stderr[-2000:]).decode(errors="replace")
            how = describe_status(done.returncode)
            raise Unusable(f"ctest could not list the tests, and {how}", said)
        return done.stdout


def _unsteady() -> Unusable:
    return Unusable("ctest lists other tests each time", "Is the folder being built?")


def _identity(listed: dict[str, Any]) -> str:
    """`DEPENDS` is left out, since CTest adds to it by what is selected."""
    properties = [one for one in listed.get("properties", ()) if one["name"] != "DEPENDS"]
    return json.dumps([listed["name"], listed.get("command"), properties])


def _quoted(text: str) -> bytes:
    return os.fsencode('"{}"'.format(re.sub(r'[\\"$]', r"\\\g<0>", text)))


def link(tests: list[Test]) -> None:
    """Ties these tests to each other, and to no others."""
    holders: dict[tuple[str, str], list[Test]] = defaultdict(list)
    for test in tests:
        holders["name", test.name].append(test)
        for kind in ("FIXTURES_SETUP", "FIXTURES_CLEANUP"):
            for fixture in test.values(kind):
                holders[kind, fixture].append(test)
    for test in tests:
        fixtures = test.values("FIXTURES_REQUIRED")
        test.setups = [one for name in fixtures for one in holders["FIXTURES_SETUP", name]]
        fixtures += test.values("FIXTURES_SETUP")
        test.cleanups = [one for name in fixtures for one in holders["FIXTURES_CLEANUP", name]]
        test.after = [one for name in test.values("DEPENDS") for one in holders["name", name]]


def reach(tests: Iterable[Test], neighbours: Callable[[Test], Iterable[Test]]) -> list[Test]:
    """The tests, and all that they lead to."""
    found = list(dict.fromkeys(tests))
    seen = set(found)
    for test in found:
        for one in neighbours(test):
            if one not in seen:
                seen.add(one)
                found.append(one)
    return found


def groups_of(tests: list[Test]) -> list[list[Test]]:
    """The tests that must stay together. Each stands after the setups that it needs."""
    ties = defaultdict(list)
    for test in tests:
        for other in (*test.setups, *test.cleanups, *test.after):
            ties[test].append(other)
            ties[other].append(test)
    groups, seen = [], set[Test]()
    for test in tests:
        if test not in seen:
            seen.update(group := reach([test], ties.__getitem__))
            group.sort(key=lambda one: (len(reach([one], lambda each: each.setups)), one.place))
            groups.append(group)
    return groups
