"""Notes each program that a process starts, and has the Pythons among them record too.

Such a Python gets our folder on PYTHONPATH, and a token in a variable. It takes both away as it
starts, and answers with the token. A program that never answers is unseen.
"""

from __future__ import annotations

import os
import sys
from posix import X_OK, execve, register_at_fork, stat, urandom
from sys import _getframe

from . import programs
from .callers import OUR_FILE
from .journal import ARGUMENT, PROBED, STARTING, VARIABLE, Journal
from .paths import Areas, absolute, allows, as_text, content_of, normal
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SIGNS_OF_PYTHON = ("python", "pytest", "torchrun", "accelerate", "deepspeed", ".py")
# Inductor names these to its compiler. The digest of the packages stands for all below them.
_OF_PYTHON = {f"{top}/{one}" for top in (sys.prefix, sys.base_prefix) for one in ("lib", "include")}
_ENCODING = sys.getfilesystemencoding()
_PREEXEC = 21 if sys.version_info >= (3, 11) else 20  # its place among `fork_exec`'s arguments


class Starts:
    """The keeper has one too, for the launch's first program."""

    def __init__(self, journal: Journal, areas: Areas, site: str, variable: str) -> None:
        self._journal, self._areas, self._site, self._variable = journal, areas, site, variable

    def note(
        self, words: list[str], cwd: str, env: dict[str, str], is_first: bool = False
    ) -> dict[str, str]:
        """Returns the variables to add. `words` begins with the program's path, or its name."""
        if not (program := self.find(words[0], cwd, env)):
            return {}
        arguments, name = words[1:], programs.base_name(program)
        is_own = self._areas.is_projects(program)
        if not is_own and (text := programs.shell_string(program, arguments)) is not None:
            inner, is_plain = programs.split(text)
            if is_plain and "BASH_ENV" not in env and inner and self.find(inner[0], cwd, env):
                return self.note(inner, cwd, env, is_first)
            arguments = [*arguments, *inner]
        if not is_own and programs.is_git_without_content(program, arguments):
            return {}
        named = set[str]().union(*map(programs.paths_in, arguments))
        paths = list(filter(allows, (one if one[0] == "/" else f"{cwd}/{one}" for one in named)))
        for path in paths if programs.is_python(program) and not is_own else [program, *paths]:
            self._note(ARGUMENT, path)
        if programs.is_python(program):
            return self._expect(name, arguments, env)
        if not is_own and programs.is_tool(program):
            for variable in programs.COMPILER_VARIABLES if programs.is_compiler(program) else ():
                self._journal.add(VARIABLE, variable)
            return {}
        start = _start_of(program)
        if (python := programs.interpreter_of(start)) and programs.is_python(python[0]):
            return self._expect(name, python[1:], env)
        self._journal.add(STARTING, name)
        scripts = [start, *map(_start_of, paths if name in programs.SHELLS else ())]
        text = " ".join([*arguments, *(one for one in scripts if "\0" not in one)])
        # It would see our variables, so it gets them only if it may just pass them on to a Python.
        may_start = is_first or any(sign in text for sign in _SIGNS_OF_PYTHON)
        return self.variables(env, "") if may_start and "PYTHONPATH" not in text else {}

    def _expect(self, name: str, arguments: list[str], env: dict[str, str]) -> dict[str, str]:
        if arguments in (["-V"], ["--version"]):
            return {}
        self._journal.add(STARTING, name, token := urandom(8).hex())
        return self.variables(env, token) if programs.heeds_us(arguments) else {}

    def variables(self, env: dict[str, str], token: str) -> dict[str, str]:
        """The token's first letter says what PYTHONPATH was: kept as it is, unset, or set."""
        path = env.get("PYTHONPATH")
        if path and path.split(":")[0] == self._site:
            return {self._variable: f"k{token}"}
        added = f"{self._site}:{path}" if path else self._site
        return {"PYTHONPATH": added, self._variable: f"{'u' if path is None else 's'}{token}"}

    def find(self, program: str, cwd: str, env: dict[str, str]) -> str | None:
        folders = [""] if "/" in program else env.get("PATH", "/bin:/usr/bin").split(":")
        for path in (f"{folder}/{program}" if folder else program for folder in folders):
            path = path if path.startswith("/") else f"{cwd}/{path}"
            if allows(path, X_OK) and not allows(f"{path}/."):
                return path
            if len(folders) == 1 or self._areas.is_projects(path):
                self._note(PROBED, path)
        return None

    def _note(self, kind: str, path: str) -> None:
        if kind == ARGUMENT and normal(path) in _OF_PYTHON:
            return
        for name in self._areas.names(path):
            self._journal.add(kind, name)


class Children:
    """Stands in for each of the ways in which Python starts a program."""

    def __init__(
        self, journal: Journal, starts: Starts, standins: StandIns, settle: Callable[[], None]
    ) -> None:
        import _posixsubprocess

        self._journal, self._starts, self._safely = journal, starts, standins.safely
        self._settle = settle
        self._environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self._faults: str | None = _faults_of_children()  # until it starts one that we see
        register_at_fork(before=self._forget_faults)
        for owner, name, call in (
            (_posixsubprocess, "fork_exec", self._fork_exec),
            (os, "posix_spawn", self._spawn),
            (os, "posix_spawnp", self._spawn),
            (os, "execv", self._exec),
            (os, "execve", self._exec),
            (os, "system", self._system),
        ):
            standins.replace(owner, name, _bound(call, name, getattr(owner, name, None)))

    def handlers(self) -> dict[str, Callable[..., None]]:
        return dict.fromkeys(("os.exec", "os.posix_spawn", "os.system"), self._past_us)

    def look_for_others(self) -> None:
        """C code may have started one. The kernel's account of children shows that, if no more."""
        if self._faults is not None and self._faults != _faults_of_children():
            self._journal.add(STARTING, "a program that C code started")

    def _forget_faults(self) -> None:
        self._faults = None

    def _past_us(self, *_: object) -> None:
        caller = _getframe(2).f_back
        if not caller or caller.f_globals.get("__file__") != OUR_FILE:
            self._journal.add(STARTING, "a program")

    def _added(self, paths: Any, words: Any, cwd: object, env: Any) -> dict[str, str]:
        self._forget_faults()
        pairs = list((self._environ if env is None else getattr(env, "_data", env)).items())
        given = {as_text(name) or "": as_text(value) or "" for name, value in pairs}
        arguments = [as_text(word) or "" for word in list(words or ())[1:]]
        folder = absolute("." if cwd is None else cwd) or "/"
        found = [one if one[:1] == "/" else f"{folder}/{one}" for one in map(_text, paths)]
        program = next((one for one in found if allows(one, X_OK)), None)
        if len(paths) > 1:  # It searches PATH.
            self._journal.add(VARIABLE, "PATH")
            name = programs.base_name(found[0])
            program = name if self._starts.find(name, folder, given) == program else program
        return self._starts.note([program or _text(paths[0]), *arguments], folder, given)

    def _fork_exec(self, _: str, run: Any, *args: Any) -> Any:
        given = list(args)
        words, paths, _, _, cwd, entries = args[:6]
        if callable(prepare := given[_PREEXEC]):  # which runs in a fork that then ends unheard
            given[_PREEXEC] = lambda: (prepare(), self._safely(self._settle))
        env = None if entries is None else dict(one.partition(b"=")[::2] for one in entries)
        if added := self._safely(self._added, paths, words, cwd, env):
            given[5] = [b"=".join(pair) for pair in self._with(env, added).items()]
        return run(*given)

    def _spawn(self, name: str, run: Any, *args: Any, **named: Any) -> Any:
        if len(args) == 3 and (path := as_text(args[0])):
            path = path if "/" in path or name == "posix_spawnp" else f"./{path}"
            if added := self._safely(self._added, [path], args[1], None, args[2]):
                args = (*args[:2], self._with(args[2], added))
        return run(*args, **named)

    def _exec(self, _: str, run: Any, *args: Any, **named: Any) -> Any:
        rest: Any = map(named.get, ("path", "argv", "env")[len(args) :])
        path, words, env = [*args, *rest][:3]
        full = absolute(path) or ""
        added = self._safely(self._added, [full], words, None, env)
        if not allows(full, X_OK):  # as when `execvp` searches
            return run(*args, **named)
        self._safely(self._settle)
        try:
            return execve(path, words, self._with(env, added)) if added else run(*args, **named)
        finally:
            self._journal.add(STARTING, programs.base_name(full))  # It failed, and we go on.

    def _system(self, _: str, run: Any, *args: Any, **named: Any) -> Any:
        words = ["sh", "-c", *args, *named.values()]
        added = self._safely(self._added, ["/bin/sh"], words, None, None)
        if not added or len(words) != 3 or not (command := as_text(words[2])):
            return run(*args, **named)
        quoted = (f"{name}={value}".replace("'", "'\\''") for name, value in added.items())
        return run("".join(f"export '{one}'; " for one in quoted) + command)

    def _with(self, env: Any, added: dict[str, str]) -> dict[Any, Any]:
        given = self._inherited() if env is None else getattr(env, "_data", env)
        kept = {key: value for key, value in given.items() if as_text(key) not in added}
        return {**kept, **{_bytes(name): _bytes(value) for name, value in added.items()}}

    def _inherited(self) -> dict[bytes, bytes]:
        """C code and `os.putenv` set variables that `os.environ` lacks."""
        try:
            import _ctypes

            library: Any = _ctypes
            pointer: Any = type("pointer", (library._SimpleCData,), {"_type_": "P"})
            text: Any = type("text", (library._SimpleCData,), {"_type_": "z"})
            at = pointer.from_address(library.dlsym(library.dlopen(None), "environ")).value
        except (ImportError, OSError):
            return dict(self._environ)
        found: dict[bytes, bytes] = {}
        while at and (entry := text.from_address(at).value) is not None:
            found.setdefault(*entry.partition(b"=")[::2])
            at += library.sizeof(pointer)
        return found


def _faults_of_children() -> str:
    return "".join(content_of("/proc/self/stat").rpartition(")")[2].split()[8:9])


def _bound(call: Callable[..., Any], name: str, run: Any) -> Callable[..., Any]:
    return lambda *args, **named: call(name, run, *args, **named)


def _text(path: object) -> str:
    return as_text(path) or ""


def _bytes(text: str) -> bytes:
    return text.encode(_ENCODING, "surrogateescape")


def _start_of(path: str) -> str:
    """Empty for a pipe or a device, from which it would take something away."""
    try:
        is_plain = stat(path).st_mode >> 12 == 8
    except OSError:
        return ""
    return content_of(path, 1 << 16) if is_plain else ""
