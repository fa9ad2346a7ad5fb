"""Notes each program that a process starts, and has the Pythons among them record too.

Such a Python gets our folder on PYTHONPATH, and a token in a variable. It takes both away as it
starts, and answers with the token. A program that never answers is unseen.
"""

from __future__ import annotations

import os
import sys
from posix import X_OK, execve, stat, urandom
from sys import _getframe

from . import programs
from .callers import OUR_FILE
from .journal import ARGUMENT, PROBED, SCRIPT, STARTING, VARIABLE, Journal
from .paths import Areas, absolute, allows, as_text, content_of
from .standins import StandIns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SIGNS_OF_PYTHON = ("python", "pytest", "torchrun", "accelerate", "deepspeed", ".py")
_ENCODING = sys.getfilesystemencoding()
_PREEXEC = 21 if sys.version_info >= (3, 11) else 20  # its place among `fork_exec`'s arguments


class Starts:
    """The keeper has one too, for the launch's first program."""

    def __init__(self, journal: Journal, areas: Areas, site: str, variable: str) -> None:
        self._journal, self._areas, self._site, self._variable = journal, areas, site, variable

    def note(self, words: list[str], cwd: str, env: dict[str, str]) -> dict[str, str]:
        """Returns the variables to add. `words` begins with the program's path, or its name."""
        if not (program := self.find(words[0], cwd, env)):
            return {}
        arguments, name = words[1:], programs.base_name(program)
        is_own = self._areas.is_projects(program)
        if not is_own and (text := programs.shell_string(program, arguments)) is not None:
            inner, is_plain = programs.split(text)
            is_plain = is_plain and "BASH_ENV" not in env
            if is_plain and inner and self.find(inner[0], cwd, env):
                return self.note(inner, cwd, env)
            arguments = [*arguments, *inner]
        if not is_own and programs.is_git_without_content(program, arguments):
            return {}
        start = "" if programs.is_python(program) else _start_of(program)
        python = [program] if programs.is_python(program) else programs.interpreter_of(start)
        is_python = bool(python) and programs.is_python(python[0])
        token = urandom(8).hex()
        if is_own or not programs.is_python(program):
            self._note(SCRIPT if is_python else ARGUMENT, program, token if is_python else "")
        scripts = [start]
        for word in set[str]().union(*map(programs.paths_in, arguments)):
            if allows(path := word if word.startswith("/") else f"{cwd}/{word}"):
                is_script = is_python and word.endswith(".py")
                self._note(SCRIPT if is_script else ARGUMENT, path, token if is_script else "")
                scripts += [_start_of(path)] if name in programs.SHELLS else []
        if not is_own and not is_python and programs.is_tool(program):
            for variable in programs.COMPILER_VARIABLES if programs.is_compiler(program) else ():
                self._journal.add(VARIABLE, variable)
            return {}
        self._journal.add(STARTING, name, token if is_python else "")
        if is_python:
            is_followed = programs.heeds_us([*python[1:], *([program] if start else arguments)])
        else:  # It would see our variables, so it gets them only if it seems to start a Python.
            texts = [*arguments, *(one for one in scripts if "\0" not in one)]
            is_followed = any(sign in text for text in texts for sign in _SIGNS_OF_PYTHON)
        return self.variables(env, token) if is_followed else {}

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

    def _note(self, kind: str, path: str, token: str = "") -> None:
        for name in self._areas.names(path):
            self._journal.add(kind, name, token)


class Children:
    """Stands in for each of the ways in which Python starts a program."""

    def __init__(
        self, journal: Journal, starts: Starts, standins: StandIns, settle: Callable[[], None]
    ) -> None:
        import _posixsubprocess

        self._journal, self._starts, self._safely = journal, starts, standins.safely
        self._settle = settle
        self._environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self.has_any = False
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

    def _past_us(self, *_: object) -> None:
        caller = _getframe(2).f_back
        if not caller or caller.f_globals.get("__file__") != OUR_FILE:
            self._journal.add(STARTING, "a program")

    def _added(self, paths: Any, words: Any, cwd: object, env: Any) -> dict[str, str]:
        self.has_any = True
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
