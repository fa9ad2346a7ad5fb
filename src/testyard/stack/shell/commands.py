"""One program that a script would start: its arguments, the script behind it, and its output."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from testyard.core.model.errors import Source
from testyard.stack.files import FileSystem, resolve
from testyard.stack.shell.words import search
from testyard.stack.text import Text, joined
from testyard.stack.yaml_values import select_json

UNPARSED = "a statement that was not understood"  # a guard
Read = Callable[[Text], Text | None]

_WRAPPERS = ("sudo", "env", "exec", "time", "nohup", "nice", "timeout", "retry")
CONDAS = ("conda", "mamba", "micromamba")
_SHELLS = ("bash", "sh", "zsh", "dash")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


class Arguments:
    def __init__(self, words: Sequence[Text], valued: str = "") -> None:
        """`valued` lists the options that take a value, separated by blanks."""
        self.given: list[tuple[str, Text]] = []
        self.operands: list[Text] = []
        takes_value = valued.split()
        rest = iter(words)
        for word in rest:
            name, value = word.around("=")
            if word in takes_value:
                self.given.append((word, next(rest, Text())))
            elif word[:2] in takes_value:
                self.given.append((word[:2], word.cut(3 if word[2] == "=" else 2)))
            elif word.startswith("-") and word != "-":
                self.given.append((name, value or Text()))
            else:
                self.operands.append(word)

    def all(self, *names: str) -> list[Text]:
        return [value for name, value in self.given if name in names]

    def last(self, *names: str) -> Text | None:
        return next(reversed(self.all(*names)), None)

    def has(self, *names: str) -> bool:
        return bool(self.all(*names))


class Call(Struct, frozen=True):
    name: str
    words: list[Text]
    env: dict[str, Text]
    prefix: dict[str, Text]  # the part of `env` that is set for this call alone
    folder: str
    guards: tuple[str, ...]  # the conditions around it that could not be decided
    stdin: Text | None

    @property
    def args(self) -> list[Text]:
        return self.words[1:]

    @property
    def source(self) -> Source:
        return self.words[0].at(0)

    def path(self, word: str) -> str:
        return resolve(self.folder, word)


def unwrap(words: list[Text], prefix: dict[str, Text]) -> tuple[list[Text], dict[str, Text]]:
    """The program behind `sudo`, `env` and their like, and the variables that they set."""
    prefix = dict(prefix)
    while words and words[0].rpartition("/")[2] in _WRAPPERS:
        words = words[1:]
        while words and re.match(r"-|\d+[smh]?$|\w+=", words[0]):
            name, value = words[0].around("=")
            prefix |= {} if value is None else {name: value}
            words = words[2 if words[0] == "-u" else 1 :]
    if words[1:2] == ["run"] and words[0].rpartition("/")[2] in CONDAS:
        words = words[2:]
        while words and words[0].startswith("-"):
            is_valued = words[0] in ("-n", "--name", "-p", "--prefix") and len(words) > 1
            prefix |= {"VIRTUAL_ENV": words[1]} if is_valued else {}
            words = words[1 + is_valued :]
    return words, prefix


def child_script(
    words: list[Text], env: Mapping[str, Text], folder: str, stdin: Text | None, fs: FileSystem
) -> tuple[Text, list[Text]] | None:
    """What `bash FILE`, `bash -c TEXT` or `./FILE` would run, and its words from `$0` on.

    None if the words start some other program.
    """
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
        path = next(filter(fs.exists, paths), paths[0])
        script, words = fs.read(path), [Text(path), *words[1:]]
        if script and name not in _SHELLS and not _is_shell_script(path, script):
            return None
    if script is None or (re.fullmatch(r"\S*", script) and not script.known):
        return None
    return script, words


def _is_shell_script(path: str, script: str) -> bool:
    return bool(re.match(r"#!.*sh\b", script)) if script.startswith("#!/") else path.endswith("sh")


def output_of(name: str, args: list[Text], stdin: Text | None, read: Read) -> Text | None:
    """What the small programs print that scripts use to shape a version. None if unknown."""
    if name == "echo":
        start = 1 if args[:1] in (["-n"], ["-e"]) else 0
        line = joined(args[start:], " ")
        return line if args[:1] == ["-n"] else _ended([line])
    if name == "printf" and args[:1] in (["%s\\n"], ["%s"]):
        return joined(args[1:]) if args[0] == "%s" else _ended(args[1:])
    if name == "dirname" and len(args) == 1:
        return args[0].cut(0, args[0].rfind("/")) if "/" in args[0] else Text(".")
    if name in ("realpath", "readlink") and args:
        return args[-1]
    if name not in _FILTERS:
        return None
    valued, own_operands, function = _FILTERS[name]
    options = Arguments(args, valued)
    files = [] if own_operands is None else options.operands[own_operands:]
    inputs = [read(file) for file in files] or [stdin]
    if any(one is None for one in inputs) or not all(word.known for word in args):
        return None
    text = joined(one for one in inputs if one)
    return function(options, text) if text.known or name in ("cat", "tee") else None


def _ended(lines: list[Text]) -> Text:
    return joined(part for line in lines for part in (line, Text("\n")))


def _grep(options: Arguments, text: Text) -> Text | None:
    flags = "".join(name[1:] for name, _ in options.given)
    if not options.operands or set(flags) - set("Ev"):
        return None
    pattern = options.operands[0]
    if "E" not in flags and re.search(r"[(){}|+?]", pattern):
        return None
    answers = [(line, search(pattern, line)) for line in text.lines()]
    if any(answer is None for _, answer in answers):
        return None
    return _ended([line for line, answer in answers if answer != ("v" in flags)])


def _cut(options: Arguments, text: Text) -> Text | None:
    delimiter, ranges = options.last("-d"), options.last("-f") or ""
    if not delimiter or not re.fullmatch(r"[1-9](-[1-9]?)?(,[1-9](-[1-9]?)?)*", ranges):
        return None
    spans = [(int(r[0]), 999 if r[-1] == "-" else int(r[-1])) for r in ranges.split(",")]
    lines = []
    for line in text.lines():
        edges = [-1, *(at for at, one in enumerate(line) if one == delimiter), len(line)]
        kept = [n for n in range(1, len(edges)) if any(a <= n <= b for a, b in spans)]
        fields = [line.cut(edges[n - 1] + 1, edges[n]) for n in kept]
        lines.append(joined(fields, delimiter) if delimiter in line else line)
    return _ended(lines)


def _tr(options: Arguments, text: Text) -> Text | None:
    unwanted = options.last("-d")
    if unwanted == "[:space:]":
        return joined(text.pieces())
    if unwanted is None or re.search(r"\[|.-.|\\[^n]", unwanted):
        return None
    return joined(text.pieces("[^{}]+".format(re.escape(unwanted.replace("\\n", "\n") or "\0"))))


def _jq(options: Arguments, text: Text) -> Text | None:
    path = options.operands[0] if options.operands else ""
    if not re.fullmatch(r"\.|(\.\w+)+", path):
        return None
    found = select_json(text, [key for key in path.split(".") if key])
    return found.trimmed('"') if found and options.has("-r") else found


# The options that take a value; how many operands stand before the files; the program.
_FILTERS: dict[str, tuple[str, int | None, Callable[[Arguments, Text], Text | None]]] = {
    "cat": ("", 0, lambda _, text: text),
    "tee": ("", None, lambda _, text: text),
    "grep": ("", 1, _grep),
    "cut": ("-d -f", 0, _cut),
    "tr": ("-d", None, _tr),
    "jq": ("", 1, _jq),
}
