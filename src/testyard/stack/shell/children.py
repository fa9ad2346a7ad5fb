"""Finds the script that `bash FILE`, `bash -c TEXT` or `./FILE` would run."""

import posixpath
import re
from collections.abc import Mapping

from testyard.stack.disk import Disk, resolve
from testyard.stack.text import Text

_SHELLS = ("bash", "sh", "zsh", "dash")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def child_script(
    words: list[Text], env: Mapping[str, Text], folder: str, stdin: Text | None, disk: Disk
) -> tuple[Text, list[Text]] | None:
    """Its text, and its words from `$0` on. None if the words start some other program."""
    name, is_inline = posixpath.basename(words[0]), False
    if name in _SHELLS:
        words = words[1:]
        while words and words[0].startswith(("-", "+")):
            is_inline |= re.fullmatch(r"-[a-z]*c[a-z]*", words[0]) is not None
            words = words[2 if re.fullmatch(r"[-+][a-z]*o", words[0]) else 1 :]
    if not words or is_inline:
        script, words = (words[0] if words else stdin), words[1:] or [Text(name)]
    else:
        # A shell looks for its operand in the current folder first.
        folders = [folder] if name in _SHELLS or "/" in words[0] else []
        if "/" not in words[0]:
            folders += [*env.get("PATH", "").split(":"), *_SYSTEM_PATH]
        paths = [resolve(one, words[0]) for one in folders if one]
        path = next(filter(disk.exists, paths), paths[0])
        script, words = disk.read(path), [Text(path), *words[1:]]
        if script and name not in _SHELLS and not _is_shell_script(path, script):
            return None
    if script is None or (re.fullmatch(r"\S*", script) and not script.known):
        return None
    return script, words


def _is_shell_script(path: str, script: str) -> bool:
    return bool(re.match(r"#!.*sh\b", script)) if script.startswith("#!/") else path.endswith("sh")
